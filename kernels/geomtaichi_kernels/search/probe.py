"""What all tree searches share: their inputs, the base class of their probes, and their one kernel."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.hits import BROKEN, MISSING
from geomtaichi_kernels.lanes import (
    NO_ID,
    V3,
    Bundle,
    at,
    inline,
    lane_numbers,
    let,
    minimum,
    order_key,
    real_as_id,
    where,
)
from geomtaichi_kernels.runtime.annotations import (
    DoubleRows,
    Int,
    IntRows,
    Ints2,
    Ints3,
    Longs1,
    Longs3,
    RealRows,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import (
    empty,
    slot_table,
    slots_of,
    span,
    task_count,
    tasks,
    worker,
    workers,
)
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import in_slices, launch
from geomtaichi_kernels.search import schedule
from geomtaichi_kernels.search.candidates import SLACK, Candidates, candidate_rows, keeping, offer
from geomtaichi_kernels.search.packets import Ordered, Packet
from geomtaichi_kernels.search.walk import Stack, walk
from geomtaichi_kernels.tree import reuse
from geomtaichi_kernels.tree.build import in_order
from geomtaichi_kernels.tree.layout import COUNT, POWER, SOUND, STATE, Kept, Tree, View


class Inputs(NamedTuple):
    """A search's tensors, with equally many batch axes. The tree is over the targets, or their faces."""

    queries: Tensor  # (..., P, D), points or the vertices of `query_faces`
    targets: Tensor  # (..., N, D), the same for `target_faces`
    query_faces: Any = None  # (..., F, 3)
    target_faces: Any = None
    directions: Any = None  # (..., P, 3), a second vector for each query
    limits: Any = None  # (..., P or 1, L), distances such as a radius
    lengths: Any = None  # (...), how many targets count


def _records_of(backend: Backend, inputs: Inputs, tree: Tree) -> Any:
    """The queries in k-d order. If they are the targets too, the build has found it."""
    if tree.records is not None and inputs.lengths is None and inputs.queries.is_set_to(inputs.targets):
        return tree.records
    return in_order(backend, inputs.queries)


@inline
class Probe(Bundle):
    """One query on its way down the tree, nearest child first, within a radius that shrinks.

    A subclass is a kind of query. In the kernel, its `__init__(task, turn)` loads the query and calls
    `start`; `bound(low, high)` gives lower bounds for boxes; `test(leaf)` gives distances and ids for a
    leaf; and `write()` records the result. The class methods run on the host.
    """

    triangles = False  # Whether the tree holds faces.
    point_queries = True  # Whether each row is one of `queries`, so that rows can be sorted by position.

    @classmethod
    def allocate(cls, inputs: Inputs, batch: tuple[int, ...], k: int) -> list[Tensor]:
        """The hits (..., rows, columns) and the index. By default, one face for each row."""
        rows = (*batch, (inputs.queries if cls.point_queries else inputs.query_faces).shape[-2])
        return [
            empty(inputs.queries, *rows, 4, dtype=torch.int32),
            empty(inputs.queries, *rows, dtype=torch.int64),
        ]

    @classmethod
    def tree_for(cls, backend: Backend, inputs: Inputs, kept: Kept | None) -> Tree:
        return reuse.current(backend, kept, inputs.targets, inputs.target_faces, inputs.lengths)

    @classmethod
    def run(cls, backend: Backend, inputs: Inputs, kept: Any, k: int, hits: Tensor, index: Tensor) -> None:
        cls.search(backend, cls.tree_for(backend, inputs, kept), inputs, k, hits, index)

    @classmethod
    def slowest(cls, tree: Tree, primitives: int) -> int:
        """Nanoseconds for a query that has to try everything. Two faces take long to compare."""
        return primitives * (30 if cls.triangles and not cls.point_queries else 1)

    @classmethod
    def packet(cls, k: int, lanes: int) -> type[Packet] | None:
        """What takes several of these queries down the tree together, if anything does."""
        return None

    @classmethod
    def search(
        cls,
        backend: Backend,
        tree: Tree,
        inputs: Inputs,
        k: int,
        hits: Tensor,
        index: Tensor,
        records: Any = None,
    ) -> None:
        """`records` are the queries in k-d order, if that is known already."""
        if not hits.numel():
            return
        like, batch, rows, wide = inputs.queries, hits.shape[:-2], hits.shape[-2], backend.variant.wide
        items, lanes = prod(batch), tree.rows.shape[-1]
        primitives = (inputs.target_faces if cls.triangles else inputs.targets).shape[-2]
        packet = cls.packet(k, lanes) if wide and schedule.dense(like, primitives) else None
        in_records = packet is not None
        if k > 1 and not schedule.ROW_FITS_REGISTER:  # The queries go one by one, but in the same order.
            packet = None
        cost = (cls.slowest(tree, primitives) if wide else primitives) + 100 * k
        block, order, stack = schedule.plan(backend, like, items, rows, cost, in_records)
        total = tasks(items, rows, block)
        if packet is None:
            best = candidate_rows(backend, like, workers(backend, total), k)
        else:
            best = packet.scratch(backend, like, k)
        if not in_records:
            records = None
        elif records is None:
            records = _records_of(backend, inputs, tree)
        if cls.point_queries and not wide:
            order = schedule.sort_on_device(backend, tree, like, batch)
        statics = cls, keeping(k), wide, in_records, packet, lanes if packet else 1
        arrays = *inputs[:-1], slot_table(batch, *inputs[:-1], tree.info), order, records, stack, best
        values, serial = (
            (*arrays, hits, index, block, *tree.arguments()),
            wide and items * rows <= schedule.FEW,
        )
        run = partial(launch, backend, search_tree, like.dtype, statics, *values, serial=serial)
        in_slices(backend, total, cost * block, run)

    def start(self, task: Bundle, row: Any, finite: Any, limit: Any) -> None:
        """Nothing further than `limit` is found, and nothing at all for a query that is not `finite`."""
        self.task, self.row, self.active = task, row, let(finite)
        self.why = where(task.sound & self.active, MISSING, BROKEN)
        self.best = Candidates(
            task.many, limit, task.k, task.best_rows, task.worker, task.wide, task.tree.lanes
        )
        self.cutoff = self.best.bound

    @inline
    def index(self) -> Any:
        """This row's element of an index that has one for each row."""
        return at(self.task.index, self.task.item * self.task.hits.shape[1] + self.row)

    @staticmethod
    @inline
    def floor(bounds: Any, low: V3, high: V3) -> Any:
        """The least that `test` can give in a box, where rounding can take it under the bound."""
        return bounds

    @ti.func
    def visit_node(self, tree: Static, node: Int, key: Int):
        bounds = self.bound(*tree.boxes(node))
        # With the lane in a key's low bits, one minimum finds both. That rounds down, which is safe.
        keys = order_key(bounds) & -tree.lanes | lane_numbers(tree.lanes)
        if key >= self.cutoff - 2 * tree.lanes - SLACK:
            # Perhaps a tie, which only a lower id can win. Without this, duplicates cost O(n) each.
            tied = (self.floor(bounds, *tree.boxes(node)) >= self.best.distance) & (
                real_as_id(tree.lowest_ids(node)) > self.best.id
            )
            keys = where(tied, NO_ID, keys)
        return keys

    @inline
    def visit_leaf(self, tree: View, node: Any) -> None:
        offer(self.best, *self.test(tree.leaf(node)))


@ti.kernel
def search_tree(
    kind: Static,
    many: Static,
    wide: Static,
    in_records: Static,
    packet: Static,
    step: Static,
    queries: Reals3,
    targets: Reals3,
    query_faces: Longs3,
    target_faces: Longs3,
    directions: Reals3,
    limits: Reals3,
    slots: Ints2,
    order: Ints2,
    records: RealRows,
    stack_rows: IntRows,
    best_rows: DoubleRows,
    hits: Ints3,
    index: Longs1,
    block: Int,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    first_task: Int,
    count: Int,
):
    for counted in range(task_count(count)):
        number = first_task + counted
        item, begin, end = span(number, hits.shape[1], block)
        if ti.static(not wide):
            begin = schedule.sorted_row(order, item, begin)
            end = begin + 1
        q, t, qf, tf, direction_slot, limit_slot, tree_slot = slots_of(slots, item, 7)
        tree, own = (
            View(kind.triangles, rows, info, tree_slot, first_leaf, leaves_at, size),
            worker(wide, number),
        )
        ordered = ti.static(wide and kind.point_queries)
        task = Bundle(
            queries=Bundle(verts=queries, verts_slot=q, faces=query_faces, cells_slot=qf),
            targets=Bundle(verts=targets, verts_slot=t, faces=target_faces, cells_slot=tf),
            directions=Bundle(array=directions, slot=direction_slot),
            limits=Bundle(array=limits, slot=limit_slot),
            queue=Ordered(records, q * queries.shape[1] + begin) if ti.static(in_records)
            else schedule.Queue(ordered, tree, queries, q, begin, end, order, own),
            tree=tree, power=let(tree.note(POWER)), sound=let(tree.note(STATE) == SOUND),
            wide=wide, worker=own, stack=Stack(wide, stack_rows, own, tree.lanes),
            many=many, k=hits.shape[2] if ti.static(many) else 1, best_rows=best_rows,
            item=item, hits=hits, index=index,
        )  # fmt: skip
        filled = tree.note(COUNT) > 0
        for group in range((end - begin + step - 1) // step):
            if ti.static(step == 1):
                probe = kind(task, group)
                if filled and probe.active:
                    walk(tree, probe, task.stack)
                probe.write()
            else:
                members = minimum(end - begin - group * step, step)
                together = packet(kind, task, group * step, members)
                if filled:
                    walk(tree, together, task.stack)
                    together.finish(task)
                for place in range(members):
                    probe = kind(task, group * step + place)
                    together.hand_over(probe, place)
                    probe.write()
