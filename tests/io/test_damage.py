import re
import struct
import tracemalloc
import warnings
from contextlib import suppress
from random import Random

import pytest
import torch
import trimesh

from geomtaichi.io import load_mesh, load_points, save_mesh
from geomtaichi.io.load import load_geometry
from geomtaichi.mesh.primitives import ico_sphere
from tests.support import file_cases
from tests.support.file_cases import MESH_FORMATS, PLY_HEADER, TEXTS, TRIANGLE, noisy_sphere

pytestmark, write = file_cases.STRICT, file_cases.write
MUTATIONS = 200


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        *[(suffix, "", "empty") for suffix in [*MESH_FORMATS, "xyz", "csv", "npy"]],
        ("fbx", "data", "unknown extension '.fbx'; use one of .obj"),
        ("ply", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("obj", "<!DOCTYPE html>\n", "line 1: expected a keyword"),
        ("obj", "# nothing\n", "no vertices"),
        ("obj", TRIANGLE + "f 1 2 4\n", "face 1 uses a vertex"),
        ("obj", TRIANGLE + "f 0 1 2\n", "face 1 uses a vertex"),
        ("obj", TRIANGLE + "f 1 2 2.5\n", "line 4: expected an index"),
        ("obj", TRIANGLE + "v 1 2\n", "line 4 has fewer than 3"),
        ("obj", TRIANGLE + "v 1,5 2 3\n", "line 4: expected a number"),
        ("obj", TRIANGLE + "v\N{NO-BREAK SPACE}1 2 3\n", "line 4: expected a keyword"),
        ("obj", "v nan 2 3\n", "point 1 of 1 is not finite"),
        ("obj", TRIANGLE + "\0\0\0", "zero bytes"),
        ("ply", TEXTS["ply"].replace("vertex 6", "vertex six"), "line 4: cannot read"),
        ("ply", TEXTS["ply"] + "3 0 1 2 7\n", "more data"),
        ("ply", PLY_HEADER.replace("format {} 1.0", "") + "\0\1\2", "no format line"),
        (
            "ply",
            TEXTS["ply"].replace("9 9 9 255", "9 9 255").replace("-2", "-2 1"),
            "vertex lines do not hold",
        ),
        ("off", "OFF BINARY\n\0\0\0\3", "binary OFF"),
        ("off", "nOFF\n2\n3 1 0\n0 0\n1 0\n0 1\n3 0 1 2\n", "dimensions"),
        ("stl", TEXTS["stl"] + TEXTS["stl"][:60], "truncated"),
        ("glb", "ply\n", "not a GLB"),
        ("xyz", "Time of day X Y Z\n.5 1 2 3\n", "header names 6 columns.*'Time'.*columns="),
        ("xyz", "# the columns are t x y z\n.5 1 2 3\n", "header names 7 columns"),
        ("csv", "t,x,y,z,i\n.5,1,2,3\n", "header names 5 columns"),
        ("xyz", ("0.5 " * 100 + "\n") * 3, "a line may not be a point"),
        ("obj", "v 1 2 1.#INF00\n", "not finite"),
        ("csv", ".5,2,3,4\n,2,3,4\n.5,2,3,4\n", "line 2: expected a number"),
        ("csv", "x,y\n1,2\n", "three plain numbers"),
        ("csv", "x,y,z\nn/a,n/a,3\n4,5,6\n", "line 2: expected a number"),
        ("csv", "x,y,z\n#N/A,2,3\n4,5,6\n", "line 2: expected a number"),
        ("csv", "1,,3\n4,5,6\n7,8,9\n", "line 1: expected a number"),
        ("csv", "x,y,z\n1,5,2,5,3,5\n", "header names 3 columns"),
        ("csv", "-0,5,2,05,3,5\n", "both decimals and columns"),
        ("csv", "1,234;2.5;3\n", "thousands"),
        ("csv", 'x,y,z\n"1,234","-2,500",12\n980,"12,510",13\n', "'1,234' may mark decimals or thousands"),
        ("csv", "0,1,2\n0.5,0.5,0.5\n", "header or a point"),
        ("csv", "1,.5,.5,.5\n2,.5,.5,.5\n3,.5,.5,.5\n", "row number"),
        ("csv", "id,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3 seems to be a total"),
        ("csv", "id,x,y,z\na,1,2,3\nb,3,4,5\nMean of all,2,3,4\n", "line 4 seems to be a total"),
        ("off", TEXTS["off"].replace("9 9 9", "9 9 9 255 0 0\n9 9 9"), "miscounted"),
        ("xyz", "1 2 3\n4 5 6\n7 8\n", "line 3 has 2 columns"),
        ("xyz", "3\n1 2 3\n4 5 6\n", "declares 3 points"),
    ],
)
def test_errors_name_the_file_and_the_cause(write, suffix, text, cause):
    with pytest.raises(ValueError, match=rf"file\.{suffix}: .*{cause}"):
        load_points(write(suffix, text))


@pytest.mark.parametrize("kind", [*MESH_FORMATS, "text stl", "text ply"])
def test_truncated_file_is_never_taken_for_a_smaller_mesh(tmp_path, write, kind):
    verts, faces = noisy_sphere(dtype=torch.float64 if kind == "text stl" else torch.float32)
    path = tmp_path / f"whole.{kind.split()[-1]}"
    save_mesh(path, verts, faces)
    if kind == "text ply":
        trimesh.Trimesh(verts, faces, process=False).export(path, encoding="ascii")
    data = path.read_bytes()
    line_ends = [i + 1 for i, byte in enumerate(data) if byte == ord("\n")][-20:]
    cuts = [*range(0, len(data), len(data) // 100), *line_ends, *range(len(data) - 60, len(data))]
    if kind == "text ply":  # Another program wrote it, and what is left of its last index is an index too.
        cuts = [cut for cut in cuts if cut <= data.rindex(b" ") + 1]
    whole = load_mesh(path)
    for cut in cuts:
        with suppress(ValueError, UserWarning):
            mesh = load_mesh(write(path.suffix[1:], data[:cut]))
            assert all(map(torch.equal, mesh, whole)), f"cut at {cut} of {len(data)}"


@pytest.mark.parametrize("suffix", ["xyz", "csv", "pts", "pcd", "obj", "off"])
def test_saved_cloud_cut_in_its_last_line(tmp_path, write, suffix):
    pytest.importorskip("pypcd4" if suffix == "pcd" else "numpy")
    save_mesh(tmp_path / f"whole.{suffix}", noisy_sphere()[0])
    data = (tmp_path / f"whole.{suffix}").read_bytes()
    for cut in range(data.rindex(b"\n", 0, -1) + 2, len(data)):
        with pytest.raises(ValueError, match="truncated"):
            load_points(write(suffix, data[:cut]))
    assert len(load_points(write(suffix, data.replace(b"\n", b"\r\n")))) == 42


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("ply", TEXTS["ply"].replace("vertex 6", "vertex 900000000")),
        ("ply", PLY_HEADER.format("binary_big_endian").replace("face 2", "face 900000000") + "0" * 200),
        ("ply", PLY_HEADER.format("binary_big_endian").replace("uchar int", "int int") + "0" * 200),
        ("off", TEXTS["off"].replace("6 2 0", "900000000 2 0")),
        ("off", TEXTS["off"].replace("6 2 0", "6 900000000 0")),
        ("off", TEXTS["off"].replace("4 0 1", "900000000 0 1")),
        ("stl", bytes(80) + struct.pack("<I", 900_000_000) + bytes(120)),
        (
            "npy",
            b"\x93NUMPY\1\0@\0{'descr':'<f8','fortran_order':False,'shape':(900000000,3)}     " + bytes(24),
        ),
    ],
    ids=lambda value: value if len(value) == 3 else "",
)
def test_a_false_claim_is_refused_before_it_is_allocated(write, suffix, data):
    path = write(suffix, data)
    tracemalloc.start()
    with pytest.raises(ValueError, match="truncated"):
        load_points(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def mutated(data, random):
    """The data with a few bytes, words or lines changed, removed or repeated."""
    words = [
        b"-1",
        b"0",
        b"1e999",
        b"nan",
        b"99999999999",
        b"9" * 30,
        b"1.5",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b"",
    ]
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(data) + 1)
        kind, stop = random.randrange(5), start + random.choice([1, 1, 2, 4, 30])
        if kind == 0:
            data = data[:start] + random.randbytes(stop - start) + data[stop:]
        elif kind == 1:
            data = data[:start] + data[start:stop] * random.choice([0, 2]) + data[stop:]
        elif kind == 2:
            data = data[:start] + random.choice(b'\0\xff\n ,-#/\\"').to_bytes(1, "big") + data[start + 1 :]
        elif found := [*re.finditer(rb"[\w.]+" if kind == 3 else rb"[^\n]*\n", data)]:
            start, stop = random.choice(found).span()
            data = (
                data[:start]
                + random.choice(words if kind == 3 else [b"", data[start:stop] * 2])
                + data[stop:]
            )
    return data


@pytest.mark.parametrize(
    "kind", [*MESH_FORMATS, "pts", "npy", "pcd", "las", "laz", *(f"text {s}" for s in TEXTS)]
)
def test_a_mutated_file_loads_or_raises_a_value_error(tmp_path, write, kind):
    suffix, (verts, faces) = kind.split()[-1], ico_sphere(0)
    if kind.startswith("text"):
        data = TEXTS[suffix].encode()
    else:
        pytest.importorskip({"pcd": "pypcd4", "las": "laspy", "laz": "lazrs"}.get(suffix, "numpy"))
        save_mesh(tmp_path / f"whole.{suffix}", verts, faces if suffix in MESH_FORMATS else None)
        data = (tmp_path / f"whole.{suffix}").read_bytes()
    warnings.simplefilter("ignore", UserWarning)
    random, refused = Random(0), 0
    for i in range(MUTATIONS):
        path = write(suffix, mutated(data, random))
        try:
            verts, faces, _ = load_geometry(path, everything=i % 2 == 0)
        except ValueError as error:
            assert type(error) is ValueError and str(error).startswith(f"{path}: ")
            refused += 1
        else:
            assert verts.isfinite().all() and (faces is None or 0 <= faces.min() <= faces.max() < len(verts))
    assert 0 < refused < MUTATIONS
