"""The winding number. It has no derivative yet, and its Function is there to say so."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.autograd.derivatives import SavesArguments
from geomtaichi.autograd.operator import Operator
from geomtaichi.autograd.searches import constant, search_with
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.search.signs import Inside

find_inside = search_with("find_inside", Inside)


def _like_each(batch: Any, tensors: Sequence[Any]) -> list[Tensor]:
    return [empty(tensor, *tensor.shape) for tensor in tensors if tensor is not None]


def _raise(*_: Any) -> None:
    raise NotImplementedError(
        "winding_number has no derivative; detach its arguments, or use signed_distance for a smooth inside"
    )


# An operator, so that it raises when a derivative is computed, and not when a compiler prepares for one.
_refuse = constant("winding_derivative", _like_each, _raise)


class WindingNumber(SavesArguments):
    @staticmethod
    def forward(options: tuple[()], numbers: Tensor, points: Tensor, verts: Tensor) -> tuple[Tensor, ...]:
        return _copy(options, numbers, points, verts)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        if cotangent is None:
            return None, None, None, None
        return None, None, *_refuse((), *ctx.saved_tensors[1:], cotangent)[:2]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        return _refuse((), ctx.saved_tensors[0], *tangents)[:1]

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(WindingNumber, info.batch_size, dims, *args)


def _fill(backend: Any, batch: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
    results[0].copy_(inputs[0])


_copy = Operator(
    "winding_forward",
    lambda batch, tensors: _like_each(batch, tensors[:1]),
    _fill,
    partial(apply, WindingNumber),
)


@graph_leaf
def depending_on(numbers: Tensor, points: Tensor, verts: Tensor) -> Tensor:
    """`numbers` (..., P, 1), tied to the points and vertices so that a derivative in them raises."""
    return apply(WindingNumber, (), numbers, points, verts)[0]
