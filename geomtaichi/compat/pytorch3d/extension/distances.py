"""Neighbours, farthest points, and distances between points and faces or edges."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from geomtaichi.autograd.functions.gaps import find_features, gap_values
from geomtaichi.autograd.functions.neighbors import neighbor_distance
from geomtaichi.compat.pytorch3d import ops
from geomtaichi.compat.pytorch3d.packed import nearest, soup_faces
from geomtaichi.core.checks import as_floats
from geomtaichi.core.gathers import leading_rows
from geomtaichi.ops import farthest_points
from geomtaichi.ops.mesh_distance import corners_in


def knn_points_idx(
    p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor, norm: int, K: int, *_: Any
) -> tuple[Tensor, Tensor]:
    found = ops.knn_points(p1, p2, lengths1, lengths2, norm, K)
    return found.idx, found.dists


def ball_query(
    p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor, K: int, radius: float, *_: Any
) -> tuple[Tensor, Tensor]:
    found = ops.ball_query(p1, p2, lengths1, lengths2, K, radius, return_nn=False)
    return found.idx, found.dists


def knn_points_backward(
    p1: Tensor, p2: Tensor, lengths1: Tensor, lengths2: Tensor, idx: Tensor, norm: int, grad_dists: Tensor
) -> tuple[Tensor, ...]:
    real = leading_rows(lengths1, idx.shape[1])[..., None] & leading_rows(lengths2, idx.shape[2])[:, None]
    hits = idx.where(real, -1).int()
    return vjp(lambda x, y: neighbor_distance(hits, x, y, squared=norm == 2, norm=norm), p1, p2)[1](
        grad_dists
    )


def sample_farthest_points(points: Tensor, lengths: Tensor, K: Tensor, start_idxs: Tensor, *_: Any) -> Tensor:
    most = max(K.tolist(), default=0)
    return farthest_points(points, most, lengths=lengths, start=start_idxs).where(leading_rows(K, most), -1)


def _point_mesh(corners: int, from_points: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(
        points: Tensor, points_first: Tensor, cells: Tensor, cells_first: Tensor, *_: Any, **__: Any
    ) -> Any:
        return nearest(corners, from_points, points.detach(), points_first, cells.detach(), cells_first)

    def backward(points: Tensor, cells: Tensor, idxs: Tensor, grad_dists: Tensor, *_: Any) -> Any:
        points, cells = as_floats(points=points, cells=cells)
        pairs = torch.stack(
            [torch.arange(len(idxs), device=idxs.device), idxs][:: 1 if from_points else -1], 1
        )
        dots, faces = (
            soup_faces(torch.arange(len(x), device=idxs.device), k)
            for x, k in ((points, 1), (cells, corners))
        )
        (features,) = find_features(pairs, (points, dots, cells.flatten(0, 1), faces))

        def squared(points: Tensor, cells: Tensor) -> Tensor:
            return gap_values(corners_in(points, cells.flatten(0, 1), features))[0].square()

        return vjp(squared, points, cells)[1](grad_dists)

    return forward, backward


point_face_dist_forward, point_face_dist_backward = _point_mesh(3, True)
face_point_dist_forward, face_point_dist_backward = _point_mesh(3, False)
point_edge_dist_forward, point_edge_dist_backward = _point_mesh(2, True)
edge_point_dist_forward, edge_point_dist_backward = _point_mesh(2, False)
