"""Farthest point sampling on the CPU, pruned with the tree.

Each node knows the widest gap under it, a gap being a point's squared distance to the chosen set. A pick can
lower gaps only in a box that is nearer to it than that (Han and others, "QuickFPS", 2023).
"""

from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    at,
    dot,
    id_as_real,
    inline,
    lane,
    lane_numbers,
    let,
    maximum,
    minimum,
    power_of_two,
    read_padded,
    real_as_id,
    where,
)
from geomtaichi_kernels.dsl.tasks import worker
from geomtaichi_kernels.runtime.annotations import (
    Int,
    IntRows,
    Ints2,
    Longs2,
    RealRows,
    Reals3,
    Static,
    Value,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import in_slices, launch
from geomtaichi_kernels.search.schedule import stack_rows
from geomtaichi_kernels.search.walk import Stack, walk
from geomtaichi_kernels.tree.layout import COUNT, POWER, Tree, View, box_gap


@inline
def _widest(gaps: Any, ids: Any) -> tuple[Any, Any]:
    top = across(maximum, gaps)
    return top, across(minimum, where(gaps == top, ids, NO_ID))


@inline
class Pick(Bundle):
    """Lowers the gaps to one more point. From `first`, `gaps` has a row for each node and leaf, with a
    lane for each child or point, and then a row of ids for each node. A chosen point's gap is -1."""

    cutoff = NO_ID - 1

    def __init__(
        self, tree: View, gaps: Any, first: Any, nodes: Any, point: V3, index: Any, fresh: Any
    ) -> None:
        self.gaps, self.first, self.ids_at = gaps, first, let(first + nodes)
        self.point, self.index, self.fresh = point * power_of_two(tree.note(POWER)), index, let(fresh)

    @inline
    def rows(self, node: Any) -> tuple[Any, Any]:
        return at(self.gaps, self.first + node), at(self.gaps, self.ids_at + node)

    @inline
    def visit_node(self, tree: View, node: Any, key: Any) -> Any:
        away, (gaps, ids) = box_gap(*tree.boxes(node), self.point, self.point), self.rows(node)
        nearer = dot(away, away) < where(self.fresh, INF, gaps)
        return where(
            nearer | ((real_as_id(ids) == self.index) & (gaps >= 0.0)), lane_numbers(tree.lanes), NO_ID
        )

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        leaf, old = tree.leaf(node), self.gaps[self.first + node]
        offset, ids = V3(*leaf[:3]) - self.point, real_as_id(leaf[3])
        gaps = minimum(dot(offset, offset), where(self.fresh, INF, old))
        gaps = where((leaf[0] < INF) & (ids != self.index), gaps, -1.0)
        self.gaps[self.first + node] = gaps
        self._report(tree, node, *_widest(gaps, ids))

    @ti.func
    def _report(self, tree: Static, node: Int, top: Value, owner: Int):
        """Carry a new widest gap up the tree, as far as it changes anything."""
        while node > 0:
            place, node = tree.place(node), tree.parent(node)
            gaps, stored = self.rows(node)
            if lane(gaps, place) == top and real_as_id(lane(stored, place)) == owner:
                break
            own = lane_numbers(tree.lanes) == place
            gaps, ids = where(own, top, gaps), where(own, owner, real_as_id(stored))
            self.gaps[self.first + node], self.gaps[self.ids_at + node] = gaps, id_as_real(ids)
            top, owner = _widest(gaps, ids)


@ti.kernel
def farthest_pruned(
    points: Reals3,
    gaps: RealRows,
    stack_rows: IntRows,
    chosen: Longs2,
    nodes: Int,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    first_step: Int,
    steps: Int,
):
    for item in range(chosen.shape[0]):
        tree = View(False, rows, info, item, first_leaf, leaves_at, size)
        stack, first = Stack(True, stack_rows, worker(True, item), tree.lanes), item * (nodes + first_leaf)
        for step in range(first_step, minimum(first_step + steps, tree.note(COUNT) - 1)):
            latest = ti.i32(chosen[item, step])
            pick = Pick(tree, gaps, first, nodes, read_padded(points, item, latest), latest, step == 0)
            walk(tree, pick, stack)
            widest, ids = pick.rows(0)
            chosen[item, step + 1] = _widest(widest, real_as_id(ids))[1]


def search(backend: Backend, tree: Tree, points: Tensor, chosen: Tensor) -> None:
    """Fill the rest of `chosen` (..., k), which holds the first index and then -1."""
    items, lanes, first_leaf = tree.info[..., 0].numel(), tree.rows.shape[-1], tree.layout.first_leaf
    nodes = first_leaf + points.shape[-2] // lanes + 1
    gaps = empty(points, items * (nodes + first_leaf), lanes).fill_(-1)
    values = points, gaps, stack_rows(backend, lanes), chosen, nodes, *tree.arguments()

    def run(first: int, count: int) -> None:
        launch(backend, farthest_pruned, points.dtype, (), *values, first, count, serial=items == 1)

    in_slices(backend, chosen.shape[-1] - 1, 4 * points.numel(), run)
