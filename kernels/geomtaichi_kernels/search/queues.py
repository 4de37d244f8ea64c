"""The order in which queries are taken.

Taking them cell by cell along a Morton curve halves the time of a large search: neighbours read the
same nodes and take the same branches. Each CPU task sorts its own queries; a GPU sorts them all first,
so that the threads of a warp read the same cache lines.
"""

from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    across,
    at,
    clamp,
    inline,
    largest,
    let,
    maximum,
    minimum,
    power_of_two,
    put,
    read_padded,
    real,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, slots_of, span
from geomtaichi_kernels.runtime.annotations import Int, Ints2, RealRows, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree.layout import POWER, Tree, View
from geomtaichi_kernels.tree.source import read_record

LEAST_SORTED = 1 << 11  # Fewer queries do not repay a sort on a GPU.


@inline
def _grid(tree: View) -> Bundle:
    """64 cells a side over the tree's box, in the queries' own units."""
    low, high = tree.boxes(0)
    low, high = V3(*(across(minimum, x) for x in low)), V3(*(across(maximum, x) for x in high))
    scale = power_of_two(tree.note(POWER))
    per_cell = let(64.0 / maximum(largest(high - low), real().tiny))
    return Bundle(low=low * (1.0 / scale), per_cell=let(per_cell * scale))


@inline
def _morton(grid: Bundle, point: V3) -> Any:
    code = let(0)
    for axis, x in enumerate((point - grid.low) * grid.per_cell):
        bits = let(ti.cast(clamp(x, 0.0, 63.0), ti.i32) & 63)
        for shift, mask in (8, 0x300F), (4, 0x30C3), (2, 0x9249):
            bits = let((bits | bits << shift) & mask)
        code = let(code | bits << axis)
    return code


@ti.kernel
def morton_codes(
    queries: Reals3,
    slots: Ints2,
    codes: Ints2,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
):
    for task in range(count_tasks(codes, 1)):
        item, row, _end = span(task, codes.shape[1], 1)
        query_slot, tree_slot = slots_of(slots, item, 2)
        grid = _grid(View(False, rows, info, tree_slot, first_leaf, leaves_at, size))
        codes[item, row] = _morton(grid, read_padded(queries, query_slot, row))


def sort_on_device(backend: Backend, tree: Tree, queries: Tensor, batch: tuple[int, ...]) -> Tensor | None:
    """A GPU's `order` for a `Queue`: each batch item's rows, cell by cell."""
    if queries.shape[-2] < LEAST_SORTED:
        return None
    codes = empty(queries, *batch, queries.shape[-2], dtype=torch.int32)
    slots = slot_table(batch, queries, tree.info)
    launch(backend, morton_codes, queries.dtype, (), queries, slots, codes, *tree.arguments())
    return codes.argsort().int()


@inline
class Ordered(Bundle):
    """A task's queries in the k-d order of `records`, as a `Queue` gives them."""

    def __init__(self, records: Any, first: Any) -> None:
        self.records, self.first = records, let(first)

    @inline
    def take(self, turn: Any) -> tuple[Any, V3]:
        return read_record(self.records, self.first + turn)


@inline
class Queue(Bundle):
    """A task's queries, from `begin` to `end`; if `ordered`, cell by cell."""

    def __init__(self, ordered: bool, task: Bundle, begin: Any, end: Any) -> None:
        self.ordered, self.order, self.own = ordered, task.order, task.worker
        self.queries, self.slot = task.queries.verts, task.queries.verts_slot
        self.begin, self.count = let(begin), let(end - begin)
        if ordered:
            _sort_block(task.tree, self.queries, self.slot, begin, end, self.order, self.own)
            self.row, self.point = self._read(0)

    def _read(self, turn: Any) -> tuple[Any, V3]:
        row = let(at(self.order, self.own, turn) if self.ordered else self.begin + turn)
        return row, read_padded(self.queries, self.slot, row)

    @inline
    def take(self, turn: Any) -> tuple[Any, V3]:
        """The row and the point. The next is read at once, so that its cache miss overlaps this search."""
        if not self.ordered:
            return self._read(turn)
        taken, (row, point) = (let(self.row), V3(*self.point)), self._read(minimum(turn + 1, self.count - 1))
        put(self.row, row)
        self.point.set(point)
        return taken


@ti.func
def _sort_block(tree: Static, queries: Static, slot: Int, begin: Int, end: Int, order: Static, own: Int):
    """A counting sort. It leaves the rows from `begin` to `end` at the start of `order[own]`."""
    count, shift, grid = end - begin, 18, _grid(tree)
    while shift > 0 and 1 << (19 - shift) <= count:
        shift -= 1
    codes, bins, cells = count, 2 * count, 1 << (18 - shift)
    for cell in range(cells + 1):
        order[own, bins + cell] = 0
    for i in range(count):
        cell = _morton(grid, read_padded(queries, slot, begin + i)) >> shift
        order[own, codes + i] = cell
        order[own, bins + cell + 1] = order[own, bins + cell + 1] + 1  # `+=` would be an atomic.
    total = 0
    for cell in range(cells):
        total += order[own, bins + cell]
        order[own, bins + cell] = total
    for i in range(count):
        cell = bins + order[own, codes + i]
        place = order[own, cell]
        order[own, place] = begin + i
        order[own, cell] = place + 1
