"""A family's three kernels and its torch formula, joined up in a Function."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.autograd.derivatives import Derivative, Formula, Rule, SavesArguments, adjoint_of, tangent_of
from geomtaichi.autograd.operator import Operator
from geomtaichi_kernels.evaluate import repeatable
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty


class Family:
    """Its inputs are a search's hits, if it has a search, and then any number of sets of coordinates.

    Call it with a tuple of options and the inputs.

    Args:
        kernels: a module with `forward`, `adjoint` and `tangent`, which take those options last. It may
            have `adjoints` too, which fills all gradients at once where it can, and says whether it has.
        formula: `formula(*inputs, *options)` in plain torch, for second and higher derivatives.
        outputs: `outputs(inputs, *options)` gives the results' shapes after the batch axes.
        columns: for each set of coordinates, the columns of the hits that index it, or None if it has a
            row for each row of the results.
    """

    def __init__(
        self,
        name: str,
        kernels: ModuleType,
        formula: Formula,
        outputs: Callable[..., list[tuple[int, ...]]],
        columns: Sequence[slice | None],
    ) -> None:
        self.kernels, self.formula, self.outputs, self.columns = kernels, formula, outputs, columns
        self.together = getattr(kernels, "adjoints", None)
        self.first = int(any(columns))
        self.count = self.first + len(columns)
        forward, tangent = (partial(_unless_empty, fill) for fill in (kernels.forward, kernels.tangent))
        self.forward = Operator(f"{name}_forward", self._like_outputs, forward, self)
        self.tangent = Operator(f"{name}_tangent", self._like_outputs, tangent, self.push)
        self.adjoint = Operator(f"{name}_adjoint", self._like_inputs, self._fill_gradients, self.pull)
        methods = {
            "forward": lambda options, *inputs: self.forward(options, *inputs),
            "backward": lambda ctx, *cotangents: self.backward(ctx, cotangents),
            "jvp": lambda ctx, *tangents: self.jvp(ctx, tangents),
            "vmap": lambda info, dims, *args: vmap_rule(self.function, info.batch_size, dims, *args),
        }
        self.function: Any = type(
            name.title(), (SavesArguments,), {k: staticmethod(f) for k, f in methods.items()}
        )

    def __call__(self, options: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        return apply(self.function, options, *inputs)

    def pull(self, options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        """Gradients from inputs and cotangents. The first option has a bit for each gradient wanted."""
        formula = partial(adjoint_of, self._formula(options[1:]), self.count, self._places(options[0]))
        return apply(Derivative, Rule(partial(self.adjoint, options), formula), *tensors)

    def push(self, options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        """The results' tangents, from the inputs and the tangents of the coordinates."""
        formula = partial(tangent_of, self._formula(options), self.count, range(self.first, self.count))
        return apply(Derivative, Rule(partial(self.tangent, options), formula), *tensors)

    def backward(self, ctx: Any, cotangents: Sequence[Any]) -> tuple[Tensor | None, ...]:
        wanted = sum(needed << wrt for wrt, needed in enumerate(ctx.needs_input_grad[1 + self.first :]))
        gradients = {}
        if wanted and any(cotangent is not None for cotangent in cotangents):
            pulled = self.pull((wanted, *ctx.settings), *ctx.saved_tensors, *cotangents)
            gradients = dict(zip(self._places(wanted), pulled))
        return None, *map(gradients.get, range(self.count))

    def jvp(self, ctx: Any, tangents: Sequence[Any]) -> tuple[Tensor, ...]:
        return self.push(ctx.settings, *ctx.saved_tensors, *tangents[1 + self.first :])

    def _formula(self, options: Sequence[Any]) -> Formula:
        return lambda *inputs: self.formula(*inputs, *options)

    def _places(self, wanted: int) -> list[int]:
        return [self.first + wrt for wrt in range(len(self.columns)) if wanted >> wrt & 1]

    def _like_outputs(self, batch: tuple[int, ...], tensors: Sequence[Any], *options: Any) -> list[Tensor]:
        return [empty(tensors[self.first], *batch, *shape) for shape in self.outputs(tensors, *options)]

    def _like_inputs(
        self, batch: tuple[int, ...], tensors: Sequence[Any], wanted: int, *_: Any
    ) -> list[Tensor]:
        return [empty(tensors[place], *tensors[place].shape) for place in self._places(wanted)]

    def _fill_gradients(
        self,
        backend: Backend,
        batch: Any,
        inputs: list[Any],
        results: list[Tensor],
        wanted: int,
        *options: Any,
    ) -> None:
        def run(wrt: int, inputs: list[Any], gradient: Tensor) -> None:
            self.kernels.adjoint(backend, batch, inputs, gradient, wrt, *options)

        gradients = dict(zip(self._places(wanted), results))
        if self.together:
            listed = [gradients.get(place) for place in range(self.first, self.count)]
            if self.together(backend, batch, inputs, listed, *options):
                return
        for place, gradient in gradients.items():
            wrt = place - self.first
            if any(
                tensor is not None and tensor.numel() == 0 for tensor in (*inputs[self.count :], gradient)
            ):
                gradient.zero_()
            elif repeatable.wanted(backend):
                repeatable.adjoint(partial(run, wrt), batch, inputs, gradient, place, self.columns[wrt])
            else:
                run(wrt, inputs, gradient)


def _unless_empty(
    fill: Callable[..., None], backend: Backend, batch: Any, inputs: Any, results: list[Tensor], *options: Any
) -> None:
    if results[0].numel():
        fill(backend, batch, inputs, results, *options)
