"""A ray against a face: the distance, the point and its barycentric weights."""

import torch
from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.autograd.searches import search_with
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import cross, divide, unit
from geomtaichi_kernels.evaluate import rays as kernels
from geomtaichi_kernels.geometry.hits import FIRST_SHIFT
from geomtaichi_kernels.search.rays import AnyFace, FirstFace

find_first_face = search_with("find_first_face", FirstFace)
find_any_face = search_with("find_any_face", AnyFace)


def formula(hits: Tensor, origins: Tensor, directions: Tensor, verts: Tensor) -> tuple[Tensor, ...]:
    """Meets the face's plane again, by Cramer's rule, in units of the face's size."""
    found = hits[..., :1] >= 0
    a, b, c = take_corners(verts, hits[..., :3].long(), shared=True).unbind(-2)
    size = (b - a).detach().abs().amax(-1, keepdim=True)
    base, side, offset = (divide(x - a, size) for x in (b, c, origins.where(found, 0)))
    along = unit(directions.where(found, 0))
    normal, sweep = cross(base, side), cross(along, offset)
    slant = (normal * along).sum(-1, keepdim=True)
    distance, second, third = (
        divide((x * y).sum(-1, keepdim=True), slant)
        for x, y in ((-normal, offset), (side, sweep), (-base, sweep))
    )
    place = (torch.arange(3, device=hits.device) - (hits[..., 3:] >> FIRST_SHIFT & 3)) % 3
    weights = torch.where(place == 0, 1 - second - third, torch.where(place == 1, second, third))
    return (distance * size)[..., 0], a + (b - a) * second + (c - a) * third, weights


def _outputs(inputs: list[Tensor]) -> list[tuple[int, ...]]:
    count = inputs[0].shape[-2]
    return [(count,), (count, 3), (count, 3)]


FAMILY = Family("rays", kernels, formula, _outputs, [None, None, slice(3)])


@graph_leaf
def ray_values(hits: Tensor, origins: Tensor, directions: Tensor, verts: Tensor) -> tuple[Tensor, ...]:
    """Hits (..., P, 4), origins and directions (..., P, 3) and verts (..., V, 3) give the distance
    (..., P), the point and its barycentric weights (..., P, 3)."""
    return FAMILY((), hits, origins, directions, verts)
