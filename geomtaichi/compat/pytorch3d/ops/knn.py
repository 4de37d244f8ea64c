"""Neighbour queries with pytorch3d's padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.checks import as_long, check_shape
from geomtaichi.core.gathers import leading_rows, take_corners
from geomtaichi.core.value_checks import checked_lengths, require
from geomtaichi.losses.distances import without_padding
from geomtaichi.ops import knn
from geomtaichi.ops.neighbors import first_within


class KNN(NamedTuple):
    """`dists` and `idx` (N, P1, K), and the neighbours themselves, `knn` (N, P1, K, D), if asked for."""

    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def check_pair(p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> None:
    check_shape("p1", p1, "N", "P1", "D", batched=False)
    check_shape("p2", p2, "N", "P2", "D", batched=False)
    if p1.shape[0] != p2.shape[0]:
        raise ValueError(f"pts1 and pts2 must have the same batch dimension. Got {len(p1)} and {len(p2)}.")
    if p1.shape[2] != p2.shape[2]:
        raise ValueError(
            f"pts1 and pts2 must have the same point dimension. Got {p1.shape[2]} and {p2.shape[2]}."
        )
    for name, lengths in (("lengths1", lengths1), ("lengths2", lengths2)):
        if lengths is not None:
            check_shape(name, lengths, p1.shape[0], batched=False)


def zero_missing(dists: Tensor, idx: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Neighbours (N, P, K) with distance 0 and index -1 where there is none, or the query is not `real`.

    A NaN stays, and so does a distance that overflowed: neither may pass for a perfect match.
    """
    missing = (idx < 0) & dists.isinf()
    if real is not None:
        missing = missing | ~real[..., None]
        idx = idx.masked_fill(missing, -1)
    return dists.masked_fill(missing, 0), idx


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> KNN:
    """The K nearest points of `p2` (N, P2, D) to each of `p1` (N, P1, D), nearest first.

    Distances are squared for `norm=2` and Manhattan for `norm=1`. Padding is distance 0 and index 0.
    `version` and `return_sorted` have no effect.
    """
    check_pair(p1, p2, lengths1, lengths2)
    if norm not in (1, 2):
        raise ValueError(f"Support for 1 or 2 norm. Got {norm!r}.")
    p1, real = without_padding("lengths1", lengths1, p1)
    found = knn(p1, p2, K, lengths=lengths2, norm=norm, squared=norm == 2)
    dists, idx = zero_missing(found.distance, found.index, real)
    idx = idx.clamp(min=0)
    return KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Rows `idx` (N, L, K) of `x` (N, M, U), as (N, L, K, U). Slots k >= lengths[n] are zero."""
    check_shape("x", x, "N", "M", "U", batched=False)
    check_shape("idx", idx, "N", "L", "K", batched=False)
    if x.shape[0] != idx.shape[0]:
        raise ValueError(f"x and idx must have same batch dimension. Got {len(x)} and {len(idx)}.")
    size = x.shape[1]
    if lengths is None:
        lengths = torch.full(x.shape[:1], size, device=x.device)
    check_shape("lengths", lengths, x.shape[0], batched=False)
    used = leading_rows(checked_lengths("lengths", lengths, x), idx.shape[2])[:, None]
    idx = torch.where(used, as_long("idx", idx, x.device), -1)
    idx = require(idx, (idx >= -1) & (idx < size), "idx must lie in [-1, M - 1], for x of shape (N, M, U)")
    return take_corners(x, idx, shared=True)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> KNN:
    """The first K points of `p2` (N, P2, D), in index order, closer than `radius` to each of `p1` (N, P1, D).

    Distances are squared. Padding is distance 0, index -1 and a zero neighbour. The last flag has no effect.
    """
    check_pair(p1, p2, lengths1, lengths2)
    p1, real = without_padding("lengths1", lengths1, p1)
    found = first_within(p1, p2, K, radius, lengths=lengths2)
    dists, idx = zero_missing(found.distance, found.index, real)
    return KNN(dists, idx, take_corners(p2, idx, shared=True) if return_nn else None)
