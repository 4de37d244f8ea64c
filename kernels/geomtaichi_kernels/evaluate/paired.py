"""point_distance: row i of x against row i of y."""

import taichi as ti
from torch import Tensor

from geomtaichi_kernels.evaluate.offset import Pair, add_slopes, measure
from geomtaichi_kernels.evaluate.rows import Share, matters, optional, row_plan, sum_plan, sum_tasks
from geomtaichi_kernels.lanes import where
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import count_tasks, slots_of, span
from geomtaichi_kernels.runtime.launch import launch


@ti.kernel
def paired_forward(
    three: Static, x: Reals3, y: Reals3, distance: Reals2, slots: Ints2, block: Int, squared: Int
):
    for task in range(count_tasks(distance, block)):
        item, begin, end = span(task, distance.shape[1], block)
        x_slot, y_slot = slots_of(slots, item, 2)
        for row in range(begin, end):
            pair = Pair(three, False, x, x_slot, row, y, y_slot, row)
            measure(pair, squared)
            distance[item, row] = pair.value


@ti.kernel
def paired_adjoint(
    three: Static,
    wide: Static,
    x: Reals3,
    y: Reals3,
    weights: Reals2,
    gradient: Reals3,
    slots: Ints2,
    repeats: Int,
    block: Int,
    by_row: Int,
    of_y: Int,
    squared: Int,
):
    for task in range(sum_tasks(wide, gradient, x.shape[1], repeats, block)):
        share = Share(wide, task, gradient, x.shape[1], repeats, block, by_row)
        for item in range(share.first_item, share.first_item + share.items):
            x_slot, y_slot, weight_slot = slots_of(slots, item, 3)
            for row in range(share.begin, share.end):
                weight = weights[weight_slot, row]
                if matters(weight):
                    pair = Pair(three, False, x, x_slot, row, y, y_slot, row)
                    measure(pair, squared)
                    add_slopes(pair, share, row, where(of_y != 0, -weight, weight))


@ti.kernel
def paired_tangent(
    three: Static,
    x: Reals3,
    y: Reals3,
    dx: Reals3,
    dy: Reals3,
    change: Reals2,
    slots: Ints2,
    block: Int,
    squared: Int,
):
    for task in range(count_tasks(change, block)):
        item, begin, end = span(task, change.shape[1], block)
        x_slot, y_slot, dx_slot, dy_slot = slots_of(slots, item, 4)
        for row in range(begin, end):
            pair = Pair(three, False, x, x_slot, row, y, y_slot, row)
            measure(pair, squared)
            total = 0.0
            for axis in range(pair.size):
                total += pair.slope(axis) * (
                    optional(dx, dx_slot, row, axis) - optional(dy, dy_slot, row, axis)
                )
            change[item, row] = total


def forward(backend: Backend, inputs: list[Tensor], outputs: list[Tensor], squared: int) -> None:
    """Inputs x, y; output distance."""
    x, (distance,) = inputs[0], outputs
    plan = row_plan(backend, distance.shape[:-1], distance.shape[-1], *inputs)
    launch(backend, paired_forward, x.dtype, (x.shape[-1] == 3,), *inputs, distance, *plan, squared)


def adjoint(
    backend: Backend, batch: tuple[int, ...], inputs: list[Tensor], gradient: Tensor, wrt: int, squared: int
) -> None:
    """Inputs x, y and the distance's cotangent."""
    x = inputs[0]
    plan = sum_plan(backend, batch, gradient, True, *inputs)
    statics = x.shape[-1] == 3, backend.variant.wide
    launch(backend, paired_adjoint, x.dtype, statics, *inputs, gradient, *plan, wrt, squared)


def tangent(backend: Backend, inputs: list[Tensor], outputs: list[Tensor], squared: int) -> None:
    """Inputs x, y and their tangents."""
    x, (change,) = inputs[0], outputs
    plan = row_plan(backend, change.shape[:-1], change.shape[-1], *inputs)
    launch(backend, paired_tangent, x.dtype, (x.shape[-1] == 3,), *inputs, change, *plan, squared)
