"""The build on a GPU, with a thread for each primitive, leaf or few nodes, and no host sync.

A few sorts cut the primitives into slabs, and each slab across its own longest axis, as in
sort-tile-recursive packing (Leutenegger, Lopez and Edgington, 1997). Each short run is then halved until it
is in k-d order.
"""

from math import prod
from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NAN,
    finite,
    maximum,
    minimum,
    power_of_two,
    power_to,
    real,
    spread,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, span
from geomtaichi_kernels.runtime.annotations import (
    Int,
    Ints2,
    Longs1,
    Longs3,
    RealRows,
    Reals2,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree import order
from geomtaichi_kernels.tree.fill import corners_of, fill_leaf, finish_node
from geomtaichi_kernels.tree.layout import COUNT, NOT_FINITE, OUT_OF_RANGE, POWER, PROGRESS, STATE, Tree, View
from geomtaichi_kernels.tree.source import row_kind, source_of, top_exponent, write_record

CHUNK = 16  # Primitives that a thread surveys before it adds to the totals.
RUN = 128  # Primitives that are few enough for each to count those before it, in place of a sort.
LEVELS = 3  # Levels of boxes that one launch fills.
CUT_BITS = 5  # A sort cuts a run into at most 2^5 slabs.


@ti.kernel
def survey_rows(
    triangles: Static,
    verts: Reals3,
    faces: Longs3,
    lengths: Longs1,
    slots: Ints2,
    info: Ints2,
    records: RealRows,
    stride: Int,
):
    """Count and check the primitives, and write their records. PROGRESS gets the largest exponent."""
    for task in range(info.shape[0] * ((stride - 1) // CHUNK + 1)):
        item, begin, end = span(task, stride, CHUNK)
        source, count, top = source_of(triangles, verts, faces, lengths, slots, item, stride), 0, 0
        for i in range(begin, end):
            used, wrong = row_kind(triangles, source, i)
            records[source.records_at + i] = spread(NAN, 4)
            if wrong:
                info[item, STATE] = OUT_OF_RANGE
            elif used:
                corners = corners_of(source, triangles, i)
                count, top = count + 1, top_exponent(corners, top)
                write_record(source, records, i, corners, i)
        ti.atomic_add(info[item, COUNT], count)
        ti.atomic_max(info[item, PROGRESS], top)


@ti.kernel
def slab_keys(info: Ints2, records: RealRows, keys: Reals2, stride: Int):
    """Each record's coordinate along the longest axis of its run. This also concludes the survey."""
    for task in range(count_tasks(keys, CHUNK)):
        run, begin, end = span(task, keys.shape[1], CHUNK)
        first = run * keys.shape[1]
        axis = order.extent(records, first, first + keys.shape[1])[0]
        for i in range(begin, end):
            keys[run, i] = where(finite(records[first + i][axis]), records[first + i][axis], INF)
        if begin == 0 and first % stride == 0:
            item, top = first // stride, info[first // stride, PROGRESS]
            info[item, STATE] = maximum(info[item, STATE], where(top > 2 * real().bias, NOT_FINITE, 0))
            info[item, COUNT] = where(info[item, STATE] == 0, info[item, COUNT], 0)
            info[item, POWER] = power_to(real().home, power_of_two(top - real().bias))


@ti.kernel
def order_runs(info: Ints2, records: RealRows, ordered: RealRows, stride: Int, run: Int):
    """Sort each run of records along its longest axis."""
    for task in range(records.shape[0]):
        item, place = task // stride, task
        if task % stride < info[item, COUNT]:
            begin = task - task % stride % run
            end = minimum(begin + run, item * stride + info[item, COUNT])
            axis = order.extent(records, begin, end)[0]
            key, place = records[task][axis], begin
            for other in range(begin, end):
                theirs = records[other][axis]
                place += where((theirs < key) | ((theirs == key) & (other < task)), 1, 0)
        ordered[place] = records[task]


@ti.kernel
def fill_leaves(
    triangles: Static,
    verts: Reals3,
    faces: Longs3,
    slots: Ints2,
    records: RealRows,
    old_rows: RealRows,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    leaves: Int,
    stride: Int,
):
    for task in range(info.shape[0] * leaves):
        item, leaf = task // leaves, task % leaves
        tree = View(triangles, rows, info, item, first_leaf, leaves_at, size)
        if leaf << tree.shift < tree.note(COUNT):
            fill_leaf(
                tree, source_of(triangles, verts, faces, None, slots, item, stride), records, old_rows, leaf
            )


@ti.kernel
def finish_levels(
    rows: RealRows, info: Ints2, first_leaf: Int, leaves_at: Int, size: Int, lowest: Int, top: Int, width: Int
):
    """A thread fills one of the `width` nodes at height `top`, and those under it from height `lowest`."""
    for task in range(info.shape[0] * width):
        tree, own = View(False, rows, info, task // width, first_leaf, leaves_at, size), task % width
        for height in range(lowest, top + 1):
            start, nodes, below = tree.level(height)
            bits = (top - height) * tree.shift
            for i in range(own << bits, minimum((own + 1) << bits, nodes)):
                finish_node(tree, start + i, below - (i << tree.shift))


def _run_lengths(capacity: int) -> list[int]:
    """The length of the runs in each sort. The first is an item's records, padded so that all divide it."""
    bits = ((capacity - 1) // RUN).bit_length()
    sorts = -(-bits // CUT_BITS)
    runs = [RUN << bits * (sorts - i) // sorts for i in range(1, sorts)]
    unit = runs[0] if runs else 1
    return [max(1, -(-capacity // unit) * unit), *runs]


def fill(
    backend: Backend, tree: Tree, verts: Tensor, faces: Any, lengths: Any, slots: Any, old_rows: Any
) -> None:
    """Build the tree, or with `old_rows` refit it."""
    dtype, statics, lanes = verts.dtype, (faces is not None,), tree.rows.shape[-1]
    items, capacity = prod(tree.info.shape[:-1]), (verts if faces is None else faces).shape[-2]
    runs, records = _run_lengths(capacity), None
    if old_rows is None:
        records = empty(verts, items * runs[0], 4)
        launch(
            backend, survey_rows, dtype, statics, verts, faces, lengths, slots, tree.info, records, runs[0]
        )
        for run in runs:
            keys = empty(verts, len(records) // run, run)
            launch(backend, slab_keys, dtype, (), tree.info, records, keys, runs[0])
            places = keys.argsort(dim=1, stable=True)[..., None].expand(-1, -1, 4)
            records = records.view(places.shape).gather(1, places).view(-1, 4)
        spare = empty(verts, *records.shape)
        for bits in range(min(RUN, 2 * capacity).bit_length() - 1, lanes.bit_length() - 1, -1):
            launch(backend, order_runs, dtype, (), tree.info, records, spare, runs[0], 1 << bits)
            records, spare = spare, records
    arrays = verts, faces, slots, records, old_rows, *tree.arguments()
    launch(backend, fill_leaves, dtype, statics, *arrays, -(-capacity // lanes), runs[0])
    for lowest in range(1, tree.layout.depth + 1, LEVELS):
        top = min(lowest + LEVELS - 1, tree.layout.depth)
        launch(
            backend,
            finish_levels,
            dtype,
            (),
            *tree.arguments(),
            lowest,
            top,
            -(-capacity // lanes ** (top + 1)),
        )
