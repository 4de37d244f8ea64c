"""point_distance: row i of x against row i of y."""

from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import where
from geomtaichi_kernels.dsl.tasks import count_tasks, optional, slots_of, span
from geomtaichi_kernels.evaluate.offset import Pair, add_gradient, measure
from geomtaichi_kernels.evaluate.rows import Share, launch_adjoint, launch_by_row, matters, sum_tasks
from geomtaichi_kernels.runtime.annotations import Doubles3, Int, Ints2, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti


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
    sums: Doubles3,
    slots: Ints2,
    repeats: Int,
    parts: Int,
    block: Int,
    by_row: Int,
    of_y: Int,
    squared: Int,
):
    for task in range(sum_tasks(wide, gradient, x.shape[1], repeats, parts, block)):
        share = Share(wide, task, gradient, sums, x.shape[1], repeats, parts, block, by_row)
        for item in range(share.first_item, share.first_item + share.items):
            x_slot, y_slot, weight_slot = slots_of(slots, item, 3)
            for row in range(share.begin, share.end):
                weight = weights[weight_slot, row]
                if matters(weight):
                    pair = Pair(three, False, x, x_slot, row, y, y_slot, row)
                    measure(pair, squared)
                    add_gradient(pair, share, row, where(of_y != 0, -weight, weight))
        share.finish()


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
                total += pair.derivative(axis) * (
                    optional(dx, dx_slot, row, axis, 0.0) - optional(dy, dy_slot, row, axis, 0.0)
                )
            change[item, row] = total


def forward(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor], squared: bool) -> None:
    """Inputs x, y; output distance."""
    launch_by_row(backend, paired_forward, (inputs[0].shape[-1] == 3,), batch, inputs, outputs, squared)


def adjoint(
    backend: Backend, batch: Any, inputs: list[Tensor], gradient: Tensor, wrt: int, squared: bool
) -> None:
    """Inputs x, y and the distance's cotangent."""
    statics = gradient.shape[-1] == 3, backend.variant.wide
    launch_adjoint(backend, paired_adjoint, statics, batch, inputs, gradient, True, 1, wrt, squared)


def tangent(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor], squared: bool) -> None:
    """Inputs x, y and their tangents."""
    launch_by_row(backend, paired_tangent, (inputs[0].shape[-1] == 3,), batch, inputs, outputs, squared)
