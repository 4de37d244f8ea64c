"""Farthest point sampling."""

import torch
from torch import Tensor

from geomtaichi.autograd.functions.farthest import choose_farthest
from geomtaichi.core.checks import as_floats, check_count
from geomtaichi.ops.alignment import align, optional_long
from geomtaichi.ops.neighbors import check_cloud


def farthest_points(
    points: Tensor, k: int, *, lengths: Tensor | None = None, start: int | Tensor | None = None
) -> Tensor:
    """Indices (..., k) of well-spread points of `points` (..., N, D), each the farthest from those before.

    Args:
        lengths: (...) integers. Only that many leading points of each cloud count.
        start: the first index, as an int or (...) integers. The default is 0.

    No index comes twice, and ties go to the lowest. Once a cloud is used up the rest is -1, as is
    all of a cloud that is not finite.
    """
    check_cloud(points)
    (points,) = as_floats(points=points)
    if start is not None and not isinstance(start, Tensor):
        start = torch.tensor(check_count("start", start), device=points.device)
    lengths, start = optional_long("lengths", lengths, points), optional_long("start", start, points)
    return choose_farthest(*align(points=points, lengths=lengths, start=start), k=check_count("k", k))
