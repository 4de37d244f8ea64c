"""Nearest neighbours."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from geomtaichi.autograd.entry import call
from geomtaichi.checks import as_floats, check_choice, check_count, check_shape
from geomtaichi.ops.alignment import align, align_kept, optional_long
from geomtaichi_kernels.search.probes import EUCLIDEAN, MANHATTAN, WITHIN


class Neighbors(NamedTuple):
    """Nearest first. A missing neighbour has distance inf and index -1."""

    distance: Tensor  # (..., P, k)
    index: Tensor  # type: ignore[assignment]  # (..., P, k) int64


def knn(
    queries: Tensor,
    points: Tensor,
    k: int = 1,
    *,
    lengths: Tensor | None = None,
    radius: float | None = None,
    norm: int = 2,
    squared: bool = False,
) -> Neighbors:
    """The `k` nearest of `points` (..., N, D) to each of `queries` (..., P, D).

    Args:
        lengths: (...) integers. Only that many leading points of each cloud are searched.
        radius: leave out points further than this. It is never squared.
        norm: 2 for Euclidean distance, 1 for Manhattan.
        squared: return the squares of the distances.

    Among equal distances the lowest index comes first. Up to three dimensions the search is on a
    tree; above that it is brute force.
    """
    return find_neighbors(queries, points, k, lengths, radius, metric_of(norm), squared)


def first_within(
    queries: Tensor, points: Tensor, k: int, radius: float, *, lengths: Tensor | None = None
) -> Neighbors:
    """The `k` lowest indices strictly within `radius`, with squared distances."""
    return find_neighbors(queries, points, k, lengths, radius, WITHIN, True)


def metric_of(norm: int) -> int:
    check_choice("norm", norm, 1, 2)
    return MANHATTAN if norm == 1 else EUCLIDEAN


def check_cloud(points: Tensor) -> None:
    check_shape("points", points, "N", "D")
    if points.shape[-1] == 0:
        raise ValueError(f"points must have at least one coordinate, got shape {tuple(points.shape)}")


def find_neighbors(
    queries: Tensor,
    points: Tensor,
    k: int,
    lengths: Tensor | None,
    radius: float | None,
    metric: int,
    squared: bool,
    kept: Sequence[Tensor] = (),
) -> Neighbors:
    check_cloud(points)
    check_shape("queries", queries, "P", points.shape[-1])
    options = metric, check_count("k", k, 1), _checked_radius(radius), 0
    queries, points = as_floats(queries=queries, points=points)
    queries, points, lengths = align(
        queries=queries, points=points, lengths=optional_long("lengths", lengths, points)
    )
    hits, index = call("find", options, queries, points, None, lengths, *align_kept(kept, points))
    (distance,) = call("neighbors", (int(squared), 1 if metric == MANHATTAN else 2), hits, queries, points)
    return Neighbors(distance, index)


def _checked_radius(radius: float | None) -> float:
    if radius is None:
        return math.inf
    if not isinstance(radius, (float, int, Real)) and not (isinstance(radius, Tensor) and radius.ndim == 0):
        raise TypeError(f"radius must be a number or None, got {type(radius).__name__}")
    if not radius >= 0:
        raise ValueError(f"radius must be at least 0, got {radius}")
    return float(radius)
