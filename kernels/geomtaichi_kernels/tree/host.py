"""The build on the CPU: one launch, in which tasks share out every stage but the boxes above the leaves."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    Bundle,
    at,
    inline,
    let,
    maximum,
    minimum,
    power_of_two,
    power_to,
    real,
    where,
)
from geomtaichi_kernels.dsl.tasks import worker
from geomtaichi_kernels.runtime.annotations import Int, Ints1, Ints2, Longs1, Longs3, RealRows, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree import slabs
from geomtaichi_kernels.tree.fill import corners_of, fill_leaf, finish_node
from geomtaichi_kernels.tree.layout import COUNT, NOT_FINITE, OUT_OF_RANGE, POWER, PROGRESS, STATE, View
from geomtaichi_kernels.tree.slabs import BINS
from geomtaichi_kernels.tree.source import row_kind, source_of, top_exponent, write_record

LEAST_SHARED, FACE_COST = 2048, 2  # Fewer points are not worth other threads, and a face counts double.
LEAST_PART, MOST_PARTS = 512, 256
COUNTING, SCATTERING, SHARPENING, ALL_STEPS = range(4)
# What a part finds in the survey. The notes of all parts follow the tallies.
USED, EXPONENT, WRONG, NOTES = range(4)


@inline
class Part(Bundle):
    """A task's share of a batch item: `size` places from `begin`, in every stage.

    `tallies` has two rows for each thread, then a row for each part of each item, and last their notes.
    """

    def __init__(self, tallies: Any, items: Any, task: Any, parts: Any, size: Any, threads: Any) -> None:
        self.tallies, self.parts, self.size = tallies, parts, let(size)
        self.item, self.number = let(task // parts % items), let(task % parts)
        self.begin, self.own_row = let(self.number * size), let(2 * worker(True, task) * BINS)
        self.shared_row = let((2 * threads + self.item * parts) * BINS)
        self.notes = let(tallies.shape[0] - (items - self.item) * parts * NOTES)

    @inline
    def row(self, place: Any, alone: Any) -> Any:
        """The tallies of the part that has this place."""
        return where(alone, self.own_row + BINS, self.shared_row + place // self.size * BINS)

    @inline
    def note(self, part: Any, column: int) -> Any:
        return at(self.tallies, self.notes + part * NOTES + column)


@ti.func
def _check(part: Static, triangles: Static, source: Static, end: Int):
    count, faults = 0, 0
    for i in range(part.begin, maximum(end, 1)):  # Even an empty cloud's length is checked.
        used, wrong = row_kind(triangles, source, i)
        count, faults = count + where(used, 1, 0), faults | where(wrong, 1, 0)
    part.tallies[part.notes + part.number * NOTES + USED] = count
    part.tallies[part.notes + part.number * NOTES + WRONG] = faults


@ti.func
def _record(part: Static, triangles: Static, source: Static, records: Static, end: Int, place: Int):
    """Padding is dropped, so the records start where those of the parts before end."""
    top, whole = 0, part.note(part.number, USED) == end - part.begin
    for before in range(part.number):
        place += part.note(before, USED)
    for i in range(part.begin, end):
        used = True
        if not whole:
            used, _wrong = row_kind(triangles, source, i)
        if used:
            corners = corners_of(source, triangles, i)
            top = top_exponent(corners, top)
            write_record(source, records, place, corners, i)
            place += 1
    part.tallies[part.notes + part.number * NOTES + EXPONENT] = top


@ti.func
def _totals(part: Static):
    count, top, faults = 0, 0, 0
    for i in range(part.parts):
        count, top = count + part.note(i, USED), maximum(part.note(i, EXPONENT), top)
        faults |= part.note(i, WRONG)
    return count, top, where(faults != 0, OUT_OF_RANGE, where(top > 2 * real().bias, NOT_FINITE, 0))


@ti.func
def _cut_runs(part: Static, records: Static, first: Int, count: Int, run: Int, level: Int, step: Int):
    """One step, or all, of cutting the runs of a level that this part has a share of."""
    half, alone = records.shape[0] >> 1, step == ALL_STEPS
    source, target = first + (level + 1 & 1) * half, first + (level & 1) * half
    begin, end = part.begin, minimum(part.begin + part.size, count)
    while begin < end:
        start, stop = begin & -run, minimum(begin + run, end)
        cut = slabs.Cut(records, source, target, start, minimum(start + run, count), minimum(run, BINS))
        mine, past = part.row(begin, alone), part.row(cut.end - 1, alone) + BINS
        scatters, sharpens = alone or step == SCATTERING, alone or (step == SHARPENING and begin == start)
        if alone or step == COUNTING:
            slabs.count(cut, part.tallies, mine, begin, stop)
        if scatters or sharpens:
            slabs.offsets(
                cut, part.tallies, part.row(start, alone), past, where(scatters, mine, past), part.own_row
            )
        if scatters:
            slabs.scatter(cut, part.tallies, part.own_row, begin, stop)
        if sharpens:
            slabs.sharpen(cut, part.tallies, part.own_row, run >> 2)
        begin = stop


@ti.kernel
def build_wide(
    triangles: Static,
    lanes: Static,
    verts: Reals3,
    faces: Longs3,
    lengths: Longs1,
    slots: Ints2,
    records: RealRows,
    tallies: Ints1,
    old_rows: RealRows,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    parts: Int,
    part_level: Int,
    top_level: Int,
    stages: Int,
    threads: Int,
):
    """A run of level n has 2 lanes 4^n places. Each item has a task for each part in each stage.

    The stages are: check; write records; count, scatter and sharpen for each level above a part's; and
    last, order and fill each part. Tasks start in order, so waiting for the stage before cannot deadlock.
    With a single stage, a task does it all, or with `old_rows` refits. Without `rows` it only orders.
    """
    for task in range(stages * info.shape[0] * parts):
        part = Part(tallies, info.shape[0], task, parts, 2 * lanes << 2 * part_level, threads)
        stage, item, half = task // (info.shape[0] * parts), part.item, records.shape[0] >> 1
        tree = View(triangles, rows, info, item, first_leaf, leaves_at, size)
        source = source_of(triangles, verts, faces, lengths, slots, item)
        end, last, first = (
            minimum(part.begin + part.size, source.capacity),
            stage == stages - 1,
            source.records_at,
        )
        while ti.atomic_max(info[item, PROGRESS], 0) < stage * parts:
            pass
        if old_rows.shape[0] == 0 and stage == 0:
            _check(part, triangles, source, end)
        if old_rows.shape[0] == 0 and stage == minimum(stages - 1, 1):
            _record(part, triangles, source, records, end, (top_level + 1 & 1) * half)
        if old_rows.shape[0] == 0 and (last or stage >= 2):
            count, top, state = _totals(part)
            level = where(last, part_level, top_level - (stage - 2) // 3)
            while level > 0:
                step = where(last, ALL_STEPS, (stage - 2) % 3)
                _cut_runs(part, records, first, count, 2 * lanes << 2 * level, level, step)
                level = where(last, level - 1, 0)
            if last:
                begin = part.begin
                while begin < minimum(end, count):
                    slabs.halve(records, lanes, first + half, first, begin, minimum(begin + 2 * lanes, count))
                    begin += 2 * lanes
                info[item, COUNT], info[item, STATE] = where(state == 0, count, 0), state
                info[item, POWER] = power_to(real().home, power_of_two(top - real().bias))
        if last and rows.shape[0] > 0:
            for leaf in range(part.begin // lanes, (minimum(end, tree.note(COUNT)) + lanes - 1) // lanes):
                fill_leaf(tree, source, records, old_rows, leaf)
        if ti.atomic_add(info[item, PROGRESS], 1) == stages * parts - 1 and rows.shape[0] > 0:
            height = 0
            while first_leaf >> (height * tree.shift) > 0:
                height += 1
                start, nodes, below = tree.level(height)
                for i in range(nodes):
                    finish_node(tree, start + i, below - (i << tree.shift))


def fill(
    backend: Backend, arguments: Any, verts: Tensor, faces: Any, lengths: Any, slots: Any, old_rows: Any
) -> Tensor | None:
    """Build the tree with these `arguments`, or with `old_rows` refit it. Points give their records."""
    lanes, capacity = backend.variant.lanes(verts.dtype), (verts if faces is None else faces).shape[-2]
    items, threads = prod(arguments[1].shape[:-1]), backend.threads
    serial = threads == 1 or items * capacity * (1 if faces is None else FACE_COST) <= LEAST_SHARED
    level = top = (((max(capacity, 1) - 1) // (2 * lanes)).bit_length() + 1) // 2
    parts = 1
    while (
        not serial
        and items * parts < 3 * threads
        and 2 * lanes << 2 * level > LEAST_PART
        and 4 * parts <= MOST_PARTS
    ):
        level -= 1
        parts = -(-capacity // (2 * lanes << 2 * level))
    records = tallies = None
    if old_rows is None:
        records = empty(verts, 2 * items * capacity, 4)
        shared = items * parts * BINS if parts > 1 else 0
        tallies = empty(verts, 2 * threads * BINS + shared + items * parts * NOTES, dtype=torch.int32)
    stages = 3 + 3 * (top - level) if parts > 1 and old_rows is None else 1
    arrays = verts, faces, lengths, slots, records, tallies, old_rows
    values = *arrays, *arguments, parts, level, top, stages, threads
    launch(backend, build_wide, verts.dtype, (faces is not None, lanes), *values, serial=serial)
    return records if faces is None else None
