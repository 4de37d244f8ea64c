import os
import struct
import tracemalloc

import numpy as np
import pytest
import torch
import trimesh

from geomtaichi.io import load_mesh, load_points, save_mesh
from geomtaichi.io.load import load_geometry
from geomtaichi.mesh.primitives import ico_sphere
from tests.support import file_cases
from tests.support.file_cases import (
    CLOUD_FORMATS,
    FACES,
    FAR,
    MESH_FORMATS,
    PLY_HEADER,
    POLYGONS,
    TEXTS,
    TRIANGLE,
    VERTS,
    noisy_sphere,
)

pytestmark, write = file_cases.STRICT, file_cases.write

WAYS_TO_SAVE = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.replace("ü", "u").encode("utf-16-le"),
    "latin-1": lambda text: text.encode("latin-1"),
    "no final line break": lambda text: text.rstrip().encode(),
    "blank lines and indents": lambda text: text.replace("\n", " \n\n  ").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "upper case": lambda text: text.upper().encode(),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("suffix", TEXTS)
def test_text_as_people_save_it(write, suffix, way):
    verts, faces, _ = load_geometry(write(suffix.upper(), WAYS_TO_SAVE[way](TEXTS[suffix])))
    if suffix == "stl":
        assert len(verts) == 5 and torch.equal(verts[faces], torch.tensor(VERTS)[torch.tensor(FACES)])
    else:
        assert verts.tolist() == VERTS
        assert faces is None if suffix in ("xyz", "csv") else faces.tolist() == FACES


@pytest.mark.parametrize(("name", "order"), [("binary_little_endian", "<"), ("binary_big_endian", ">")])
def test_binary_ply_with_mixed_polygons(write, name, order):
    data = PLY_HEADER.format(name).encode()
    data += b"".join(struct.pack(f"{order}3f3B", *vertex, 10, 13, 10) for vertex in VERTS)
    data += b"".join(struct.pack(f"{order}B{len(p)}ih", len(p), *p, 7) for p in POLYGONS)
    verts, faces = load_mesh(write("ply", data))
    assert verts.tolist() == VERTS and faces.tolist() == FACES


@pytest.mark.parametrize("suffix", MESH_FORMATS[:-1])
def test_agrees_with_trimesh_both_ways(tmp_path, suffix):
    verts, faces = noisy_sphere(dtype=torch.float32)
    path = tmp_path / f"mesh.{suffix}"
    save_mesh(path, verts, faces)
    theirs = trimesh.load(path, force="mesh", process=False)
    assert np.array_equal(theirs.triangles, verts[faces])
    theirs.export(path)
    ours = load_mesh(path)
    assert len(ours.verts) == len(verts)
    assert (ours.verts[ours.faces] - verts[faces]).abs().max() < 1e-7  # trimesh writes 8 decimals.


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [(s, torch.float32) for s in MESH_FORMATS] + [(s, torch.float64) for s in MESH_FORMATS if s[0] != "g"],
)
def test_mesh_round_trip_is_exact(tmp_path, suffix, dtype, scale):
    verts, faces = noisy_sphere(dtype=dtype)
    verts = scale * torch.cat([verts, verts[:1]])  # An unused duplicate must survive too.
    padded = torch.cat([faces, torch.full((1, 3), -1)]).int()
    save_mesh(tmp_path / f"mesh.{suffix}", verts.requires_grad_(), padded)
    mesh = load_mesh(tmp_path / f"mesh.{suffix}", dtype=dtype)
    assert torch.equal(mesh.verts[mesh.faces], verts[faces]) and mesh.faces.dtype == torch.int64
    assert suffix == "stl" or (torch.equal(mesh.verts, verts) and torch.equal(mesh.faces, faces))


@pytest.mark.parametrize("count", [1, 50])
@pytest.mark.parametrize("suffix", CLOUD_FORMATS)
def test_cloud_round_trip_is_exact(tmp_path, suffix, count):
    points = torch.randn(count, 3, dtype=torch.float32 if suffix[0] == "g" else torch.float64)
    save_mesh(tmp_path / f"cloud.{suffix}", points)
    assert torch.equal(load_points(tmp_path / f"cloud.{suffix}", dtype=points.dtype), points)
    with pytest.raises(ValueError, match=r"no faces.*load_points"):
        load_mesh(tmp_path / f"cloud.{suffix}")


def test_default_dtype_is_float32_unless_that_blurs_the_shape(tmp_path):
    verts, path = noisy_sphere()[0], tmp_path / "cloud.xyz"
    save_mesh(path, verts)
    assert load_points(path).dtype == torch.float32
    save_mesh(path, verts + FAR)
    assert torch.equal(load_points(path), verts + FAR)
    with pytest.warns(UserWarning, match="float64"):
        assert load_points(path, dtype=torch.float32).dtype == torch.float32


def test_binary_stl_that_starts_with_solid_and_has_negative_zero(write):
    corners = [[0, 0, 0, 1, 0, 0, 0, 1, 0], [-0.0, 0, 0, 0, 1, 0, 0, 0, 1]]
    data = b"solid".ljust(80) + struct.pack("<I", 2) + b"".join(struct.pack("<12x9f2x", *c) for c in corners)
    assert load_mesh(write("stl", data)).faces.tolist() == [[0, 1, 2], [0, 2, 3]]


@pytest.mark.parametrize("start", range(8))
def test_concave_polygon_is_covered_once(write, start):
    outline = np.roll([(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)], start, 0)
    verts, faces = load_mesh(
        write("obj", "".join(f"v {x} {y} 1\n" for x, y in outline) + "f 1 2 3 4 5 6 7 8")
    )
    areas = torch.linalg.det(verts[faces].double()) / 2
    assert len(faces) == 6 and areas.min() >= 0 and areas.sum() == pytest.approx(7)


@pytest.mark.parametrize(
    "stray",
    [[[0, 0, 0]], [[0, 0, 0]] * 3000, [[0.1, 0.2, 0.3]], [[1e30, 0, 0]], [[-9999, -9999, -9999]]],
    ids=["zero", "mostly zero", "near zero", "huge", "no data"],
)
@pytest.mark.parametrize("count", [3, 1000])
def test_stray_rows_do_not_hide_a_far_scan(tmp_path, stray, count):
    scan = FAR + torch.rand(count, 3, dtype=torch.float64)
    if count == 3 and stray[0][0] == 1e30:
        scan = FAR + torch.rand(30, 3, dtype=torch.float64)
    save_mesh(tmp_path / "a.npy", points := torch.cat([torch.tensor(stray).double() * (1 + 1e-9), scan]))
    assert torch.equal(load_points(tmp_path / "a.npy"), points)


def test_dtype_of_spread_out_scans(tmp_path):
    def loaded(points):
        save_mesh(tmp_path / "a.npy", points)
        return load_points(tmp_path / "a.npy").dtype

    sites = 1e6 * torch.rand(40, 1, 3, dtype=torch.float64) + torch.rand(40, 100, 3, dtype=torch.float64)
    assert loaded(sites.view(-1, 3)) == torch.float64
    assert loaded(FAR + 1e5 * torch.rand(500, 3, dtype=torch.float64)) == torch.float64  # A whole county.
    sphere = noisy_sphere(5)[0]
    assert {loaded(scale * sphere) for scale in (1e-20, 1, 1e6, 1e20)} == {torch.float32}
    assert loaded(torch.cat([sphere, FAR[None] + 0.1])) == torch.float32
    assert {loaded(scale * sphere) for scale in (1e-200, 1e200)} == {torch.float64}


@pytest.mark.parametrize("text", ["1e200 0 0\n0 1 0\n0 0 1\n", "1e200 0 0\n"])
def test_huge_coordinates_stay_finite(write, text):
    assert load_points(write("xyz", text))[0, 0] == 1e200


@pytest.mark.parametrize("normal", range(6))
def test_large_concave_polygon_is_covered_once(write, normal):
    turn = np.arange(4000) * 2 * np.pi / 4000
    x, y = (1 + 0.3 * np.sin(7 * turn)) * np.cos(turn), (1 + 0.3 * np.sin(7 * turn)) * np.sin(turn)
    area = (x * np.roll(y, -1) - y * np.roll(x, -1)).sum() / 2
    sign, axis = (-1) ** normal, normal // 2
    ring = np.roll(np.stack([0 * x, x, sign * y], 1), axis, 1)
    text = "".join("v {} {} {}\n".format(*row) for row in ring) + "f " + " ".join(map(str, range(1, 4001)))
    verts, faces = load_mesh(write("obj", text + "\n"), dtype=torch.float64)
    a, b, c = verts[faces].unbind(1)
    areas = sign * torch.linalg.cross(b - a, c - a)[:, axis] / 2
    assert len(faces) == 3998 and areas.min() >= 0 and areas.sum() == pytest.approx(area)


@pytest.mark.parametrize("start", range(4))
def test_concave_quad(write, start):
    dart = np.roll([(0, 0), (2, 1), (0, 2), (1, 1)], start, 0)
    verts, faces = load_mesh(write("obj", "".join(f"v {x} {y} 1\n" for x, y in dart) + "f 1 2 3 4\n"))
    assert torch.linalg.det(verts[faces]).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("suffix", ["obj", "off", "text ply", "ply", "int ply"])
def test_many_mixed_polygons_across_blocks(write, suffix):
    """Each polygon is regular and has its own vertices, so the right triangles are its fan."""
    sizes = np.random.default_rng(0).integers(3, 7, 20_000)
    rings = [np.stack([np.cos(t := np.arange(n) * 2 * np.pi / n), np.sin(t), 0 * t], 1) for n in range(3, 7)]
    verts = np.concatenate([rings[n - 3] + i for i, n in enumerate(sizes)]).round(2)
    polygons = [range(end - n, end) for n, end in zip(sizes.tolist(), sizes.cumsum().tolist())]
    points = ["{} {} {}\n".format(*row) for row in verts.tolist()]
    body = "".join(points) + "".join(" ".join(map(str, [len(p), *p])) + "\n" for p in polygons)
    size, code = ("int", "i") if suffix == "int ply" else ("uchar", "B")
    header = f"ply\nformat {{}} 1.0\nelement vertex {len(verts)}\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz")
    header += f"element face {len(sizes)}\nproperty list {size} int vertex_indices\nend_header\n"
    if suffix == "obj":
        lines = ["".join(points[i] for i in p).replace("\n", "\nv ").removesuffix("v ") for p in polygons]
        corners = [" ".join(f"{i}//1" for i in range(-len(p), 0)) for p in polygons]
        data = "".join(f"v {line}f {corner}\n" for line, corner in zip(lines, corners))
    elif suffix == "off":
        data = f"OFF\n{len(verts)} {len(sizes)} 0\n{body}"
    elif suffix == "text ply":
        data = header.format("ascii") + body
    else:
        data = header.format("binary_big_endian").encode() + verts.astype(">f8").tobytes()
        data += b"".join(struct.pack(f">{code}{len(p)}i", len(p), *p) for p in polygons)
    mesh = load_mesh(write(suffix[-3:], data), dtype=torch.float64)
    assert np.array_equal(mesh.verts, verts)
    assert mesh.faces.tolist() == [[p[0], i, i + 1] for p in polygons for i in p[1:-1]]


@pytest.mark.parametrize(
    "text",
    [
        "OFF 4 2 0 0 0 0 1 0 0 0 1 0 0 0 1 3 0 1 2 3 1 0 3",
        "OFF\n4\n2\n0\n0 0\n0 1 0 0 0\n1 0\n0 0 1 3\n0 1 2\n3\n1 0\n3\n",
        "OFF4 2 0\n0 0 0 1 0 0\n0 1 0 0 0 1\n3 0 1 2 255 0 0\n3 1 0 3\n",
        "4 2\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2\n3 1 0 3\n",
        "NOFF 4 2 0 0 0 0 9 9 9 1 0 0 9 9 9 0 1 0 9 9 9 0 0 1 9 9 9 3 0 1 2 3 1 0 3",
        "COFF 4 2 0 0 0 0 9 9 9 9 1 0 0 9 9 9 9 0 1 0 9 9 9 9 0 0 1 9 9 9 9 3 0 1 2 3 1 0 3",
        "COFF\n4 2 0\n0 0 0 9 9 9\n1 0 0 9 9 9 9\n0 1 0\n0 0 1 9\n3 0 1 2\n3 1 0 3\n",
        "COFF\n4 2 0\n0 0 0 9 9 9\n1 0 0 9 9 9\n0 1 0 9 9 9\n0 0 1 9 9 9\n3 0 1 2 3 1 0 3\n",
        "4OFF\n4 2 0\n0 0 0 1\n2 0 0 2\n0 4 0 4\n0 0 1 1\n3 0 1 2\n3 1 0 3\n",
        "nOFF\n3\n4 2 0\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2\n3 1 0 3\n",
        "OFF\n4 2 1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2\n3 1 0 3\n0 1\n",
    ],
)
def test_off_in_any_layout(write, text):
    verts, faces = load_mesh(write("off", text))
    assert verts.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert faces.tolist() == [[0, 1, 2], [1, 0, 3]]


def test_any_obj_statement_can_be_continued(write):
    text = "g a \\\n 2nd\nv 0 \\\n 0 \\\n0\n# C:\\\nv 1 0 0\nv 0 1 0\n"
    text += "vt 0 \\\n 1\nvn 0 0\\\r\n-1\nl 1 \\\n2\nf 1 \\\n2 3"
    verts, faces = load_mesh(write("obj", text))
    assert verts.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]] and faces.tolist() == [[0, 1, 2]]
    with pytest.raises(ValueError, match="line 17: expected a number"):
        load_mesh(write("obj", text + "\nv a b c"))


def test_obj_with_an_unused_vertex_and_no_final_line_break(write):
    verts, faces = noisy_sphere(2)
    lines = ["v {:f} {:f} {:f}".format(*row) for row in [*verts.tolist(), (9, 9, 9)]]
    lines += ["f {} {} {}".format(*row) for row in (faces + 1).tolist()]
    assert torch.equal(load_mesh(write("obj", "\n".join(lines))).faces, faces)


@pytest.mark.parametrize(
    "lists",
    [[[0, 1, 2, 3, -1, 2, 3, 4, 5, -1]], [[0, 1, 2, 3], [2, 3, 4, 5]], [[0, 1, 2, 3, 3, 2, 2, 3, 4, 5]]],
)
def test_ply_strips(write, lists):
    header = PLY_HEADER.format("ascii").split("property uchar")[0]
    header += f"element tristrips {len(lists)}\nproperty list int int vertex_indices\nend_header\n"
    rows = [[i % 2, i // 2, 1] for i in range(6)] + [[len(strip), *strip] for strip in lists]
    verts, faces = load_mesh(write("ply", header + "".join(" ".join(map(str, row)) + "\n" for row in rows)))
    assert faces.tolist() == [[0, 1, 2], [1, 3, 2], [2, 3, 4], [3, 5, 4]] and (verts[faces].det() > 0).all()


FACET = struct.pack("<12x9f2x", 0, 0, 0, 1, 0, 0, 0, 1, 0)


@pytest.mark.parametrize(
    ("suffix", "data", "slip", "faces"),
    [
        ("stl", bytes(84) + 2 * FACET, "counts 0 triangles, but it holds 2", [[0, 1, 2]] * 2),
        ("stl", bytes(80) + b"\1\0\0\0" + 2 * FACET, "counts 1 triangles", [[0, 1, 2]] * 2),
        ("stl", bytes(80) + b"\xff" * 4 + 2 * FACET, "holds 2.*is it truncated", [[0, 1, 2]] * 2),
        ("obj", TRIANGLE + "f 1 2\nf 1\nf 1 2 3\n", "left out 2 of its faces", [[0, 1, 2]]),
        ("obj", TRIANGLE + "f 1 2 3\nsurf 0 1 0 1 1 2 3 1\n", "free-form", [[0, 1, 2]]),
        ("off", TEXTS["off"].replace("3 1 0 5", "2 1 0"), "under three corners", FACES[:2]),
        ("ply", TEXTS["ply"].replace("3 1 0 5", "2 1 0"), "under three corners", FACES[:2]),
        ("ply", TEXTS["ply"].replace("5 7", "5 2 8 8"), "other values than its header", FACES),
        ("ply", TEXTS["ply"].replace("255 0 0", "255 0 0 9"), "other values than its header", FACES),
        ("ply", TEXTS["ply"].replace("format ascii 1.0\n", ""), "no format line", FACES),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_plain_slips_load_with_one_warning(write, suffix, data, slip, faces):
    with pytest.warns(UserWarning, match=rf"file\.{suffix}: .*{slip}") as caught:
        assert load_mesh(write(suffix, data)).faces.tolist() == faces
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("suffix", ["obj", "off", "ply", "stl", "glb"])
def test_memory_is_a_small_multiple_of_the_file_and_the_result(tmp_path, suffix):
    save_mesh(path := tmp_path / f"a.{suffix}", *ico_sphere(6))
    tracemalloc.start()
    mesh = load_mesh(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * (path.stat().st_size + mesh.verts.nbytes + mesh.faces.nbytes)


def test_bad_saves_leave_the_old_file(write, monkeypatch):
    path, (verts, faces) = write("obj", "old"), ico_sphere()
    for arguments, cause in [
        ((verts[None], faces), "verts must have shape"),
        ((verts, faces + 1), "faces must lie in"),
        ((verts, faces[:0]), "no face"),
        ((verts[:0],), "empty"),
        ((verts / 0, faces), "finite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            save_mesh(path, *arguments)

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        save_mesh(path, verts, faces)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_bad_destinations(tmp_path):
    verts, faces = ico_sphere()
    with pytest.raises(ValueError, match="cannot hold a mesh"):
        save_mesh(tmp_path / "a.xyz", verts, faces)
    with pytest.raises(ValueError, match="cannot hold a cloud"):
        save_mesh(tmp_path / "a.stl", verts)
    with pytest.raises(FileNotFoundError, match="no folder"):
        save_mesh(tmp_path / "missing" / "a.obj", verts)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and file modes")
def test_saving_keeps_links_and_permissions(tmp_path, write):
    real, link = write("ply", "old"), tmp_path / "link.ply"
    real.chmod(0o640)
    link.symlink_to(real)
    save_mesh(link, *ico_sphere())
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and len(load_points(real)) == 12
