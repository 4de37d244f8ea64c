"""The boundary of a mesh: the edges that are not cancelled by an opposite edge between the same positions.

Each edge adds a 64-bit hash to a cell in each of two tables, and its opposite subtracts it. An edge
is kept if neither of its cells comes to zero. That may keep a few pairs that cancel, which changes no
sum. It loses an edge only if different hashes cancel, a chance of about 2^-64 for each.

Edges are stored in blocks of W lanes, in the tree's order. A group of W blocks begins with a `Summary`.
"""

from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    across,
    add,
    at,
    choose,
    dot,
    each,
    inline,
    lane,
    let,
    maximum,
    minimum,
    put,
    real,
    root,
    where,
)
from geomtaichi_kernels.dsl.tasks import span
from geomtaichi_kernels.geometry.solid_angle import edge
from geomtaichi_kernels.runtime.annotations import Int, Ints1, Ints2, Longs2, RealRows, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree.layout import (
    BOUNDARY,
    COUNT,
    MOMENT_ROWS,
    USE_MOMENTS,
    Tree,
    View,
    inner_nodes,
    leaf_corners,
)

SUMMARY_ROWS, EDGE_ROWS = 8, 6
# A smooth outline has a few times the root of the number of faces. Far more edges are better left to moments.
EDGES_PER_ROOT = 16


class Summary(NamedTuple):
    """One lane for each block."""

    centre: V3
    chord: V3  # The sum of the edges.
    radius: Any
    moment: Any  # At least the integral of the distance from the centre along the edges.


def _group_rows(lanes: int) -> int:
    return SUMMARY_ROWS + EDGE_ROWS * lanes


def _summary_rows(tree: View, group: Any) -> list[Any]:
    return tree.from_end((group + 1) * _group_rows(tree.lanes), SUMMARY_ROWS)


def _edge_rows(tree: View, block: Any) -> list[Any]:
    back = (block >> tree.shift) * _group_rows(tree.lanes) + ((block & (tree.lanes - 1)) + 1) * EDGE_ROWS
    return tree.from_end(back, EDGE_ROWS)


@inline
def summary(tree: View, group: Any) -> Summary:
    rows = _summary_rows(tree, group)
    return Summary(V3(*rows[:3]), V3(*rows[3:6]), let(rows[6]), let(rows[7]))


@inline
def edges(tree: View, block: Any) -> tuple[V3, V3]:
    """Their starts and ends. Spare lanes hold edges of no length."""
    rows = _edge_rows(tree, block)
    return V3(*rows[:3]), V3(*rows[3:])


def _mix(bits: Any) -> Any:
    """The finaliser of Steele, Lea and Flood's SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = let((bits ^ bits >> shift) * ti.lang.expr.Expr(factor, dtype=ti.u64))
    return let(bits ^ bits >> 31)


def _hash(point: V3) -> Any:
    def bits(x: Any) -> Any:  # 0 and -0 are one position.
        return ti.cast(where(x == 0.0, 1, ti.bit_cast(x, real().bits)), ti.u64)

    x, y, z = (each(bits, coordinate) for coordinate in point)
    return _mix(_mix(_mix(x) + y) + z)


@inline
def _hashes(tree: View, node: Any) -> Bundle:
    """For the edge from each corner of a leaf's faces: a key for both directions, and a signed weight."""
    ends = [_hash(corner) for corner in leaf_corners(tree.leaf(node))]
    pairs = list(zip(ends, ends[1:] + ends[:1]))
    keys = [_mix(a + b) for a, b in pairs]
    return Bundle(
        keys=keys, weights=[let((a - b) * (key | ti.cast(1, ti.u64))) for (a, b), key in zip(pairs, keys)]
    )


@inline
def _cell(tables: Any, table: Any, key: Any) -> Any:
    """Rows 2 i and 2 i + 1 of `tables` belong to item i, and use different halves of the key."""
    return at(
        tables, table, ti.cast(key >> ti.cast((table & 1) * 32, ti.u64), ti.i32) & (tables.shape[1] - 1)
    )


@inline
def _faces_in(tree: View, leaf: Any) -> Any:
    return minimum(tree.note(COUNT) - (leaf << tree.shift), tree.lanes)


@inline
def _tally(wide: bool, cell: Any, weight: Any) -> None:
    weight = let(ti.cast(weight, ti.i64))
    if wide:
        put(cell, cell + weight)
    else:
        let(ti.atomic_add(cell, weight))


@ti.kernel
def tally_edges(
    wide: Static,
    tables: Longs2,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    leaves: Int,
):
    """On the CPU a task has a table to itself. On a GPU it has a leaf, and the tables start at zero."""
    for task in range(tables.shape[0] * (1 if ti.static(wide) else leaves)):
        table, begin, end = span(task, leaves, leaves if ti.static(wide) else 1)
        tree = View(True, rows, info, table >> 1, first_leaf, leaves_at, size)
        if ti.static(wide):
            for i in range(tables.shape[1]):
                tables[table, i] = ti.i64(0)
        for leaf in range(begin, end):
            if _faces_in(tree, leaf) > 0:
                hashes = _hashes(tree, first_leaf + leaf)
                for i in range(_faces_in(tree, leaf)):
                    for k in ti.static(range(3)):
                        _tally(
                            wide, _cell(tables, table, lane(hashes.keys[k], i)), lane(hashes.weights[k], i)
                        )


@ti.kernel
def mark_edges(
    tables: Longs2,
    marks: Longs2,
    counts: Ints2,
    doubled: Ints1,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    block: Int,
):
    """Bit 3 i + k of a leaf's mark is set if the edge from corner k of its face i is kept.

    An edge that seems to be run twice the same way sets `doubled` for its item.
    """
    for task in range(info.shape[0] * ((marks.shape[1] - 1) // block + 1)):
        item, begin, end = span(task, marks.shape[1], block)
        tree = View(True, rows, info, item, first_leaf, leaves_at, size)
        for leaf in range(begin, end):
            mark, count = ti.i64(0), 0
            if _faces_in(tree, leaf) > 0:
                hashes = _hashes(tree, first_leaf + leaf)
                for i in range(_faces_in(tree, leaf)):
                    for k in ti.static(range(3)):
                        key = lane(hashes.keys[k], i)
                        if _cell(tables, 2 * item, key) != 0 and _cell(tables, 2 * item + 1, key) != 0:
                            mark |= ti.i64(1) << ti.i64(3 * i + k)
                            count += 1
                            twice = 2 * ti.i64(lane(hashes.weights[k], i))
                            if (
                                _cell(tables, 2 * item, key) == twice
                                or _cell(tables, 2 * item + 1, key) == twice
                            ):
                                ti.atomic_max(doubled[item], 1)
            marks[item, leaf], counts[item, leaf] = mark, count


@ti.func
def _find_edge(marks: Static, ends: Static, item: Int, number: Int):
    """The leaf and the bit of the kept edge with this number. `ends` are the running counts."""
    leaf, last = 0, ends.shape[1] - 1
    while leaf < last:
        middle = (leaf + last) >> 1
        before = ends[item, middle] <= number
        leaf, last = where(before, middle + 1, leaf), where(before, last, middle)
    bit, left, mark = 63, ends[item, leaf] - number, marks[item, leaf]
    while left > 0:
        bit -= 1
        left -= ti.i32(mark >> ti.i64(bit)) & 1
    return leaf, bit


@inline
def _copy_edge(tree: View, leaf: Any, bit: Any, block: Any, place: Any, spare: Any) -> None:
    corners = leaf_corners([lane(row, bit // 3) for row in tree.leaf(tree.first_leaf + leaf)[:9]])
    start, end = edge(bit % 3, *corners)
    for row, value in zip(_edge_rows(tree, block), [*start, *choose(spare, start, end)]):
        put(lane(row, place), value)


@inline
def _summarise(tree: View, block: Any) -> None:
    a, b = edges(tree, block)
    lengths = root(dot(b - a, b - a))
    centre = V3(*(across(add, x) * (0.5 / tree.lanes) for x in a + b))
    from_a, from_b = (root(dot(x - centre, x - centre)) for x in (a, b))
    radius, moment = across(maximum, maximum(from_a, from_b)), across(add, lengths * (from_a + from_b)) * 0.5
    values = [*centre, *(across(add, x) for x in b - a), radius, moment]
    for row, value in zip(_summary_rows(tree, block >> tree.shift), values):
        put(lane(row, block & (tree.lanes - 1)), value)


@ti.kernel
def gather_edges(
    marks: Longs2,
    ends: Ints2,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    blocks: Int,
    step: Int,
):
    for task in range(info.shape[0] * ((blocks - 1) // step + 1)):
        item, begin, end = span(task, blocks, step)
        tree = View(True, rows, info, item, first_leaf, leaves_at, size)
        count = tree.note(BOUNDARY)
        for block in range(begin, minimum(end, (count + tree.lanes - 1) >> tree.shift)):
            for place in range(tree.lanes):
                number = (block << tree.shift) + place
                leaf, bit = _find_edge(marks, ends, item, minimum(number, count - 1))
                _copy_edge(tree, leaf, bit, block, place, number >= count)
            _summarise(tree, block)


def _most_edges(faces: int, lanes: int) -> int:
    """From an item's own faces, so that its results do not depend on how far it is padded."""
    room = inner_nodes(faces, lanes) * MOMENT_ROWS
    return min(room // _group_rows(lanes) * lanes**2, EDGES_PER_ROOT * isqrt(faces))


def find_boundary(backend: Backend, tree: Tree, faces: int) -> tuple[bool, list[int]]:
    """Store the boundary of each item's `faces`. Gives whether any needs moments instead, and the items in
    which an edge is run twice more one way than the other."""
    rows, info, wide = tree.rows, tree.info, backend.variant.wide
    items, lanes = info[..., 0].numel(), rows.shape[-1]
    leaves = -(-faces // lanes)
    tables = empty(rows, 2 * items, 1 << (faces // 2).bit_length(), dtype=torch.int64)
    marks, counts = (empty(rows, items, leaves, dtype=dtype) for dtype in (torch.int64, torch.int32))
    launch(
        backend,
        tally_edges,
        rows.dtype,
        (wide,),
        tables if wide else tables.zero_(),
        *tree.arguments(),
        leaves,
    )
    step, doubled = grain(backend, items, leaves, 64), info.new_zeros(items)
    launch(backend, mark_edges, rows.dtype, (), tables, marks, counts, doubled, *tree.arguments(), step)

    ends = counts.cumsum(1, dtype=torch.int32)
    sizes, totals, doubts = torch.stack([info[..., COUNT].flatten(), ends[:, -1], doubled]).tolist()
    found = [n if n <= _most_edges(size, lanes) else USE_MOMENTS for n, size in zip(totals, sizes)]
    info[..., BOUNDARY] = info.new_tensor(found).view(info.shape[:-1])
    if max(found) > 0:
        blocks = -(-max(found) // lanes)
        arrays = marks, ends, *tree.arguments()
        launch(backend, gather_edges, rows.dtype, (), *arrays, blocks, grain(backend, items, blocks, 64))
    return USE_MOMENTS in found, [item for item, doubt in enumerate(doubts) if doubt]


def has_flipped(verts: Tensor, faces: Tensor) -> bool:
    """Whether the only two faces at some edge run it the same way. Where more meet, that may be meant."""
    starts = (
        (verts[faces[faces[:, 0] >= 0]].flatten(0, 1) + 0).unique(dim=0, return_inverse=True)[1].view(-1, 3)
    )
    starts = starts[(starts != starts.roll(1, 1)).all(1)]
    ends = starts.roll(1, 1)
    edge = (starts.minimum(ends) * faces.numel() + starts.maximum(ends)).unique(return_inverse=True)[1]
    uses = edge.flatten().bincount()
    return bool(((uses == 2) & (edge[starts < ends].bincount(minlength=len(uses)) != 1)).any())
