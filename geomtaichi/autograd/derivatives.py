"""Derivatives that are Functions themselves, so that they too can be mapped and differentiated.

First derivatives run the hand-written kernels. From the second order on, torch differentiates the
family's short formula.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule

Formula = Callable[..., tuple[Tensor, ...]]


class Rule(NamedTuple):
    """Two ways to one result: the one that runs, and the one that torch can differentiate."""

    run: Formula
    formula: Formula


class SavesArguments(torch.autograd.Function):
    """Keeps the arguments for `backward` and `jvp`, which get None for what is absent."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])


class Derivative(SavesArguments):
    """An adjoint, a tangent, or any derivative of one."""

    @staticmethod
    def forward(rule: Rule, *tensors: Any) -> tuple[Tensor, ...]:
        return rule.run(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        inputs = ctx.saved_tensors
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        formula = partial(adjoint_of, ctx.settings.formula, len(inputs), wanted)
        gradients = dict(zip(wanted, apply(Derivative, Rule(formula, formula), *inputs, *cotangents)))
        return None, *map(gradients.get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        # Exactly one `apply`: any torch op on its result would make jacfwd(jacfwd) a silent zero.
        inputs = ctx.saved_tensors
        formula = partial(tangent_of, ctx.settings.formula, len(inputs), range(len(inputs)))
        return apply(Derivative, Rule(formula, formula), *inputs, *tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(Derivative, info.batch_size, dims, *args)


def _vjp(formula: Formula, inputs: Sequence[Any], places: Sequence[int]) -> Any:
    def restricted(*chosen: Tensor) -> tuple[Tensor, ...]:
        changed = dict(zip(places, chosen))
        return formula(*(changed.get(i, tensor) for i, tensor in enumerate(inputs)))

    return torch.func.vjp(restricted, *(inputs[i] for i in places))


def adjoint_of(formula: Formula, count: int, places: Sequence[int], *args: Any) -> tuple[Tensor, ...]:
    """Gradients in the inputs at `places`. `args` are `count` inputs, then the cotangents."""
    outputs, pull = _vjp(formula, args[:count], places)
    return pull(tuple(torch.zeros_like(y) if c is None else c for y, c in zip(outputs, args[count:])))


def tangent_of(formula: Formula, count: int, places: Sequence[int], *args: Any) -> tuple[Tensor, ...]:
    """Output tangents. `args` are `count` inputs, then the tangents of those at `places`.

    This is a vjp of a vjp, because forward-mode levels cannot nest.
    """
    given = {place: tangent for place, tangent in zip(places, args[count:]) if tangent is not None}
    outputs, pull = _vjp(formula, args[:count], list(given))
    push = torch.func.vjp(pull, tuple(map(torch.zeros_like, outputs)))[1]
    return push(tuple(given.values()))[0]
