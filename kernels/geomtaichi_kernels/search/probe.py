"""What all tree searches share: their inputs, the base class of their probes, and their one kernel."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    NO_ID,
    V3,
    Bundle,
    at,
    inline,
    lane_numbers,
    let,
    order_key,
    real_as_id,
    where,
)
from geomtaichi_kernels.dsl.tasks import slot, slots_of, span, worker
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.annotations import (
    DoubleRows,
    Given1,
    Given3,
    Int,
    IntRows,
    Ints2,
    Ints3,
    RealRows,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, slot_table, tasks
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import in_slices, launch
from geomtaichi_kernels.search import schedule
from geomtaichi_kernels.search.candidates import SLACK, Candidates, keeping, offer
from geomtaichi_kernels.search.walk import Stack
from geomtaichi_kernels.tree import reuse
from geomtaichi_kernels.tree.layout import POWER, STATE, VALID, Kept, Tree, View

MOST_READ = 5


class Inputs(NamedTuple):
    """A search's tensors, with equally many batch axes. The tree is over the targets, or their faces."""

    queries: Tensor  # (..., P, D), points or the vertices of `query_faces`
    targets: Tensor  # (..., N, D), the same for `target_faces`
    query_faces: Any = None  # (..., F, 3)
    target_faces: Any = None
    directions: Any = None  # (..., P, 3), a second vector for each query
    limits: Any = None  # (..., P or 1, L), distances such as a radius
    lengths: Any = None  # (...), how many targets count


@inline
class Probe(Bundle):
    """One query on its way down the tree, nearest child first, within a radius that shrinks.

    A subclass is a kind of query. In the kernel, its `__init__(task, turn)` loads the query and calls
    `start`; `bound(low, high)` gives lower bounds for boxes; `test(leaf)` gives distances and ids for a
    leaf; and `write()` records the result. The class methods run on the host.
    """

    triangles = False  # Whether the tree holds faces.
    point_queries = True  # Whether each row is one of `queries`, so that rows can be sorted by position.
    # The kernel's `task` has the fields of `Inputs` that it `reads`, the `hits`, and one more `output`.
    reads: tuple[str, ...] = ("queries",)
    output = "index"
    packets: tuple[Any, ...] = ()  # What takes several queries down the tree together, for k = 1 and above.

    @classmethod
    def allocate(cls, inputs: Inputs, batch: tuple[int, ...], k: int) -> list[Tensor]:
        """The hits (..., rows, columns) and the other output. By default, one face for each row."""
        rows = (*batch, (inputs.queries if cls.point_queries else inputs.query_faces).shape[-2])
        return [
            empty(inputs.queries, *rows, 4, dtype=torch.int32),
            empty(inputs.queries, *rows, dtype=torch.int64),
        ]

    @classmethod
    def tree_for(cls, backend: Backend, inputs: Inputs, kept: Kept | None) -> Tree:
        return reuse.current(backend, kept, inputs.targets, inputs.target_faces, inputs.lengths)

    @classmethod
    def run(cls, backend: Backend, inputs: Inputs, kept: Any, k: int, hits: Tensor, output: Tensor) -> None:
        cls.search(backend, cls.tree_for(backend, inputs, kept), inputs, k, hits, output)

    @classmethod
    def slowest(cls, tree: Tree, primitives: int) -> int:
        """Nanoseconds for a query that has to try everything. Two faces take long to compare."""
        return primitives * (30 if cls.triangles and not cls.point_queries else 1)

    @classmethod
    def search(
        cls, backend: Backend, tree: Tree, inputs: Inputs, k: int, hits: Tensor, output: Tensor,
        records: Any = None,
    ) -> None:  # fmt: skip
        """`records` are the queries in k-d order, if that is known already."""
        if not hits.numel():
            return
        like, batch, rows, wide = inputs.queries, hits.shape[:-2], hits.shape[-2], backend.variant.wide
        if records is None and inputs.lengths is None and like.is_set_to(inputs.targets):
            records = tree.records
        primitives = (inputs.target_faces if cls.triangles else inputs.targets).shape[-2]
        cost = (cls.slowest(tree, primitives) if wide else primitives) + 100 * k
        job = schedule.Job(cls, tree, like, records, batch, rows, k, cost)
        scheduler = schedule.scheduler(backend, job, primitives)
        plan = scheduler.plan(backend, job)
        given = [*(getattr(inputs, name) for name in cls.reads), *[None] * (MOST_READ - len(cls.reads))]
        values = *given, slot_table(batch, *given, tree.info), hits, output, *plan, *tree.arguments()
        statics, serial = (cls, scheduler, keeping(k)), wide and prod(batch) * rows <= schedule.FEW
        run = partial(launch, backend, search_tree, like.dtype, statics, *values, serial=serial)
        in_slices(backend, tasks(prod(batch), rows, plan.block), cost * plan.block, run)

    def start(self, task: Bundle, row: Any, finite: Any, limit: Any) -> None:
        """Nothing further than `limit` is found, and nothing at all for a query that is not `finite`."""
        self.task, self.row, self.active = task, row, let(finite)
        self.why = where(task.valid & self.active, MISSING, BROKEN)
        self.best = Candidates(
            task.many, limit, task.k, task.best_rows, task.worker, task.wide, task.tree.lanes
        )
        self.cutoff = self.best.bound

    @inline
    def own(self, output: Any) -> Any:
        """This row's element of an output that has one for each row."""
        return at(output, self.task.item * self.task.hits.shape[1] + self.row)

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


@inline
def _task(kind: Any, given: list[Any], slots: list[Any], output: Any, **more: Any) -> Bundle:
    """What a probe works with. A mesh's vertices and faces are one bundle."""
    arrays = {name: Bundle(array=array, slot=slot) for name, array, slot in zip(kind.reads, given, slots)}
    for points, cells in ("queries", "query_faces"), ("targets", "target_faces"):
        verts, faces = (arrays.pop(name, Bundle(array=None, slot=None)) for name in (points, cells))
        arrays[points] = Bundle(
            verts=verts.array, verts_slot=verts.slot, faces=faces.array, cells_slot=faces.slot
        )
    return Bundle(**arrays, **{kind.output: output}, **more)


@inline
def _run(kind: Any, scheduler: Any, task: Bundle, begin: Any, end: Any) -> None:
    task.queue = scheduler.queue(kind, task, begin, end)
    scheduler.run(kind, task, end - begin if scheduler.wide else 1)


@ti.kernel
def search_tree(
    kind: Static,
    scheduler: Static,
    many: Static,
    a: Given3,
    b: Given3,
    c: Given3,
    d: Given3,
    e: Given3,
    slots: Ints2,
    hits: Ints3,
    output: Given1,
    block: Int,
    order: Ints2,
    records: RealRows,
    stack_rows: IntRows,
    best_rows: DoubleRows,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    first_task: Int,
    count: Int,
):
    """`a` to `e` are what the probe reads. Then come a scheduler's `Plan`, and the tree."""
    wide = ti.static(scheduler.wide)
    for counted in range(count):
        number = first_task + counted
        item, begin, end = span(number, hits.shape[1], block)
        tree = View(kind.triangles, rows, info, slot(slots, item, MOST_READ), first_leaf, leaves_at, size)
        own = worker(wide, number)
        task = _task(
            kind, [a, b, c, d, e], slots_of(slots, item, ti.static(len(kind.reads))), output,
            tree=tree, power=let(tree.note(POWER)), valid=let(tree.note(STATE) == VALID),
            wide=wide, worker=own, stack=Stack(wide, stack_rows, own, tree.lanes), order=order,
            many=many, k=hits.shape[2] if ti.static(many) else 1, best_rows=best_rows, records=records,
            item=item, hits=hits,
        )  # fmt: skip
        _run(kind, scheduler, task, begin, end)
