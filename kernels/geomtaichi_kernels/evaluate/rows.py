"""How the rows of an evaluation are dealt out to tasks.

A gradient is a sum over rows. On the CPU each task owns a range of the gradient and adds the rows
that touch it, in order: no atomics, and the same bits for any number of threads. On a GPU each row
has a thread, which adds atomically.
"""

import ctypes
from math import prod
from typing import Any

import taichi as ti
from torch import Tensor

from geomtaichi_kernels.lanes import V3, Bundle, at, cells, inline, let, magnitude, put, real, where
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import grain, slot_table, span

LEAST = 512  # Fewer rows are not worth a thread.


def row_plan(backend: Backend, batch: tuple[int, ...], rows: int, *inputs: Tensor | None) -> tuple[Any, int]:
    """The `slots` and `block` arguments of a forward or tangent kernel."""
    return slot_table(batch, *inputs), grain(backend, prod(batch), rows, LEAST)


def sum_plan(
    backend: Backend, batch: tuple[int, ...], gradient: Tensor, by_row: bool, *inputs: Tensor | None
) -> tuple[Any, int, int, int]:
    """The `slots`, `repeats`, `block` and `by_row` arguments of an adjoint kernel. Zeroes the gradient.

    `by_row` says that row i adds to row i of the gradient alone. `repeats` consecutive items add to
    each slot of the gradient.
    """
    slots = slot_table(batch, *inputs, gradient)
    outputs, size = prod(gradient.shape[:-2]), gradient.shape[-2]
    repeats = prod(batch) // outputs
    if slots is not None and repeats > 1 and outputs > 1:
        slots = slots[slots[:, -1].argsort(stable=True)]
    if gradient.is_cuda or gradient.nbytes > 1 << 23:
        gradient.zero_()
    else:  # torch would wake its own threads, which then spin against ours.
        ctypes.memset(gradient.data_ptr(), 0, gradient.nbytes)
    # Every owner of a scattered gradient reads all rows, so more owners than threads would be waste.
    return slots, repeats, grain(backend, outputs * (1 if by_row else 2), size, LEAST // 4), by_row


@inline
def sum_tasks(wide: bool, gradient: Any, rows: Any, repeats: Any, block: Any) -> Any:
    return gradient.shape[0] * ((gradient.shape[1] - 1) // block + 1 if wide else repeats * rows)


@inline
class Share(Bundle):
    """A task's batch items and rows, and the rows `low` to `high` of the gradient that it adds to."""

    def __init__(
        self, wide: bool, task: Any, gradient: Any, rows: Any, repeats: Any, block: Any, by_row: Any
    ):
        self.wide, self.gradient = wide, gradient
        if wide:
            self.slot, self.low, self.high = span(task, gradient.shape[1], block)
            self.first_item, self.items = let(self.slot * repeats), repeats
            self.begin, self.end = where(by_row != 0, self.low, 0), where(by_row != 0, self.high, rows)
        else:
            self.first_item, self.begin, self.end = span(task, rows, 1)
            self.slot, self.items = let(self.first_item // repeats), 1
            self.low, self.high = 0, gradient.shape[1]

    @inline
    def owns(self, row: Any) -> Any:
        return (row >= self.low) & (row < self.high)

    @inline
    def add(self, row: Any, axis: Any, value: Any) -> None:
        if self.wide:
            put(at(self.gradient, self.slot, row, axis), at(self.gradient, self.slot, row, axis) + value)
        else:
            let(ti.atomic_add(at(self.gradient, self.slot, row, axis), value))

    @inline
    def add3(self, row: Any, value: V3) -> None:
        places = cells(self.gradient, self.slot, row, 3)
        if self.wide:
            for place, total in zip(places, V3(*places) + value):
                put(place, total)
        else:
            for place, x in zip(places, value):
                let(ti.atomic_add(place, x))


@inline
def matters(weight: Any) -> Any:
    """Whether a cotangent is not zero; read from the bits, so that NaN counts. Skipping the rest makes
    the one-hot rows of a Jacobian cheap, and keeps a NaN that the loss masks out of the gradient."""
    return ti.bit_cast(magnitude(weight), real().bits) != 0


@ti.func
def optional(array: Static, slot: Int, row: Int, axis: Int):
    """An element of a tangent or cotangent, which is zero if the array was left out."""
    value = 0.0
    if array.shape[0] > 0:
        value = array[slot, row, axis]
    return value
