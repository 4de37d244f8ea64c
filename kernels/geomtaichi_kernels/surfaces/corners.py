"""A mesh whose faces can be changed in place: each vertex has a linked list of its corners.

Corner 3 f + k is the k-th of face f, and its side is the one opposite. A face that is gone has -1 for its
vertices, and stays in the lists. Nothing here needs the mesh to be manifold.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import V3, Bundle, cells, cross, dot, flat, inline, let, minimum, put, where
from geomtaichi_kernels.evaluate.rows import SMALL
from geomtaichi_kernels.runtime.annotations import Int, Ints3, Reals1, Reals3
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

VERTEX, SHARP, LINK = range(3)  # The columns of a corner. A sharp side is on a border or a crease.
RANK, FIRST, FACES, EXCESS, AWAKE, CHOICE = range(6)  # The columns of a node. A choice takes five.
NODE = CHOICE + 5
# Ranks: a vertex moves on the surface; moves along its two sharp edges; stays, as they turn; or always stays.
FREE, ON_CURVE, BEND, JUNCTION = range(4)
HELD = 4  # Added to a rank for a while: the vertex stays, and so does an edge between two such.
CROWDED = 32  # A vertex with more faces is not collapsed, so that no search round it takes long.
FEW = 128  # Vertices that are not worth waking other threads.


class Arrays(NamedTuple):
    points: Tensor  # (V, 4), each with the edge length that is wanted there
    corners: Tensor  # (3 F, 3) int32
    nodes: Tensor  # (V, NODE) int32


@inline
def after(corner: Any) -> Any:
    """The next corner of the same face."""
    return where(ti.cast(corner, ti.u32) % 3 == 2, corner - 2, corner + 1)


@inline
def before(corner: Any) -> Any:
    return where(ti.cast(corner, ti.u32) % 3 == 0, corner + 2, corner - 1)


@inline
def normal(a: V3, b: V3, c: V3) -> V3:
    return cross(b - a, c - a)


@inline
class CornerTable(Bundle):
    width = 4  # Of a point's row.

    def __init__(self, points: Any, corners: Any, nodes: Any) -> None:
        self.points, self.corners, self.nodes = points, corners, nodes

    @inline
    def corner(self, corner: Any, column: int = VERTEX) -> Any:
        return flat(self.corners, 3 * corner + column)

    @inline
    def node(self, vertex: Any, column: int) -> Any:
        return flat(self.nodes, NODE * vertex + column)

    @inline
    def point(self, vertex: Any) -> V3:
        return V3(*cells(self.points, 0, vertex, self.width)[:3])

    @inline
    def size(self, vertex: Any) -> Any:
        return flat(self.points, self.width * vertex + 3)

    @inline
    def others(self, corner: Any) -> list[Any]:
        """The face's other two vertices, in its order."""
        return [let(self.corner(after(corner))), let(self.corner(before(corner)))]

    @inline
    def stretch(self, a: Any, b: Any) -> Any:
        """The square of an edge's length over the wanted one."""
        span, size = self.point(a) - self.point(b), let(0.5 * (self.size(a) + self.size(b)))
        return let(dot(span, span) / (size * size))

    @inline
    def adopt(self, vertex: Any, corner: Any) -> None:
        put(self.corner(corner), vertex)
        put(self.corner(corner, LINK), self.node(vertex, FIRST))
        put(self.node(vertex, FIRST), corner)

    @ti.func
    def _live(self, start: Int):
        corner = start
        while corner >= 0:
            if self.corner(corner) >= 0:
                break
            corner = self.corner(corner, LINK)
        return corner

    @inline
    def first(self, vertex: Any) -> Any:
        """A vertex's corners are `first(vertex)`, and then `next(corner)` until that is negative."""
        return self._live(self.node(vertex, FIRST))

    @inline
    def next(self, corner: Any) -> Any:
        return self._live(self.corner(corner, LINK))

    @ti.func
    def relation(self, vertex: Int, x: Int, y: Int):
        """2 if the three make a face, else 1 if the vertex has an edge to x, else 0."""
        found, corner = 0, self.first(vertex)
        while corner >= 0:
            a, b = self.others(corner)
            if (a == x) | (b == x):
                found = ti.max(found, where(a + b - x == y, 2, 1))
            corner = self.next(corner)
        return found


@inline
def vertex_tasks(nodes: Any, block: Any) -> Any:
    return (nodes.shape[1] - 1) // block + 1


def for_vertices(
    backend: Backend, kernel: Any, statics: Any, mesh: Arrays, *values: Any, busy: int = FEW
) -> None:
    """Launch `kernel(*statics, *mesh, *values, block)`. Only about `busy` vertices may have work to do."""
    count = len(mesh.nodes)
    block = grain(backend, 1, count, FEW) // 8 + 1
    launch(backend, kernel, mesh.points.dtype, statics, *mesh, *values, block, serial=min(busy, count) < FEW)


@ti.kernel
def link_corners(corners: Ints3, nodes: Ints3):
    for _ in range(1):
        mesh = CornerTable(None, corners, nodes)
        for corner in range(corners.shape[1]):
            mesh.adopt(mesh.corner(corner), corner)


def link(backend: Backend, points: Tensor, faces: Tensor, ranks: Tensor) -> Arrays:
    """`faces` (F, 3, 3) become the corners, and their links are overwritten."""
    corners, nodes = faces.view(-1, 3), empty(faces, len(points), NODE)
    nodes[:, RANK], nodes[:, FIRST] = ranks, -1
    if backend.variant.wide:
        launch(backend, link_corners, torch.float32, (), corners, nodes, serial=True)
    else:  # The same lists, with no long thread.
        owners, order = corners[:, VERTEX].long().sort(stable=True)
        follows = torch.cat([owners[:1] < 0, owners[1:] == owners[:-1]])
        corners[order, LINK] = order.roll(1).where(follows, -1).int()
        nodes[:, FIRST].scatter_reduce_(0, owners, order.int(), "amax")
    return Arrays(points, corners, nodes)


@ti.kernel
def measure_sides(points: Reals3, corners: Ints3, stretch: Reals1, block: Int):
    for task in range((corners.shape[1] - 1) // block + 1):
        mesh = CornerTable(points, corners, None)
        for corner in range(task * block, minimum(task * block + block, corners.shape[1])):
            stretch[corner] = mesh.stretch(*mesh.others(corner))


def stretches(backend: Backend, points: Tensor, faces: Tensor) -> Tensor:
    """(F, 3): the square of each side's length over the wanted one."""
    stretch, count = empty(points, 3 * len(faces)), 3 * len(faces)
    values = points, faces.view(-1, 3), stretch, grain(backend, 1, count, FEW)
    launch(backend, measure_sides, points.dtype, (), *values, serial=count <= SMALL)
    return stretch.view(-1, 3)
