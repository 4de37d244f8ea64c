"""Neighbours on the CPU above three dimensions, where a tree prunes too little: it tries every point."""

from functools import partial
from math import prod
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    DOUBLE,
    INF,
    SINGLE,
    at,
    finite,
    inline,
    lane,
    lane_numbers,
    let,
    maximum,
    minimum,
    put,
    spread,
    where,
)
from geomtaichi_kernels.dsl.tasks import optional, slots_of, span, worker
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.annotations import (
    DoubleRows,
    Int,
    Ints2,
    Ints3,
    Longs1,
    RealRows,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, leading, slot_table, tasks
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import SECOND, in_slices, launch
from geomtaichi_kernels.search.candidates import Candidates, candidate_rows, keeping, offer, write_neighbors
from geomtaichi_kernels.search.probe import Inputs
from geomtaichi_kernels.tree.layout import query_scale
from geomtaichi_kernels.tree.source import IndexOutOfRange

# Queries that share each load of a row. That many independent sums also keep the adders busy.
GROUP = 4


@inline
def _accumulate(kind: Any, sums: list[Any], row: Any, scaled: Any, own: Any, axis: Any) -> None:
    row = let(row)
    for member, total in enumerate(sums):
        offset = let(row - at(scaled, own, axis, member))
        put(total, total + kind.term(offset))


@ti.kernel
def search_all(
    kind: Static,
    many: Static,
    queries: Reals3,
    radii: Reals3,
    rows: RealRows,
    info: Ints2,
    slots: Ints2,
    scaled: Reals3,
    best_rows: DoubleRows,
    hits: Ints3,
    index: Longs1,
    leaves: Int,
    block: Int,
    first_task: Int,
    task_total: Int,
):
    for number in range(task_total):
        task = first_task + number
        item, begin, end = span(task, hits.shape[1], block)
        query_slot, radius_slot, cloud = slots_of(slots, item, 3)
        radius = optional(radii, radius_slot, 0, 0, INF)
        lanes = ti.static(rows.element_shape()[0])
        own, size, k = worker(True, task), queries.shape[2], hits.shape[2]
        count, power, valid = info[cloud, 0], info[cloud, 1], info[cloud, 2] != 0
        for turn in range((end - begin - 1) // GROUP + 1):
            first = begin + turn * GROUP
            limits, usable = spread(0.0, GROUP), spread(0, GROUP)
            for member in range(GROUP):
                row, reach, check = minimum(first + member, end - 1), 0.0, 0.0
                for axis in range(size):
                    x = queries[query_slot, row, axis]
                    reach, check = maximum(abs(x), reach), check + (x - x)
                scale = query_scale(power, reach)
                limits[member], usable[member] = kind.limit_for(radius * scale), valid and finite(check)
                for axis in range(size):
                    scaled[own, axis, member] = where(
                        finite(check), queries[query_slot, row, axis] * scale, INF
                    )
            lists = _lists(many, limits, k, best_rows, own, lanes)
            for leaf in range((count + lanes - 1) // lanes):
                sums, start = [spread(0.0, lanes) for _ in range(GROUP)], (cloud * leaves + leaf) * size
                for axis in range(size):
                    _accumulate(kind, sums, rows[start + axis], scaled, own, axis)
                ids = leaf_ids(leaf, lanes)
                for member in ti.static(range(GROUP)):
                    distances = where(ids < count, kind.rank(sums[member], limits[member]), INF)
                    offer(lists[member], distances, ids)
            for member in ti.static(range(GROUP)):
                if first + member < end:
                    why = where(usable[member] != 0, MISSING, BROKEN)
                    write_neighbors(lists[member], why, hits, index, item, first + member)


@inline
def _lists(many: int, limits: Any, k: Any, rows: Any, own: Any, lanes: int) -> Any:
    return [Candidates(many, lane(limits, i), k, rows, own * GROUP + i, True, lanes) for i in range(GROUP)]


@inline
def leaf_ids(leaf: Any, lanes: int) -> Any:
    return let(lane_numbers(lanes) + leaf * lanes)


def check_lengths(points: Tensor, lengths: Tensor | None) -> None:
    if lengths is not None and ((lengths < 0) | (lengths > points.shape[-2])).any():
        raise IndexOutOfRange(points, None, lengths)


def _power_for(reach: Tensor) -> Tensor:
    """The twin of `lanes.power_to(home, reach)`."""
    form = SINGLE if reach.dtype == torch.float32 else DOUBLE
    exponent = reach.view(torch.int32 if form is SINGLE else torch.int64) >> form.mantissa
    return (form.home + form.bias - exponent).clamp(1 - form.bias, form.bias - 1)


def pack(points: Tensor, lengths: Tensor | None, lanes: int) -> tuple[Tensor, Tensor]:
    """Scaled rows (..., leaves, D, lanes), and each cloud's count, power of two and validity."""
    check_lengths(points, lengths)
    size = points.shape[-2]
    if lengths is None:
        lengths = points.new_full(points.shape[:-2], size, dtype=torch.int64)
    batch, leaves = leading(points.ndim - 2, points, lengths), size // lanes + 1
    rows = empty(points, *batch, leaves, points.shape[-1], lanes)
    points = torch.nn.functional.pad(points, (0, 0, 0, leaves * lanes - size))
    points = points.where(
        (torch.arange(leaves * lanes, device=points.device) < lengths[..., None])[..., None], 0
    )
    reach = points.abs().amax((-2, -1))
    valid, power = reach.isfinite(), _power_for(reach)
    scale = torch.exp2(power.to(points.dtype))[..., None, None, None]
    torch.mul(rearrange(points, "... (leaf lane) d -> ... leaf d lane", lane=lanes), scale, out=rows)
    return rows, torch.stack([lengths * valid, power, valid], -1).int()


def search(backend: Backend, kind: Any, inputs: Inputs, hits: Tensor, index: Tensor) -> None:
    """`kind` is one of the probes of `neighbors.py`, for its measure."""
    queries, batch, (count, k), threads = inputs.queries, hits.shape[:-2], hits.shape[-2:], backend.threads
    rows, info = pack(inputs.targets, inputs.lengths, backend.variant.lanes(queries.dtype))
    cost = inputs.targets.shape[-2] * (queries.shape[-1] // 8 + 2)
    block = min(grain(backend, prod(batch), count, GROUP), max(SECOND // (4 * cost + 1), GROUP))
    # The spare rows keep the threads out of each other's cache lines.
    scaled = empty(queries, threads, queries.shape[-1] + 4, GROUP)
    arrays = queries, inputs.limits, rows, info, slot_table(batch, queries, inputs.limits, info), scaled
    values = *arrays, candidate_rows(backend, queries, threads * GROUP, k), hits, index, rows.shape[-3], block
    run = partial(launch, backend, search_all, queries.dtype, (kind, keeping(k)), *values)
    in_slices(backend, tasks(prod(batch), count, block), cost * block, run)
