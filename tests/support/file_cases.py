"""Small files, and the fixture that writes them, for the tests of geomtaichi.io."""

import pytest
import torch

from geomtaichi.mesh.primitives import ico_sphere

STRICT = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
MESH_FORMATS = ["obj", "ply", "stl", "off", "glb", "gltf"]
CLOUD_FORMATS = ["obj", "ply", "off", "glb", "gltf", "xyz", "csv", "txt", "asc", "pts", "npy", "pcd"]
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
TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"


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
