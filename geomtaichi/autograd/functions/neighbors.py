"""Each query against its k nearest points."""

from einops import rearrange
from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.autograd.searches import constant, search_with
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import length
from geomtaichi_kernels.evaluate import neighbors as kernels
from geomtaichi_kernels.search.neighbors import Euclidean, Manhattan, Within
from geomtaichi_kernels.search.probe import Inputs

find_euclidean = search_with("find_euclidean", Euclidean)
find_manhattan = search_with("find_manhattan", Manhattan)
find_within = search_with("find_within", Within)

_find_both_ways = constant(
    "find_both_ways",
    lambda batch, xy, _: [t for pair in (xy, xy[::-1]) for t in Euclidean.allocate(Inputs(*pair), batch, 1)],
    lambda backend, _, xy, results, norm: (Manhattan if norm == 1 else Euclidean).run_both_ways(
        backend, xy[0], xy[1], results
    ),
)


@graph_leaf
def find_both_ways(x: Tensor, y: Tensor, *, norm: int) -> tuple[Tensor, ...]:
    """The hits and the index of each x's nearest y, and then of each y's nearest x."""
    return _find_both_ways((norm,), x, y)


def formula(hits: Tensor, queries: Tensor, points: Tensor, squared: bool, norm: int) -> tuple[Tensor, ...]:
    offset = rearrange(queries, "... p d -> ... p 1 d") - take_corners(points, hits.long(), shared=True)
    offset = offset.where(hits[..., None] >= 0, 0)
    if norm == 1:
        return (offset.abs().sum(-1) ** (2 if squared else 1),)
    return ((offset * offset).sum(-1) if squared else length(offset),)


FAMILY = Family("neighbors", kernels, formula, lambda inputs, *_: [inputs[0].shape[-2:]], [None, slice(None)])


@graph_leaf
def neighbor_distance(hits: Tensor, queries: Tensor, points: Tensor, *, squared: bool, norm: int) -> Tensor:
    """Hits (..., P, K), queries (..., P, D) and points (..., N, D) give (..., P, K)."""
    return FAMILY((squared, norm), hits, queries, points)[0]
