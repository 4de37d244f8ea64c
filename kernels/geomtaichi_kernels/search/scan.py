"""Neighbours in a small cloud on a GPU, where trying every point costs less than the launches of a build.

Each thread has a query, and takes the points in tiles of one leaf. All threads of a warp read the same
tile at once, so a load serves them all.
"""

from math import prod
from typing import Any

from torch import Tensor

from geomtaichi_kernels.lanes import (
    INF,
    V3,
    Bundle,
    finite,
    id_as_real,
    inline,
    lane_numbers,
    largest,
    let,
    maximum,
    minimum,
    power_of_two,
    power_to,
    read_padded,
    real,
    residue,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import DoubleRows, Ints2, Ints3, Longs1, Reals3, Static
from geomtaichi_kernels.runtime.backend import NARROW, Backend
from geomtaichi_kernels.runtime.batch import count_tasks, slot_table, slots_of, span
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.search.brute import check_lengths
from geomtaichi_kernels.search.candidates import candidate_rows, keeping, offer
from geomtaichi_kernels.search.probe import Inputs
from geomtaichi_kernels.search.schedule import Queue

MOST_POINTS, MOST_PAIRS = 1 << 13, 1 << 30
LANES = NARROW.lanes32


def suits(backend: Backend, inputs: Inputs, hits: Tensor) -> bool:
    points = inputs.targets.shape[-2]
    return not backend.variant.wide and points <= MOST_POINTS and points * prod(hits.shape[:-1]) <= MOST_PAIRS


@inline
def _no_tree() -> Any:
    return Bundle(lanes=LANES)


@inline
def _tile(points: Any, slot: Any, first: Any, count: Any, scale: Any) -> list[Any]:
    """The rows that a leaf of these points would have."""
    read, ids = (
        [read_padded(points, slot, minimum(first + i, count - 1)) for i in range(LANES)],
        lane_numbers(LANES),
    )
    scaled = V3(*(vector(list(axis)) for axis in zip(*read))) * scale
    return [*(where(ids + first < count, x, INF) for x in scaled), id_as_real(let(ids + first))]


@ti.kernel
def search_tiles(
    kind: Static,
    many: Static,
    queries: Reals3,
    points: Reals3,
    lengths: Longs1,
    limits: Reals3,
    slots: Ints2,
    best_rows: DoubleRows,
    hits: Ints3,
    index: Longs1,
):
    for number in range(count_tasks(hits, 1)):
        item, row, end = span(number, hits.shape[1], 1)
        query_slot, point_slot, length_slot, limit_slot = slots_of(slots, item, 4)
        count, reach, check = points.shape[1], 0.0, 0.0
        if lengths.shape[0] > 0:
            count = ti.i32(lengths[length_slot])
        for i in range(count):
            point = read_padded(points, point_slot, i)
            reach, check = maximum(largest(point), reach), check + residue(point)
        tree = _no_tree()
        task = Bundle(
            queue=Queue(False, tree, queries, query_slot, row, end, None, number),
            limits=Bundle(array=limits, slot=limit_slot),
            tree=tree, power=power_to(real().home, reach), sound=let(finite(check)),
            wide=False, worker=number, many=many, k=hits.shape[2] if ti.static(many) else 1,
            best_rows=best_rows, item=item, hits=hits, index=index,
        )  # fmt: skip
        probe, scale = kind(task, 0), power_of_two(task.power)
        if task.sound and probe.active:
            for tile in range((count + LANES - 1) // LANES):
                offer(probe.best, *probe.test(_tile(points, point_slot, tile * LANES, count, scale)))
        probe.write()


def search(backend: Backend, kind: Any, inputs: Inputs, hits: Tensor, index: Tensor) -> None:
    check_lengths(inputs.targets, inputs.lengths)
    arrays, k = (inputs.queries, inputs.targets, inputs.lengths, inputs.limits), hits.shape[-1]
    scratch = (
        slot_table(hits.shape[:-2], *arrays),
        candidate_rows(backend, arrays[0], prod(hits.shape[:-1]), k),
    )
    launch(backend, search_tiles, inputs.queries.dtype, (kind, keeping(k)), *arrays, *scratch, hits, index)
