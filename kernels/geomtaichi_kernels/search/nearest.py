"""Tree searches: the k nearest points, the nearest face to a point, the nearest point to a face."""

from math import prod
from typing import Any

import taichi as ti
from torch import Tensor

from geomtaichi_kernels import hits as hit_rows
from geomtaichi_kernels import triangle
from geomtaichi_kernels.hits import BROKEN, MISSING
from geomtaichi_kernels.lanes import (
    NO_ID,
    V3,
    Bundle,
    inline,
    let,
    power_of_two,
    read3,
    where,
)
from geomtaichi_kernels.runtime.annotations import (
    DoubleRows,
    Int,
    IntRows,
    Ints2,
    Ints3,
    Longs2,
    Longs3,
    Real,
    RealRows,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import count_tasks, slot, slot_table, span, tasks
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.search import schedule
from geomtaichi_kernels.search.candidates import Candidates, candidate_rows, write_neighbors
from geomtaichi_kernels.search.probes import FROM_TRIANGLE, TO_TRIANGLES, Probe
from geomtaichi_kernels.search.walk import Stack, walk, worker, workers
from geomtaichi_kernels.tree.fill import corners_of
from geomtaichi_kernels.tree.layout import COUNT, ID_SHIFT, POWER, SOUND, STATE, Tree, View, layout


@inline
def _query(metric: int, queue: schedule.Queue, source: Bundle, turn: Any) -> tuple[Any, list[V3]]:
    """The row, and its point or its face's corners."""
    if metric == FROM_TRIANGLE:
        row = let(queue.begin + turn)
        return row, corners_of(source, True, row)
    row, point = queue.take(turn)
    return row, [point]


@ti.kernel
def search_tree(
    metric: Static,
    many: Static,
    wide: Static,
    queries: Reals3,
    faces: Longs3,
    targets: Reals3,
    slots: Ints2,
    rows: RealRows,
    info: Ints2,
    order: Ints2,
    stack_rows: IntRows,
    best_rows: DoubleRows,
    hits: Ints3,
    neighbors: Longs3,
    index: Longs2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    block: Int,
    radius: Real,
):
    for task in range(count_tasks(hits, block)):
        item, begin, end = span(task, hits.shape[1], block)
        source = Bundle(
            verts=queries,
            faces=faces,
            verts_slot=let(slot(slots, item, 0)),
            cells_slot=let(slot(slots, item, 1)),
        )
        tree = View(metric == TO_TRIANGLES, rows, info, slot(slots, item, 2), first_leaf, leaves_at, size)
        share, k = worker(wide, task), hits.shape[2] if ti.static(many) else 1
        stack = Stack(wide, stack_rows, share, tree.lanes)
        power, filled, sound = tree.note(POWER), tree.note(COUNT) > 0, tree.note(STATE) == SOUND
        ordered = ti.static(wide and metric != FROM_TRIANGLE)
        queue = schedule.Queue(ordered, tree, queries, source.verts_slot, begin, end, order, share)
        for turn in range(queue.count):
            if ti.static(metric == FROM_TRIANGLE):
                if faces[source.cells_slot, begin + turn, 0] < 0:
                    hit_rows.write_nothing(hits, item, begin + turn, MISSING)
                    index[item, begin + turn] = -1
                    continue
            row, corners = _query(metric, queue, source, turn)
            probe = Probe(metric, corners, power, radius)
            best = Candidates(many, probe.limit, k, best_rows, share, wide, tree.lanes)
            if filled and probe.finite:
                walk(tree, probe, best, stack)
            why = where(sound & probe.finite, MISSING, BROKEN)
            if ti.static(metric < TO_TRIANGLES):
                write_neighbors(best, why, hits, neighbors, item, row)
            elif best.id == NO_ID:
                hit_rows.write_nothing(hits, item, row, why)
                index[item, row] = -1
            elif ti.static(metric == TO_TRIANGLES):
                face = best.id >> ID_SHIFT
                hit_rows.write(
                    hits, item, row, faces, source.cells_slot, face, best.id >> 4 & 3, best.id & 15
                )
                index[item, row] = face
            else:
                point = read3(targets, slot(slots, item, 3), best.id) * power_of_two(power)
                feature = triangle.feature(triangle.measure(point, probe.fields))
                hit_rows.write(hits, item, row, faces, source.cells_slot, row, probe.turn, feature)
                index[item, row] = best.id


def search(
    backend: Backend,
    metric: int,
    tree: Tree,
    queries: Tensor,
    faces: Tensor | None,
    targets: Tensor,
    radius: float,
    hits: Tensor,
    index: Tensor,
) -> None:
    """Fill `hits` and `index`. `faces` belong to `queries` for FROM_TRIANGLE, and else to `targets`."""
    batch, count = hits.shape[:-2], hits.shape[-2]
    items, k = prod(batch), hits.shape[-1] if metric < TO_TRIANGLES else 1
    capacity = (faces if faces is not None and metric == TO_TRIANGLES else targets).shape[-2]
    plan = layout(capacity, tree.rows.shape[-1], metric == TO_TRIANGLES)
    block, order, stack = schedule.plan(backend, queries, items, count)
    launch(
        backend,
        search_tree,
        queries.dtype,
        (metric, k > 1, backend.variant.wide),
        queries,
        faces,
        targets if metric == FROM_TRIANGLE else None,
        slot_table(batch, queries, faces, tree.info, targets),
        *tree,
        order,
        stack,
        candidate_rows(backend, queries, workers(backend, tasks(items, count, block)), k),
        hits,
        *((index, None) if metric < TO_TRIANGLES else (None, index)),
        plan.first_leaf,
        plan.leaves_at,
        plan.size,
        block,
        radius,
    )
