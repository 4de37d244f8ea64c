"""pytorch3d's squared distances between points and faces or edges.

They are exact for faces of any size, so `min_triangle_area` has no effect. Nor have the `max_` arguments.
In the packed helpers, each `first_idx` (N,) says where the batch items start.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from geomtaichi import ops
from geomtaichi.compat.pytorch3d.clouds import padded_cloud
from geomtaichi.compat.pytorch3d.packed import nearest
from geomtaichi.compat.pytorch3d.structures.meshes import padded_mesh
from geomtaichi.core.reductions import mean_by, reduce_batch
from geomtaichi.losses.distances import without_padding
from geomtaichi.mesh.topology import checked_topology

Distance = Callable[..., Tensor]


def _both_ways(to_cells: Distance, to_points: Distance, verts: Tensor, cells: Tensor, pcls: Any) -> Tensor:
    points, lengths = padded_cloud("pcls", pcls)
    if len(verts) != len(points):
        raise ValueError(
            f"meshes and pointclouds must be equal sized batches, got {len(verts)} and {len(points)}"
        )
    points, real = without_padding("lengths", lengths, points)
    there = to_cells(points, verts, cells, squared=True)
    back = to_points(points, verts, cells, lengths=lengths, squared=True)
    # An item that lacks points or cells adds nothing, as in chamfer_distance.
    real_cells = cells[..., 0] >= 0
    has_cells = real_cells.any(1, keepdim=True)
    real = has_cells.expand_as(there) if real is None else real & has_cells
    real_cells = real_cells & real.any(1, keepdim=True)
    loss = mean_by(torch.where(real, there, 0), real) + mean_by(torch.where(real_cells, back, 0), real_cells)
    return reduce_batch(loss, "mean")


def point_mesh_face_distance(meshes: Any, pcls: Any, min_triangle_area: float = 5e-3) -> Tensor:
    """The mean squared distance from points to faces plus that from faces to points, over the batch."""
    return _both_ways(ops.point_face_distance, ops.face_point_distance, *padded_mesh(meshes), pcls)


def point_mesh_edge_distance(meshes: Any, pcls: Any) -> Tensor:
    """The mean squared distance from points to edges plus that from edges to points, over the batch."""
    verts, topology = checked_topology(*padded_mesh(meshes))
    return _both_ways(ops.point_edge_distance, ops.edge_point_distance, verts, topology.edges, pcls)


def point_face_distance(
    points: Tensor,
    points_first_idx: Tensor,
    tris: Tensor,
    tris_first_idx: Tensor,
    max_points: int,
    min_triangle_area: float = 5e-3,
) -> Tensor:
    """(P,): from each of `points` (P, 3) to the nearest of its item's `tris` (T, 3, 3)."""
    return nearest(3, True, points, points_first_idx, tris, tris_first_idx)[0]


def face_point_distance(
    points: Tensor,
    points_first_idx: Tensor,
    tris: Tensor,
    tris_first_idx: Tensor,
    max_tris: int,
    min_triangle_area: float = 5e-3,
) -> Tensor:
    """(T,): from each of `tris` (T, 3, 3) to the nearest of its item's `points` (P, 3)."""
    return nearest(3, False, points, points_first_idx, tris, tris_first_idx)[0]


def point_edge_distance(
    points: Tensor, points_first_idx: Tensor, segms: Tensor, segms_first_idx: Tensor, max_points: int
) -> Tensor:
    """(P,): from each of `points` (P, 3) to the nearest of its item's `segms` (S, 2, 3)."""
    return nearest(2, True, points, points_first_idx, segms, segms_first_idx)[0]


def edge_point_distance(
    points: Tensor, points_first_idx: Tensor, segms: Tensor, segms_first_idx: Tensor, max_segms: int
) -> Tensor:
    """(S,): from each of `segms` (S, 2, 3) to the nearest of its item's `points` (P, 3)."""
    return nearest(2, False, points, points_first_idx, segms, segms_first_idx)[0]
