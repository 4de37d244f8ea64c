"""A ray against a face: the distance, the point and its barycentric weights."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.autograd.derivatives import Recording
from geomtaichi.autograd.family import Family
from geomtaichi.autograd.searches import search_with
from geomtaichi.mesh.rows import take_corners
from geomtaichi.mesh.vectors import cross, divide, unit
from geomtaichi.tracing import graph_leaf
from geomtaichi_kernels.evaluate import rays as kernels
from geomtaichi_kernels.hits import FIRST_SHIFT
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


class RayFaceHit(Recording):
    @staticmethod
    def forward(options: tuple[()], *tensors: Tensor) -> tuple[Tensor, ...]:
        return FAMILY.forward(options, *tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return FAMILY.backward(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return FAMILY.jvp(ctx, tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(RayFaceHit, info.batch_size, dims, *args)


def _outputs(hits: Tensor) -> list[tuple[int, ...]]:
    count = hits.shape[-2]
    return [(count,), (count, 3), (count, 3)]


FAMILY = Family("rays", RayFaceHit, kernels, formula, _outputs, [None, None, slice(3)])


@graph_leaf
def ray_values(hits: Tensor, origins: Tensor, directions: Tensor, verts: Tensor) -> tuple[Tensor, ...]:
    """Hits (..., P, 4), origins and directions (..., P, 3) and verts (..., V, 3) give the distance
    (..., P), the point and its barycentric weights (..., P, 3)."""
    return apply(RayFaceHit, (), hits, origins, directions, verts)
