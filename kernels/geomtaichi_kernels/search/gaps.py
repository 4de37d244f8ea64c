"""Probes from a face to the nearest face of a mesh, and the kernel that names a pair's features."""

from functools import reduce
from math import prod
from operator import or_
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    at,
    dot,
    inline,
    largest,
    let,
    maximum,
    minimum,
    order_key,
    power_of_two,
    power_to,
    put,
    real,
    real_as_id,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, slots_of, span
from geomtaichi_kernels.geometry import features
from geomtaichi_kernels.geometry.crossing import Fence, meet, same_point
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.geometry.triangle import box_of
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Longs3, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.search.candidates import offer
from geomtaichi_kernels.search.pairs import leaf_corners, load_query
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.tree.fill import corners_of
from geomtaichi_kernels.tree.layout import ID_SHIFT, Kept, box_gap

LIMIT, REACH = range(2)  # Columns of the limits: how far to search, and the queries' largest coordinate.


class NearFace(Probe):
    """For each face of the queries, the nearest face within a limit. No two of them may cross."""

    triangles, point_queries = True, False
    reads: tuple[str, ...] = "queries", "query_faces", "limits"

    @classmethod
    def run(cls, backend: Backend, inputs: Inputs, kept: Any, k: int, hits: Tensor, output: Tensor) -> None:
        sizes = inputs.queries.flatten(-2).nan_to_num(0, 0, 0).abs()
        reach = sizes.amax(-1, keepdim=True) if sizes.shape[-1] else sizes.sum(-1, keepdim=True)
        limits = torch.cat(torch.broadcast_tensors(inputs.limits, reach[..., None]), -1)
        super().run(backend, inputs._replace(limits=limits), kept, k, hits, output)

    def __init__(self, task: Bundle, turn: Any) -> None:
        row = let(task.queue.begin + turn)
        self.given, present, valid = load_query(task, self.face_of(task, row))
        limit, reach = (let(at(task.limits.array, task.limits.slot, 0, i)) for i in (LIMIT, REACH))
        # Beside far larger queries the tree is shrunk, though not to zero, which would spoil empty boxes.
        power = minimum(task.power, power_to(real().far - 2, reach))
        self.shrink, scale = power_of_two(maximum(power - task.power, 1 - real().bias)), power_of_two(power)
        self.corners = [corner * scale for corner in self.given]
        self.low, self.high = box_of(self.corners)
        limit = let(limit * scale)
        self.start(task, row, present & valid, minimum(limit * limit, real().huge))
        self.why = where(present, self.why, where(task.valid, MISSING, BROKEN))

    def face_of(self, task: Bundle, row: Any) -> Any:
        return row

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        gap = box_gap(low * self.shrink, high * self.shrink, self.low, self.high)
        return dot(gap, gap)

    @inline
    def floors(self, others: list[V3]) -> Any:
        """Lower bounds for a leaf's faces, and inf for those that do not count."""
        return self.bound(*box_of(others))

    @inline
    def _measuring(self, others: list[V3]) -> features.Nearest:
        return features.Nearest(self.corners, [corner * self.shrink for corner in others], False)

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        floors = maximum(self.floors(leaf_corners(tree.leaf(node))), real().tiny)
        if order_key(across(minimum, floors)) <= self.cutoff:
            nearest = self._measuring(leaf_corners(tree.leaf(node)))
            nearest.find()
            # Rounding must not put a face below its box, or the order of the visits would matter.
            offer(self.best, maximum(nearest.distance, floors), real_as_id(tree.leaf(node)[-1]))

    @inline
    def write(self) -> None:
        found = where(self.best.id == NO_ID, self.why, self.best.id >> ID_SHIFT)
        put(at(self.task.hits, self.task.item, self.row, 0), found)
        self.record(found)

    @inline
    def record(self, found: Any) -> None:
        put(self.own(self.task.index), ti.cast(found, ti.i64))


class FacingFace(NearFace):
    """Within one mesh. Only faces count that are in front of each other, with normals over 120 degrees
    apart and no shared corner: a face's own surroundings are never that, short of a sharp fold."""

    @inline
    def floors(self, others: list[V3]) -> Any:
        own, theirs = features.unit_normal(self.corners), features.unit_normal(others)
        offset = sum((x - y for x, y in zip(others[1:], self.corners[1:])), others[0] - self.corners[0])
        facing = let((dot(own, theirs) < -0.5) & (dot(offset, own) > 0.0) & (dot(offset, theirs) < 0.0))
        shared = let(reduce(or_, (same_point(x, y) for x in others for y in self.corners)))
        return where(facing, where(shared, INF, super().floors(others)), INF)


class ClosestPair(NearFace):
    """All rows of an item share one shrinking radius, in the second column of its first hit, so only the
    best row is sure to be complete. `squares` has its squared distance: zero if it meets.

    There are more rows than faces. The first ones try faces from all over the mesh, for a good start.
    """

    reads, output = (*NearFace.reads, "targets", "target_faces"), "squares"

    def __init__(self, task: Bundle, turn: Any) -> None:
        super().__init__(task, turn)
        put(self.cutoff, minimum(self.cutoff, self._radius()))

    def face_of(self, task: Bundle, row: Any) -> Any:
        count = let(task.queries.faces.shape[1])
        trials = let(task.hits.shape[1] - count)
        scattered = ti.cast(ti.cast(row, ti.i64) * 1_000_000_007 % count, ti.i32)
        return where(row < trials, scattered, row - trials)

    @inline
    def _radius(self) -> Any:
        return at(self.task.hits, self.task.item, 0, 1)

    @inline
    def record(self, found: Any) -> None:
        put(self.own(self.task.squares), where(found < 0, INF, self.best.distance))

    @inline
    def _suspects(self, leaf: list[Any]) -> Any:
        fence = Fence([corner * power_of_two(self.task.power) for corner in self.given])
        return where(fence.separates(leaf_corners(leaf), False), NO_ID, real_as_id(leaf[-1]))

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        if across(minimum, self.floors(leaf_corners(tree.leaf(node)))) == 0.0:
            ids = self._suspects(tree.leaf(node))
            other = across(minimum, ids)
            while other < where(self.best.distance == 0.0, self.best.id, NO_ID):
                if meet(self.given, corners_of(self.task.targets, True, other >> ID_SHIFT), False):
                    self.best.tighten(0.0, other)
                ids = where(ids == other, NO_ID, ids)
                other = across(minimum, ids)
        NearFace.visit_leaf(self, tree, node)
        if self.cutoff < self._radius():
            ti.atomic_min(self.task.hits[self.task.item, 0, 1], self.cutoff)
        self.cutoff = minimum(self.cutoff, self._radius())


def find_closest(backend: Backend, inputs: Inputs, kept: Kept | None, pair: Tensor, meets: Tensor) -> None:
    """Write the closest `pair` (..., 1, 2) of faces, or MISSING or BROKEN, and if it `meets` (..., 1)."""
    like, count = inputs.queries, inputs.query_faces.shape[-2]
    trials = min(count // 16, 1024)
    hits = empty(like, *pair.shape[:-2], trials + count, 2, dtype=torch.int32)
    squares = empty(like, *hits.shape[:-1])
    hits[..., :1, 1].fill_(NO_ID)
    limits = like.new_full((1,) * like.ndim, INF)
    ClosestPair.run(backend, inputs._replace(limits=limits), kept, 1, hits, squares)
    if not count:
        pair.fill_(MISSING)
        meets.fill_(False)
        return
    least, face = squares[..., trials:].min(-1, keepdim=True)
    others = hits[..., trials:, 0]
    other = others.gather(-1, face).long().masked_fill_(others.amin(-1, keepdim=True) == BROKEN, BROKEN)
    torch.stack([face.where(other >= 0, other), other], -1, out=pair)
    torch.logical_and(least == 0, other >= 0, out=meets)


@inline
def _scaled_pair(meshes: list[Bundle], faces: list[Any]) -> tuple[list[V3], list[V3]]:
    corners = [corner for mesh, face in zip(meshes, faces) for corner in corners_of(mesh, True, face)]
    scale = power_of_two(power_to(real().home, reduce(maximum, map(largest, corners))))
    corners = [corner * scale for corner in corners]
    return corners[:3], corners[3:]


@ti.func
def _write_corners(target: Static, item: Int, row: Int, code: Int, meshes: Static, first: Int, second: Int):
    for place in range(features.CORNERS):
        corner = code >> features.BITS * place & 7
        vertex = ti.i64(-1)
        if code >= 0 and corner < 3:
            vertex = meshes[0].faces[meshes[0].cells_slot, first, corner]
        elif code >= 0:
            vertex = meshes[1].faces[meshes[1].cells_slot, second, corner - 3] + meshes[0].verts.shape[1]
        target[item, row, place] = vertex


@ti.kernel
def name_features(
    ends: Static,
    pairs: Longs3,
    verts_a: Reals3,
    faces_a: Longs3,
    verts_b: Reals3,
    faces_b: Longs3,
    corners: Longs3,
    last_corners: Longs3,
    slots: Ints2,
    block: Int,
):
    for task in range(count_tasks(corners, block)):
        item, begin, end = span(task, corners.shape[1], block)
        pair_slot, va, fa, vb, fb = slots_of(slots, item, 5)
        meshes = ti.static(
            _both(
                Bundle(verts=verts_a, verts_slot=va, faces=faces_a, cells_slot=fa),
                Bundle(verts=verts_b, verts_slot=vb, faces=faces_b, cells_slot=fb),
            )
        )
        for row in range(begin, end):
            first, second = ti.i32(pairs[pair_slot, row, 0]), ti.i32(pairs[pair_slot, row, 1])
            code, last = -1, -1
            if minimum(first, second) >= 0:
                if ti.static(ends):
                    segment = features.Ends(*_scaled_pair(meshes, [first, second]))
                    segment.find()
                    if segment.start < segment.stop:
                        code, last = segment.first, segment.last
                else:
                    nearest = features.Nearest(*_scaled_pair(meshes, [first, second]), True)
                    nearest.find()
                    code = nearest.code
            _write_corners(corners, item, row, code, meshes, first, second)
            if ti.static(ends):
                _write_corners(last_corners, item, row, last, meshes, first, second)


@inline
def _both(*meshes: Bundle) -> tuple[Bundle, ...]:
    return meshes


def find_features(backend: Backend, batch: Any, inputs: list[Tensor], results: list[Any], ends: bool) -> None:
    """From pairs (..., N, 2) and two meshes, the five vertices (..., N, 5) of the nearest features, or those
    of both `ends`. The second mesh's vertices are numbered after the first's, and -1 stands for none."""
    if results[0].numel():
        plan = slot_table(batch, *inputs), grain(backend, prod(batch), inputs[0].shape[-2], 256)
        launch(backend, name_features, inputs[1].dtype, (bool(ends),), *inputs, *[*results, None][:2], *plan)
