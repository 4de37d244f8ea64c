import json
import os
import struct

import numpy as np
import pytest
import torch
import trimesh

from geomtaichi.io import load_mesh, load_points, save_mesh
from geomtaichi.io.load import load_geometry
from geomtaichi.shapes import ico_sphere

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

MESH_FORMATS = ["obj", "ply", "stl", "off", "glb"]
FAR = torch.tensor([500_000.0, 5_000_000.0, 100.0], dtype=torch.float64)

# A square, then a triangle. Vertex 2 is unused.
VERTS = [[0, 0, 0], [1.5, 0, 0], [9, 9, 9], [1.5, 1, 0], [0, 1, 0], [0.25, 0.5, -2]]
POLYGONS = [[0, 1, 3, 4], [1, 0, 5]]
FACES = [[0, 1, 3], [0, 3, 4], [1, 0, 5]]
VERTEX_LINES = "".join("{} {} {} 255 0 0\n".format(*vertex) for vertex in VERTS)
PLY_HEADER = """ply
comment made in Zürich, before end_header
format {} 1.0
element vertex 6
property float x
property float y
property float z
property uchar red
property uchar green
property uchar blue
element face 2
property list uchar int vertex_indices
property short flags
end_header
"""
TEXTS = {
    "obj": "# Zürich\nmtllib missing.mtl\no C:\\parts\\\n"
    + "".join(f"v {line}\n" for line in VERTEX_LINES.splitlines())
    + "vt 0 0\nvt 1 1\nvn 0 0 1\nusemtl b\nf 1/1/1 2/1/1 \\\n 4/1/1 5/2/1\n"
    + "g two\nusemtl a\nf -5/2 -6/2 -1/2 # tip\n",
    "off": "# Zürich\nCOFF\n6 2 0\n" + VERTEX_LINES + "4 0 1 3 4\n3 1 0 5 0.5 0.5 0.5\n",
    "ply": PLY_HEADER.format("ascii") + VERTEX_LINES + "4 0 1 3 4 7\n3 1 0 5 7\n",
    "stl": "solid vertex normal\n"
    + "".join(
        "facet normal 0 0 0\n outer loop\n"
        + "".join("  vertex {} {} {}\n".format(*VERTS[i]) for i in face)
        + " endloop\nendfacet\n"
        for face in FACES
    )
    + "endsolid vertex normal\n",
    "xyz": "# Zürich\n" + VERTEX_LINES,
    "csv": "x,y,z,r,g,b\n" + VERTEX_LINES.replace(" ", ","),
}
WAYS_TO_SAVE = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: text.encode("latin-1"),
    "no final line break": lambda text: text.rstrip().encode(),
    "blank lines and indents": lambda text: text.replace("\n", " \n\n  ").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "upper case": lambda text: text.upper().encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(suffix, data):
        path = tmp_path / f"file.{suffix}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


def noisy_sphere(level=1, dtype=torch.float64):
    verts, faces = ico_sphere(level, dtype=dtype)
    return verts + 0.01 * torch.randn_like(verts), faces


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("suffix", TEXTS)
def test_text_as_people_save_it(write, suffix, way):
    verts, faces = load_geometry(write(suffix.upper(), WAYS_TO_SAVE[way](TEXTS[suffix])))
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


@pytest.mark.parametrize("suffix", MESH_FORMATS)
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
    [(s, torch.float32) for s in MESH_FORMATS] + [(s, torch.float64) for s in MESH_FORMATS if s != "glb"],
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
@pytest.mark.parametrize("suffix", ["obj", "ply", "off", "glb", "xyz", "csv"])
def test_cloud_round_trip_is_exact(tmp_path, suffix, count):
    points = torch.randn(count, 3, dtype=torch.float32 if suffix == "glb" else torch.float64)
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


def test_glb_keeps_a_far_origin_and_warns_of_rounding(tmp_path):
    verts, faces = noisy_sphere()
    with pytest.warns(UserWarning, match="only float32"):
        save_mesh(tmp_path / "far.glb", verts + FAR, faces)
    assert (load_mesh(tmp_path / "far.glb").verts - FAR - verts).abs().max() < 1e-7


def test_glb_scene_transforms(write):
    box, scene = trimesh.creation.box(), trimesh.Scene()
    shift, mirror = trimesh.transformations.translation_matrix([5, 0, 0]), np.diag([-2.0, 1, 1, 1])
    scene.add_geometry(box, node_name="parent", geom_name="box", transform=shift)
    scene.graph.update("child", "parent", matrix=mirror @ shift, geometry="box")
    verts, faces = load_mesh(write("glb", scene.export(file_type="glb")))
    assert len(verts) == 16 and verts[:, 0].unique().tolist() == [-6, -4, 4.5, 5.5]
    assert trimesh.Trimesh(verts, faces).volume == pytest.approx(1 + 2)


def test_compressed_glb_is_refused(write):
    header = json.dumps({"extensionsRequired": ["KHR_draco_mesh_compression"]}).encode()
    data = struct.pack("<4s3I4s", b"glTF", 2, 20 + len(header), len(header), b"JSON") + header
    with pytest.raises(ValueError, match="compressed with KHR_draco"):
        load_mesh(write("glb", data))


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
    "text",
    [
        "1.5 -2 3e2\n4 5 6.25",
        "1.5, -2, 300\n4, 5, 6.25\n",
        "x;y;z\n1,5;-2;300\n;;\n4;5;6,25\n",
        "1,5 -2 300\n4 5 6,25\n",
        "sep=;\nSurvey 2024\n\nZ (m);X (m);Y (m)\n300;1.5;-2\n6.25;4;5\n",
        '"id","name","x","y","z"\n"1","a, b","1.5","-2","300"\n"2","c # d","4","5","6.25"\n',
        "//nx,ny,nz,X,Y,Z\n0,0,1,1.5,-2,300\n0,0,1,4,5,6.25\n",
        "normal_x,normal_y,normal_z,x,y,z\n0,0,1,1.5,-2,300\n0,0,1,4,5,6.25\n",
        "# id x y z\n7 1.5 -2 300 # first\n8 4 5 6.25\n",
        "Point,Northing,Easting,Elevation\n1,-2,1.5,300\n2,5,4,6.25\n",
        ",0,1,2\n0,1.5,-2,300\n1,4,5,6.25\n",
        "2\ntwo atoms\nC 1.5 -2 300\nH 4 5 6.25\n",
        "x,y,z\nm,m,m\n1.5,-2,300\nx,y,z\n4,5,6.25\n",
        "1.5|\N{MINUS SIGN}2|300|\n4|5|6.25|\n",
    ],
)
def test_tables(write, text):
    assert load_points(write("csv", text)).tolist() == [[1.5, -2, 300], [4, 5, 6.25]]


TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        *[(suffix, "", "empty") for suffix in [*MESH_FORMATS, "xyz", "csv"]],
        ("fbx", "data", "unknown extension '.fbx'; use one of .obj"),
        ("ply", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("obj", "<!DOCTYPE html>\n", "line 1: expected a keyword"),
        ("obj", "# nothing\n", "no vertices"),
        ("obj", TRIANGLE + "f 1 2 4\n", "face 1 uses a vertex"),
        ("obj", TRIANGLE + "f 0 1 2\n", "face 1 uses a vertex"),
        ("obj", TRIANGLE + "f 1 2 3\nf 1 2\n", "face 2 has only 2 corners"),
        ("obj", TRIANGLE + "v 1 2\n", "line 4 has fewer than 3"),
        ("obj", TRIANGLE + "v 1,5 2 3\n", "line 4: expected a number"),
        ("obj", TRIANGLE + "v nan 2 3\n", "point 4 of 4 is not finite"),
        ("obj", TRIANGLE + "\0\0\0", "zero bytes"),
        ("ply", TEXTS["ply"].replace("vertex 6", "vertex six"), "line 4: cannot read"),
        ("ply", TEXTS["ply"] + "3 0 1 2 7\n", "more data"),
        ("stl", TEXTS["stl"] + TEXTS["stl"][:60], "truncated"),
        ("glb", "ply\n", "not a GLB"),
        ("csv", "x,y\n1,2\n", "three plain numbers"),
        ("csv", "x,y,z\nn/a,n/a,3\n4,5,6\n", "line 2: expected a number"),
        ("csv", "x,y,z\n#N/A,2,3\n4,5,6\n", "line 2: expected a number"),
        ("csv", "1,,3\n4,5,6\n7,8,9\n", "line 1: expected a number"),
        ("csv", "x,y,z\n1,5,2,5,3,5\n", "header names 3 columns"),
        ("csv", "-0,5,2,05,3,5\n", "both decimals and columns"),
        ("csv", "1,234;2.5;3\n", "thousands"),
        ("csv", "0,1,2\n0.5,0.5,0.5\n", "header or a point"),
        ("csv", "1,.5,.5,.5\n2,.5,.5,.5\n3,.5,.5,.5\n", "row number"),
        ("csv", "id,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3 seems to be a total"),
        ("xyz", "1 2 3\n4 5 6\n7 8\n", "line 3 has 2 columns"),
        ("xyz", "1 2 0.1234567\n1 2 0.12345678\n" * 15 + "1 2 0.12", "truncated within its last line"),
        ("obj", TRIANGLE * 40 + "v 0 0 1", "truncated within its last line"),
        ("xyz", "3\n1 2 3\n4 5 6\n", "declares 3 points"),
        ("xyz", "1.125 2.125 3.125\n" * 30 + "1.125 2.125 3.1", "truncated within its last line"),
    ],
)
def test_errors_name_the_file_and_the_cause(write, suffix, text, cause):
    with pytest.raises(ValueError, match=rf"file\.{suffix}: .*{cause}"):
        load_points(write(suffix, text))


def assert_cuts_are_refused(write, suffix, data, cuts):
    whole = load_mesh(write(suffix, data))
    for cut in cuts:
        try:
            mesh = load_mesh(write(suffix, data[:cut]))
        except ValueError:
            continue
        assert all(map(torch.equal, mesh, whole)), f"cut at {cut} of {len(data)}"


@pytest.mark.parametrize("kind", [*MESH_FORMATS, "text stl", "text ply"])
def test_truncated_file_is_never_a_smaller_mesh(tmp_path, write, kind):
    verts, faces = noisy_sphere(dtype=torch.float64 if kind == "text stl" else torch.float32)
    path = tmp_path / f"whole.{kind[-3:]}"
    save_mesh(path, verts, faces)
    if kind == "text ply":
        trimesh.Trimesh(verts, faces, process=False).export(path, encoding="ascii")
    data = path.read_bytes()
    line_ends = [i + 1 for i, byte in enumerate(data) if byte == ord("\n")][-20:]
    cuts = [*range(0, len(data), len(data) // 100), *line_ends, *range(len(data) - 60, len(data))]
    assert_cuts_are_refused(write, kind[-3:], data, cuts)


@pytest.mark.parametrize("suffix", ["xyz", "csv"])
def test_saved_table_cut_within_a_line(tmp_path, write, suffix):
    save_mesh(tmp_path / f"whole.{suffix}", ico_sphere(1).verts)
    data = (tmp_path / f"whole.{suffix}").read_bytes().rstrip()
    for cut in range(data.rindex(b"\n") + 2, len(data)):
        with pytest.raises(ValueError, match="truncated"):
            load_points(write(suffix, data[:cut]))


def test_obj_without_counts_cut_within_a_line(write):
    verts, faces = noisy_sphere(2)
    data = trimesh.Trimesh(verts, faces, process=False).export(file_type="obj").encode()
    # In the first half of the faces some vertices are still unused, which gives the cut away.
    cuts = [cut for cut in range(0, data.index(b"\nf ") + 1500, 37) if data[cut - 1] != ord("\n")]
    assert_cuts_are_refused(write, "obj", data, cuts)
    with pytest.warns(UserWarning, match="is it truncated"):
        load_mesh(write("obj", data[: data.rindex(b"\n", 0, cuts[-1]) + 1]))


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
