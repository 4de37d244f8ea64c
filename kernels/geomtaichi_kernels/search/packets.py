"""Packets: on the CPU, neighbouring queries walk the tree together, one in each lane.

A node's children are pruned and ordered for the packet's box, and each is then put to the queries one lane
each. That spreads the cost of the walk's branches over the packet. A query's result is the least
(distance, id), so it does not depend on the other queries (Wald and others, "Interactive rendering with
coherent ray tracing", 2001).
"""

from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    add,
    at,
    finite,
    inline,
    lane,
    lane_numbers,
    largest,
    let,
    maximum,
    minimum,
    order_key,
    put,
    real_as_id,
    residue,
    some,
    spread,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search import network
from geomtaichi_kernels.search.candidates import SLACK
from geomtaichi_kernels.tree import disc
from geomtaichi_kernels.tree.layout import ID_SHIFT, View, box_gap, query_scale

_NEAR = 1 << 23  # Keys under this, which no real distance has, order the boxes that touch the packet's.


@ti.func
def _load(queue: Static, first: Int, count: Int, points: Static):
    for i in range(points.x.n):
        _row, point = queue.take(first + minimum(i, count - 1))
        for axis in ti.static(range(3)):
            put(lane(points[axis], i), point[axis])


@inline
class Packet(Bundle):
    """`distance` and `id` hold each query's best so far, or its k-th. A subclass has `test`, for a leaf.

    `kind` is the probe of one query: it has `measure(offset)`, `limit(task, scale)` and `floor`.
    """

    @staticmethod
    def scratch(backend: Backend, like: Tensor, k: int) -> Tensor | None:
        return None

    def __init__(self, kind: Any, task: Bundle, first: Any, count: Any) -> None:
        self.kind, self.lanes = kind, task.tree.lanes
        queries = V3(*[spread(0.0, self.lanes)] * 3)
        _load(task.queue, first, count, queries)
        scale, active = query_scale(task.power, largest(queries)), let(finite(residue(queries)))
        self.points = V3(*(where(active, x, 0.0) for x in queries * scale))  # NaN would upset a sort.
        self.low = V3(*(across(minimum, where(active, x, INF)) for x in self.points))
        self.high = V3(*(across(maximum, where(active, x, -INF)) for x in self.points))
        self.middle = self.low * 0.5 + self.high * 0.5
        self.distance, self.id = where(active, kind.limit(task, scale), -1.0), spread(NO_ID, self.lanes)
        self.cutoff = let(0)
        self.tighten(self.distance, self.id)

    @inline
    def tighten(self, distance: Any, index: Any) -> None:
        put(self.distance, distance)
        put(self.id, index)
        put(self.cutoff, maximum(order_key(across(maximum, distance)) + SLACK, _NEAR) | (self.lanes - 1))

    @inline
    def improve(self, distance: Any, index: Any) -> None:
        better = let((distance < self.distance) | ((distance == self.distance) & (index < self.id)))
        self.tighten(where(better, distance, self.distance), where(better, index, self.id))

    @inline
    def wanted(self, tree: View, node: Any) -> tuple[Any, Any]:
        """The queries that this node could still serve, and the least distance that each could find."""
        low, high, lowest = tree.own_box(node)
        floor = self.kind.floor(self.kind.measure(box_gap(low, high, self.points, self.points)), low, high)
        return let(
            (floor < self.distance) | ((floor == self.distance) & (spread(lowest, self.lanes) < self.id))
        ), floor

    @inline
    def _keys(self, tree: View, node: Any) -> Any:
        low, high = (V3(*corner) for corner in tree.boxes(node))
        gap, off = (
            order_key(self.kind.measure(box_gap(low, high, a, b)))
            for a, b in ((self.low, self.high), (self.middle,) * 2)
        )
        return maximum(gap, off >> 8 & _NEAR - 1) & -self.lanes | lane_numbers(self.lanes)

    @ti.func
    def visit_node(self, tree: Static, node: Int, key: Int):
        keys, enter = spread(NO_ID, tree.lanes), True
        if node > 0:
            enter = some(self.wanted(tree, node)[0])
        if enter:
            keys = self._keys(tree, node)
        return keys

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        wanted, floor = self.wanted(tree, node)
        if some(wanted):
            self.test(tree, node, wanted, floor)

    @inline
    def finish(self, task: Bundle) -> None:
        pass

    @inline
    def hand_over(self, probe: Any, place: Any) -> None:
        """Give a query's own probe what was found for it, for it to write."""
        probe.best.tighten(lane(let(self.distance), place), lane(let(self.id), place))


class FacePacket(Packet):
    """In a leaf the lanes are faces, and the queries that want it take turns, which overlap."""

    @inline
    def _near_disc(self, tree: View, node: Any) -> Any:
        return disc.bound(tree.leaf(node)[-2], *tree.own_box(node)[:2], self.points) <= self.distance

    @ti.func
    def test(self, tree: Static, node: Int, wanted: Static, floor: Value):
        places, near = lane_numbers(self.lanes), self._near_disc(tree, node)
        left = across(add, where(wanted & near, spread(1, self.lanes) << places, 0))
        found, ids = spread(INF, self.lanes), spread(NO_ID, self.lanes)
        while left != 0:
            place = ti.math.popcnt(~left & (left - 1))
            left &= left - 1
            distances, labels = self.kind.test_from(
                V3(*[lane(x, place) for x in self.points]), tree.leaf(node)
            )
            least = across(minimum, distances)
            found = where(places == place, least, found)
            ids = where(places == place, across(minimum, where(distances == least, labels, NO_ID)), ids)
        self.improve(maximum(floor, found), ids)

    @ti.func
    def finish(self, task: Static):
        """Read the faces that were found all at once, so that their cache misses overlap."""
        ids, touched = where(self.id == NO_ID, 0, self.id >> ID_SHIFT), ti.i64(0)
        for place in ti.static(range(self.lanes)):
            touched |= task.targets.faces[task.targets.cells_slot, ids[place], 1]
        task.stack.set(0, spread(ti.i32(touched), self.lanes))  # Or the reads would be optimised away.


class PointPacket(Packet):
    """The lanes stay queries, and a leaf's points take turns, so nothing is reduced across lanes."""

    @inline
    def to_point(self, leaf: list[Any], place: Any) -> tuple[Any, Any]:
        point = V3(*(lane(row, place) for row in leaf[:3]))
        return self.kind.measure(self.points - point), spread(real_as_id(lane(leaf[3], place)), self.lanes)

    @inline
    def test(self, tree: View, node: Any, wanted: Any, floor: Any) -> None:
        leaf = tree.leaf(node)
        pairs = [self.to_point(leaf, place) for place in range(self.lanes)]
        least = _reduce([distance for distance, _ in pairs])
        self.improve(least, _reduce([where(distance == least, index, NO_ID) for distance, index in pairs]))


def _reduce(values: list[Any]) -> Any:
    while len(values) > 1:
        values = list(map(minimum, values[::2], values[1::2]))
    return values[0]


class ListPacket(PointPacket):
    """For k above 1. Each query's sorted list runs down its lane of the scratch rows, in blocks of a leaf's
    size, and sorting networks compare whole rows. The first block is room for a leaf."""

    @staticmethod
    def scratch(backend: Backend, like: Tensor, k: int) -> Tensor | None:
        lanes, parts = backend.variant.lanes(like.dtype), like.element_size() // 4
        return empty(like, backend.threads * (-(-k // lanes) + 1) * lanes * parts, lanes, dtype=torch.float64)

    def __init__(self, kind: Any, task: Bundle, first: Any, count: Any) -> None:
        super().__init__(kind, task, first, count)
        self.rows, self.k, self.parts = task.best_rows, task.k, network.parts()
        self.blocks = let((task.k - 1) // self.lanes + 1)
        self.first = let(task.worker * (self.blocks + 1) * self.lanes)
        self._clear()

    @inline
    def entry(self, rank: Any) -> list[Any]:
        first = let((self.first + self.lanes + rank) * self.parts)
        return [at(self.rows, first + part) for part in range(self.parts)]

    @inline
    def block(self, number: Any) -> list[list[Any]]:
        first = let(((self.first + (number + 1) * self.lanes) * self.parts) & ((1 << 28) - 1))
        return [
            [at(self.rows, first + i * self.parts + part) for part in range(self.parts)]
            for i in range(self.lanes)
        ]

    @ti.func
    def _clear(self):
        blank = network.pack(self.distance, self.id)
        for rank in range(self.blocks * self.lanes):
            network.copy([blank], [self.entry(rank)])

    @ti.func
    def test(self, tree: Static, node: Int, wanted: Static, floor: Value):
        least = spread(INF, self.lanes)
        for place in range(self.lanes):
            distance, index = self.to_point(tree.leaf(node), place)
            least = minimum(distance, least)
            network.copy([network.pack(distance, index)], [self.entry(place - self.lanes)])
        if some(least <= self.distance):
            carried = network.sort_rows(let(self.block(-1)))
            for number in range(self.blocks):
                low, high = network.split_rows(let(self.block(number)), carried)
                network.copy(network.settle_rows(low), self.block(number))
                if number + 1 < self.blocks:
                    network.copy(network.settle_rows(high), carried)
            self.tighten(*network.unpack(self.entry(self.k - 1)))

    @inline
    def hand_over(self, probe: Any, place: Any) -> None:
        def ranked(rank: Any) -> Any:
            return network.unpack([lane(row, place) for row in self.entry(rank)])

        probe.best = Bundle(k=self.k, many=0, ranked=inline(ranked))
