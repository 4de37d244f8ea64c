"""k-d order: each aligned run of primitives is cut across its longest axis, at a multiple of a leaf's size.

A search visits half as many leaves in this order as in Hilbert order, and a quarter as many as in
Morton order. Primitives are records (x, y, z of the centre, id).
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    INF,
    across,
    inline,
    maximum,
    minimum,
    real,
    spread,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.compiler import ti

SAMPLE = 16


@ti.func
def extent(records: Static, begin: Int, end: Int):
    """The longest axis of a sample of the records, and its start and size. It passes over NaN."""
    low, high = spread(INF, 4), spread(-INF, 4)
    step, i = ((end - begin) >> where(end - begin > 512, 7, 5)) | 1, begin
    while i < end:
        record = records[i]
        low, high = minimum(record, low), maximum(record, high)
        i += step
    x, y, z = high[0] - low[0], high[1] - low[1], high[2] - low[2]
    axis = where(x >= maximum(y, z), 0, where(y >= z, 1, 2))
    return axis, where(axis == 0, low[0], where(axis == 1, low[1], low[2])), maximum(maximum(x, y), z)


@ti.func
def _ranks(keys: Static):
    """For each lane, how many lanes are smaller."""
    ranks = spread(0, SAMPLE)
    for j in range(SAMPLE):
        ranks += where(spread(keys[j], SAMPLE) < keys, 1, 0)
    return ranks


@ti.func
def _partition(records: Static, begin: Int, end: Int, axis: Int, pivot: Value):
    """Move the records under the pivot to the front, without a branch, and return their end."""
    middle = begin
    for i in range(begin, end):
        key, record = records[i][axis], records[i]
        records[i] = records[middle]
        records[middle] = record
        middle += where(key < pivot, 1, 0)
    return middle


@inline
def _next_up(value: Any) -> Any:
    return value + maximum(abs(value) * real().eps, real().tiny)


@ti.func
def select(records: Static, begin: Int, end: Int, nth: Int, axis: Int):
    """Quickselect (Hoare, 1961), until no record before `nth` lies beyond one after it."""
    seed = 1
    while begin < nth < end:
        # The pivot is the matching quantile of a jittered sample, which is exact for a short run.
        count = end - begin
        step = maximum(count >> 4, 1)
        seed = (seed * 25173 + 13849) & 0xFFFF
        first = begin + ti.i32((ti.i64(seed) * maximum(count - step * (SAMPLE - 1), 0)) >> 16)
        keys = spread(INF, SAMPLE)
        for j in range(minimum(count, SAMPLE)):
            keys[j] = records[first + j * step][axis]
        rank = nth - begin
        if count > SAMPLE:
            # Erring towards the middle leaves `nth` in the shorter part.
            rank = ti.i32(ti.f32(rank) / ti.f32(count) * (SAMPLE - 3) + 1.5)
        pivot = across(maximum, where(_ranks(keys) <= rank, keys, -INF))
        middle = _partition(records, begin, end, axis, pivot)
        if middle == begin:  # The pivot is the minimum: peel it off with its ties.
            middle = minimum(maximum(_partition(records, begin, end, axis, _next_up(pivot)), begin + 1), nth)
        begin, end = where(middle <= nth, middle, begin), where(middle <= nth, end, middle)
