"""Moves a mesh along its normals onto samples, as far as they show shape and not noise."""

import torch
from torch import Tensor

from geomtaichi.core.statistics import quantile
from geomtaichi.core.vectors import divide
from geomtaichi.mesh.normals import face_normals, vertex_normals
from geomtaichi.mesh.topology import mesh_edges
from geomtaichi.ops import closest_point

_SMOOTHINGS = 6, 3, 3, 1, 1, 1, 0, 0, 0, 0, 0, 0  # Of each step's move, from broad to fine.
_OUTLYING = 5  # A sample counts half at so many median heights, or at half a cell if that is more.
_DAMPING = 0.2  # Of the mean weight at a vertex, so that one with few samples moves little.


def fitted_heights(verts: Tensor, faces: Tensor, samples: Tensor, normals: Tensor, cell: float) -> Tensor:
    """The moves (V, 3), by least squares with two-fold cross-validation.

    Each half of the `samples` (S, 3) has heights of its own, and the fit stops when those no longer come
    nearer to the other half. Samples whose `normals` face away belong to another side, and do not count.
    """
    found = closest_point(samples, verts, faces)
    up = face_normals(verts, faces)[found.face]
    heights = ((samples - found.point) * up).sum(1)
    scale = max(_OUTLYING * float(quantile(found.distance, 0.5)), cell / 2) if len(samples) else cell
    weights = ((normals * up).sum(1) > 0) / (1 + (found.distance / scale) ** 4)
    count, half = len(verts), torch.arange(len(samples), device=verts.device)[:, None] % 2
    corners = faces[found.face]
    own, other = (corners + count * half).flatten(), (corners + count * (1 - half)).flatten()
    edges = mesh_edges(faces)
    tails = torch.cat([edges, edges + count]).flatten()
    heads = tails.view(-1, 2).flip(1).flatten()
    shares = 1 / (1 + tails.bincount().to(verts.dtype))

    def spread(values: Tensor, times: int) -> Tensor:
        sums = verts.new_zeros(2 * count).index_add_(0, own, (found.barycentric * values[:, None]).flatten())
        for _ in range(times):
            sums = sums.index_add(0, tails, sums.index_select(0, heads)) * shares
        return sums

    def errors(lifted: Tensor, rows: Tensor) -> Tensor:
        return heights - torch.linalg.vecdot(lifted.index_select(0, rows).view(-1, 3), found.barycentric)

    masses = {times: spread(weights, times) for times in {*_SMOOTHINGS}}
    lifted, least = verts.new_zeros(2 * count), (weights * heights.square()).sum()
    for times in _SMOOTHINGS:
        mass = masses[times] + _DAMPING * masses[times].mean()
        trial = lifted + divide(spread(weights * errors(lifted, own), times), mass)
        if not (error := (weights * errors(trial, other).square()).sum()) < least:
            break
        lifted, least = trial, error
    return vertex_normals(verts, faces) * lifted.view(2, -1, 1).mean(0)
