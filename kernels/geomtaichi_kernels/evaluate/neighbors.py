"""knn: each query against the points that a search picked for it."""

import taichi as ti
from torch import Tensor

from geomtaichi_kernels.evaluate.offset import Pair, add_slopes, measure
from geomtaichi_kernels.evaluate.rows import Share, matters, optional, row_plan, sum_plan, sum_tasks
from geomtaichi_kernels.hits import BROKEN
from geomtaichi_kernels.lanes import INF, NAN, where
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Ints3, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import count_tasks, slots_of, span
from geomtaichi_kernels.runtime.launch import launch


@ti.kernel
def neighbors_forward(
    three: Static,
    manhattan: Static,
    hits: Ints3,
    queries: Reals3,
    points: Reals3,
    distance: Reals3,
    slots: Ints2,
    block: Int,
    squared: Int,
):
    for task in range(count_tasks(distance, block)):
        item, begin, end = span(task, distance.shape[1], block)
        hit_slot, query_slot, point_slot = slots_of(slots, item, 3)
        for row in range(begin, end):
            for rank in range(hits.shape[2]):
                hit = hits[hit_slot, row, rank]
                value = where(hit == BROKEN, NAN, INF)
                if hit >= 0:
                    pair = Pair(three, manhattan, queries, query_slot, row, points, point_slot, hit)
                    measure(pair, squared)
                    value = pair.value
                distance[item, row, rank] = value


@ti.kernel
def neighbors_adjoint(
    three: Static,
    manhattan: Static,
    wide: Static,
    hits: Ints3,
    queries: Reals3,
    points: Reals3,
    weights: Reals3,
    gradient: Reals3,
    slots: Ints2,
    repeats: Int,
    block: Int,
    of_queries: Int,
    squared: Int,
):
    for task in range(sum_tasks(wide, gradient, hits.shape[1], repeats, block)):
        share = Share(wide, task, gradient, hits.shape[1], repeats, block, of_queries)
        for item in range(share.first_item, share.first_item + share.items):
            hit_slot, query_slot, point_slot, weight_slot = slots_of(slots, item, 4)
            for row in range(share.begin, share.end):
                for rank in range(hits.shape[2]):
                    hit, weight = hits[hit_slot, row, rank], weights[weight_slot, row, rank]
                    target = where(of_queries != 0, row, hit)
                    if matters(weight) and share.owns(target):
                        if hit >= 0:
                            pair = Pair(three, manhattan, queries, query_slot, row, points, point_slot, hit)
                            measure(pair, squared)
                            add_slopes(pair, share, target, where(of_queries != 0, weight, -weight))
                        elif hit == BROKEN:
                            for axis in range(queries.shape[2]):
                                share.add(target, axis, NAN)


@ti.kernel
def neighbors_tangent(
    three: Static,
    manhattan: Static,
    hits: Ints3,
    queries: Reals3,
    points: Reals3,
    d_queries: Reals3,
    d_points: Reals3,
    change: Reals3,
    slots: Ints2,
    block: Int,
    squared: Int,
):
    for task in range(count_tasks(change, block)):
        item, begin, end = span(task, change.shape[1], block)
        hit_slot, query_slot, point_slot, dq_slot, dp_slot = slots_of(slots, item, 5)
        for row in range(begin, end):
            for rank in range(hits.shape[2]):
                hit = hits[hit_slot, row, rank]
                total = where(hit == BROKEN, NAN, 0.0)
                if hit >= 0:
                    pair = Pair(three, manhattan, queries, query_slot, row, points, point_slot, hit)
                    measure(pair, squared)
                    for axis in range(pair.size):
                        move = optional(d_queries, dq_slot, row, axis) - optional(
                            d_points, dp_slot, hit, axis
                        )
                        total += pair.slope(axis) * move
                change[item, row, rank] = total


def forward(backend: Backend, inputs: list[Tensor], outputs: list[Tensor], squared: int, norm: int) -> None:
    """Inputs hits, queries, points; output distance."""
    _by_row(backend, neighbors_forward, inputs, outputs[0], squared, norm)


def adjoint(
    backend: Backend,
    batch: tuple[int, ...],
    inputs: list[Tensor],
    gradient: Tensor,
    wrt: int,
    squared: int,
    norm: int,
) -> None:
    """Inputs hits, queries, points and the distance's cotangent."""
    plan = sum_plan(backend, batch, gradient, wrt == 0, *inputs)
    statics = gradient.shape[-1] == 3, norm == 1, backend.variant.wide
    launch(backend, neighbors_adjoint, gradient.dtype, statics, *inputs, gradient, *plan, squared)


def tangent(backend: Backend, inputs: list[Tensor], outputs: list[Tensor], squared: int, norm: int) -> None:
    """Inputs hits, queries, points and the tangents of the last two."""
    _by_row(backend, neighbors_tangent, inputs, outputs[0], squared, norm)


def _by_row(
    backend: Backend, kernel: object, inputs: list[Tensor], output: Tensor, squared: int, norm: int
) -> None:
    plan = row_plan(backend, output.shape[:-2], output.shape[-2], *inputs)
    launch(
        backend, kernel, output.dtype, (inputs[1].shape[-1] == 3, norm == 1), *inputs, output, *plan, squared
    )
