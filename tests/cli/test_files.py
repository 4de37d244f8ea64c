"""What the command takes from its files, and what it keeps of them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

import geomtaichi as gt
from geomtaichi.io.attributes import COLOR, NORMAL
from geomtaichi.io.load import load_geometry
from geomtaichi.io.transform import load_transform

TURN = np.array([[0, -1, 0, 0.5], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
SCAN, FACES = (x.numpy() for x in gt.ico_sphere(2))
NORMALS, SCAN = SCAN, SCAN * np.float32([1, 2, 3])
COLORS = np.random.default_rng(0).integers(0, 256, SCAN.shape, np.uint8)
INTENSITY = 300 + np.arange(len(SCAN))
ROWS = [" ".join(map(str, [*p, *n, *c, i])) for p, n, c, i in zip(SCAN, NORMALS, COLORS, INTENSITY)]


@pytest.fixture
def register(run):
    """Register onto the scan turned by a known transform, and give what was said on standard error."""
    header = [f"property float {name}" for name in (*"xyz", *NORMAL)] + [f"property uchar {c}" for c in COLOR]
    header = ["ply", "format ascii 1.0", f"element vertex {len(ROWS)}", *header, "property ushort intensity"]
    Path("scan.ply").write_text("\n".join([*header, "end_header", *ROWS, ""]))
    np.savetxt("turn.txt", TURN)
    gt.save_mesh("target.ply", torch.tensor(SCAN @ TURN[:3, :3].T + TURN[:3, 3]), torch.tensor(FACES))

    def call(source, output, more=""):
        status, _, err = run(f"register {source} target.ply -o {output} --initial turn.txt {more}")
        assert status == 0
        return err

    return call


def columns(path, names):
    return np.stack([load_geometry(path, everything=True)[2].attributes[name] for name in names], 1)


@pytest.mark.parametrize(
    ("suffix", "lost"),
    [(suffix, "") for suffix in ("ply", "csv", "xyz", "pcd", "las", "laz", "glb", "gltf")]
    + [
        ("obj", "intensity"),
        ("off", "intensity"),
        ("pts", "normals"),
    ],
)
def test_register_keeps_what_the_format_can_hold(register, suffix, lost):
    """Saved in this format, and read from it again into PLY."""
    pytest.importorskip({"pcd": "pypcd4", "las": "laspy", "laz": "lazrs"}.get(suffix, "numpy"))
    warning = f"geomtaichi: warning: out.{suffix} is saved without the source's {lost}\n"
    assert register("scan.ply", f"out.{suffix}") == (warning if lost else "")
    np.savetxt("turn.txt", np.eye(4))
    assert register(f"out.{suffix}", "again.ply") == ""
    cloud = trimesh.load("again.ply", process=False).metadata["_ply_raw"]["vertex"]["data"]

    def saved(names):
        return np.stack([cloud[name] for name in names], 1)

    assert np.allclose(saved("xyz"), SCAN @ TURN[:3, :3].T + TURN[:3, 3], atol=1e-4)
    assert "normals" in lost or np.allclose(saved(NORMAL), NORMALS @ TURN[:3, :3].T, atol=1e-4)
    assert "colours" in lost or np.array_equal(saved(COLOR), COLORS)
    assert "intensity" in lost or np.array_equal(cloud["intensity"], INTENSITY)


@pytest.mark.parametrize("header", ["", "//X Y Z Nx Ny Nz R G B I\n"])
def test_a_table_keeps_its_columns_and_unit_normals_under_scaling(register, header):
    rows = [" ".join([*map(str, p / 2), *row.split()[3:]]) for p, row in zip(SCAN, ROWS)]
    Path("half.xyz").write_text(header + "\n".join([*rows, "nan nan nan 0 0 0 1 2 3 4", ""]))
    np.savetxt("turn.txt", TURN @ np.diag([2, 2, 2, 1]))
    assert "dropped 1" in register("half.xyz", "out.csv", "--similarity")
    assert np.allclose(columns("out.csv", NORMAL), NORMALS @ TURN[:3, :3].T, atol=1e-4)
    assert np.array_equal(columns("out.csv", COLOR), COLORS)
    assert np.array_equal(np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, -1], INTENSITY)


def test_an_array_keeps_its_columns(register):
    np.save("a.npy", np.column_stack([SCAN, INTENSITY, NORMALS]))
    assert register("a.npy", "out.npy") == ""
    assert np.allclose(
        np.load("out.npy")[:, 3:], np.column_stack([INTENSITY, NORMALS @ TURN[:3, :3].T]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("suffix", "values", "names"),
    [
        ("xyz", "9 8 7 255", [*COLOR, "alpha"]),
        ("xyz", "9 8 7 6", ["column_3", "column_4", "column_5", "column_6"]),
        ("pts", "9 8 7 6", ["intensity", *COLOR]),
        ("xyz", "-900 8 7 6 0 .6 .8", ["column_3", *COLOR, *NORMAL]),
    ],
)
def test_further_columns_are_named_only_where_there_is_little_doubt(tmp_path, suffix, values, names):
    (path := tmp_path / f"a.{suffix}").write_text(f".5 .5 .5 {values}\n")
    assert list(load_geometry(path, everything=True)[2].attributes) == names


def test_a_damaged_attribute_does_not_stop_the_work(register):
    Path("a.obj").write_text("\n".join(["vt a b", *textured_obj()]))
    assert "without the source's other values (line 1" in register("a.obj", "out.obj")
    assert np.array_equal(gt.load_mesh("out.obj").faces, FACES)


def test_labels_stay_in_a_csv(register):
    Path("a.csv").write_text("name;x;y;z\n" + "".join(f"a, {x};{x};{y};{z}\n" for x, y, z in SCAN))
    assert register("a.csv", "out.csv") == "" and "source's name" in register("a.csv", "out.ply")
    assert columns("out.csv", ["name"]).ravel().tolist() == [f"a, {x}" for x in SCAN[:, 0]]


def table_with(cells, header="x,y,z,more", encoding="utf-8"):
    """Write a.csv with these cells, in turn, after the scan's points. Gives the whole column."""
    column = [cells[i % len(cells)] for i in range(len(SCAN))]
    with open("a.csv", "w", encoding=encoding, newline="") as file:
        file.write(header + "\n")
        csv.writer(file).writerows([*point, cell] for point, cell in zip(SCAN.tolist(), column))
    return column


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "cells",
    [
        ["1700000000123456789", "1700000000123456790"],
        ["007", "1.50", "", "1e3", "NaN"],
        ["Pole # 4", "12 # 4", "#3", "1.#INF"],
        ["Böschung", "a\N{NO-BREAK SPACE}b", 'the "old", "new" one', "two\nlines"],
        ["1,234"],
        [""],
    ],
    ids=lambda cells: ascii(cells[0]),
)
def test_carried_columns_stay_as_typed(register, cells, encoding):
    column = table_with(cells, "x,y,z,Höhe", encoding)
    assert register("a.csv", "out.csv") == ""
    with open("out.csv", encoding=encoding.replace("16", "8"), newline="") as file:
        assert [row[3] for row in csv.reader(file)] == ["Höhe", *column]


@pytest.mark.parametrize("suffix", ["xyz", "pcd", "las", "ply", "npy", "glb"])
def test_long_integers_are_kept_whole_or_named_as_lost(register, suffix):
    pytest.importorskip({"pcd": "pypcd4", "las": "laspy"}.get(suffix, "numpy"))
    column = table_with(["1700000000123456789", "5"])
    said = register("a.csv", f"out.{suffix}")
    if suffix in ("ply", "npy", "glb"):
        assert "without the source's more" in said
    else:
        assert columns(f"out.{suffix}", ["more"]).ravel().tolist() == [*map(int, column)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("register scan.ply target.ply -o target.ply", "is the target"),
        ("register scan.ply target.ply -o link.ply", "is the target"),
        ("register target.ply target.ply -o ./target.ply", "is the target"),
        ("register scan.ply target.ply --initial turn.txt -o turn.txt", "is the --initial"),
        ("fit sphere target.ply -o target.ply", "is the target"),
        ("reconstruct scan.ply -o scan.ply", "is the source"),
    ],
)
def test_an_input_is_not_written_over(run, register, words, cause):
    Path("link.ply").hardlink_to("target.ply")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, err = run(words)
    assert status == 1 and cause in err and before == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("name", "row", "last", "lost"),
    [
        ("a.xyz", "{} {} {} tree", "", "column_3"),
        ("a.xyz", "{} {} {}", "nan nan nan", "parts that were warned of"),
        ("a.xyz", "{} {} {}", "# by Ann", "comments"),
        ("a.obj", "v {} {} {}", "f 1 2 3 4", "polygons"),
    ],
)
def test_the_source_is_not_replaced_by_less(run, register, name, row, last, lost):
    Path(name).write_text(text := "\n".join([*(row.format(*point) for point in SCAN), last]))
    status, _, err = run(f"register {name} target.ply --initial turn.txt -o {name}")
    assert status == 1 and f"would lose its {lost}" in err and Path(name).read_text() == text


def test_the_source_is_replaced_only_by_a_converged_result(run, register):
    gt.save_mesh("a.ply", gt.samples.dolphin_scan()[::5])
    np.savetxt("wrong.txt", np.diag([-1, 1, -1, 1]))
    before = Path("a.ply").read_bytes()
    for output in "a.ply", "b.ply":
        assert run(f"register --initial wrong.txt -o {output} a.ply", gt.samples.path("dolphin"))[0] == 3
    assert Path("a.ply").read_bytes() == before and Path("b.ply").exists()
    assert register("scan.ply", "scan.ply") == ""
    assert np.allclose(gt.load_points("scan.ply"), gt.load_points("target.ply"), atol=1e-4)


def textured_obj():
    """Each corner has its own texture coordinate, and each face its own normal."""
    lines = ["mtllib skin.mtl", *(f"v {x} {y} {z}" for x, y, z in SCAN)]
    lines += [f"vt {i / 1000} {1 - i / 1000}" for i in range(FACES.size)]
    lines += ["vn {} {} {}".format(*n) for n in trimesh.Trimesh(SCAN, FACES).face_normals]
    for i, face in enumerate(FACES):
        lines += [f"usemtl Skin #{i}"] * (i in (0, 100))
        lines.append("f " + " ".join(f"{v + 1}/{3 * i + k + 1}/{i + 1}" for k, v in enumerate(face)))
    return lines


def statements(lines, *keywords):
    return [line for line in lines if line.split()[0] in keywords]


def test_register_keeps_an_obj_whole(register):
    Path("a.obj").write_text("\n".join(lines := textured_obj()))
    Path("skin.mtl").touch()
    Path("moved").mkdir()
    assert register("a.obj", "moved/a.obj") == ""
    saved = Path("moved/a.obj").read_text().splitlines()
    assert statements(saved, "vt", "f", "usemtl") == statements(lines, "vt", "f", "usemtl")
    assert statements(saved, "mtllib") == ["mtllib ../skin.mtl"]
    normals = np.loadtxt(statements(saved, "vn"), usecols=(1, 2, 3))
    assert np.allclose(normals, gt.face_normals(*gt.load_mesh("moved/a.obj")), atol=1e-4)
    assert "source's texture coordinates, normals, materials" in register("a.obj", "a.stl")


def test_fit_keeps_texture_coordinates_and_renews_normals(run):
    Path("a.obj").write_text("\n".join(lines := textured_obj()))
    assert run("fit a.obj egg.ply -o out.obj --steps 3")[0] == 3  # Saved, though it has not converged.
    saved = Path("out.obj").read_text().splitlines()

    def without_normals(lines):
        return [[word.rsplit("/", 1)[0] for word in line.split()] for line in lines]

    kept = "mtllib", "vt", "f", "usemtl"
    assert without_normals(statements(saved, *kept)) == without_normals(statements(lines, *kept))
    normals = np.loadtxt(statements(saved, "vn"), usecols=(1, 2, 3))
    assert np.allclose(normals, gt.vertex_normals(*gt.load_mesh("out.obj")), atol=1e-5)


def test_a_quad_keeps_the_texture_coordinate_of_each_corner(tmp_path):
    text = "v 0 0 0\nv 2 1 0\nv 0 2 0\nv 1 1 0\nvt 4\nvt 3\nvt 2\nvt 1\n"
    text += "f 1 2\nf 1/-1 2/-2 3/-3 4/-4\ng b\nf 1 2 3\n"
    (tmp_path / "a.obj").write_text(text)
    with pytest.warns(UserWarning, match="under three corners"):
        geometry = load_geometry(tmp_path / "a.obj", everything=True)[2]
    values, rows = geometry.corners["s", "t"]
    assert np.array_equal(values[rows[:2], 0], geometry.faces[:2] + 1) and rows[2].tolist() == [-1] * 3
    assert geometry.statements == [(2, "g b")]


def lines_of(pattern, separator):
    return "".join(separator.join(pattern % x for x in row) + "\n" for row in TURN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"error": 0.1, "transform": TURN.tolist()}),
        json.dumps(TURN.tolist()),
        json.dumps(TURN.tolist(), indent=1),
        repr(TURN),
        repr(torch.tensor(TURN)),
        "error           0.1\nconverged       yes\ntransform\n" + lines_of("%23.16g", " "),
        "Pose of scan 2\n\n" + lines_of('"%g"', ","),
        "2024\n" + lines_of("%g", ", "),
        "a;b;c;d\r\n" + lines_of("%.2f", ";").replace(".", ","),
        lines_of('"%.2f"', ",").replace(".", ","),
        lines_of("%.2f", " ").replace(".", ",").replace("-", "\N{MINUS SIGN}"),
        lines_of("%g", "\n").replace(".", ","),
        "0,1,2,3\n" + lines_of("%g", ","),
        ",0,1,2,3\n" + "".join(f"{i},{line}\n" for i, line in enumerate(lines_of("%g", ",").split())),
    ],
    ids=range(14),
)
def test_initial_is_read_as_tables_are(tmp_path, text, encoding):
    (tmp_path / "pose").write_text(text, encoding)
    assert np.array_equal(load_transform(tmp_path / "pose"), TURN)


def test_a_number_in_brackets_is_not_taken_for_positive(tmp_path):
    (tmp_path / "pose").write_text(lines_of("%g", ",").replace("-1", "(1)"))
    with pytest.raises(ValueError, match="16 numbers"):
        load_transform(tmp_path / "pose")


def test_columns_apply_to_the_tables_that_have_them(run):
    Path("odd.csv").write_text("t,a,b,c\n9,1,0,0\n")
    Path("other.csv").write_text("a,b,c,d\n9,9,9,3\n")
    Path("origin.xyz").write_text("0 0 0\n")
    status, _, err = run("distance odd.csv origin.xyz")
    assert status == 1 and "'t', 'a', 'b', 'c'" in err and "--columns" in err
    for words, expected in [
        ("odd.csv origin.xyz --columns a,b,c", 1),
        ("origin.xyz odd.csv --columns 1,2,3", 1),
        ("odd.csv other.csv --columns a,b,c --target-columns d,b,c", 166**0.5),
    ]:
        assert json.loads(run(f"distance {words} --json")[1])["mean"] == pytest.approx(expected)
    assert "applied to both" in run("distance odd.csv other.csv --columns 1,2,3")[2]
    for words, cause in [
        ("origin.xyz cloud.xyz", "no column 'q'"),
        ("odd.csv origin.xyz", "no column 'q'"),
        ("ball.obj egg.ply", "for tables"),
    ]:
        status, _, err = run(f"distance {words} --columns q,b,c")
        assert status == 1 and cause in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit --up xy", "--up"),
        ("fit --up=", "--up"),
        ("fit --steps 0", "--steps"),
        ("fit --stiffness nan", "--stiffness"),
        ("fit --scale 0", "--scale"),
        ("fit --device cuda:99", "--device"),
        ("fit --plot a.pgf", "kind of picture"),
        ("fit -o a.fbx", "unknown extension"),
        ("register --starts 0", "--starts"),
        ("register --scale -1", "--scale"),
        ("register --columns a,b", "three different"),
        ("register --initial cloud.xyz", "16 numbers"),
    ],
)
def test_options_are_checked_before_a_file_is_read(run, words, cause):
    command, options = words.split(maxsplit=1)
    status, _, err = run(f"{command} gone.obj gone.xyz -o out.obj {options}")
    assert status in (1, 2) and cause in err
