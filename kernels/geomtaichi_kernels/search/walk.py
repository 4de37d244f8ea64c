"""The one walk down the tree: nearest child first, within a radius that shrinks."""

from typing import Any

import taichi as ti

from geomtaichi_kernels.lanes import (
    NO_ID,
    Bundle,
    across,
    at,
    inline,
    lane,
    lane_numbers,
    let,
    minimum,
    order_key,
    put,
    real_as_id,
    split,
    spread,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.search.candidates import SLACK, offer

# Rows in a stack: enough for the deepest tree, which has four lanes and 2^29 points.
STACK_ROWS = 16


@inline
def worker(wide: bool, task: Any) -> Any:
    """Which share of the scratch arrays is this task's: its CPU thread's, or on a GPU its own."""
    return let(ti.lang.impl.call_internal("linear_thread_idx") if wide else task)


def workers(backend: Backend, tasks: int) -> int:
    return backend.threads if backend.variant.wide else tasks


@inline
class Stack(Bundle):
    """For each level, the keys of the children still to visit. Taichi has no local array of vectors,
    so the CPU uses scratch rows, and a GPU thread uses local scalars."""

    def __init__(self, wide: bool, scratch: Any, share: Any, lanes: int) -> None:
        self.wide = wide
        self.cells = scratch if wide else [spread(0, STACK_ROWS) for _ in range(lanes)]
        self.first = let(share * STACK_ROWS) if wide else 0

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


@inline
def _lane_keys(distances: Any) -> Any:
    """Keys whose low bits are the lane, so that one minimum finds both. They round down, which is safe."""
    return let(order_key(distances) & -distances.n | lane_numbers(distances.n))


@inline
def _leaf(tree: Any, probe: Any, node: Any) -> tuple[Any, Any]:
    leaf = tree.leaf(node)
    found = probe.test(leaf)
    return found.distance, probe.ids(leaf, found)


@inline
def _lowest_ids(tree: Any, node: Any) -> Any:
    return real_as_id(tree.node(node)[-1])


@ti.func
def walk(tree: Static, probe: Static, best: Static, stack: Static):
    node, level, key = 0, -1, 0
    while True:
        keys = spread(0, tree.lanes)
        if node < tree.first_leaf:
            level += 1
            bounds = probe.bound(*tree.boxes(node))
            keys = _lane_keys(bounds)
            if key >= best.bound - 2 * tree.lanes - SLACK:
                # Perhaps a tie, which only a lower id can win. Without this, duplicates cost O(n) each.
                keys = where((bounds == best.distance) & (_lowest_ids(tree, node) > best.id), NO_ID, keys)
        else:
            offer(best, *_leaf(tree, probe, node))
            node, keys = tree.parent(node), stack.get(level)
        key = across(minimum, keys)
        while key > best.bound and level > 0:
            level -= 1
            node, keys = tree.parent(node), stack.get(level)
            key = across(minimum, keys)
        if key > best.bound:
            break
        stack.set(level, where(keys == key, NO_ID, keys))
        node = tree.child(node, key & (tree.lanes - 1))
