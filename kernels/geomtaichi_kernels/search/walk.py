"""The one traversal of the tree."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    NO_ID,
    Bundle,
    across,
    at,
    inline,
    lane,
    let,
    minimum,
    put,
    split,
    spread,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import Static
from geomtaichi_kernels.runtime.compiler import ti

# Rows in a stack: enough for the deepest tree, which has four lanes and 2^29 points.
STACK_ROWS = 16


@inline
class Stack(Bundle):
    """For each level, the keys of the children still to visit. Taichi has no local array of vectors,
    so the CPU uses scratch rows, and a GPU thread uses local scalars."""

    def __init__(self, wide: bool, scratch: Any, worker: Any, lanes: int) -> None:
        self.wide = wide
        self.cells = scratch if wide else [spread(0, STACK_ROWS) for _ in range(lanes)]
        self.first = let(worker * STACK_ROWS) if wide else 0

    @inline
    def get(self, level: Any) -> Any:
        if self.wide:
            return let(at(self.cells, self.first + level))
        return vector([let(lane(column, level)) for column in self.cells])

    @inline
    def set(self, level: Any, keys: Any) -> None:
        if self.wide:
            put(at(self.cells, self.first + level), keys)
            return
        for column, key in zip(self.cells, split(keys)):
            put(lane(column, level), key)


@ti.func
def walk(tree: Static, visitor: Static, stack: Static):
    """Depth first, lowest key first, and never to a child whose key is above `visitor.cutoff`.

    `visitor.visit_node(tree, node, key)` gives an int32 key for each child, with its lane in the low
    bits, or NO_ID. `visitor.visit_leaf(tree, node)` may lower the cutoff.
    """
    node, level, key = 0, -1, 0
    while True:
        keys = spread(0, tree.lanes)
        if node < tree.first_leaf:
            level += 1
            keys = visitor.visit_node(tree, node, key)
        else:
            visitor.visit_leaf(tree, node)
            node, keys = tree.parent(node), stack.get(level)
        key = across(minimum, keys)
        while key > visitor.cutoff and level > 0:
            level -= 1
            node, keys = tree.parent(node), stack.get(level)
            key = across(minimum, keys)
        if key > visitor.cutoff:
            break
        stack.set(level, where(keys == key, NO_ID, keys))
        node = tree.child(node, key & (tree.lanes - 1))
