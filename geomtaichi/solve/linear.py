"""The solution of (J^T J + diagonal) x = right, as a Function whose adjoint and tangent are solves too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.core.vectors import divide
from geomtaichi.solve.direct import factorized
from geomtaichi.solve.sparse import Layout, Linked, Sparse, launching, pushing_forward, slots
from geomtaichi_kernels.runtime.batch import leading
from geomtaichi_kernels.sparse import solve as kernels
from geomtaichi_kernels.sparse import state
from geomtaichi_kernels.sparse.solve import Levels, Limits


class Method(NamedTuple):
    """How to solve."""

    levels: Levels | None  # For conjugate gradients; without them, the matrix is factorised.
    limits: Limits
    checked: bool = True  # Raise unless the solve converged, which makes the host wait for it.
    iterations: list[int] | None = None  # Each checked solve appends how many it took.


@dataclass(frozen=True)  # torch.func would look inside a tuple, and wrap the tensors of the levels.
class Settings:
    layouts: tuple[Layout, Layout]  # of J's general and isotropic rows
    links: int  # of the general rows
    terms: list[tuple[int, ...]]  # as the kernel takes them
    method: Method


FAULTS = {
    state.NOT_FINITE: "is not finite: look for NaN or inf in the costs",
    state.SINGULAR: "is singular: the costs leave some movement free. Add damping or a regulariser",
    state.EXHAUSTED: "did not converge to {0.tolerance:g} in {0.iterations} iterations, and may be singular. "
    "Add damping, or raise the solver's max_iterations",
}


def _unpacked(settings: Settings, tensors: Sequence[Tensor]) -> list[Linked]:
    general, isotropic = settings.layouts
    return [Linked(Sparse(general, *tensors[:3]), settings.links), Linked(Sparse(isotropic, *tensors[3:6]))]


def check(statuses: Sequence[int], limits: Limits) -> None:
    """Raise for the first batch item that has failed."""
    for place, status in enumerate(statuses):
        if status != state.CONVERGED:
            fault = FAULTS[status].format(limits)
            raise torch.linalg.LinAlgError(f"the linear system of batch item {place} {fault}")


def _along(coupling: Tensor, x: Tensor) -> Tensor:
    return coupling @ x.reshape(*x.shape[:-2], -1, 1)


@torch.no_grad()
def _jacobi_step(matrices: Sequence[Linked], diagonal: Tensor, right: Tensor, x: Tensor) -> Tensor:
    """Where a whole region is held stiffly, an adjoint's entries are so small that the rounding of conjugate
    gradients swamps them, and a gradient multiplies them by the stiffness. One step on the true residual
    restores them, and leaves the rest as it is."""
    residual, own = right - _block_times(diagonal, x), diagonal[..., :3]
    for matrix in matrices:
        residual, own = residual - matrix.times(matrix.times(x), True), own + matrix.squares()
    return divide(residual, own)


def _block_times(blocks: Tensor, x: Tensor) -> Tensor:
    on, off = blocks[..., :3], blocks[..., 3:]
    return on * x + off * x.roll(-1, -1) + (off * x).roll(1, -1)


class Solve(torch.autograd.Function):
    """The rows, columns and values of both matrices, `diagonal` (..., N, 6), a `coupling` Z (..., n, 3 N) in
    float64 whose Z^T Z is taken off the matrix, and `right` (..., N, 3)."""

    @staticmethod
    def forward(settings: Settings, *tensors: Tensor) -> tuple[Tensor]:
        method, device = settings.method, tensors[-1].device
        batch = leading(tensors[-1].ndim - 2, *tensors)
        matrices = [matrix.whole for matrix in _unpacked(settings, tensors)]
        with launching(device) as active:
            diagonal, coupling, right = (slots(tensor, batch, shared=False) for tensor in tensors[6:])
            if method.levels is None:
                x, counts = factorized(matrices, settings.links, batch, diagonal, right)
            else:
                terms = settings.layouts[0].patterns.get(
                    "terms",
                    (settings.terms, device),
                    lambda: torch.tensor(settings.terms, dtype=torch.int32, device=device),
                )
                general, isotropic = (matrix.packed(active, batch) for matrix in matrices)
                x, counts = kernels.solve(
                    active, general, isotropic, terms, method.levels, diagonal, right, method.limits,
                    settings.links, coupling if coupling.shape[1] else None,
                )  # fmt: skip
        if method.checked:
            statuses, iterations = counts.T.tolist()
            if method.iterations is not None:
                method.iterations.append(max(iterations))
            check(statuses, method.limits)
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
        gradients: list[Tensor | None] = [None] * 10
        if cotangent is not None:
            (adjoint,) = apply(Solve, ctx.settings, *system, cotangent)
            matrices = _unpacked(ctx.settings, system)
            if x.dtype == torch.float32:
                adjoint = adjoint + _jacobi_step(matrices, system[6], cotangent, adjoint)
            for place, matrix in zip((3, 6), matrices):
                if ctx.needs_input_grad[place]:
                    gradients[place] = -matrix.outer(matrix.times(adjoint), x) - matrix.outer(
                        matrix.times(x), adjoint
                    )
            if ctx.needs_input_grad[7]:
                off = adjoint * x.roll(-1, -1) + adjoint.roll(-1, -1) * x
                gradients[7] = -torch.cat([adjoint * x, off], -1)
            if ctx.needs_input_grad[8]:
                flat = [y.reshape(*y.shape[:-2], 1, -1) for y in (x, adjoint)]
                gradients[8] = _along(system[7], x) * flat[1] + _along(system[7], adjoint) * flat[0]
            gradients[9] = adjoint
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with pushing_forward(ctx) as (*system, x):
            right = torch.zeros_like(x) if tangents[9] is None else tangents[9]
            if tangents[8] is not None and system[7].shape[-2]:
                change = _along(system[7], x).mT @ tangents[8] + _along(tangents[8], x).mT @ system[7]
                right = right + change.reshape(*change.shape[:-2], -1, 3)
            if tangents[7] is not None:
                right = right - _block_times(tangents[7], x)
            for d_values, matrix in zip(tangents[3:7:3], _unpacked(ctx.settings, system)):
                if d_values is not None:
                    right = right - matrix.tangent(d_values, matrix.times(x), True)
                    right = right - matrix.times(matrix.tangent(d_values, x), True)
            return apply(Solve, ctx.settings, *system, right)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(Solve, info.batch_size, dims, *args)
