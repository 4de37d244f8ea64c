"""Nearest neighbours."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.neighbors import (
    find_both_ways,
    find_euclidean,
    find_manhattan,
    find_within,
    neighbor_distance,
)
from geomtaichi.core.checks import as_floats, check_choice, check_count, check_shape
from geomtaichi.ops.alignment import align, align_kept, as_limit, optional_long


class Neighbors(NamedTuple):
    """From `knn`, nearest first. A missing neighbour has distance inf and index -1.

    Attributes:
        distance: (..., P, k).
        index: (..., P, k) int64, rows of `points`.
    """

    distance: Tensor
    index: Tensor  # type: ignore[assignment]


class NeighborHits(NamedTuple):
    """A finished search, and its arguments in the form that the Functions take."""

    hits: Tensor
    found: Tensor
    queries: Tensor
    points: Tensor
    norm: int

    def neighbors(self, squared: bool) -> Neighbors:
        distance = neighbor_distance(
            self.hits, self.queries, self.points, squared=bool(squared), norm=self.norm
        )
        return Neighbors(distance, self.found)

    def nearest(self, squared: bool) -> Tensor:
        return self.neighbors(squared).distance.squeeze(-1)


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
    return find_neighbors(queries, points, k, lengths, radius, norm).neighbors(squared)


def first_within(
    queries: Tensor, points: Tensor, k: int, radius: float, *, lengths: Tensor | None = None
) -> Neighbors:
    """The `k` lowest indices strictly within `radius`, with squared distances."""
    return find_neighbors(queries, points, k, lengths, radius, find=find_within).neighbors(True)


def nearest_both_ways(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, norm: int
) -> list[NeighborHits]:
    """From x to y, and from y to x. Without lengths, that is faster than two searches."""
    if x_lengths is not None or y_lengths is not None:
        return [
            find_neighbors(a, b, lengths=n, norm=norm) for a, b, n in ((x, y, y_lengths), (y, x, x_lengths))
        ]
    check_cloud(x)
    x, y = as_floats(x=x, y=y)
    x, y = align(x=x, y=y)
    found = find_both_ways(x, y, norm=norm)
    return [NeighborHits(found[0], found[1], x, y, norm), NeighborHits(found[2], found[3], y, x, norm)]


def check_cloud(points: Tensor) -> None:
    check_shape("points", points, "N", "D")
    if points.shape[-1] == 0:
        raise ValueError(f"points must have at least one coordinate, got shape {tuple(points.shape)}")


def find_neighbors(
    queries: Tensor,
    points: Tensor,
    k: int = 1,
    lengths: Tensor | None = None,
    radius: float | None = None,
    norm: int = 2,
    kept: Sequence[Tensor] = (),
    find: Callable[..., tuple[Tensor, Tensor]] | None = None,
) -> NeighborHits:
    check_cloud(points)
    check_shape("queries", queries, "P", points.shape[-1])
    check_choice("norm", norm, 1, 2)
    k, find = check_count("k", k, 1), find or (find_manhattan if norm == 1 else find_euclidean)
    queries, points = as_floats(queries=queries, points=points)
    queries, points, lengths = align(
        queries=queries, points=points, lengths=optional_long("lengths", lengths, points)
    )
    limits = None if radius is None else as_limit("radius", radius, queries)
    hits, index = find(queries, points, k=k, limits=limits, lengths=lengths, kept=align_kept(kept, points))
    return NeighborHits(hits, index, queries, points, int(norm))


def nearest_apart(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `points` (N, 3), the distance and row of the nearest with another label, or inf and -1.

    Two labels differ in some bit, so it takes two searches for each bit.
    """
    names, labels = labels.unique(return_inverse=True)
    least, nearest = torch.full_like(points[:, 0], torch.inf), torch.full_like(labels, -1)
    for bit in range(max(len(names) - 1, 0).bit_length()):
        sides = [(labels >> bit & 1 == side).nonzero()[:, 0] for side in (0, 1)]
        for ours, theirs in sides, sides[::-1]:
            distance, index = (found[:, 0] for found in knn(points[ours], points[theirs]))
            nearest[ours] = theirs[index].where(distance < least[ours], nearest[ours])
            least[ours] = distance.minimum(least[ours])
    return least, nearest
