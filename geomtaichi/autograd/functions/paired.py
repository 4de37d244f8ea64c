"""The distance between row i of x and row i of y."""

from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import length
from geomtaichi_kernels.evaluate import paired as kernels


def formula(x: Tensor, y: Tensor, squared: bool) -> tuple[Tensor, ...]:
    offset = x - y
    offset = offset.where(offset.isfinite().all(-1, keepdim=True), 0)
    return ((offset * offset).sum(-1) if squared else length(offset),)


FAMILY = Family("paired", kernels, formula, lambda inputs, _: [inputs[0].shape[-2:-1]], [None, None])


@graph_leaf
def paired_distance(x: Tensor, y: Tensor, *, squared: bool) -> Tensor:
    """x, y (..., P, D) give (..., P)."""
    return FAMILY((squared,), x, y)[0]
