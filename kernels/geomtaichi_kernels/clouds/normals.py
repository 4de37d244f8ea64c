"""estimate_normals: the thinnest axis of each row's neighbours, with its adjoint and tangent.

With covariance C and its least eigenvalue v, the normal n moves by -(C - v I)^+ dC n.
"""

from typing import Any

from torch import Tensor

from geomtaichi_kernels.clouds.principal import Neighborhood
from geomtaichi_kernels.dsl.lanes import NAN, V3, dot, inline, let, read3, real, where, write3
from geomtaichi_kernels.dsl.tasks import count_tasks, slots_of, span
from geomtaichi_kernels.evaluate.rows import Share, launch_adjoint, launch_by_row, matters, sum_tasks
from geomtaichi_kernels.geometry.hits import BROKEN
from geomtaichi_kernels.runtime.annotations import Doubles3, Int, Ints2, Ints3, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti

SIDE = (1.0, 0.6180339887, 0.2718281828)  # Normals lean this way, along which no usual plane lies.


@inline
def _normal(near: Neighborhood) -> V3:
    return near.axes[0] * where(dot(near.axes[0], V3(*SIDE)) < 0.0, -1.0, 1.0)


@inline
def _yield(near: Neighborhood, push: V3) -> V3:
    """-(C - v I)^+ push, for each neighbour and in its own units. It is zero where n is not unique."""
    total = V3(0.0, 0.0, 0.0)
    for axis, variance in zip(near.axes[1:], near.variances[1:]):
        gap = let(variance - near.variances[0])
        unique = gap > 16 * real().eps * near.variances[2]
        total = total - axis * where(unique, dot(axis, push) / (gap * near.count), 0.0)
    return total * near.scale


@inline
def _nothing(hit: Any) -> V3:
    return V3(1.0, 1.0, 1.0) * where(hit == BROKEN, NAN, 0.0)


@ti.kernel
def normals_forward(hits: Ints3, points: Reals3, normals: Reals3, slots: Ints2, block: Int):
    for task in range(count_tasks(normals, block)):
        item, begin, end = span(task, normals.shape[1], block)
        hit_slot, point_slot = slots_of(slots, item, 2)
        for row in range(begin, end):
            normal = _nothing(hits[hit_slot, row, 0])
            if hits[hit_slot, row, 0] >= 0:
                normal.set(_normal(Neighborhood(hits, hit_slot, row, points, point_slot)))
            write3(normals, item, row, normal)


@ti.kernel
def normals_adjoint(
    wide: Static,
    hits: Ints3,
    points: Reals3,
    weights: Reals3,
    gradient: Reals3,
    sums: Doubles3,
    slots: Ints2,
    repeats: Int,
    parts: Int,
    block: Int,
    by_row: Int,
):
    for task in range(sum_tasks(wide, gradient, hits.shape[1], repeats, parts, block)):
        share = Share(wide, task, gradient, sums, hits.shape[1], repeats, parts, block, by_row)
        for item in range(share.first_item, share.first_item + share.items):
            hit_slot, point_slot, weight_slot = slots_of(slots, item, 3)
            for row in range(share.begin, share.end):
                weight, first = read3(weights, weight_slot, row), hits[hit_slot, row, 0]
                if matters(weight.x) or matters(weight.y) or matters(weight.z):
                    if first >= 0:
                        near = Neighborhood(hits, hit_slot, row, points, point_slot)
                        normal, tilt = _normal(near), _yield(near, weight)
                        for rank in range(hits.shape[2]):
                            hit = near.hit(rank)
                            if hit >= 0 and share.owns(hit):
                                offset = near.offset(hit)
                                share.add3(hit, tilt * dot(offset, normal) + normal * dot(offset, tilt))
                    elif first == BROKEN and share.owns(row):
                        share.add3(row, _nothing(first))
        share.finish()


@ti.kernel
def normals_tangent(hits: Ints3, points: Reals3, d_points: Reals3, change: Reals3, slots: Ints2, block: Int):
    for task in range(count_tasks(change, block)):
        item, begin, end = span(task, change.shape[1], block)
        hit_slot, point_slot, d_slot = slots_of(slots, item, 3)
        for row in range(begin, end):
            total = _nothing(hits[hit_slot, row, 0])
            if hits[hit_slot, row, 0] >= 0 and d_points.shape[0] > 0:
                near = Neighborhood(hits, hit_slot, row, points, point_slot)
                normal = _normal(near)
                for rank in range(hits.shape[2]):
                    hit = near.hit(rank)
                    if hit >= 0:
                        offset, move = near.offset(hit), read3(d_points, d_slot, hit)
                        total.set(total + move * dot(offset, normal) + offset * dot(move, normal))
                total.set(_yield(near, total))
            write3(change, item, row, total)


def forward(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Inputs hits and points; output normals."""
    launch_by_row(backend, normals_forward, (), batch, inputs, outputs)


def adjoint(backend: Backend, batch: Any, inputs: list[Tensor], gradient: Tensor, wrt: int) -> None:
    """Inputs hits, points and the normals' cotangent."""
    statics = (backend.variant.wide,)
    launch_adjoint(backend, normals_adjoint, statics, batch, inputs, gradient, False, 1)


def tangent(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Inputs hits, points and their tangent."""
    launch_by_row(backend, normals_tangent, (), batch, inputs, outputs)
