"""The earth mover's distance between two clouds of equal size."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.matching import find_matching
from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.gathers import leading_rows, take_rows
from geomtaichi.core.reductions import reduce_batch
from geomtaichi.core.value_checks import checked_lengths
from geomtaichi.ops import point_distance
from geomtaichi.ops.alignment import align, as_limit
from geomtaichi.ops.mesh_distance import spoil


class Matching(NamedTuple):
    """From `match_points`. A padding row has distance inf and index -1.

    Attributes:
        distance: (..., N), from each point of x to its partner.
        index: (..., N) int64, a permutation: the partners' rows in y.
        lower_bound: (...): no matching has a smaller mean distance.
    """

    distance: Tensor
    index: Tensor  # type: ignore[assignment]
    lower_bound: Tensor


def _matched(
    x: Tensor, y: Tensor, lengths: Tensor | None, squared: bool, tolerance: float
) -> tuple[Matching, Tensor]:
    """And the mean distance (...)."""
    check_shape("x", x, "N", "D")
    check_shape("y", y, "N", x.shape[-1])
    count = x.shape[-2]
    if not 1 <= x.shape[-1] <= 3:
        raise ValueError(f"x and y must have one to three coordinates, got {x.shape[-1]}")
    if y.shape[-2] != count:
        raise ValueError(
            f"a one-to-one matching needs equally many points, but x has {count} and y has {y.shape[-2]}. "
            "Thin the larger with points[farthest_points(points, n)], or use sample_surface on a mesh"
        )
    x, y = as_floats(x=x, y=y)
    lengths = (
        x.new_full((), count, dtype=torch.int64)
        if lengths is None
        else checked_lengths("lengths", lengths, x)
    )
    x, y, lengths = align(x=x, y=y, lengths=lengths)
    index, share = find_matching(x, y, lengths, as_limit("tolerance", tolerance, x), squared=bool(squared))
    real, found = leading_rows(lengths, count), index >= 0
    distance = point_distance(x.where(found[..., None], 0), take_rows(y, index), squared=squared)
    flaw = spoil((real & ~found).any(-1), *(cloud.where(real[..., None], 0) for cloud in (x, y)))
    distance = distance + flaw[..., None]
    mean = (distance / lengths.clamp(min=1)[..., None]).sum(-1)
    return Matching(distance.where(real, torch.inf), index, share[..., 0] * mean), mean


def match_points(
    x: Tensor, y: Tensor, *, lengths: Tensor | None = None, squared: bool = False, tolerance: float = 0.01
) -> Matching:
    """Pair each point of `x` (..., N, D) with its own point of `y` (..., N, D), so that the mean distance is
    least.

    D is at most 3. The mean is at most `1 + tolerance` times the result's `lower_bound`, or within rounding
    of it.

    Args:
        lengths: (...) integers. Only that many leading points of both clouds count.
        squared: minimise, and return, squared distances. That gives another matching.

    The distances are differentiable with the matching held fixed, and the bound with its ratio to their mean
    held fixed. A batch item that is not finite has NaN distances and the index -1.
    """
    return _matched(x, y, lengths, squared, tolerance)[0]


def emd_loss(
    x: Tensor,
    y: Tensor,
    *,
    lengths: Tensor | None = None,
    squared: bool = False,
    tolerance: float = 0.01,
    reduction: str = "mean",
) -> Tensor:
    """The earth mover's distance: the mean distance of `match_points`, which takes the same arguments.

    It is never below the exact value, and at most `1 + tolerance` times it. `reduction` is "mean", "sum" or
    "none", over the leading dimensions.
    """
    return reduce_batch(_matched(x, y, lengths, squared, tolerance)[1], reduction)
