"""A ray against the face that it hit: the distance, the point and its barycentric weights.

With unit direction u, distance t, weights w, normal n, and g the gradients of the weights in the plane,
the ray's point moves against the face by r = d origin + t du - sum(w dv), which gives

    dt = -n . r / n . u        dw = g . (r + u dt)        d point = r + u dt + sum(w dv)
"""

from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NAN,
    V3,
    Bundle,
    at,
    choose,
    dot,
    inline,
    largest,
    let,
    magnitude,
    maximum,
    power_of_two,
    power_to,
    put,
    read3,
    real,
    where,
    write3,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, optional3, slots_of, span
from geomtaichi_kernels.evaluate.rows import Share, launch_adjoint, launch_by_row, matters, sum_tasks
from geomtaichi_kernels.geometry import hits as hit_rows
from geomtaichi_kernels.geometry import ray, triangle
from geomtaichi_kernels.geometry.hits import BROKEN
from geomtaichi_kernels.runtime.annotations import Doubles3, Int, Ints2, Ints3, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti

ORIGINS, DIRECTIONS, VERTS = range(3)


def _mix(weights: Any, vectors: list[V3]) -> V3:
    return vectors[0] * weights[0] + vectors[1] * weights[1] + vectors[2] * weights[2]


def _rotated(values: V3, places: Any) -> V3:
    x, y, z = values
    return choose(places == 0, values, choose(places == 1, V3(y, z, x), V3(z, x, y)))


@inline
class Crossing(Bundle):
    """One row. The hit's corners are the face's, rotated so that the longest edge comes first."""

    def __init__(self, hit: list[Any], row: Any, arrays: list[Any], slots: list[Any]) -> None:
        origin, direction = (read3(arrays[i], slots[i], row) for i in (ORIGINS, DIRECTIONS))
        corners = [read3(arrays[VERTS], slots[VERTS], i) for i in hit[:3]]
        self.rotation = let(hit[3] >> hit_rows.FIRST_SHIFT & 3)
        reach = maximum(maximum(largest(corners[0]), largest(corners[1])), largest(corners[2]))
        # Scaled for the face, unless the origin would then overflow.
        power = power_to(real().home, maximum(reach, largest(origin) * 2.0 ** (real().home - real().far)))
        self.scale, unit = power_of_two(power), power_of_two(0 - power)
        a, b, c = (corner * self.scale for corner in corners)
        self.ray, self.base, self.side = ray.Ray(origin * self.scale, direction), b - a, c - a
        met = ray.meet(self.ray.project([a, b, c]))
        self.distance, self.weights = let(maximum(met.distance, 0.0) * unit), met.weights
        self.point = corners[0] + (self.base * self.weights.y + self.side * self.weights.z) * unit

    @inline
    def in_face_order(self, values: V3) -> V3:
        return _rotated(values, where(self.rotation == 0, 0, 3 - self.rotation))

    def _local(self) -> tuple[V3, V3, list[V3], Any]:
        """u; n / n . u; g in scaled units; and the distance in lengths of the direction."""
        axes, u = triangle.frame(self.base, self.side), self.ray.step * (1.0 / self.ray.length)
        slant = dot(axes.normal, u)
        third = axes.up * axes.per_height
        second = axes.along * axes.per_length - third * axes.foot
        return (
            u,
            axes.normal * where(magnitude(slant) > real().tiny, 1.0 / slant, 0.0),
            [(second + third) * -1.0, second, third],
            let(self.distance / self.ray.length * self.ray.scale),
        )

    @inline
    def push(self, d_origin: V3, d_direction: V3, *d_corners: V3) -> tuple[Any, V3, V3]:
        """Tangents of the distance, the point and the weights."""
        u, normal, g, lever = self._local()
        carried = _mix(self.weights, list(d_corners))
        r = d_origin + (d_direction - u * dot(u, d_direction)) * lever - carried
        d_distance = let(0.0 - dot(normal, r))
        slide = r + u * d_distance
        return d_distance, slide + carried, self.in_face_order(V3(*(dot(x, slide) * self.scale for x in g)))

    @inline
    def pull(self, of_distance: Any, of_point: V3, of_weights: V3) -> tuple[V3, V3, list[V3]]:
        """Gradients in the origin, the direction and the corners."""
        u, normal, g, lever = self._local()
        of_slide = of_point + _mix(_rotated(of_weights, self.rotation), g) * self.scale
        of_r = of_slide - normal * (of_distance + dot(u, of_slide))
        return of_r, (of_r - u * dot(u, of_r)) * lever, [(of_point - of_r) * w for w in self.weights]


@inline
def _write(outputs: list[Any], item: Any, row: Any, distance: Any, point: V3, weights: V3) -> None:
    put(at(outputs[0], item, row), distance)
    write3(outputs[1], item, row, point)
    write3(outputs[2], item, row, weights)


@ti.kernel
def rays_forward(
    hits: Ints3,
    origins: Reals3,
    directions: Reals3,
    verts: Reals3,
    distance: Reals2,
    point: Reals3,
    weights: Reals3,
    slots: Ints2,
    block: Int,
):
    for task in range(count_tasks(distance, block)):
        item, begin, end = span(task, distance.shape[1], block)
        hit_slot, o, d, v = slots_of(slots, item, 4)
        for row in range(begin, end):
            hit = hit_rows.read(hits, hit_slot, row)
            if hit[0] >= 0:
                found = Crossing(hit, row, [origins, directions, verts], [o, d, v])
                in_order = found.in_face_order(found.weights)
                _write([distance, point, weights], item, row, found.distance, found.point, in_order)
            else:
                blank = V3(NAN, NAN, NAN)
                _write([distance, point, weights], item, row, where(hit[0] == BROKEN, NAN, INF), blank, blank)


@ti.kernel
def rays_adjoint(
    wide: Static,
    hits: Ints3,
    origins: Reals3,
    directions: Reals3,
    verts: Reals3,
    by_distance: Reals2,
    by_point: Reals3,
    by_weights: Reals3,
    gradient: Reals3,
    sums: Doubles3,
    slots: Ints2,
    repeats: Int,
    parts: Int,
    block: Int,
    of_rays: Int,
    wrt: Int,
):
    for task in range(sum_tasks(wide, gradient, hits.shape[1], repeats, parts, block)):
        share = Share(wide, task, gradient, sums, hits.shape[1], repeats, parts, block, of_rays)
        for item in range(share.first_item, share.first_item + share.items):
            hit_slot, o, d, v, distance_slot, point_slot, weight_slot = slots_of(slots, item, 7)
            for row in range(share.begin, share.end):
                of_distance = 0.0
                if by_distance.shape[0] > 0:
                    of_distance = by_distance[distance_slot, row]
                of_point = optional3(by_point, point_slot, row)
                of_weights = optional3(by_weights, weight_slot, row)
                if _any_matters(of_distance, of_point, of_weights):
                    hit = hit_rows.read(hits, hit_slot, row)
                    ours = (of_rays != 0) | share.owns(hit[0]) | share.owns(hit[1]) | share.owns(hit[2])
                    if ours & (hit[0] >= 0):
                        found = Crossing(hit, row, [origins, directions, verts], [o, d, v])
                        to_origin, to_direction, to_corners = found.pull(of_distance, of_point, of_weights)
                        if of_rays != 0:
                            share.add3(row, choose(wrt == ORIGINS, to_origin, to_direction))
                        else:
                            for k in ti.static(range(3)):
                                if share.owns(hit[k]):
                                    share.add3(hit[k], to_corners[k])
                    elif ours & (hit[0] == BROKEN):
                        share.add3(row, V3(NAN, NAN, NAN))
        share.finish()


@inline
def _any_matters(of_distance: Any, of_point: V3, of_weights: V3) -> Any:
    return matters(let(sum(map(magnitude, (*of_point, *of_weights)), magnitude(of_distance))))


@ti.kernel
def rays_tangent(
    hits: Ints3,
    origins: Reals3,
    directions: Reals3,
    verts: Reals3,
    d_origins: Reals3,
    d_directions: Reals3,
    d_verts: Reals3,
    d_distance: Reals2,
    d_point: Reals3,
    d_weights: Reals3,
    slots: Ints2,
    block: Int,
):
    for task in range(count_tasks(d_distance, block)):
        item, begin, end = span(task, d_distance.shape[1], block)
        hit_slot, o, d, v, do, dd, dv = slots_of(slots, item, 7)
        for row in range(begin, end):
            hit = hit_rows.read(hits, hit_slot, row)
            if hit[0] >= 0:
                moved = Crossing(hit, row, [origins, directions, verts], [o, d, v]).push(
                    optional3(d_origins, do, row),
                    optional3(d_directions, dd, row),
                    optional3(d_verts, dv, hit[0]),
                    optional3(d_verts, dv, hit[1]),
                    optional3(d_verts, dv, hit[2]),
                )
                _write([d_distance, d_point, d_weights], item, row, *moved)
            else:
                blank = where(hit[0] == BROKEN, NAN, 0.0)
                blanks = V3(blank, blank, blank)
                _write([d_distance, d_point, d_weights], item, row, blank, blanks, blanks)


def forward(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Inputs hits, origins, directions, verts; outputs the distance, the point and the weights."""
    launch_by_row(backend, rays_forward, (), batch, inputs, outputs)


def adjoint(backend: Backend, batch: Any, inputs: list[Any], gradient: Tensor, wrt: int) -> None:
    """The same inputs, and a cotangent, or None, for each output."""
    launch_adjoint(
        backend, rays_adjoint, (backend.variant.wide,), batch, inputs, gradient, wrt != VERTS, 1, wrt
    )


def tangent(backend: Backend, batch: Any, inputs: list[Any], outputs: list[Tensor]) -> None:
    """The same inputs, and the tangents of the last three."""
    launch_by_row(backend, rays_tangent, (), batch, inputs, outputs)
