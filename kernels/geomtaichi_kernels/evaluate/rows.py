"""How the rows of an evaluation are divided among tasks.

A gradient is a sum over rows. On the CPU each task owns a range of the gradient and adds the rows that touch
it, in order, so there are no atomics. Every owner reads all rows, so owners are few. More tasks come from
cutting the rows into parts, each with sums of its own, which are then added in order. The parts follow from
the sizes alone, so the bits are the same for any number of threads. On a GPU each row
has a thread, which adds atomically. Sums that may be long are taken in float64.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    Bundle,
    at,
    cells,
    flat,
    inline,
    let,
    magnitude,
    minimum,
    put,
    real,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, span, worker
from geomtaichi_kernels.runtime.annotations import Doubles3, Int, Reals3, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.runtime.replay import clear

LEAST = 512  # Fewer rows are not worth a thread.
SMALL = 1 << 12  # Elements of hits, or coordinates, that are not worth waking other threads.
LONG_SUM = 1 << 13  # This many equal terms leave a float32 sum about 1e-4 off.
LEAST_PART, MOST_PARTS, MOST_SUMS, MOST_OWNERS = 2048, 64, 1 << 24, 3


def launch_by_row(
    backend: Backend,
    kernel: Any,
    statics: Any,
    batch: Any,
    inputs: list[Any],
    outputs: list[Any],
    *options: Any,
) -> None:
    """Run a forward or tangent `kernel(*statics, *inputs, *outputs, slots, block, *options)`."""
    plan = slot_table(batch, *inputs), grain(backend, prod(batch), inputs[0].shape[-2], LEAST)
    launch(
        backend,
        kernel,
        outputs[0].dtype,
        statics,
        *inputs,
        *outputs,
        *plan,
        *options,
        serial=_small(batch, inputs),
    )


def launch_adjoint(
    backend: Backend, kernel: Any, statics: Any, batch: Any, inputs: list[Any], gradient: Tensor,
    by_row: bool, terms: int, *options: Any,
) -> None:  # fmt: skip
    """Run `kernel(*statics, *inputs, gradient, sums, slots, repeats, parts, block, by_row, *options)`.

    A row adds at most `terms` times to one row of the gradient; with `by_row`, to its own alone.
    `repeats` consecutive items add to each slot of the gradient.
    """
    slots, wide = slot_table(batch, *inputs, gradient), backend.variant.wide
    outputs, (size, axes) = prod(gradient.shape[:-2]), gradient.shape[-2:]
    repeats = prod(batch) // outputs
    if slots is not None and repeats > 1 and outputs > 1:
        slots = slots[slots[:, -1].argsort(stable=True)]
    rows, sums = inputs[0].shape[-2], None
    parts, block = 1, grain(backend, outputs, size, LEAST // 4)
    if wide and not by_row:
        parts = _parts(outputs, repeats * rows, size, axes)
        owners = min(-(-backend.threads // max(outputs * parts, 1)), MOST_OWNERS)
        block = max(-(-size // owners), LEAST // 4)
    if parts > 1:
        sums = empty(gradient, outputs * parts, size, axes, dtype=torch.float64)
    elif gradient.dtype == torch.float32 and repeats * terms * (by_row or rows) > LONG_SUM:
        shape = (backend.threads, block, axes) if wide else gradient.shape
        sums = empty(gradient, *shape, dtype=torch.float64)
    if sums is None or not wide:
        clear(backend, gradient if sums is None else sums)
    values = *inputs, gradient, sums, slots, repeats, parts, block, by_row, *options
    launch(backend, kernel, gradient.dtype, statics, *values, serial=_small(batch, inputs))
    if sums is not None and parts > 1:
        launch(backend, add_parts, gradient.dtype, (), sums, gradient, serial=sums.numel() <= 16 * SMALL)
    elif sums is not None and not wide:
        gradient.copy_(sums)


def _parts(outputs: int, rows: int, size: int, axes: int) -> int:
    """So many that the parts' sums together are no larger than the rows. A large batch has tasks enough."""
    parts = min(rows // max(size, LEAST_PART), MOST_PARTS)
    worth = rows > LONG_SUM and outputs < MOST_PARTS and outputs * parts * size * axes <= MOST_SUMS
    return max(parts, 1) if worth else 1


@ti.kernel
def add_parts(sums: Doubles3, gradient: Reals3):
    for task in range(count_tasks(gradient, LEAST)):
        slot, begin, end = span(task, gradient.shape[1], LEAST)
        parts, size = sums.shape[0] // gradient.shape[0], gradient.shape[1] * gradient.shape[2]
        for i in range(begin * gradient.shape[2], end * gradient.shape[2]):
            total = ti.f64(0.0)
            for part in range(slot * parts, (slot + 1) * parts):
                total += flat(sums, part * size + i)
            put(flat(gradient, slot * size + i), float(total))


def _small(batch: tuple[int, ...], inputs: list[Any]) -> bool:
    return prod(batch) * inputs[0].shape[-2] * inputs[0].shape[-1] <= SMALL


@inline
def sum_tasks(wide: bool, gradient: Any, rows: Any, repeats: Any, parts: Any, block: Any) -> Any:
    return gradient.shape[0] * parts * ((gradient.shape[1] - 1) // block + 1 if wide else repeats * rows)


@inline
class Share(Bundle):
    """A task's batch items and rows, and the rows `low` to `high` of the gradient that it adds to.

    Call `finish` last. If there are `sums`, they stand for the whole gradient on a GPU. On the CPU they stand
    for each part's gradient, or if there is one part, for the task's range.
    """

    def __init__(
        self,
        wide: bool,
        task: Any,
        gradient: Any,
        sums: Any,
        rows: Any,
        repeats: Any,
        parts: Any,
        block: Any,
        by_row: Any,
    ):
        self.wide, self.gradient, self.sums, self.precise = wide, gradient, sums, let(sums.shape[0] > 0)
        if wide:
            number, self.low, self.high = span(task, gradient.shape[1], block)
            self.slot, self.whole, length = (
                let(number // parts),
                let(parts == 1),
                let((rows - 1) // parts + 1),
            )
            self.first_item, self.items, first = (
                let(self.slot * repeats),
                repeats,
                let(number % parts * length),
            )
            self.begin = where(by_row != 0, self.low, first)
            self.end = where(by_row != 0, self.high, minimum(first + length, rows))
            self.sums_slot, self.origin = (
                where(self.whole, worker(wide, task), number),
                where(self.whole, self.low, 0),
            )
            self._clear()
        else:
            self.first_item, self.begin, self.end = span(task, rows, 1)
            self.slot = self.sums_slot = let(self.first_item // repeats)
            self.origin, self.low, self.high, self.items = 0, 0, gradient.shape[1], 1

    @ti.func
    def _clear(self):
        first = (self.sums_slot * self.sums.shape[1] + self.low - self.origin) * self.sums.shape[2]
        for i in range(where(self.precise, (self.high - self.low) * self.sums.shape[2], 0)):
            put(flat(self.sums, first + i), ti.f64(0.0))

    @ti.func
    def finish(self):
        if ti.static(self.wide):
            axes = self.sums.shape[2]
            source, target = (
                self.sums_slot * self.sums.shape[1],
                self.slot * self.gradient.shape[1] + self.low,
            )
            for i in range(where(self.precise & self.whole, (self.high - self.low) * axes, 0)):
                put(flat(self.gradient, target * axes + i), float(flat(self.sums, source * axes + i)))

    @inline
    def owns(self, row: Any) -> Any:
        return (row >= self.low) & (row < self.high)

    @inline
    def _accumulate(self, places: list[Any], values: Any, dtype: Any) -> None:
        values = [ti.cast(value, dtype) for value in values]
        if self.wide:
            for place, total in zip(places, [let(place + value) for place, value in zip(places, values)]):
                put(place, total)
        else:
            for place, value in zip(places, values):
                let(ti.atomic_add(place, value))

    @ti.func
    def add(self, row: Int, axis: Int, value: Value):
        if self.precise:
            self._accumulate([at(self.sums, self.sums_slot, row - self.origin, axis)], [value], ti.f64)
        else:
            self._accumulate([at(self.gradient, self.slot, row, axis)], [value], float)

    @ti.func
    def add3(self, row: Int, value: Static):
        if self.precise:
            self._accumulate(cells(self.sums, self.sums_slot, row - self.origin, 3), value, ti.f64)
        else:
            self._accumulate(cells(self.gradient, self.slot, row, 3), value, float)


@inline
def matters(weight: Any) -> Any:
    """Whether a cotangent is not zero; read from the bits, so that NaN counts. Skipping the rest makes
    the one-hot rows of a Jacobian cheap, and keeps a NaN that the loss masks out of the gradient."""
    return ti.bit_cast(magnitude(weight), real().bits) != 0
