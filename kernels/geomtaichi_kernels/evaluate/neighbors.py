"""knn: each query against the points that a search picked for it."""

from typing import Any

import taichi as ti
from torch import Tensor

from geomtaichi_kernels.evaluate.offset import Pair, add_slopes, measure
from geomtaichi_kernels.evaluate.rows import Share, launch_adjoint, launch_by_row, matters, sum_tasks
from geomtaichi_kernels.hits import BROKEN
from geomtaichi_kernels.lanes import INF, NAN, where
from geomtaichi_kernels.runtime.annotations import Doubles3, Int, Ints2, Ints3, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import count_tasks, optional, slots_of, span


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
    sums: Doubles3,
    slots: Ints2,
    repeats: Int,
    block: Int,
    of_queries: Int,
    squared: Int,
):
    for task in range(sum_tasks(wide, gradient, hits.shape[1], repeats, block)):
        share = Share(wide, task, gradient, sums, hits.shape[1], repeats, block, of_queries)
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
        share.finish()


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
                        move = optional(d_queries, dq_slot, row, axis, 0.0) - optional(
                            d_points, dp_slot, hit, axis, 0.0
                        )
                        total += pair.slope(axis) * move
                change[item, row, rank] = total


def forward(
    backend: Backend, batch: Any, inputs: list[Tensor], outputs: Any, squared: bool, norm: int
) -> None:
    """Inputs hits, queries, points; output distance."""
    launch_by_row(backend, neighbors_forward, _statics(inputs, norm), batch, inputs, outputs, squared)


def adjoint(
    backend: Backend, batch: Any, inputs: list[Tensor], gradient: Tensor, wrt: int, squared: bool, norm: int
) -> None:
    """Inputs hits, queries, points and the distance's cotangent."""
    statics, terms = (*_statics(inputs, norm), backend.variant.wide), 1 if wrt else inputs[0].shape[-1]
    launch_adjoint(backend, neighbors_adjoint, statics, batch, inputs, gradient, wrt == 0, terms, squared)


def tangent(
    backend: Backend, batch: Any, inputs: list[Tensor], outputs: Any, squared: bool, norm: int
) -> None:
    """Inputs hits, queries, points and the tangents of the last two."""
    launch_by_row(backend, neighbors_tangent, _statics(inputs, norm), batch, inputs, outputs, squared)


def _statics(inputs: list[Tensor], norm: int) -> tuple[bool, bool]:
    return inputs[1].shape[-1] == 3, norm == 1
