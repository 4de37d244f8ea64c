"""Collapses in the order of their quadric error (Garland and Heckbert, 1997), in parallel rounds.

Each vertex remembers its cheapest edge until a collapse touches that. In a round, the edges under a threshold
claim both their rings, as in `edits.py`. No two winners are neighbours, so each checks its own collapse.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    V3,
    cells,
    choose,
    cross,
    dot,
    flat,
    inline,
    let,
    maximum,
    minimum,
    order_key,
    put,
    root,
    where,
)
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.runtime.annotations import Int, Ints3, Longs1, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.surfaces.corners import (
    AWAKE,
    CHOICE,
    CROWDED,
    FACES,
    FIRST,
    FREE,
    JUNCTION,
    RANK,
    SHARP,
    Arrays,
    after,
    before,
    for_vertices,
    normal,
    vertex_tasks,
)
from geomtaichi_kernels.surfaces.edits import Collapse, agrees, tag

# A point's row, after its place and its size: the quadric x'Ax - 2 b'x + c as the diagonal of A, its entries
# yz, zx and xy, b and c; the cost of its chosen edge; and the highest cost of one that was not allowed.
QUADRIC, COST, TRIED, WIDTH = 4, 14, 15, 16
NEVER = (1 << 63) - 1  # The key of a vertex that has no edge to offer.
# The variance of a plane's normal (Trettner and Kobbelt, 2020). With it every quadric has one minimum, and
# where the surface is flat, short edges go first.
_NOISE = 1e-4
_SHARE, _SAMPLE = 0.15, 1024  # Of the vertices, those that may propose in a round; judged on so many.


def _plane(point: V3, unit: V3, weight: Any) -> list[Any]:
    scaled, height, noise = unit * weight, dot(unit, point), let(_NOISE * weight)
    diagonal = [a * b + noise for a, b in zip(scaled, unit)]
    mixed = [scaled[k - 2] * unit[k - 1] for k in range(3)]
    constant = weight * height * height + noise * dot(point, point)
    return [*diagonal, *mixed, *(scaled * height + point * noise), constant]


def _rows(q: list[Any]) -> list[V3]:
    return [V3(q[0], q[5], q[4]), V3(q[5], q[1], q[3]), V3(q[4], q[3], q[2])]


@inline
class Decimate(Collapse):
    """Both ends go to the best place for their planes, unless one is on a border, where it stays."""

    width = WIDTH

    @inline
    def field(self, vertex: Any, column: int) -> Any:
        return flat(self.points, WIDTH * vertex + column)

    @inline
    def quadric(self, vertex: Any) -> list[Any]:
        return cells(self.points, 0, vertex, WIDTH)[QUADRIC:COST]

    @inline
    def add(self, vertex: Any, quadric: list[Any]) -> None:
        for cell, value in zip(self.quadric(vertex), quadric):
            put(cell, cell + value)

    @inline
    def add_face(self, v: Any, corner: Any) -> None:
        """Its plane, and one across each of the vertex's sharp sides."""
        a, b, c = self.point(v), *map(self.point, self.others(corner))
        area = normal(a, b, c)
        size = root(dot(area, area))
        unit = area * inverse(size)
        self.add(v, _plane(a, unit, size))
        self._add_side(v, before(corner), b - a, unit)
        self._add_side(v, after(corner), c - a, unit)

    @ti.func
    def _add_side(self, v: Int, side: Int, along: Static, unit: Static):
        if self.corner(side, SHARP) != 0:
            self._add_across(v, cross(along, unit))

    @inline
    def _add_across(self, v: Any, across: V3) -> None:
        weight = dot(across, across)
        self.add(v, _plane(self.point(v), across * inverse(root(weight)), weight))

    @inline
    def merged(self, v: Any, u: Any) -> tuple[V3, Any]:
        """The place, and the error there."""
        q = [let(a + b) for a, b in zip(self.quadric(v), self.quadric(u))]
        rows, b = _rows(q), V3(*q[6:9])
        cofactors = [cross(rows[k - 2], rows[k - 1]) for k in range(3)]
        volume = dot(rows[0], cofactors[0])
        best = V3(*(dot(row, b) for row in cofactors)) * inverse(volume)
        place = choose((self.node(u, RANK) == FREE) & (volume > 0.0), best, self.point(u))
        return place, maximum(dot(place, V3(*(dot(row, place) for row in rows)) - b * 2.0) + q[9], 0.0)

    @ti.func
    def choose(self, v: Int):
        rank, best, least = self.node(v, RANK), -1, INF
        corner, count = where(rank < JUNCTION, self.first(v), -1), 0
        while (corner >= 0) & (count <= CROWDED):
            for turn in range(where(rank == FREE, 1, 2)):  # Round a free vertex, each x is also a y.
                u = self.corner(where(turn == 0, after(corner), before(corner)))
                sharp = self.corner(where(turn == 0, before(corner), after(corner)), SHARP) != 0
                if ((rank == FREE) | sharp) & (self.node(u, FACES) <= CROWDED):
                    cost = self.merged(v, u)[1]
                    if (cost < least) & (cost > self.field(v, TRIED)):
                        best, least = u, cost
            corner, count = self.next(corner), count + 1
        put(self.node(v, CHOICE), best)
        put(self.field(v, COST), least)
        return (best >= 0) & (count <= CROWDED)

    @inline
    def fits(self, v: Any, u: Any, x: Any, y: Any, _: Any) -> Any:
        b, c = self.point(x), self.point(y)
        return agrees(normal(self.place, b, c), normal(self.point(v), b, c), self.size(v))

    @inline
    def aim(self, v: Any, u: Any) -> None:
        self.place = self.merged(v, u)[0]

    @ti.func
    def attempt(self, v: Int):
        u = self.node(v, CHOICE)
        self.aim(v, u)
        valid, corner = self.allowed(v, u, 0.0) & (self.field(v, TRIED) < self.field(v, COST)), self.first(u)
        while (corner >= 0) & valid:
            x, y = self.others(corner)
            valid = (x == v) | (y == v) | self.fits(u, v, x, y, 0.0)
            corner = self.next(corner)
        put(self.node(v, AWAKE), 1)
        put(self.field(v, TRIED), self.field(v, COST))
        if valid:
            self._move(v, u)
            self.make(v)
            put(self.node(u, AWAKE), 2)
            corner = self.first(u)
            while corner >= 0:
                x, y = self.others(corner)
                self._wake(x, v, u)
                if self.node(u, RANK) != FREE:
                    self._wake(y, v, u)
                corner = self.next(corner)

    @inline
    def _move(self, v: Any, u: Any) -> None:
        self.add(u, self.quadric(v))
        for axis, value in enumerate(self.place):
            put(self.field(u, axis), value)

    @ti.func
    def _wake(self, x: Int, v: Int, u: Int):
        """Costs only rise, so a neighbour whose cheapest edge lies elsewhere keeps it."""
        choice = self.node(x, CHOICE)
        if (choice == v) | (choice == u) | (self.field(x, TRIED) >= 0.0):
            put(self.node(x, AWAKE), 2)


@ti.kernel
def sum_planes(points: Reals3, corners: Ints3, nodes: Ints3, block: Int):
    for task in range(vertex_tasks(nodes, block)):
        mesh = Decimate(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            corner = mesh.first(v)
            while corner >= 0:
                mesh.add_face(v, corner)
                corner = mesh.next(corner)


@ti.kernel
def price_edges(points: Reals3, corners: Ints3, nodes: Ints3, keys: Longs1, block: Int):
    """AWAKE is 2 if a collapse has touched the vertex, and 1 if only the chosen edge has been refused."""
    for task in range(vertex_tasks(nodes, block)):
        mesh = Decimate(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            if mesh.node(v, AWAKE) != 0:
                put(mesh.field(v, TRIED), where(mesh.node(v, AWAKE) == 2, -1.0, mesh.field(v, TRIED)))
                put(mesh.node(v, AWAKE), 0)
                keys[v] = ti.i64(NEVER)
                if mesh.choose(v):
                    keys[v] = ti.i64(order_key(mesh.field(v, COST))) << 32 | tag(v)


@ti.kernel
def collapse_cheapest(
    points: Reals3,
    corners: Ints3,
    nodes: Ints3,
    keys: Longs1,
    most: Longs1,
    claims: Longs1,
    turn: Int,
    block: Int,
):
    for task in range(vertex_tasks(nodes, block)):
        mesh = Decimate(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            if keys[v] <= most[0]:
                for end in range(2):
                    mesh.claim(where(end == 0, v, mesh.node(v, CHOICE)), claims, ti.i64(-turn) << 32 | tag(v))
    for task in range(vertex_tasks(nodes, block)):
        mesh = Decimate(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            if keys[v] <= most[0]:
                key = ti.i64(-turn) << 32 | tag(v)
                if (claims[v] == key) & (claims[mesh.node(v, CHOICE)] == key):
                    mesh.attempt(v)


def shrink(backend: Backend, mesh: Arrays, count: int, faulty: Callable[[], Tensor] | None) -> int:
    """Collapse `count` vertices, or as many as can go, but none onto a `faulty` one. Gives that number."""
    nodes, size = mesh.nodes, len(mesh.nodes)
    nodes[:, AWAKE] = 2
    keys, claims = nodes.new_zeros(2, size, dtype=torch.int64)
    done = turn = 0
    while done < count:
        turn += 1
        for_vertices(backend, price_edges, (), mesh, keys)
        most = _threshold(keys, min(count - done, int(_SHARE * (size - done)) + 1))
        collapse = partial(for_vertices, backend, collapse_cheapest, (), mesh, keys, most, claims, turn)
        if faulty:
            _without_faults(collapse, mesh, faulty)
        else:
            collapse()
        done, least = torch.stack([(nodes[:, FIRST] < 0).sum(), keys.min()]).tolist()
        if least == NEVER:
            break
    return done


def _without_faults(collapse: Callable[[], None], mesh: Arrays, faulty: Callable[[], Tensor]) -> None:
    """Make a round again, with the same winners, until none that ends on a `faulty` (V,) vertex is left."""
    start = Arrays(*map(torch.clone, mesh))
    while True:
        collapse()
        made = (mesh.nodes[:, FIRST] < 0) & (start.nodes[:, FIRST] >= 0)
        if not (refused := made & faulty()[start.nodes[:, CHOICE]]).any():
            return
        start.points[:, TRIED].masked_fill_(refused, inf)
        for array, saved in zip(mesh, start):
            array.copy_(saved)


def _threshold(keys: Tensor, count: int) -> Tensor:
    """(1,): a key that about `count` of them are at or under, and no more than that if they are few."""
    stride = max(4 * count // _SAMPLE, 1)
    cheapest = keys[::stride].topk(max(count // stride, 1), largest=False, sorted=False).values
    return cheapest.amax(0, keepdim=True).clamp(max=NEVER - 1)
