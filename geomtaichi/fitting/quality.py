"""How good a fitted mesh is."""

import torch
from torch import Tensor

from geomtaichi.fitting.surface import Surface, sample_evenly
from geomtaichi.mesh.normals import face_normals
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.topology import MeshTopology
from geomtaichi.ops import point_face_distance

_SAMPLES = 10_000
_FOLD = 2 + 3**0.5  # |m + n|^2 for the unit normals of two faces that are 30 degrees from lying shut


def gaps(verts: Tensor, faces: Tensor, target: Surface, direction: str) -> dict[str, Tensor]:
    """Distances to the other surface from even samples of the "mesh" and of the "target"."""
    found = {}
    if direction != "target_to_mesh":
        found["mesh"] = target.match(sample_evenly(verts, faces, _SAMPLES).points).distance
    if direction != "mesh_to_target":
        found["target"] = point_face_distance(target.sample(_SAMPLES)[0], verts, faces)
    return found


def folded_edges(verts: Tensor, faces: Tensor) -> int:
    """The number of edges whose two faces meet at under 30 degrees, whichever way they are wound."""
    topology = MeshTopology(faces, len(verts))
    along = (faces.roll(1, -1) - faces.roll(-1, -1)).sign()[..., None] * face_normals(verts, faces)[:, None]
    counted = torch.cat([along, torch.ones_like(along[..., :1])], -1)
    sums = sum_corners(counted, topology.face_edges, len(topology.edges))
    return int(((sums[:, 3] == 2) & (sums[:, :3].square().sum(-1) > _FOLD)).sum())
