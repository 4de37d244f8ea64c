"""knn: each query against the points that a search picked for it."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NAN,
    V3,
    across,
    add,
    choose,
    dot,
    flat,
    inline,
    lane,
    lane_numbers,
    largest,
    let,
    magnitude,
    maximum,
    minimum,
    order_key,
    power_of_two,
    power_to,
    put,
    read3,
    root,
    some,
    spread,
    vector,
    where,
    write3,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, optional, slots_of, span
from geomtaichi_kernels.evaluate.offset import Pair, add_gradient, measure
from geomtaichi_kernels.evaluate.rows import (
    LEAST_PART,
    LONG_SUM,
    MOST_PARTS,
    MOST_SUMS,
    Share,
    launch_adjoint,
    launch_by_row,
    matters,
    sum_tasks,
)
from geomtaichi_kernels.geometry.hits import BROKEN
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.runtime.annotations import DoubleRows, Doubles3, Int, Ints2, Ints3, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, slot_table, tasks
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

LANES = 8
SUMMED_ROWS = 4096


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
        k = hits.shape[2]
        source, target = hit_slot * hits.shape[1] * k, item * hits.shape[1] * k
        for row in range(begin, end):
            for place in range(row * k, (row + 1) * k):
                hit = flat(hits, source + place)
                value = where(hit == BROKEN, NAN, INF)
                if hit >= 0:
                    pair = Pair(three, manhattan, queries, query_slot, row, points, point_slot, hit)
                    measure(pair, squared)
                    value = pair.value
                put(flat(distance, target + place), value)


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
    parts: Int,
    block: Int,
    of_queries: Int,
    squared: Int,
):
    for task in range(sum_tasks(wide, gradient, hits.shape[1], repeats, parts, block)):
        share = Share(wide, task, gradient, sums, hits.shape[1], repeats, parts, block, of_queries)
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
                            add_gradient(pair, share, target, where(of_queries != 0, weight, -weight))
                        elif hit == BROKEN:
                            for axis in range(queries.shape[2]):
                                share.add(target, axis, NAN)
        share.finish()


@inline
def _term(pulled: V3, place: Any) -> Any:
    return vector([ti.cast(x, ti.f64) for x in (*(lane(x, place) for x in pulled), 0)])


@inline
def _pulls(manhattan: bool, offset: V3, found: Any, weights: Any, count: Any, squared: Any) -> V3:
    """Each lane's weight times the derivative of its distance in the query."""
    if manhattan:
        size = let(magnitude(offset.x) + magnitude(offset.y) + magnitude(offset.z))
        derivative = V3(*(where(x > 0.0, 1.0, 0.0) - where(x < 0.0, 1.0, 0.0) for x in offset))
        derivative = derivative * where(squared != 0, 2.0 * size, 1.0)
    else:
        scaled = offset * power_of_two(power_to(0, largest(offset)))  # Squares may be out of range.
        derivative = choose(squared != 0, offset * 2.0, scaled * inverse(root(dot(scaled, scaled))))
    used = (found >= 0) & (lane_numbers(LANES) < count) & (order_key(magnitude(weights)) != 0)
    return choose(used, derivative * weights, V3(0.0, 0.0, 0.0))


@ti.kernel
def neighbors_adjoints(
    manhattan: Static,
    hits: Ints3,
    queries: Reals3,
    points: Reals3,
    weights: Reals3,
    to_queries: Reals3,
    to_points: Reals3,
    sums: DoubleRows,
    slots: Ints2,
    block: Int,
    squared: Int,
):
    """Both gradients in one pass. Each task adds into `sums` of its own, which are then added in order.

    A row's pairs are measured before any is added, so that their cache misses overlap.
    """
    for task in range(count_tasks(hits, block)):
        item, begin, end = span(task, hits.shape[1], block)
        hit_slot, query_slot, point_slot, weight_slot = slots_of(slots, item, 4)
        own, k = task * points.shape[1], hits.shape[2]
        for i in range(own, own + points.shape[1]):
            sums[i] = spread(ti.f64(0.0), 4)
        for row in range(begin, end):
            total, query = V3(0.0, 0.0, 0.0), read3(queries, query_slot, row)
            first_hit, first_weight = (
                (hit_slot * hits.shape[1] + row) * k,
                (weight_slot * hits.shape[1] + row) * k,
            )
            for group in range((k + LANES - 1) // LANES):
                count, found, given = minimum(k - group * LANES, LANES), spread(0, LANES), spread(0.0, LANES)
                near = V3(*[spread(0.0, LANES)] * 3)
                for i in ti.static(range(LANES)):
                    rank = minimum(group * LANES + i, k - 1)
                    found[i], given[i] = flat(hits, first_hit + rank), flat(weights, first_weight + rank)
                    point = read3(points, point_slot, maximum(found[i], 0))
                    near.x[i], near.y[i], near.z[i] = point.x, point.y, point.z
                pulled = _pulls(
                    manhattan, V3(*[spread(x, LANES) for x in query]) - near, found, given, count, squared
                )
                total.set(total + V3(*[across(add, x) for x in pulled]))
                for i in range(count):
                    place = own + maximum(found[i], 0)
                    sums[place] = sums[place] - _term(pulled, i)
                if some((found == BROKEN) & (given != 0.0)):
                    total.set(V3(NAN, NAN, NAN))
            if to_queries.shape[0] > 0:
                write3(to_queries, item, row, total)
    for task in range(count_tasks(to_points, SUMMED_ROWS)):
        item, begin, end = span(task, to_points.shape[1], SUMMED_ROWS)
        parts = sums.shape[0] // (to_points.shape[0] * to_points.shape[1])
        for row in range(begin, end):
            summed = spread(ti.f64(0.0), 4)
            for part in range(item * parts, (item + 1) * parts):
                summed += sums[part * to_points.shape[1] + row]
            write3(to_points, item, row, V3(float(summed[0]), float(summed[1]), float(summed[2])))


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
                        total += pair.derivative(axis) * move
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


def adjoints(
    backend: Backend, batch: Any, inputs: list[Tensor], gradients: list[Any], squared: bool, norm: int
) -> bool:
    """Fill the gradients that are not None in one pass, and say so, if the pairs far outnumber the points.

    The number of parts follows from the sizes alone, so the sums do not depend on the number of threads.
    """
    (rows, k), (count, axes) = inputs[0].shape[-2:], inputs[2].shape[-2:]
    parts = min(rows * k // (4 * max(count, LEAST_PART)), MOST_PARTS)
    whole = all(gradient is None or gradient.shape[:-2] == batch for gradient in gradients)
    if not (
        backend.variant.wide
        and whole
        and gradients[1] is not None
        and axes == 3
        and parts > 1
        and 0 < prod(batch) * parts * count <= MOST_SUMS
        and k <= LONG_SUM
    ):
        return False
    block = -(-rows // parts)
    sums = empty(inputs[2], tasks(prod(batch), rows, block), count, 4, dtype=torch.float64)
    values = *inputs, *gradients, sums, slot_table(batch, *inputs), block, squared
    launch(backend, neighbors_adjoints, inputs[2].dtype, (norm == 1,), *values)
    return True


def tangent(
    backend: Backend, batch: Any, inputs: list[Tensor], outputs: Any, squared: bool, norm: int
) -> None:
    """Inputs hits, queries, points and the tangents of the last two."""
    launch_by_row(backend, neighbors_tangent, _statics(inputs, norm), batch, inputs, outputs, squared)


def _statics(inputs: list[Tensor], norm: int) -> tuple[bool, bool]:
    return inputs[1].shape[-1] == 3, norm == 1
