"""Neighbours on a GPU by trying every point: above three dimensions, and where a build would cost more.

The points are cut into parts, and a thread finds one query's best in one part. All threads of a warp read the
same points at once, so a load serves them all. A last loop merges each query's parts.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    Bundle,
    at,
    exponent,
    flat,
    inline,
    lane_numbers,
    let,
    maximum,
    minimum,
    power_of_two,
    power_to,
    real,
    spread,
    vector,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, optional, slots_of, span
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.annotations import (
    DoubleRows,
    Int,
    Ints1,
    Ints2,
    Ints3,
    Longs1,
    Reals1,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import NARROW, Backend
from geomtaichi_kernels.runtime.batch import empty, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.search.brute import check_lengths
from geomtaichi_kernels.search.candidates import (
    Candidates,
    candidate_rows,
    conclude,
    keeping,
    offer,
    write_neighbors,
)
from geomtaichi_kernels.search.probe import Inputs
from geomtaichi_kernels.tree.layout import query_scale

MOST_POINTS, MOST_PAIRS = 1 << 13, 1 << 30
LANES = NARROW.lanes32
# The coordinates in a part; the candidates that one thread merges; and threads enough to fill a GPU.
PART, MOST_MERGED, ENOUGH = 1024, 1024, 1 << 20


def suits(backend: Backend, inputs: Inputs, hits: Tensor) -> bool:
    points = inputs.targets.shape[-2]
    return not backend.variant.wide and points <= MOST_POINTS and points * prod(hits.shape[:-1]) <= MOST_PAIRS


@inline
class Cloud(Bundle):
    """One batch item's `count` points and its queries, as offsets into their arrays."""

    def __init__(self, queries: Any, points: Any, lengths: Any, slots: Any, item: Any) -> None:
        query_slot, point_slot, length_slot, self.limit_slot = slots_of(slots, item, 4)
        self.queries, self.points, self.size = queries, points, let(points.shape[2])
        self.first_query, self.first = let(query_slot * queries.shape[1]), let(point_slot * points.shape[1])
        self.count = let(_length(lengths, length_slot, points.shape[1]))


@ti.func
def _length(lengths: Static, slot: Int, count: Int):
    if lengths.shape[0] > 0:
        count = ti.i32(lengths[slot])
    return count


@ti.func
def _top(array: Static, begin: Int, end: Int):
    """The largest exponent among these elements. It shows the scale, and whether all are finite."""
    top = 0
    for i in range(begin, end):
        top = maximum(exponent(flat(array, i)), top)
    return top


@inline
def _from_exponent(top: Any) -> Any:
    return power_of_two(top - real().bias)


@inline
def _tile(array: Any, first: Any, places: Any) -> Any:
    return vector([flat(array, first + places[i]) for i in range(LANES)])


@ti.func
def _try_points(kind: Static, best: Static, cloud: Static, scales: Static, query: Int, begin: Int, end: Int):
    limit = best.distance
    for tile in range((end - begin + LANES - 1) // LANES):
        ids, sums = lane_numbers(LANES) + (begin + tile * LANES), spread(0.0, LANES)
        places = [(cloud.first + minimum(ids[i], end - 1)) * cloud.size for i in ti.static(range(LANES))]
        for axis in range(cloud.size):
            own = flat(cloud.queries, query + axis) * scales[0]
            sums = sums + kind.term(let(_tile(cloud.points, axis, places) * scales[1] - own))
        offer(best, where(ids < end, kind.rank(sums, limit), INF), ids)


@inline
def _candidates(array: Any, first: Any, end: Any, blank: Any) -> Any:
    return vector(
        [where(first + i < end, at(array, minimum(first + i, end - 1)), blank) for i in range(LANES)]
    )


@ti.kernel
def search_parts(
    kind: Static,
    many: Static,
    queries: Reals3,
    points: Reals3,
    lengths: Longs1,
    limits: Reals3,
    slots: Ints2,
    tops: Ints2,
    best_rows: DoubleRows,
    distances: Reals1,
    ids: Ints1,
    hits: Ints3,
    index: Longs1,
    length: Int,
):
    """`tops` has a column for each part of `length` points. Each query has k `distances` and `ids` in
    each."""
    for task in range(count_tasks(tops, 1)):
        item, part, _end = span(task, tops.shape[1], 1)
        cloud = Cloud(queries, points, lengths, slots, item)
        begin, end = cloud.first + part * length, cloud.first + minimum((part + 1) * length, cloud.count)
        tops[item, part] = _top(points, begin * cloud.size, end * cloud.size)
    for task in range(count_tasks(hits, 1) * tops.shape[1]):
        number, row, _end = span(task, hits.shape[1], 1)
        parts, k = tops.shape[1], hits.shape[2]
        item, part, top = number // parts, number % parts, 0
        cloud = Cloud(queries, points, lengths, slots, item)
        for other in range(parts):
            top = maximum(tops[item, other], top)
        query, power = (cloud.first_query + row) * cloud.size, power_to(real().home, _from_exponent(top))
        own = _top(queries, query, query + cloud.size)
        scale, valid = query_scale(power, _from_exponent(own)), maximum(top, own) <= 2 * real().bias
        limit = kind.limit_for(scale * optional(limits, cloud.limit_slot, 0, 0, INF))
        best = Candidates(many, limit, k, best_rows, task, False, LANES)
        end = where(valid, minimum((part + 1) * length, cloud.count), 0)
        _try_points(kind, best, cloud, [scale, power_of_two(power)], query, part * length, end)
        conclude(best)
        first = ((item * hits.shape[1] + row) * parts + part) * k
        for rank in range(k):
            distance, found = best.ranked(rank)
            distances[first + rank], ids[first + rank] = distance, where(valid, found, BROKEN)
    for task in range(count_tasks(hits, 1)):
        item, row, _end = span(task, hits.shape[1], 1)
        count = tops.shape[1] * hits.shape[2]
        best = Candidates(many, real().huge, hits.shape[2], best_rows, task, False, LANES)
        end = (task + 1) * count
        for tile in range((count + LANES - 1) // LANES):
            first = task * count + tile * LANES
            offer(best, _candidates(distances, first, end, INF), _candidates(ids, first, end, NO_ID))
        write_neighbors(best, where(ids[end - 1] == BROKEN, BROKEN, MISSING), hits, index, item, row)


def search(backend: Backend, kind: Any, inputs: Inputs, hits: Tensor, index: Tensor) -> None:
    check_lengths(inputs.targets, inputs.lengths)
    if not hits.numel():
        return
    like, batch, k = inputs.queries, hits.shape[:-2], hits.shape[-1]
    rows, (count, size) = prod(hits.shape[:-1]), inputs.targets.shape[-2:]
    parts = max(min(-(-count * (size + k) // PART), MOST_MERGED // k, ENOUGH // rows), 1)
    arrays = like, inputs.targets, inputs.lengths, inputs.limits
    scratch = (
        empty(like, prod(batch), parts, dtype=torch.int32),
        candidate_rows(backend, like, rows * parts, k),
        empty(like, rows * parts * k),
        empty(like, rows * parts * k, dtype=torch.int32),
    )
    values = *arrays, slot_table(batch, *arrays), *scratch, hits, index, -(-count // parts)
    launch(backend, search_parts, like.dtype, (kind, keeping(k)), *values)
