"""Point to face: the distance and, if wanted, the nearest point and its barycentric weights.

Each kernel gathers the rows that need work into lanes, and projects those all at once.
"""

from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NAN,
    V3,
    Bundle,
    inline,
    lane,
    let,
    magnitude,
    put,
    read3,
    spread,
    where,
    write3,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, optional3, slots_of, span
from geomtaichi_kernels.evaluate.projection import Projection
from geomtaichi_kernels.evaluate.rows import Share, launch_adjoint, launch_by_row, matters, sum_tasks
from geomtaichi_kernels.geometry import hits as hit_rows
from geomtaichi_kernels.geometry.hits import BROKEN
from geomtaichi_kernels.runtime.annotations import Doubles3, Int, Ints2, Ints3, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti


@inline
class Group(Bundle):
    """`count` rows in lanes: their numbers, hits, points, corners, and `extra` more vectors each."""

    def __init__(self, width: int, extra: int) -> None:
        self.count, self.rows, *self.hit = let(0), *(spread(0, width) for _ in range(5))
        self.point, *rest = (V3(*[spread(0.0, width)] * 3) for _ in range(4 + extra))
        self.corners, self.extras = rest[:3], rest[3:]

    @inline
    def take(self, row: Any, hit: list[Any], point: V3, verts: Any, slot: Any, *extras: V3) -> None:
        vectors = point, *(read3(verts, slot, i) for i in hit[:3]), *extras
        pairs = zip((self.point, *self.corners, *self.extras), vectors, strict=True)
        for lanes, value in [
            (self.rows, row),
            *zip(self.hit, hit),
            *(p for a, b in pairs for p in zip(a, b)),
        ]:
            put(lane(lanes, self.count), value)
        put(self.count, self.count + 1)

    @inline
    def project(self, squared: Any) -> Projection:
        return Projection(self.hit[3], self.point, self.corners, squared)


@inline
def _pick(vectors: V3, place: Any) -> V3:
    return V3(*(lane(x, place) for x in vectors))


@ti.func
def _write(outputs: Static, item: Int, row: Int, distance: Static, nearest: Static, weights: Static):
    outputs.distance[item, row] = distance
    if outputs.nearest.shape[0] > 0:
        write3(outputs.nearest, item, row, nearest)
        write3(outputs.weights, item, row, weights)


@ti.func
def _write_group(
    outputs: Static, item: Int, group: Static, distance: Static, nearest: Static, weights: Static
):
    for i in range(group.count):
        _write(outputs, item, group.rows[i], distance[i], _pick(nearest, i), _pick(weights, i))


@ti.kernel
def faces_forward(
    width: Static,
    hits: Ints3,
    points: Reals3,
    verts: Reals3,
    distance: Reals2,
    nearest: Reals3,
    weights: Reals3,
    slots: Ints2,
    block: Int,
    squared: Int,
):
    for task in range(count_tasks(distance, block)):
        item, row, end = span(task, distance.shape[1], block)
        hit_slot, point_slot, verts_slot = slots_of(slots, item, 3)
        outputs, group = Bundle(distance=distance, nearest=nearest, weights=weights), Group(width, 0)
        while row < end:
            group.count = 0
            while row < end and group.count < width:
                hit = hit_rows.read(hits, hit_slot, row)
                if hit[0] >= 0:
                    group.take(row, hit, read3(points, point_slot, row), verts, verts_slot)
                else:
                    _write(
                        outputs,
                        item,
                        row,
                        where(hit[0] == BROKEN, NAN, INF),
                        V3(NAN, NAN, NAN),
                        V3(NAN, NAN, NAN),
                    )
                row += 1
            found = group.project(squared)
            _write_group(
                outputs, item, group, found.distance, found.point(), found.in_face_order(found.weights)
            )


@inline
def _pull(group: Group, squared: Any) -> tuple[V3, list[V3]]:
    found = group.project(squared)
    to_point, to_corners = found.pull(group.extras[0].x)
    if len(group.extras) == 1:
        return to_point, to_corners
    more, more_corners = found.pull_nearest(group.extras[1], found.in_hit_order(group.extras[2]))
    return to_point + more, [a + b for a, b in zip(to_corners, more_corners)]


@inline
def _cotangents(
    full: bool, of_distance: Any, arrays: list[Any], slots: list[Any], row: Any
) -> tuple[list[V3], Any]:
    """A row's cotangents as vectors, and whether any of them is not zero."""
    more = [optional3(array, slot, row) for array, slot in zip(arrays, slots) if full]
    total = sum((magnitude(x) for vector in more for x in vector), magnitude(of_distance))
    return [V3(of_distance, 0.0, 0.0), *more], matters(let(total))


@ti.kernel
def faces_adjoint(
    width: Static,
    full: Static,
    hits: Ints3,
    points: Reals3,
    verts: Reals3,
    by_distance: Reals2,
    by_nearest: Reals3,
    by_weights: Reals3,
    gradient: Reals3,
    sums: Doubles3,
    slots: Ints2,
    repeats: Int,
    parts: Int,
    block: Int,
    of_points: Int,
    squared: Int,
):
    for task in range(sum_tasks(width > 1, gradient, hits.shape[1], repeats, parts, block)):
        share = Share(width > 1, task, gradient, sums, hits.shape[1], repeats, parts, block, of_points)
        group = Group(width, 3 if ti.static(full) else 1)
        for item in range(share.first_item, share.first_item + share.items):
            hit_slot, point_slot, verts_slot, distance_slot, nearest_slot, weight_slot = slots_of(
                slots, item, 6
            )
            row = share.begin
            while row < share.end:
                group.count = 0
                while row < share.end and group.count < width:
                    of_distance = 0.0
                    if by_distance.shape[0] > 0:
                        of_distance = by_distance[distance_slot, row]
                    given, wanted = _cotangents(
                        full, of_distance, [by_nearest, by_weights], [nearest_slot, weight_slot], row
                    )
                    if wanted:
                        hit = hit_rows.read(hits, hit_slot, row)
                        ours = (of_points != 0) | share.owns(hit[0]) | share.owns(hit[1]) | share.owns(hit[2])
                        if ours & (hit[0] >= 0):
                            group.take(row, hit, read3(points, point_slot, row), verts, verts_slot, *given)
                        elif ours & (hit[0] == BROKEN):
                            share.add3(row, V3(NAN, NAN, NAN))
                    row += 1
                to_point, to_corners = _pull(group, squared)
                for i in range(group.count):
                    if of_points != 0:
                        share.add3(group.rows[i], _pick(to_point, i))
                    else:
                        for k in ti.static(range(3)):
                            if share.owns(group.hit[k][i]):
                                share.add3(group.hit[k][i], _pick(to_corners[k], i))
        share.finish()


@inline
def _moves(
    d_points: Any, point_slot: Any, row: Any, d_verts: Any, verts_slot: Any, hit: list[Any]
) -> list[V3]:
    return [optional3(d_points, point_slot, row), *(optional3(d_verts, verts_slot, i) for i in hit[:3])]


@ti.kernel
def faces_tangent(
    width: Static,
    hits: Ints3,
    points: Reals3,
    verts: Reals3,
    d_points: Reals3,
    d_verts: Reals3,
    d_distance: Reals2,
    d_nearest: Reals3,
    d_weights: Reals3,
    slots: Ints2,
    block: Int,
    squared: Int,
):
    for task in range(count_tasks(d_distance, block)):
        item, row, end = span(task, d_distance.shape[1], block)
        hit_slot, point_slot, verts_slot, dp_slot, dv_slot = slots_of(slots, item, 5)
        outputs, group = Bundle(distance=d_distance, nearest=d_nearest, weights=d_weights), Group(width, 4)
        while row < end:
            group.count = 0
            while row < end and group.count < width:
                hit = hit_rows.read(hits, hit_slot, row)
                if hit[0] >= 0:
                    moves = _moves(d_points, dp_slot, row, d_verts, dv_slot, hit)
                    group.take(row, hit, read3(points, point_slot, row), verts, verts_slot, *moves)
                else:
                    blank = where(hit[0] == BROKEN, NAN, 0.0)
                    _write(outputs, item, row, blank, V3(blank, blank, blank), V3(blank, blank, blank))
                row += 1
            _write_group(outputs, item, group, *group.project(squared).push(*group.extras))


def _width(backend: Backend, like: Tensor) -> int:
    return 32 // like.element_size() if backend.variant.wide else 1


def forward(
    backend: Backend, batch: Any, inputs: list[Tensor], outputs: Any, squared: bool, full: bool
) -> None:
    """Inputs hits, points, verts; outputs distance and, if `full`, the nearest point and the weights."""
    statics, outputs = (_width(backend, inputs[1]),), [*outputs, None, None][:3]
    launch_by_row(backend, faces_forward, statics, batch, inputs, outputs, squared)


def adjoint(
    backend: Backend, batch: Any, inputs: list[Any], gradient: Tensor, wrt: int, squared: bool, full: bool
) -> None:
    """Inputs hits, points, verts and a cotangent, or None, for each output."""
    inputs = [*inputs, None, None][:6]
    statics = _width(backend, gradient), inputs[4] is not None or inputs[5] is not None
    launch_adjoint(backend, faces_adjoint, statics, batch, inputs, gradient, wrt == 0, 1, squared)


def tangent(
    backend: Backend, batch: Any, inputs: list[Tensor], outputs: Any, squared: bool, full: bool
) -> None:
    """Inputs hits, points, verts and the tangents of the last two."""
    statics, outputs = (_width(backend, inputs[1]),), [*outputs, None, None][:3]
    launch_by_row(backend, faces_tangent, statics, batch, inputs, outputs, squared)
