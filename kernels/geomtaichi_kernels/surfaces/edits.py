"""Edge collapses and flips, in parallel rounds.

In a round, each vertex that is awake proposes its best edit, and claims the vertices that it would touch with
an atomic minimum. An edit is made if it won the vertices that it needs. So the result is the same for any
order of threads. The vertices that were claimed are awake in the next round.
"""

from typing import Any

import torch

from geomtaichi_kernels.dsl.lanes import V3, at, dot, inline, let, maximum, minimum, put, where
from geomtaichi_kernels.runtime.annotations import Int, Ints1, Ints3, Longs1, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.surfaces.corners import (
    AWAKE,
    BEND,
    CHOICE,
    CROWDED,
    EXCESS,
    FACES,
    FIRST,
    FREE,
    HELD,
    JUNCTION,
    LINK,
    RANK,
    SHARP,
    Arrays,
    CornerTable,
    after,
    before,
    for_vertices,
    normal,
    vertex_tasks,
)

SHORT, LONG = 4 / 5, 4 / 3  # Of the wanted length: shorter edges are collapsed, and longer ones split.
_MANY = 1024  # Vertices.
SIXTY = 16  # The unit of a vertex's excess: one face, or 60 degrees.


@inline
def agrees(new: V3, old: V3, size: Any) -> Any:
    """Whether a face has turned by less than 60 degrees. One that had next to no area had no direction."""
    lean, before2, area = dot(new, old), dot(old, old), let(1e-5 * size * size)
    return let(((lean > 0.0) & (4.0 * lean * lean > dot(new, new) * before2)) | (before2 < area * area))


@inline
def tag(vertex: Any) -> Any:
    """A different number for each vertex, in an order that has no long monotone chains."""
    mixed = let(ti.cast(vertex, ti.u32) * 0x3779B1F5)
    return ti.cast((mixed ^ (mixed >> 15)) * 0x2C1B3C6D, ti.i64)


@inline
def _bit(vertex: Any) -> Any:
    """For a filter of 64 bits, which rules most vertices out of a set."""
    return ti.cast(1, ti.i64) << ti.cast(ti.bit_shr(vertex * 0x3779B1F5, 26), ti.i64)


@inline
class Edit(CornerTable):
    """A choice is three more vertices that the edit needs, and two numbers of its own. Its `order` goes from
    0 for the most urgent to 255, and is negative if there is nothing to do."""

    @inline
    def note(self, vertex: Any, choice: list[Any]) -> None:
        for i, value in enumerate(choice):
            put(self.node(vertex, CHOICE + i), value)

    @inline
    def choice(self, vertex: Any) -> list[Any]:
        return [let(self.node(vertex, CHOICE + i)) for i in range(5)]


class Collapse(Edit):
    """A vertex joins a neighbour, which stays where it is."""

    @ti.func
    def choose(self, v: Int):
        """The shortest edge that may go."""
        rank, tried, order = self.node(v, RANK), -1.0, -1
        for _ in range(where(rank < JUNCTION, CROWDED, 0)):
            u, shortest, longest = self._shortest(v, rank, tried)
            if u < 0:
                break
            if self.allowed(v, u, longest):
                order = ti.i32(ti.sqrt(shortest) * 8)
                self.note(v, [u, u, u])
                break
            tried = shortest
        return order

    @ti.func
    def _shortest(self, v: Int, rank: Int, tried: float):
        """The neighbour at the least stretch above `tried`, that stretch, and the most that is allowed."""
        u, shortest, longest = -1, where(rank == BEND, 0.25, 1.0) * SHORT * SHORT, LONG * LONG
        corner, count = self.first(v), 0
        while (corner >= 0) & (count <= CROWDED):
            for end, side in ti.static(((after(corner), before(corner)), (before(corner), after(corner)))):
                x = self.corner(end)
                if (rank != FREE) | (end == after(corner)):  # Round a free vertex, each x is also a y.
                    stretch = self.stretch(v, x)
                    longest = maximum(stretch, longest)
                    if (stretch < shortest) & (stretch > tried):
                        if (rank == FREE) or (
                            self.corner(side, SHARP) != 0 and self.node(x, RANK) % HELD >= rank
                        ):
                            u, shortest = x, stretch
            corner, count = self.next(corner), count + 1
        return where(count <= CROWDED, u, -1), shortest, longest

    @inline
    def fits(self, v: Any, u: Any, x: Any, y: Any, longest: Any) -> Any:
        """Whether the face (v, x, y) may become (u, x, y)."""
        b, c = self.point(x), self.point(y)
        upright = agrees(normal(self.point(u), b, c), normal(self.point(v), b, c), self.size(v))
        return let(upright & (maximum(self.stretch(u, x), self.stretch(u, y)) <= longest))

    @ti.func
    def allowed(self, v: Int, u: Int, longest: float):
        corner, valid, wings, far = self.first(v), True, ti.i64(0), ti.i64(0)
        while (corner >= 0) & valid:
            x, y = self.others(corner)
            if (x == u) | (y == u):  # The face goes, and must not take a second sharp edge with it.
                valid = self.corner(where(x == u, after(corner), before(corner)), SHARP) == 0
                wings = wings << 32 | (x + y - u + 1)
            else:
                valid = self.fits(v, u, x, y, longest)
                far |= _bit(x) | _bit(y)
            corner = self.next(corner)
        # The link condition (Dey et al., 1999): both ends share only what their shared faces give them.
        corner, count = self.first(u), 0
        while (corner >= 0) & valid:
            x, y = self.others(corner)
            if (x != v) & (y != v):
                shared = 0
                for z in ti.static((x, y)):
                    relation = where((z + 1 == ti.i32(wings)) | (z + 1 == wings >> 32), 2, 0)
                    if (relation == 0) & (far & _bit(z) != 0):
                        relation = self.relation(v, z, u)
                    valid, shared = valid & (relation != 1) & (count < CROWDED), shared + relation
                if shared == 4:
                    valid &= self.relation(v, x, y) != 2
            corner, count = self.next(corner), count + 1
        return valid

    @ti.func
    def claim(self, v: Int, claims: Static, key: ti.i64):
        corner = self.first(v)
        while corner >= 0:
            x, y = self.others(corner)
            ti.atomic_min(claims[x], key)
            if self.node(v, RANK) != FREE:
                ti.atomic_min(claims[y], key)
            corner = self.next(corner)

    @ti.func
    def make(self, v: Int):
        u, corner = self.node(v, CHOICE), self.first(v)
        while corner >= 0:
            x, y = self.others(corner)
            if (x == u) | (y == u):
                if self.corner(corner, SHARP) != 0:
                    self._sharpen(v, x + y - u)
                for gone in ti.static((corner, after(corner), before(corner))):
                    put(self.corner(gone), -1)
            corner = self.next(corner)
        corner = self.first(v)
        while corner >= 0:
            following = self.next(corner)
            self.adopt(u, corner)
            corner = following
        put(self.node(v, FIRST), -1)

    @ti.func
    def _sharpen(self, v: Int, x: Int):
        corner = self.first(v)
        while corner >= 0:
            a, b = self.others(corner)
            if (a == x) | (b == x):
                put(self.corner(where(a == x, before(corner), after(corner)), SHARP), 1)
            corner = self.next(corner)


class Flip(Edit):
    """The faces (a, b, c) and (b, a, d) become (a, d, c) and (b, c, d), if that evens out the valences."""

    @ti.func
    def choose(self, a: Int):
        corner, best = self.first(a), 0
        while (corner >= 0) & (self.node(a, FACES) <= CROWDED):
            b, c = self.others(corner)
            loose = (self.corner(before(corner), SHARP) == 0) & (
                self.node(a, RANK) & self.node(b, RANK) < HELD
            )
            if loose & ((a < b) | (self.node(b, FACES) > CROWDED)):
                twin = self.first(a)
                while twin >= 0:
                    d, end = self.others(twin)
                    if end == b:
                        ends = self.node(a, EXCESS) + self.node(b, EXCESS)
                        gain = ends - self.node(c, EXCESS) - self.node(d, EXCESS) - 2 * SIXTY
                        if gain > best:
                            if self._keeps_shape(a, b, c, d) and self._keeps_topology(c, d):
                                best = gain
                                self.note(a, [b, c, d, corner, twin])
                    twin = self.next(twin)
            corner = self.next(corner)
        return where(best > 0, maximum(255 - best // SIXTY, 0), -1)

    @inline
    def _keeps_shape(self, *vertices: Any) -> Any:
        (a, b, c, d), size = map(self.point, vertices), let(self.size(vertices[0]))
        olds, news = (normal(a, b, c), normal(b, a, d)), (normal(a, d, c), normal(b, c, d))
        first, second = (agrees(new, olds[0], size) & agrees(new, olds[1], size) for new in news)
        return let(first & second)

    @ti.func
    def _keeps_topology(self, c: Int, d: Int):
        fewer = where(self.node(c, FACES) < self.node(d, FACES), c, d)
        return (c != d) & (self.relation(fewer, c + d - fewer, -1) == 0)

    @inline
    def claim(self, a: Any, claims: Any, key: Any) -> None:
        let([ti.atomic_min(at(claims, vertex), key) for vertex in self.choice(a)[:3]])

    @inline
    def make(self, a: Any) -> None:
        b, c, d, corner, twin = self.choice(a)
        for own, other in (corner, before(twin)), (before(twin), corner):
            put(self.corner(before(own), SHARP), self.corner(other, SHARP))
        for own in corner, before(twin):
            put(self.corner(own, SHARP), 0)
        self._move(after(corner), b, d)
        self._move(twin, a, c)

    @ti.func
    def _move(self, corner: Int, old: Int, new: Int):
        walker = self.node(old, FIRST)
        if walker == corner:
            put(self.node(old, FIRST), self.corner(corner, LINK))
        else:
            while self.corner(walker, LINK) != corner:
                walker = self.corner(walker, LINK)
            put(self.corner(walker, LINK), self.corner(corner, LINK))
        self.adopt(new, corner)
        for vertex, change in ti.static(((old, -1), (new, 1))):
            put(self.node(vertex, FACES), self.node(vertex, FACES) + change)
            put(self.node(vertex, EXCESS), self.node(vertex, EXCESS) + change * SIXTY)


@ti.kernel
def propose_edits(
    kind: Static,
    points: Reals3,
    corners: Ints3,
    nodes: Ints3,
    claims: Longs1,
    counts: Ints1,
    turn: Int,
    share: Int,
    block: Int,
):
    for task in range(vertex_tasks(nodes, block)):
        mesh, count = kind(points, corners, nodes), 0
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            if (mesh.node(v, AWAKE) != 0) & ((ti.i32(tag(v) >> 8) + turn) & (share - 1) == 0):
                order = mesh.choose(v)
                put(mesh.node(v, AWAKE), where(order >= 0, 1, 0))
                if order >= 0:
                    key, count = ti.i64(order - 256 * turn) << 32 | tag(v), count + 1
                    ti.atomic_min(claims[v], key)
                    mesh.claim(v, claims, key)
        if count > 0:
            counts[turn] += count


@ti.kernel
def make_edits(
    kind: Static, points: Reals3, corners: Ints3, nodes: Ints3, claims: Longs1, turn: Int, block: Int
):
    for task in range(vertex_tasks(nodes, block)):
        mesh = kind(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            key = claims[v]
            if key >> 40 == -turn:
                if (mesh.node(v, AWAKE) != 0) & (key - (key >> 32 << 32) == tag(v)):
                    b, c, d = mesh.node(v, CHOICE), mesh.node(v, CHOICE + 1), mesh.node(v, CHOICE + 2)
                    if (claims[b] == key) & (claims[c] == key) & (claims[d] == key):
                        mesh.make(v)
                put(mesh.node(v, AWAKE), 1)


def edit(backend: Backend, kind: type[Edit], mesh: Arrays, rounds: int) -> float:
    """Make edits of one kind, for at most so many rounds. Gives the share of vertices that want more."""
    claims = mesh.nodes.new_zeros(len(mesh.nodes), dtype=torch.int64)
    counts, busy = mesh.nodes.new_zeros(rounds + 1), len(mesh.nodes)
    mesh.nodes[:, AWAKE] = 1
    for turn in range(1, rounds + 1):
        # Where most vertices want an edit, one in four wins nearly as many as all would.
        share = 4 if turn > 1 and 4 * busy > max(len(mesh.nodes), _MANY) else 1
        for_vertices(backend, propose_edits, (kind,), mesh, claims, counts, turn, share, busy=4 * busy)
        if not (busy := share * int(counts[turn])) and share == 1:
            break
        for_vertices(backend, make_edits, (kind,), mesh, claims, turn, busy=busy // 4)
    return busy / len(mesh.nodes)
