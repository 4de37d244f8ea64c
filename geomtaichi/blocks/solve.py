"""The solution of (J^T J + diagonal) x = right, as a Function whose adjoint and tangent are solves too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.blocks.sparse import Layout, Sparse, launching, pushing_forward, slots
from geomtaichi_kernels.runtime.batch import leading
from geomtaichi_kernels.sparse import solve as kernels
from geomtaichi_kernels.sparse import state
from geomtaichi_kernels.sparse.solve import Levels, Limits


class Method(NamedTuple):
    """How to solve."""

    levels: Levels
    limits: Limits
    checked: bool = True  # Raise unless the solve converged, which makes the host wait for it.
    iterations: list[int] | None = None  # Each checked solve appends how many it took.


@dataclass(frozen=True)  # torch.func would look inside a tuple, and wrap the tensors of the levels.
class Settings:
    layouts: tuple[Layout, Layout]  # of J's general and isotropic rows
    terms: list[tuple[int, ...]]  # as the kernel takes them
    method: Method


def _unpacked(settings: Settings, tensors: Sequence[Tensor]) -> list[Sparse]:
    return [Sparse(settings.layouts[0], *tensors[:3]), Sparse(settings.layouts[1], *tensors[3:6])]


def _check(counts: Tensor, method: Method) -> None:
    items = counts.tolist()
    if method.iterations is not None:
        method.iterations.append(max(item[state.ITERATIONS] for item in items))
    for place, item in enumerate(items):
        status, system = item[state.STATUS], f"the linear system of batch item {place}"
        if status == state.NOT_FINITE:
            raise torch.linalg.LinAlgError(f"{system} is not finite: look for NaN or inf in the costs")
        if status == state.SINGULAR:
            raise torch.linalg.LinAlgError(
                f"{system} is singular: the costs leave some movement free. Add damping or a regulariser"
            )
        if status != state.CONVERGED:
            raise torch.linalg.LinAlgError(
                f"{system} did not converge to {method.limits.tolerance:g} in {method.limits.iterations} "
                "iterations, and may be singular. Add damping, or raise the solver's max_iterations"
            )


class Solve(torch.autograd.Function):
    """The rows, columns and values of both matrices, then `diagonal` (..., N, 6) and `right` (..., N, 3)."""

    @staticmethod
    def forward(settings: Settings, *tensors: Tensor) -> tuple[Tensor]:
        right, method = tensors[-1], settings.method
        batch = leading(right.ndim - 2, *tensors)
        terms = settings.layouts[0].patterns.get(
            "terms",
            (settings.terms, right.device),
            lambda: torch.tensor(settings.terms, dtype=torch.int32, device=right.device),
        )
        with launching(right.device) as active:
            general, isotropic = (matrix.packed(active, batch) for matrix in _unpacked(settings, tensors))
            diagonal, right = (slots(tensor, batch, shared=False) for tensor in tensors[6:])
            x, counts = kernels.solve(
                active, general, isotropic, terms, method.levels, diagonal, right, method.limits
            )
        if method.checked:
            _check(counts, method)
        return (x if len(batch) == 1 else x.unflatten(0, batch),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor]) -> None:
        ctx.settings = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:-1], *output)
        ctx.save_for_forward(*inputs[1:-1], *output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        *system, x = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * 9
        if cotangent is not None:
            (adjoint,) = apply(Solve, ctx.settings, *system, cotangent)
            for place, matrix in zip((3, 6), _unpacked(ctx.settings, system)):
                if ctx.needs_input_grad[place]:
                    gradients[place] = -matrix.outer(matrix.times(adjoint), x) - matrix.outer(
                        matrix.times(x), adjoint
                    )
            if ctx.needs_input_grad[7]:
                off = adjoint * x.roll(-1, -1) + adjoint.roll(-1, -1) * x
                gradients[7] = -torch.cat([adjoint * x, off], -1)
            gradients[8] = adjoint
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with pushing_forward(ctx) as (*system, x):
            right = torch.zeros_like(x) if tangents[8] is None else tangents[8]
            if tangents[7] is not None:
                on, off = tangents[7][..., :3], tangents[7][..., 3:]
                right = right - on * x - off * x.roll(-1, -1) - (off * x).roll(1, -1)
            for d_values, matrix in zip(tangents[3:7:3], _unpacked(ctx.settings, system)):
                if d_values is not None:
                    change = matrix.with_values(d_values)
                    right = right - change.times(matrix.times(x), True) - matrix.times(change.times(x), True)
            return apply(Solve, ctx.settings, *system, right)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(Solve, info.batch_size, dims, *args)
