"""The normal of each point's neighbours."""

import torch
from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.autograd.functions.rotations import best_rotation
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import divide, unit
from geomtaichi_kernels.clouds import normals as kernels


def formula(hits: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    found, near = hits[..., None] >= 0, take_corners(points, hits.long(), shared=True)
    near = (near - near[..., :1, :]) * found
    near = (near - near.sum(-2, keepdim=True) / found.sum(-2, keepdim=True).clamp(min=1)) * found
    near = divide(near, near.detach().abs().amax((-2, -1), keepdim=True))
    # The rotation nearest to minus the covariance is the half turn about the normal, 2 n n^T - I.
    # Unlike eigh's, its derivative is finite where the other two eigenvalues are equal.
    half_turn = best_rotation(-(near[..., None] * near[..., None, :]).sum(-3))
    projector = half_turn + torch.eye(3, dtype=points.dtype, device=points.device)
    longest = projector.detach().square().sum(-1, keepdim=True).argmax(-2, keepdim=True)
    normal = unit(projector.gather(-2, longest.expand(*longest.shape[:-1], 3))[..., 0, :])
    (x, y, z), (a, b, c) = normal.split(1, -1), kernels.SIDE
    lean = a * x + b * y + c * z
    return (torch.where(lean < 0, -normal, normal) * found[..., 0, :],)


FAMILY = Family("normals", kernels, formula, lambda inputs: [(inputs[0].shape[-2], 3)], [slice(None)])


@graph_leaf
def plane_normal(hits: Tensor, points: Tensor) -> Tensor:
    """Hits (..., P, K) and points (..., N, 3) give unit normals (..., P, 3), or zero for a row with none."""
    return FAMILY((), hits, points)[0]
