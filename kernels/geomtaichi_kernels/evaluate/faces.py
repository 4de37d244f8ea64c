"""Point to face: the distance and, if wanted, the nearest point and its barycentric weights."""

from typing import Any

import taichi as ti
from torch import Tensor

from geomtaichi_kernels.evaluate.projection import Projection
from geomtaichi_kernels.evaluate.rows import Share, clear, matters, optional, row_plan, sum_plan, sum_tasks
from geomtaichi_kernels.hits import BROKEN
from geomtaichi_kernels.lanes import INF, NAN, V3, at, inline, let, magnitude, put, read3, where, write3
from geomtaichi_kernels.runtime.arguments import Int, Ints2, Ints3, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import count_tasks, leading, slots_of, span
from geomtaichi_kernels.runtime.launch import launch


@inline
def _optional3(array: Any, slot: Any, row: Any, axes: Any = range(3)) -> V3:
    return V3(*(optional(array, slot, row, axis) for axis in axes))


@inline
def _write_weights(array: Any, item: Any, row: Any, projection: Projection, values: list[Any]) -> None:
    for corner, value in zip(projection.corners, values):
        put(at(array, item, row, corner), value)


@inline
def _fill(nearest: Any, weights: Any, item: Any, row: Any, value: Any) -> None:
    for array in nearest, weights:
        write3(array, item, row, V3(value, value, value))


@ti.kernel
def faces_forward(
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
        item, begin, end = span(task, distance.shape[1], block)
        hit_slot, point_slot, verts_slot = slots_of(slots, item, 3)
        for row in range(begin, end):
            hit = hits[hit_slot, row, 0]
            if hit >= 0:
                found = Projection(
                    hits, hit_slot, row, read3(points, point_slot, row), verts, verts_slot, squared
                )
                distance[item, row] = found.distance
                if nearest.shape[0] > 0:
                    write3(nearest, item, row, found.point())
                    _write_weights(weights, item, row, found, found.weights)
            else:
                distance[item, row] = where(hit == BROKEN, NAN, INF)
                if nearest.shape[0] > 0:
                    _fill(nearest, weights, item, row, NAN)


@inline
def _add3(share: Share, row: Any, value: V3) -> None:
    for axis in range(3):
        share.add(row, axis, value[axis])


@inline
def _pull(
    found: Projection, full: bool, of_distance: Any, of_nearest: Any, of_weights: Any
) -> tuple[V3, list[V3]]:
    to_point, to_corners = found.pull(of_distance)
    if not full:
        return to_point, to_corners
    in_hit_order = [
        where(k == 0, of_weights.x, where(k == 1, of_weights.y, of_weights.z)) for k in found.corners
    ]
    more, more_corners = found.pull_nearest(of_nearest, in_hit_order)
    return to_point + more, [a + b for a, b in zip(to_corners, more_corners)]


@inline
def _any_matters(of_distance: Any, *vectors: V3) -> Any:
    return matters(let(sum((magnitude(x) for vector in vectors for x in vector), magnitude(of_distance))))


@ti.kernel
def faces_adjoint(
    wide: Static,
    full: Static,
    hits: Ints3,
    points: Reals3,
    verts: Reals3,
    distance_weights: Reals2,
    nearest_weights: Reals3,
    weight_weights: Reals3,
    gradient: Reals3,
    slots: Ints2,
    repeats: Int,
    block: Int,
    of_points: Int,
    squared: Int,
):
    for task in range(sum_tasks(wide, gradient, hits.shape[1], repeats, block)):
        share = Share(wide, task, gradient, hits.shape[1], repeats, block, of_points)
        clear(share, 3)
        for item in range(share.first_item, share.first_item + share.items):
            hit_slot, point_slot, verts_slot, distance_slot, nearest_slot, weight_slot = slots_of(
                slots, item, 6
            )
            for row in range(share.begin, share.end):
                of_distance, of_nearest, of_weights = 0.0, V3(0.0, 0.0, 0.0), V3(0.0, 0.0, 0.0)
                if distance_weights.shape[0] > 0:
                    of_distance = distance_weights[distance_slot, row]
                if ti.static(full):
                    of_nearest.set(_optional3(nearest_weights, nearest_slot, row))
                    of_weights.set(_optional3(weight_weights, weight_slot, row))
                if not _any_matters(of_distance, of_nearest, of_weights):
                    continue
                a, b, c = hits[hit_slot, row, 0], hits[hit_slot, row, 1], hits[hit_slot, row, 2]
                if a == BROKEN and of_points != 0:
                    _add3(share, row, V3(NAN, NAN, NAN))
                if (a >= 0) & ((of_points != 0) | share.owns(a) | share.owns(b) | share.owns(c)):
                    point = read3(points, point_slot, row)
                    found = Projection(hits, hit_slot, row, point, verts, verts_slot, squared)
                    to_point, to_corners = _pull(found, full, of_distance, of_nearest, of_weights)
                    if of_points != 0:
                        _add3(share, row, to_point)
                    else:
                        for k in ti.static(range(3)):
                            if share.owns(found.ids[k]):
                                _add3(share, found.ids[k], to_corners[k])


@inline
def _corner_moves(d_verts: Any, slot: Any, found: Projection) -> list[V3]:
    return [_optional3(d_verts, slot, i) for i in found.ids]


@ti.kernel
def faces_tangent(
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
        item, begin, end = span(task, d_distance.shape[1], block)
        hit_slot, point_slot, verts_slot, dp_slot, dv_slot = slots_of(slots, item, 5)
        for row in range(begin, end):
            hit = hits[hit_slot, row, 0]
            if hit >= 0:
                found = Projection(
                    hits, hit_slot, row, read3(points, point_slot, row), verts, verts_slot, squared
                )
                moves = found.push(_optional3(d_points, dp_slot, row), _corner_moves(d_verts, dv_slot, found))
                d_distance[item, row] = moves[0]
                if d_nearest.shape[0] > 0:
                    write3(d_nearest, item, row, moves[1])
                    _write_weights(d_weights, item, row, found, moves[2])
            else:
                d_distance[item, row] = where(hit == BROKEN, NAN, 0.0)
                if d_nearest.shape[0] > 0:
                    _fill(d_nearest, d_weights, item, row, d_distance[item, row])


def forward(backend: Backend, inputs: list[Tensor], outputs: list[Tensor], squared: int, full: int) -> None:
    """Inputs hits, points, verts; outputs distance and, if `full`, the nearest point and the weights."""
    _by_row(backend, faces_forward, inputs, outputs, squared)


def adjoint(backend: Backend, inputs: list[Any], gradient: Tensor, wrt: int, squared: int, full: int) -> None:
    """Inputs hits, points, verts and a cotangent, or None, for each output."""
    inputs = [*inputs, None, None][:6]
    plan = sum_plan(backend, leading(gradient.ndim - 2, *inputs, gradient), gradient, wrt == 0, *inputs)
    statics = backend.shape.wide, inputs[4] is not None or inputs[5] is not None
    launch(backend, faces_adjoint, gradient.dtype, statics, *inputs, gradient, *plan, squared)


def tangent(backend: Backend, inputs: list[Tensor], outputs: list[Tensor], squared: int, full: int) -> None:
    """Inputs hits, points, verts and the tangents of the last two."""
    _by_row(backend, faces_tangent, inputs, outputs, squared)


def _by_row(backend: Backend, kernel: Any, inputs: list[Tensor], outputs: list[Tensor], squared: int) -> None:
    distance = outputs[0]
    plan = row_plan(backend, distance.shape[:-1], distance.shape[-1], *inputs)
    launch(backend, kernel, distance.dtype, (), *inputs, *[*outputs, None, None][:3], *plan, squared)
