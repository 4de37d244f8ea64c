"""Binary glTF, through trimesh."""

import json
import warnings
from io import BytesIO

import numpy as np

from geomtaichi.io.polygons import NO_FACES, triangulate
from geomtaichi.io.precision import fits_float32, rounding_error

_TRIANGLE_FAN = 6


def read(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    import trimesh

    _check_readable(data)
    try:
        scene = trimesh.load(BytesIO(data), "glb", force="scene", process=False, skip_materials=True)
    except Exception as error:
        raise ValueError(f"it is damaged, or needs another file ({type(error).__name__}: {error})") from error
    assert isinstance(scene, trimesh.Scene)
    scene.graph.repair_rigid = None  # Otherwise a scale close to 1 is rounded to 1.
    order = {name: i for i, name in enumerate(scene.geometry)}
    placed = sorted((scene.graph[node] for node in scene.graph.nodes_geometry), key=lambda p: order[p[1]])
    verts, faces, count = [np.zeros((0, 3))], [NO_FACES], 0
    for matrix, name in placed:
        part = scene.geometry[name]
        if isinstance(part, trimesh.Trimesh):
            own = triangulate(part.vertices, np.ravel(part.faces), np.full(len(part.faces), 3))
            # A mirror turns faces inside out, unless their winding is reversed too.
            faces.append(count + (own[:, ::-1] if np.linalg.det(matrix) < 0 else own))
        if isinstance(part, trimesh.Trimesh | trimesh.PointCloud):
            verts.append(np.asarray(part.vertices) @ matrix[:3, :3].T + matrix[:3, 3])
            count += len(part.vertices)
    return np.concatenate(verts), np.concatenate(faces)


def _check_readable(data: bytes) -> None:
    """Refuse what trimesh would silently skip, or read as zeros."""
    if data[:4] != b"glTF":
        raise ValueError("it does not start with glTF, so it is not a GLB file")
    if len(data) < max(20, int.from_bytes(data[8:12], "little")):
        raise ValueError(f"the file is truncated: its header calls for more than its {len(data)} bytes")
    header = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
    for name in header.get("extensionsRequired", []):
        if name.endswith("_compression"):
            raise ValueError(f"it is compressed with {name}; export it again without compression")
    parts = [part for mesh in header.get("meshes", []) for part in mesh.get("primitives", [])]
    if any(part.get("mode") == _TRIANGLE_FAN for part in parts):
        raise ValueError("triangle fans are not supported; export it again with plain triangles")


def write(verts: np.ndarray, faces: np.ndarray) -> bytes:
    import trimesh

    pose = np.eye(4)
    if not fits_float32(verts):
        # Vertices are float32, but a node's transform is text, and keeps a far origin in full.
        pose[:3, 3] = (verts.min(0) + verts.max(0)) / 2
        verts = verts - pose[:3, 3]
        if error := rounding_error(verts):
            warnings.warn(
                f"GLB holds only float32, which moves coordinates by up to {error:.2g}; "
                "save as PLY or OBJ to keep every digit, or pass float32 vertices",
                stacklevel=3,
            )
    scene = trimesh.Scene()
    part = trimesh.Trimesh(verts, faces, process=False) if len(faces) else trimesh.PointCloud(verts)
    scene.add_geometry(part, transform=pose)
    return trimesh.exchange.gltf.export_glb(scene)
