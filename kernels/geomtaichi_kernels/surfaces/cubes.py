"""Marching cubes on bits: a word stands for 32 nodes along the last axis, or for the cells that start there.

The field is read once. Only the words near the surface are visited after that. A vertex's number is the count
of crossed edges before its own, so cells share vertices with no table, and every order of threads agrees.
"""

from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    Bundle,
    across,
    add,
    at,
    flat,
    inline,
    let,
    magnitude,
    minimum,
    put,
    store,
    vector,
    where,
)
from geomtaichi_kernels.dsl.tasks import slots_of, span
from geomtaichi_kernels.evaluate.rows import SMALL
from geomtaichi_kernels.runtime.annotations import (
    Int,
    Ints1,
    Ints2,
    Ints3,
    Longs1,
    Longs2,
    Longs3,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, slot_table, tasks
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import LIMIT, launch
from geomtaichi_kernels.runtime.replay import clear
from geomtaichi_kernels.surfaces import cases

LOW, VALID, ACTIVE, BUSY = range(4)  # The rows of `bits`. BUSY ends up as a word's place among the busy ones.
HIT = 7  # An edge's two nodes, a zero that names the frame's one row, the first node's place, and the axis.


@inline
def _classified(field: Any, first: Any, level: Any) -> list[Any]:
    """The low and the valid bits of 32 nodes."""
    first = let(ti.min(ti.max(first, 0), LIMIT - 32))  # With no overflow, LLVM joins the loads.
    halves = [
        (
            vector([flat(field, first + k) for k in range(h, h + 16)]),
            vector([(1 << k) - (k == 31 and 1 << 32) for k in range(h, h + 16)]),
        )
        for h in (0, 16)
    ]
    masks = [
        [where(mask, bits, 0) for mask in (values < level, magnitude(values) < INF)]
        for values, bits in halves
    ]
    return [across(add, a + b) for a, b in zip(*masks)]


@inline
class Grid(Bundle):
    """Words are numbered through all items. `bits` has a `margin` at each end, so every neighbour exists."""

    def __init__(self, bits: Any, x: Any, y: Any, z: Any) -> None:
        self.bits, self.x, self.y, self.z, self.row = bits, x, y, z, let((z + 31) >> 5)
        self.plane = let(y * self.row)
        self.margin = let(self.plane + self.row + 1)

    @inline
    def word(self, kind: int, word: Any) -> Any:
        return flat(self.bits, kind * self.bits.shape[2] + self.margin + word)

    @inline
    def place(self, word: Any) -> list[Any]:
        """The item, and the first node."""
        planes = let(word // self.plane)
        rest, item = let(word - planes * self.plane), let(planes // self.x)
        j = let(rest // self.row)
        return [item, let(planes - item * self.x), j, let((rest - j * self.row) << 5)]

    @inline
    def corners(self, kind: int, word: Any) -> list[Any]:
        """The bits of each corner of the word's cells."""
        starts = word, word + self.row, word + self.plane, word + self.plane + self.row
        pairs = [(let(self.word(kind, start)), self.word(kind, start + 1)) for start in starts]
        return [x for own, after in pairs for x in (own, let(ti.bit_shr(own, 1) | after << 31))]

    @inline
    def crossed(self, word: Any, low: list[Any]) -> list[Any]:
        """Along each axis, the crossed edges that an active cell has."""
        starts = word, word - self.row, word - self.plane, word - self.plane - self.row
        own = [let(self.word(ACTIVE, start)) for start in starts]
        both = [x | x << 1 | ti.bit_shr(self.word(ACTIVE, start - 1), 31) for x, start in zip(own, starts)]
        used = both[0] | both[1], both[0] | both[2], own[0] | own[1] | own[2] | own[3]
        return [let((low[0] ^ low[4 >> axis]) & used[axis]) for axis in range(3)]


@inline
def _all(words: list[Any]) -> Any:
    return words[0] if len(words) == 1 else let(words[0] & _all(words[1:]))


@inline
def _mixed(words: list[Any]) -> Any:
    return let(~(_all(words) | _all([~word for word in words])))


@inline
def _lowest(bits: Any) -> Any:
    return let(ti.math.popcnt(~bits & (bits - 1)))


@inline
def _case(low: list[Any], bit: Any) -> Any:
    return let(sum((word >> bit & 1) << corner for corner, word in enumerate(low)))


@inline
def _joins_high(cell: Bundle, face: int) -> Any:
    """The asymptotic decider (Nielson and Hamann, 1991): whether an ambiguous face's saddle is high.

    It has no product to overflow and no sum to fuse, so both its cells agree in every kernel.
    """
    steps = [(n >> 2) * cell.y * cell.z + (n >> 1 & 1) * cell.z + (n & 1) for n in sorted(cases.FACES[face])]
    a, b, c, d = (let(flat(cell.field, cell.node + step) - cell.level) for step in steps)
    left, right = magnitude(a / b), magnitude(c / d)
    return where(a < 0.0, left < right, left > right)


@ti.func
def _variant(table: Static, cell: Static, case: Int):
    """The table's row for a cell. Without a field, every face joins its high corners."""
    row, doubts = case, table[case, cases.DOUBTS]
    if doubts != 0:
        row = 0
        for face in ti.static(range(6)):
            if doubts >> face & 1 != 0:
                row = 2 * row + 1
                if cell.field.shape[0] > 0:
                    row -= where(_joins_high(cell, face), 0, 1)
        row += table[case, cases.VARIANTS]
    return row


@inline
def _cell(grid: Grid, field: Any, frame: Any, slots: Any, place: list[Any], bit: Any) -> Bundle:
    item, i, j, k = place
    field_slot, frame_slot = slots_of(slots, item, 2)
    node = let(((field_slot * grid.x + i) * grid.y + j) * grid.z + k + bit)
    return Bundle(field=field, level=let(at(frame, frame_slot, 0, 0)), node=node, y=grid.y, z=grid.z)


@ti.kernel
def classify_nodes(
    wide: Static,
    field: Reals3,
    frame: Reals3,
    slots: Ints2,
    bits: Ints3,
    x: Int,
    y: Int,
    z: Int,
    count: Int,
    block: Int,
):
    for task in range(count):
        grid = Grid(bits, x, y, z)
        item, begin, end = span(task, x * grid.plane, block)
        field_slot, frame_slot = slots_of(slots, item, 2)
        level, row = frame[frame_slot, 0, 0], begin // grid.row
        node, k = (field_slot * x * y + row) * z, (begin - row * grid.row) << 5
        for word in range(item * x * grid.plane + begin, item * x * grid.plane + end):
            low, valid, size = 0, 0, minimum(z - k, 32)
            if ti.static(wide):
                if size == 32:
                    low, valid = _classified(field, node + k, level)
                    size = 0
            for bit in range(size):
                value = flat(field, node + k + bit)
                low, valid = (
                    low | where(value < level, 1, 0) << bit,
                    valid | where(magnitude(value) < INF, 1, 0) << bit,
                )
            put(grid.word(LOW, word), low)
            put(grid.word(VALID, word), valid)
            node, k = where(k + 32 < z, node, node + z), where(k + 32 < z, k + 32, 0)


@ti.kernel
def mark_cells(bits: Ints3, x: Int, y: Int, z: Int, words: Int, block: Int):
    for task in range((words - 1) // block + 1):
        grid = Grid(bits, x, y, z)
        for word in range(task * block, minimum(task * block + block, words)):
            mixed, active = _mixed(grid.corners(LOW, word)), 0
            if mixed != 0:
                _item, i, j, k = grid.place(word)
                inside = where((i < x - 1) & (j < y - 1), where(z - k > 32, -1, (1 << (z - k - 1)) - 1), 0)
                active = mixed & inside & _all(grid.corners(VALID, word))
            put(grid.word(ACTIVE, word), active)
            put(grid.word(BUSY, word), mixed)


@ti.kernel
def count_crossings(
    bits: Ints3, x: Int, y: Int, z: Int, field: Reals3, frame: Reals3, slots: Ints2, table: Ints2,
    busy: Longs1, edges: Ints1, vertices: Ints1, faces: Ints1, block: Int,
):  # fmt: skip
    for task in range((busy.shape[0] - 1) // block + 1):
        grid = Grid(bits, x, y, z)
        for place in range(task * block, minimum(task * block + block, busy.shape[0])):
            word = ti.i32(busy[place])
            low, left, count = grid.corners(LOW, word), grid.word(ACTIVE, word), 0
            crossed, start = grid.crossed(word, low), grid.place(word)
            for axis in ti.static(range(3)):
                edges[3 * place + axis] = crossed[axis]
                vertices[3 * place + axis + 1] = ti.math.popcnt(crossed[axis])
            while left != 0:
                bit = _lowest(left)
                case = _variant(table, _cell(grid, field, frame, slots, start, bit), _case(low, bit))
                count, left = count + table[case, cases.COUNT], left & (left - 1)
            faces[place + 1] = count
            put(grid.word(BUSY, word), place)


@ti.kernel
def write_surface(
    bits: Ints3, x: Int, y: Int, z: Int, field: Reals3, frame: Reals3, slots: Ints2, table: Ints2,
    busy: Longs1, edges: Ints1, vertices: Longs1, faces: Longs1, firsts: Longs2, hits: Ints3,
    triangles: Longs3, block: Int,
):  # fmt: skip
    for task in range((busy.shape[0] - 1) // block + 1):
        grid = Grid(bits, x, y, z)
        for place in range(task * block, minimum(task * block + block, busy.shape[0])):
            word = ti.i32(busy[place])
            item, i, j, k = grid.place(word)
            low, first = grid.corners(LOW, word), firsts[0, item]
            row = ti.i32(vertices[3 * place] - first)
            for axis in range(3):
                left, step = edges[3 * place + axis], where(axis == 0, y * z, where(axis == 1, z, 1))
                while left != 0:
                    bit = _lowest(left)
                    node = (i * y + j) * z + k + bit
                    store(hits, item, row, [node, node + step, 0, i, j, k + bit, axis])
                    row, left = row + 1, left & (left - 1)
            left, out = (
                grid.word(ACTIVE, word),
                3 * (item * triangles.shape[1] + ti.i32(faces[place] - firsts[1, item])),
            )
            while left != 0:
                bit = _lowest(left)
                case = _variant(
                    table, _cell(grid, field, frame, slots, [item, i, j, k], bit), _case(low, bit)
                )
                for corner in range(3 * table[case, cases.COUNT]):
                    code = table[case, cases.CODES + corner]
                    along = bit + (code >> 2 & 1)
                    owner = word + (code >> 4) * grid.plane + (code >> 3 & 1) * grid.row + (along >> 5)
                    entry = 3 * grid.word(BUSY, owner) + (code & 3)
                    before = ti.math.popcnt(edges[entry] & ((1 << (along & 31)) - 1))
                    put(flat(triangles, out), vertices[entry] - first + before)
                    out += 1
                left &= left - 1


@cache
def _table(device: torch.device) -> Tensor:
    return torch.tensor(cases.table(), dtype=torch.int32, device=device)


def extract(
    backend: Backend, batch: Any, inputs: list[Tensor], results: list[Tensor], y: int, z: int, decide: bool
) -> None:
    """From the field (..., X Y Z, 1) and a frame that starts with the level, to hits and faces.

    An ambiguous face of a cell joins its high corners, unless its values are to `decide`.
    """
    field, items = inputs[0], prod(batch)
    if not items * field.shape[-2]:
        return
    x, row = field.shape[-2] // (y * z), -(-z // 32)
    each, margin = x * y * row, y * row + row + 1
    bits = empty(field, 1, 4, items * each + 2 * margin, dtype=torch.int32)
    bits[..., :margin], bits[..., -margin:] = 0, 0

    def run(kernel: Any, real: torch.dtype, size: int, *values: Any) -> None:
        block = grain(backend, 1, size, 256) // 4 + 1
        launch(backend, kernel, real, (), bits, x, y, z, *values, block, serial=16 * size <= SMALL)

    block, slots = grain(backend, items, each, 256), slot_table(batch, *inputs)
    values = *inputs, slots, bits, x, y, z, tasks(items, each, block), block
    launch(
        backend,
        classify_nodes,
        field.dtype,
        (backend.variant.wide,),
        *values,
        serial=16 * items * each <= SMALL,
    )
    run(mark_cells, torch.float32, items * each, items * each)
    busy = bits[0, BUSY, margin:-margin].nonzero()[:, 0]
    if not len(busy):
        return
    edges = empty(bits, 3 * len(busy))
    cells = field if decide else None, inputs[1], slots, _table(field.device), busy, edges
    counts = [clear(backend, empty(bits, n * len(busy) + 1)) for n in (3, 1)]
    run(count_crossings, field.dtype, len(busy), *cells, *counts)
    vertices, faces = (count.cumsum(0) for count in counts)
    starts = torch.searchsorted(busy, torch.arange(items + 1, device=busy.device) * each)
    firsts = torch.stack([vertices[3 * starts], faces[starts]])
    most = firsts.diff().amax(1).tolist()
    results[:] = empty(bits, *batch, most[0], HIT), empty(busy, *batch, most[1], 3)
    if items > 1:
        for result in results:
            result.fill_(-1)
    if most[1]:
        run(write_surface, field.dtype, len(busy), *cells, vertices, faces, firsts, *results)
