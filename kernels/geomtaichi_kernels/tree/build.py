"""Build and refit trees."""

from math import prod
from typing import Any

import taichi as ti
import torch
from torch import Tensor

from geomtaichi_kernels.lanes import (
    V3,
    Bundle,
    finite,
    inline,
    largest,
    maximum,
    minimum,
    pairwise,
    power_to,
    real,
    residue,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Longs1, Longs3, RealRows, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, leading, slot_table
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree import device, order
from geomtaichi_kernels.tree.fill import box_of, corners_of, fill_leaf, finish_node
from geomtaichi_kernels.tree.layout import (
    COUNT,
    INFO_COLUMNS,
    NOT_FINITE,
    OUT_OF_RANGE,
    POWER,
    PROGRESS,
    SOUND,
    STATE,
    UNFIT,
    Kept,
    Tree,
    View,
    row_count,
    tree_in,
)
from geomtaichi_kernels.tree.source import IndexOutOfRange, face_kind, source_of, write_record


@ti.func
def _survey(tree: Static, source: Static, records: Static, capacity: Int):
    """Check the input, drop its padding, write its records and choose its scale."""
    state, count, rows = SOUND, 0, capacity
    reach, check = V3(0.0, 0.0, 0.0), V3(0.0, 0.0, 0.0)
    if source.lengths.shape[0] > 0:
        length = source.lengths[source.cells_slot]
        rows = ti.i32(length)
        if length < 0 or length > capacity:
            state, rows = OUT_OF_RANGE, 0
    for i in range(rows):
        if ti.static(tree.triangles):
            valid, padding = face_kind(source, i)
            if not valid:
                state = where(padding, state, OUT_OF_RANGE)
                continue
        _record(tree, source, records, i, count, reach, check)
        count += 1
    if state == SOUND and not finite(residue(check)):
        state = NOT_FINITE
    tree.info[tree.slot, COUNT] = where(state == SOUND, count, 0)
    tree.info[tree.slot, POWER] = power_to(real().home, largest(reach))
    tree.info[tree.slot, STATE] = state


@inline
def _record(tree: View, source: Bundle, records: Any, index: Any, place: Any, reach: V3, check: V3) -> None:
    corners = corners_of(source, tree.triangles, index)
    low, high = box_of(corners)
    write_record(source, records, place, corners, index)
    reach.set(pairwise(maximum, reach, pairwise(maximum, high, low * -1.0)))
    check.set(check + sum((corner - corner for corner in corners[1:]), corners[0] - corners[0]))


@ti.kernel
def build_wide(
    triangles: Static,
    verts: Reals3,
    faces: Longs3,
    lengths: Longs1,
    slots: Ints2,
    records: RealRows,
    old_rows: RealRows,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    levels: Int,
):
    """All of a build in one launch. Each item has a binary heap of tasks, numbered from 1.

    The first surveys; each of the top `levels` levels makes one split; the last level orders and
    fills whole subtrees. Tasks start in order, so one that waits for the level above cannot deadlock.
    A refit has the last level only.
    """
    first_part = where(old_rows.shape[0] > 0, 1 << levels, 1)
    for task in range(info.shape[0] * ((2 << levels) - first_part)):
        item, part = task % info.shape[0], task // info.shape[0] + first_part
        tree = View(triangles, rows, info, item, first_leaf, leaves_at, size)
        source = source_of(triangles, verts, faces, lengths, slots, item)
        level, refit = 0, old_rows.shape[0] > 0
        while part >> (level + 1) > 0:
            level += 1
        if part == 1 and not refit:
            _survey(tree, source, records, source.capacity)
        while ti.atomic_max(info[item, PROGRESS], 0) < (1 << level) - first_part:
            pass
        count, run = tree.note(COUNT), tree.lanes << levels
        while run < count:
            run <<= 1
        run >>= level
        begin = (part - (1 << level)) * run
        step, first = where(level == levels, tree.lanes, run), begin
        while first < minimum(begin + run, count):  # Depth first, to stay in the cache.
            half = where(first == begin, run, first & -first) >> 1
            while not refit and half >= where(level == levels, tree.lanes, run >> 1):
                if first + half < count:
                    low = source.records_at + first
                    order.split(records, low, low + minimum(2 * half, count - first), low + half)
                half >>= 1
            if level == levels:
                fill_leaf(tree, source, records, old_rows, first >> tree.shift)
            first += step
        if ti.atomic_add(info[item, PROGRESS], 1) == (2 << levels) - first_part - 1:
            height = 0
            while first_leaf >> (height * tree.shift) > 0:
                height += 1
                start, nodes, below = tree.level(height)
                for i in range(nodes):
                    finish_node(tree, start + i, below - (i << tree.shift))


def allocate(
    lanes: int, verts: Tensor, faces: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rows and the info of an unwritten tree, for the broadcast of the arguments' batch axes."""
    batch = leading(verts.ndim - 2, verts, faces, lengths)
    capacity = (verts if faces is None else faces).shape[-2]
    rows = empty(verts, *batch, row_count(capacity, lanes, faces is not None), lanes)
    return rows, verts.new_zeros((*batch, INFO_COLUMNS), dtype=torch.int32)


def build(
    backend: Backend,
    verts: Tensor,
    faces: Tensor | None,
    lengths: Tensor | None,
    old: Tree | Kept | None = None,
    into: Tree | None = None,
) -> Tree:
    """A tree over `faces`, or else over the first `lengths` of `verts`; with `old`, in that tree's order."""
    lanes, triangles = backend.variant.lanes(verts.dtype), faces is not None
    tree = into or tree_in(*allocate(lanes, verts, faces, lengths), verts, faces)
    batch, capacity = tree.info.shape[:-1], (verts if faces is None else faces).shape[-2]
    items = prod(batch)
    if old is not None and old.rows.shape != tree.rows.shape:
        old = None
    if old is not None:
        tree.info[..., :UNFIT] = old.info[..., :UNFIT]
    old_rows = old and old.rows
    slots = slot_table(batch, verts, lengths if faces is None else faces)
    if backend.variant.wide:
        records = None if old else empty(verts, items * capacity, 4)
        parts = min(4 * backend.threads // max(items, 1), capacity // 512) if backend.threads > 1 else 1
        arrays: tuple[Any, ...] = (verts, faces, lengths, slots, records, old_rows, *tree.arguments())
        launch(backend, build_wide, verts.dtype, (triangles,), *arrays, max(parts.bit_length() - 1, 0))
    else:
        device.fill(backend, tree, verts, faces, lengths, slots, old_rows)
    if old is not None:
        if any(_worst(tree)[STATE : UNFIT + 1]):
            tree.info.zero_()
            build(backend, verts, faces, lengths, into=tree)
    elif (triangles or lengths is not None) and _worst(tree)[STATE] == OUT_OF_RANGE:
        raise IndexOutOfRange(verts, faces, lengths)
    return tree


def _worst(tree: Tree) -> list[int]:
    """The largest value in each column of `info`. On a GPU this waits for the build."""
    if tree.info.ndim == 1:
        return tree.info.tolist()
    return tree.info.cpu().numpy().reshape(-1, INFO_COLUMNS).max(0, initial=0).tolist()
