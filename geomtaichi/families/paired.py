"""The distance between row i of x and row i of y."""

from typing import Any

from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.autograd.derivatives import Recording
from geomtaichi.autograd.family import Family
from geomtaichi.mesh.vectors import length
from geomtaichi.tracing import graph_leaf
from geomtaichi_kernels.evaluate import paired as kernels


def formula(x: Tensor, y: Tensor, squared: bool) -> tuple[Tensor, ...]:
    offset = x - y
    offset = offset.where(offset.isfinite().all(-1, keepdim=True), 0)
    return ((offset * offset).sum(-1) if squared else length(offset),)


class PointDistance(Recording):
    @staticmethod
    def forward(options: tuple[bool], x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return FAMILY.forward(options, x, y)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return FAMILY.backward(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return FAMILY.jvp(ctx, tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(PointDistance, info.batch_size, dims, *args)


FAMILY = Family("paired", PointDistance, kernels, formula, lambda x, _: [x.shape[-2:-1]], [None, None])


@graph_leaf
def paired_distance(x: Tensor, y: Tensor, *, squared: bool) -> Tensor:
    """x, y (..., P, D) give (..., P)."""
    return apply(PointDistance, (squared,), x, y)[0]
