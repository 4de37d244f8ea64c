"""A thick disc round each leaf of faces. A surface is nearly flat there, so the disc is far tighter than the
box for a distant query. Its centre is the box's, and its row holds the axis, the two ends and the radius."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    V3,
    across,
    add,
    dot,
    inline,
    lane,
    let,
    magnitude,
    maximum,
    minimum,
    real,
    root,
    vector,
    where,
)
from geomtaichi_kernels.geometry.triangle import inverse


@inline
def _split(offset: V3, axis: V3) -> tuple[Any, Any]:
    """How far it is along the axis, and the square of how far from it."""
    along = dot(offset, axis)
    aside = V3(*(x - along * a for x, a in zip(offset, axis)))
    return along, dot(aside, aside)


@inline
def around(corners: list[V3], normals: V3, low: V3, high: V3) -> Any:
    """The row for the faces in these lanes, whose box is `low` to `high`."""
    agreeing = normals * where(dot(normals, V3(*(lane(x, 0) for x in normals))) < 0.0, -1.0, 1.0)
    total = V3(*(across(add, x) for x in agreeing))
    axis = total * where(dot(total, total) > 0.5, inverse(root(dot(total, total))), 0.0)
    (a, ra), (b, rb), (c, rc) = (_split(corner - (low + high) * 0.5, axis) for corner in corners)
    bottom, top = across(minimum, minimum(minimum(a, b), c)), across(maximum, maximum(maximum(a, b), c))
    radius = root(across(maximum, maximum(maximum(ra, rb), rc)))
    return vector([*axis, bottom, top, radius, *[radius] * (a.n - 6)])


@inline
def bound(row: Any, low: V3, high: V3, points: V3) -> Any:
    """A squared distance under any that the leaf's test could give, rounding included."""
    *axis, bottom, top, radius = (let(lane(row, place)) for place in range(6))
    along, aside = _split(points - (low + high) * 0.5, V3(*axis))
    aside = root(aside)
    rounding = let((magnitude(along) + aside + (radius + top - bottom)) * (64 * real().eps))
    beside = maximum(aside - radius - rounding, 0.0)
    beyond = maximum(maximum(along - top, bottom - along) - rounding, 0.0)
    return let(beside * beside + beyond * beyond)
