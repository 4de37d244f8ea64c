"""A winding number as a count and a sum: the faces that a vertical ray crosses, and a term for each edge.

Hang a strip from every edge, away from the ray and without end. Faces and strips together are closed,
so their winding number is the count, and that of the faces is the count less the strips' solid angles.
The strips of opposite edges cancel, which leaves the boundary's. After Jacobson, Kavan and
Sorkine-Hornung, "Robust inside-outside segmentation using generalized winding numbers", 2013.

Signs that rounding leaves in doubt are found exactly. A ray through an edge or a vertex is taken to
be moved by (e, e^2, 0) for a vanishing e, as in Edelsbrunner and Muecke's "Simulation of simplicity".
`up` is the ray's direction in z, 1 or -1.
"""

from math import pi
from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    SINGLE,
    V3,
    Bundle,
    across,
    choose,
    inline,
    lane,
    largest,
    let,
    magnitude,
    maximum,
    minimum,
    real,
    root,
    where,
)
from geomtaichi_kernels.geometry import predicates
from geomtaichi_kernels.runtime.annotations import Static, Value
from geomtaichi_kernels.runtime.compiler import ti


@inline
def _any(mask: Any) -> Any:
    return across(maximum, where(mask, 1, 0)) > 0


@inline
def _pick(vectors: V3, place: Any) -> V3:
    return V3(*(lane(x, place) for x in vectors))


@inline
def edge(first: Any, a: V3, b: V3, c: V3) -> list[V3]:
    """The ends of the edge from a corner whose number is known only at run time."""
    return [choose(first == 0, x, choose(first == 1, y, z)) for x, y, z in ((a, b, c), (b, c, a))]


@inline
def _area(a: V3, b: V3) -> tuple[Any, Any]:
    """Twice the area of (0, a, b) seen from above, and the most that rounding has moved it."""
    left, right = let(a.x * b.y), let(a.y * b.x)
    return let(left - right), let((magnitude(left) + magnitude(right)) * (4 * real().eps) + 4 * real().tiny)


@inline
def _untied(side: Any, a: V3, b: V3) -> Any:
    """The side of the edge a, b on which the moved ray passes, from that on which the ray itself does."""
    tied = where(a.y > b.y, 1, where(a.y < b.y, -1, where(b.x > a.x, 1, where(b.x < a.x, -1, 0))))
    return where(side != 0, side, tied)


@inline
def _rough_crossings(corners: list[V3], point: V3, up: Any, used: Any) -> Bundle:
    a, b, c = (corner - point for corner in corners)
    areas, errors = zip(_area(b, c), _area(c, a), _area(a, b))
    left, right = ([let(x * sign > error) for x, error in zip(areas, errors)] for sign in (1.0, -1.0))
    beside = let((left[0] | left[1] | left[2]) & (right[0] | right[1] | right[2]))
    facing = where(left[0] & left[1] & left[2], 1, where(right[0] & right[1] & right[2], -1, 0))
    volume = let(sum(area * corner.z for area, corner in zip(areas, (a, b, c))) * up)
    error = sum(error * magnitude(corner.z) for error, corner in zip(errors, (a, b, c))) * 2.0 + real().tiny
    sure = let((facing != 0) & (magnitude(volume) > error))
    return Bundle(
        count=where(used & sure & (where(facing > 0, volume, 0.0 - volume) > 0.0), facing, 0),
        doubt=where(used, where(beside | sure, 0, 1), 0),
    )


@inline
def _exact_step(step: Any, a: V3, b: V3, c: V3, point: V3) -> tuple[Any, V3, V3]:
    """Step 0 is the point's side of the face. Then come its sides of the edges, along z, y and x."""
    (start, end), axis = edge(let(step % 3), a, b, c), let((9 - step) // 3)
    along = V3(*(where(axis == k, 1.0, 0.0) for k in range(3)))
    last_two = choose(step == 0, c, point), choose(step == 0, point, along)
    return predicates.orientation(start, end, *last_two, step), start, end


@inline
def _in_box(point: V3, a: V3, b: V3, c: V3, axes: int) -> Any:
    x, y, z = (
        (minimum(minimum(p, q), r) <= v) & (v <= maximum(maximum(p, q), r))
        for v, p, q, r in zip(point, a, b, c)
    )
    return let(x & y & z if axes == 3 else x & y)


@ti.func
def _exact_crossing(a: Static, b: Static, c: Static, point: Static, up: Value):
    """The crossing, as `count_crossings` counts it, and whether the point is on the face."""
    side, turns, seen, step, steps = 0, 0, 0, 0, where(_in_box(point, a, b, c, 2), 4, 0)
    while step < steps:
        sign, start, end = _exact_step(step, a, b, c, point)
        if step == 0:
            side, steps = sign, where((sign == 0) & _in_box(point, a, b, c, 3), 10, 4)
        else:
            turns += where(step < 4, _untied(sign, start, end), 0)
            seen |= where(sign > 0, 1, where(sign < 0, 8, 0)) << (step - 1) // 3
        step += 1
    crossing = where((abs(turns) == 3) & (side * turns * up < 0.0), where(turns > 0, 1, -1), 0)
    return crossing, where((steps == 10) & (seen & seen >> 3 == 0), 1, 0)


@ti.func
def count_crossings(corners: Static, used: Static, ray: Static):
    """Add to `ray.count` 1 for each crossed face whose normal points to +z, and -1 for each other.
    Set `ray.touches` if `ray.point` is exactly on a face."""
    rough = _rough_crossings(corners, ray.point, ray.up, used)
    ray.count = ray.count + rough.count
    if _any(rough.doubt != 0):
        for i in range(rough.doubt.n):
            if rough.doubt[i] != 0:
                crossing, touches = _exact_crossing(
                    _pick(corners[0], i), _pick(corners[1], i), _pick(corners[2], i), ray.point, ray.up
                )
                ray.count[i] = ray.count[i] + crossing
                ray.touches |= touches


@inline
def height_under_ray(offset: V3, up: Any) -> tuple[Any, Any, Any]:
    """For an offset at length r and at z along the ray: r - z without cancellation, r, and the
    distance from the ray squared."""
    across2, z = let(offset.x * offset.x + offset.y * offset.y), let(offset.z * up)
    length = root(across2 + z * z)
    drop = where(z > 0.0, across2 / maximum(length + z, real().tiny), length - z)
    return drop, length, where(z > 0.0, across2, length * length)


@inline
def _stereographic(offset: V3, up: Any) -> V3:
    """The direction projected from the ray onto the plane, as (x, y) / z with a largest coordinate of 1."""
    on_ray = let((offset.x == 0.0) & (offset.y == 0.0) & (offset.z * up > 0.0))
    projected = V3(where(on_ray, -1.0, offset.x), offset.y, height_under_ray(offset, up)[0])
    return projected * (1.0 / maximum(largest(projected), real().tiny))


@inline
def atan2(y: Any, x: Any) -> Any:
    """atan2(|y|, x), which Taichi has only for scalars. After one halving a series will do."""
    high, wide = magnitude(y), magnitude(x)
    t = let(minimum(high, wide) / maximum(maximum(high, wide), real().tiny))
    t = let(t / (1.0 + root(1.0 + t * t)))
    # Summed in pairs, which has a shorter chain of dependent operations than Horner's rule.
    power, terms = let(t * t), [2 * (-1) ** k / (2 * k + 1) for k in range(9 if real() is SINGLE else 20)]
    while len(terms) > 1:
        pairs = [let(a + b * power) for a, b in zip(terms[::2], terms[1::2])]
        power, terms = let(power * power), pairs + terms[2 * len(pairs) :]
    angle = let(t * terms[0])
    angle = where(high > wide, pi / 2 - angle, angle)
    return where(x < 0.0, pi - angle, angle)


@inline
def _rough_strips(a: V3, b: V3, point: V3, up: Any) -> Bundle:
    p, q = _stereographic(a - point, up), _stereographic(b - point, up)
    (y, error), x = _area(p, q), let(p.x * q.x + p.y * q.y + p.z * q.z)
    return Bundle(
        angle=atan2(y, x), side=where(y > 0.0, 1, -1), doubt=where((magnitude(y) <= error) & (x < 0.0), 1, 0)
    )


@inline
def _exact_side(a: V3, b: V3, point: V3) -> Any:
    return _untied(predicates.orient_along(a, b, point, V3(0.0, 0.0, 1.0)), a, b)


@ti.func
def strip_turns(a: Static, b: Static, ray: Static):
    """What the edges from a to b take from `ray.count`. It jumps by one where a face's count does."""
    rough = _rough_strips(a, b, ray.point, ray.up)
    if _any(rough.doubt != 0):
        for i in range(rough.doubt.n):
            if rough.doubt[i] != 0:
                rough.side[i] = _exact_side(_pick(a, i), _pick(b, i), ray.point)
    return rough.angle * where(rough.side > 0, 0.5 / pi, where(rough.side < 0, -0.5 / pi, 0.0))
