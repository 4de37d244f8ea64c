"""Distances between points and edges. An edge is a face that has collapsed."""

import torch
from torch import Tensor

from geomtaichi.core.checks import check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.ops.faces import face_point_distance, point_face_distance


def point_edge_distance(points: Tensor, verts: Tensor, edges: Tensor, *, squared: bool = False) -> Tensor:
    """The distance (..., P) from each of `points` (..., P, 3) to the nearest edge.

    `edges` is (E, 2) or (..., E, 2) and indexes `verts` (..., V, 3). Rows of -1 are padding.
    """
    return point_face_distance(points, verts, _as_faces(verts, edges), squared=squared)


def edge_point_distance(
    points: Tensor, verts: Tensor, edges: Tensor, *, lengths: Tensor | None = None, squared: bool = False
) -> Tensor:
    """The distance (..., E) from each edge to the nearest point. See `face_point_distance`."""
    return face_point_distance(points, verts, _as_faces(verts, edges), lengths=lengths, squared=squared)


def _as_faces(verts: Tensor, edges: Tensor) -> Tensor:
    check_shape("verts", verts, "V", 3)
    edges = checked_cells("edges", edges, 2, verts)
    return torch.cat([edges, edges[..., :1]], -1)
