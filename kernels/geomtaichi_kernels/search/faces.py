"""Probes from a point to the nearest face, and from a face to the nearest point."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    at,
    dot,
    finite,
    inline,
    largest,
    let,
    maximum,
    minimum,
    pairwise,
    power_of_two,
    put,
    read3,
    real,
    real_as_id,
    residue,
    root,
    where,
)
from geomtaichi_kernels.geometry import hits as hit_rows
from geomtaichi_kernels.geometry import triangle
from geomtaichi_kernels.geometry.triangle import box_of
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search.candidates import offer
from geomtaichi_kernels.search.packets import FacePacket
from geomtaichi_kernels.search.probe import Probe
from geomtaichi_kernels.tree.fill import corners_of
from geomtaichi_kernels.tree.layout import ID_SHIFT, box_gap, query_scale


@inline
class FaceHit(Probe):
    """A query whose result is a row of `hits.py`. `record()` writes one that was found."""

    @ti.func
    def write(self):
        if self.best.id == NO_ID:
            hit_rows.write_nothing(self.task.hits, self.task.item, self.row, self.why)
            put(self.own(self.task.index), ti.i64(-1))
        else:
            self.record()


@inline
def _is_point(low: V3, high: V3) -> Any:
    return let((low.x == high.x) & (low.y == high.y) & (low.z == high.z))


class FaceOfTree(FaceHit):
    """The id that is found is a face's, with its rotation and a feature."""

    triangles = True

    @inline
    def record(self) -> None:
        task, found = self.task, self.best.id
        face = let(found >> ID_SHIFT)
        hit_rows.write(task.hits, task.item, self.row, task.targets, face, found >> 4 & 3, found & 15)
        put(self.own(task.index), ti.cast(face, ti.i64))


class NearestFace(FaceOfTree):
    reads, packets = ("queries", "targets", "target_faces"), (FacePacket,)

    @staticmethod
    def limit(task: Bundle, scale: Any) -> Any:
        return real().huge

    @staticmethod
    def measure(offset: V3) -> Any:
        return dot(offset, offset)

    @staticmethod
    @inline
    def floor(bounds: Any, low: V3, high: V3) -> Any:
        """A leaf's distance counts as at least this, which makes pruning exact in any order."""
        return let(bounds * where(_is_point(low, high), 1.0, 1 - 8 * real().eps))

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, self.query = task.queue.take(turn)
        self.scale = query_scale(task.power, largest(self.query))
        self.point = self.query * self.scale
        self.start(task, row, finite(residue(self.query)), real().huge)

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        return self.measure(box_gap(low, high, self.point, self.point))

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        distances, ids = self.test(tree.leaf(node))
        if across(minimum, distances) <= self.best.distance:
            low, high, _lowest = tree.own_box(node)
            offer(self.best, distances, ids, self.floor(self.bound(low, high), low, high))

    @inline
    def test(self, leaf: list[Any]) -> tuple[Any, Any]:
        return self.test_from(self.point, leaf)

    @staticmethod
    @inline
    def test_from(point: V3, leaf: list[Any]) -> tuple[Any, Any]:
        found = triangle.measure(point, leaf[:-1])
        return found.distance, let(real_as_id(leaf[-1]) | triangle.feature(found))


@ti.func
def load_face(mesh: Static, face: Int, corners: Static):
    """Leaves the corners alone for a padding face, and says whether it is real."""
    present = at(mesh.faces, mesh.cells_slot, face, 0) >= 0
    if present:
        loaded = corners_of(mesh, True, face)
        for k in ti.static(range(3)):
            corners[k].set(loaded[k])
    return present


class NearestToFace(FaceHit):
    reads, point_queries = ("queries", "query_faces", "targets"), False

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, corners = let(task.queue.begin + turn), [V3(0.0, 0.0, 0.0) for _ in range(3)]
        present = let(load_face(task.queries, row, corners))
        low, high = box_of(corners)
        scale = query_scale(task.power, maximum(largest(low), largest(high)))
        self.low, self.high = low * scale, high * scale
        self.fields, self.rotation = triangle.prepare(*(corner * scale for corner in corners))
        self.start(task, row, present & finite(sum(map(residue, corners))), real().huge)
        self.why = where(present, self.why, hit_rows.MISSING)

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        gap = box_gap(low, high, self.low, self.high)
        # A slanted triangle fills little of its box, so also measure it against the boxes' spheres.
        centre = (low + high) * 0.5
        half = pairwise(maximum, high - centre, centre - low)
        to_centre = triangle.measure(centre, self.fields).distance
        reach, span = root(to_centre), largest(self.high - self.low)
        apart = maximum(reach - root(dot(half, half)) - (reach + span) * (32 * real().eps), 0.0)
        # For repeats of one point the bound is their distance, and the walk can see that they tie.
        return where(_is_point(low, high), to_centre, maximum(apart * apart, dot(gap, gap)))

    def test(self, leaf: list[Any]) -> tuple[Any, Any]:
        found = triangle.measure(V3(*leaf[:3]), self.fields)
        return where(leaf[0] < INF, found.distance, INF), real_as_id(leaf[-1])

    @inline
    def record(self) -> None:
        task = self.task
        point = read3(task.targets.verts, task.targets.verts_slot, self.best.id) * power_of_two(task.power)
        feature = triangle.feature(triangle.measure(point, self.fields))
        hit_rows.write(task.hits, task.item, self.row, task.queries, self.row, self.rotation, feature)
        put(self.own(task.index), ti.cast(self.best.id, ti.i64))
