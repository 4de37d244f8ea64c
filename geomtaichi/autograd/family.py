"""A family's three kernels and its torch formula, joined up for a Function to call."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from geomtaichi.autograd.batching import apply
from geomtaichi.autograd.derivatives import Derivative, Formula, Rule, adjoint_of, tangent_of
from geomtaichi.autograd.operator import Operator
from geomtaichi_kernels.evaluate import repeatable
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, leading


class _Adjoint(Operator):
    """Its `fill` is also told the batch: an axis along which all inputs are expanded still adds to a sum."""

    def run(self, tensors: Sequence[Any], options: Sequence[Any]) -> list[Tensor]:
        wrt, *rest = options
        return super().run(tensors, (wrt, leading(tensors[0].ndim - 2, *tensors), *rest))


class Family:
    """Its inputs are a search's hits, if it has a search, and then two sets of coordinates.

    `kernels` has `forward`, `adjoint` and `tangent`. `outputs(options, first input)` gives the
    results' shapes after the batch axes, and `columns(hits)` how many columns of the hits are indices.
    """

    def __init__(
        self,
        name: str,
        kernels: ModuleType,
        formula: Formula,
        outputs: Callable[..., list[tuple[int, ...]]],
        columns: Callable[[Tensor], int] | None = None,
    ) -> None:
        self.kernels, self.formula, self.outputs, self.columns = kernels, formula, outputs, columns
        self.first = 0 if columns is None else 1
        self.forward = Operator(
            f"{name}_forward", self._like_outputs, partial(_unless_empty, kernels.forward)
        )
        self.tangent = Operator(
            f"{name}_tangent", self._like_outputs, partial(_unless_empty, kernels.tangent)
        )
        self.adjoint = _Adjoint(f"{name}_adjoint", self._like_input, self._fill_gradient)

    def gradient(
        self, options: tuple[int, ...], wrt: int, inputs: Sequence[Any], cotangents: Sequence[Any]
    ) -> Tensor:
        """The gradient in the first (`wrt` 0) or the second set of coordinates."""
        formula = partial(adjoint_of, partial(self.formula, options), len(inputs), [self.first + wrt])
        rule = Rule(partial(self.adjoint, (wrt, *options)), formula)
        return apply(Derivative, rule, *inputs, *cotangents)[0]

    def backward(self, ctx: Any, cotangents: Sequence[Any]) -> tuple[Tensor | None, ...]:
        inputs, given = ctx.saved_tensors, any(cotangent is not None for cotangent in cotangents)
        gradients = (
            self.gradient(ctx.settings, wrt, inputs, cotangents) if needed and given else None
            for wrt, needed in enumerate(ctx.needs_input_grad[-2:])
        )
        return None, *[None] * self.first, *gradients

    def jvp(self, ctx: Any, tangents: Sequence[Any]) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        formula = partial(
            tangent_of, partial(self.formula, ctx.settings), len(inputs), [self.first, self.first + 1]
        )
        return apply(Derivative, Rule(partial(self.tangent, ctx.settings), formula), *inputs, *tangents[-2:])

    def _like_outputs(self, options: Sequence[int], *tensors: Any) -> list[Tensor]:
        like = tensors[self.first]
        batch = leading(like.ndim - 2, *tensors)
        return [empty(like, *batch, *shape) for shape in self.outputs(options, tensors[0])]

    def _like_input(self, options: Sequence[int], *tensors: Any) -> list[Tensor]:
        like = tensors[self.first + options[0]]
        return [empty(like, *like.shape)]

    def _fill_gradient(
        self, backend: Backend, inputs: list[Any], results: list[Tensor], wrt: int, batch: Any, *options: int
    ) -> None:
        def run(inputs: list[Any], gradient: Tensor) -> None:
            self.kernels.adjoint(backend, batch, inputs, gradient, wrt, *options)

        (gradient,) = results
        if any(
            tensor is not None and tensor.numel() == 0 for tensor in (*inputs[self.first + 2 :], gradient)
        ):
            gradient.zero_()
        elif repeatable.wanted(backend, gradient):
            scattered = self.columns(inputs[0]) if self.columns and wrt else 0
            repeatable.adjoint(run, batch, inputs, gradient, scattered)
        else:
            run(inputs, gradient)


def _unless_empty(
    fill: Callable[..., None], backend: Backend, inputs: Any, results: list[Tensor], *options: int
) -> None:
    if results[0].numel():
        fill(backend, inputs, results, *options)
