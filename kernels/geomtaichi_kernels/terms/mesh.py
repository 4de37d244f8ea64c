"""The terms on a mesh's edges, faces and vertices. Their twins in torch say what each is."""

from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    NAN,
    V3,
    dot,
    largest,
    let,
    magnitude,
    maximum,
    pairwise,
    real,
    root,
    where,
)
from geomtaichi_kernels.geometry.solid_angle import atan2
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.terms.shapes import Facet, Polar
from geomtaichi_kernels.terms.term import Into, Read, Term

Local = tuple[Any, Callable[..., Any] | None]
CORNERS, ROW, NUMBER = Read(3, slice(None)), Read(3), Read(1)
SIZES = Read(1, slice(None))
# An isosurface's vertex within so many roundings of a node is put on it. The faces between such vertices then
# have no area, where they would have had a normal that is noise.
ON_NODE = 128


def apart(of_span: V3) -> list[V3]:
    """The gradients in the two ends of an edge, from that in the vector along it."""
    return [of_span * -1.0, of_span]


def mix(vectors: list[V3], weights: Any) -> V3:
    return reduce(V3.__add__, map(V3.__mul__, vectors, weights))


def norm(vector: V3, squared: bool) -> tuple[Any, V3]:
    """The length or its square, and the gradient of that."""
    if squared:
        return dot(vector, vector), vector * 2.0
    polar = Polar(vector)
    return polar.length, polar.unit


def _edge_error(cell: Any, ends: list[V3], target: Any) -> Local:
    value, derivative = norm(ends[1] - ends[0], target is None)
    if target is None:
        return [value, 1.0], lambda g: [apart(derivative * g)]
    error = let(value - target)
    return [error * error, 1.0], lambda g: [apart(derivative * (2.0 * error * g)), -2.0 * error * g]


def _cotangents(cell: Any, corners: list[V3]) -> Local:
    facet = Facet(corners)
    normal = Polar(facet.cross)
    values = [let(normal.over_length(x)) for x in facet.dots()]

    def pull(g: list[Any]) -> Any:
        of_area = normal.over_length(0.0 - dot(V3(*g), V3(*values)))
        return [facet.pull(normal.unit * of_area, [let(normal.over_length(x)) for x in g])]

    return values, pull


def _ring_sums(cell: Any, ends: list[V3], weight: Any) -> Local:
    span, weight = ends[1] - ends[0], 1.0 if weight is None else weight

    def pull(g: list[Any]) -> Any:
        of_span = V3(*g[0][:3]) - V3(*g[1][:3])
        return [apart(of_span * weight), dot(of_span, span) + g[0][3] + g[1][3]]

    return [[side, weight] for side in apart(span * weight)[::-1]], pull


def _ring_offset(squared: bool, cell: Any, sums: list[Any]) -> Local:
    used = let(sums[3] != 0.0)
    per_weight = where(used, 1.0 / sums[3], 0.0)
    offset = V3(*sums[:3]) * per_weight
    value, derivative = norm(offset, squared)

    def pull(g: Any) -> Any:
        of_sum = derivative * g * per_weight
        return [[of_sum, 0.0 - dot(of_sum, offset)]]

    return [value, where(used, 1.0, 0.0)], pull


def _face_normal(cell: Any, corners: list[V3]) -> Any:
    facet = Facet(corners)
    normal = Polar(facet.cross)
    return normal.unit, lambda g: [facet.pull(normal.pull(g))]


def _wings(cell: list[Any], corners: list[V3]) -> Local:
    normal, pull = _face_normal(cell, corners)
    signs = [where(cell[k - 1] > cell[k - 2], 1.0, -1.0) for k in range(3)]
    solid = where(dot(normal, normal) > 0.0, 1.0, 0.0)
    return [[normal * sign, solid] for sign in signs], lambda g: pull(mix([V3(*x[:3]) for x in g], signs))


def _bend(cell: Any, sums: list[Any]) -> Local:
    summed, wings = V3(*sums[:3]), sums[3]
    pairs, hinge = let(wings * (wings - 1.0) * 0.5), where(wings > 1.0, 1.0, 0.0)
    value = (dot(summed, summed) + (2.0 * pairs - wings)) * 0.5 * hinge
    return [value, pairs], lambda g: [[summed * (g * hinge), 0.0]]


def _size(cell: Any, corners: list[V3]) -> Local:
    return [reduce(maximum, [largest(corner - corners[0]) for corner in corners[1:]])] * len(corners), None


def _area_shares(cell: Any, corners: list[V3], sizes: list[Any]) -> Local:
    facet = Facet(corners)
    shares = [let(0.5 * ratio * ratio) for ratio in (let(facet.unit * inverse(size)) for size in sizes)]
    return [facet.cross * share for share in shares], lambda g: [facet.pull(mix(g, shares))]


def _angle_shares(cell: Any, corners: list[V3]) -> Local:
    facet = Facet(corners)
    normal, dots = Polar(facet.cross), facet.dots()
    angles = [atan2(normal.length, x) for x in dots]

    def pull(g: list[V3]) -> Any:
        rays = [Polar(V3(x, normal.length, x - x)) for x in dots]
        turns = [let(ray.over_length(dot(of_share, normal.unit))) for ray, of_share in zip(rays, g)]
        of_area = dot(V3(*turns), V3(*(ray.unit.x for ray in rays)))
        of_dots = [let(0.0 - turn * ray.unit.y) for turn, ray in zip(turns, rays)]
        return [facet.pull(normal.pull(mix(g, angles)) + normal.unit * of_area, of_dots)]

    return [normal.unit * angle for angle in angles], pull


def _direction(cell: Any, vector: V3) -> Local:
    polar = Polar(vector)
    return polar.unit, lambda g: [polar.pull(g)]


def _root_area(cell: Any, corners: list[V3]) -> Local:
    facet = Facet(corners)
    return maximum(root(Polar(facet.cross).length) * facet.unit, real().tiny), None


def _blend(cell: Any, corners: list[V3], weights: V3) -> Local:
    # Offsets from a corner keep the points on the face far from the origin.
    sides, (_, second, third) = [corner - corners[0] for corner in corners[1:]], weights

    def pull(g: V3) -> Any:
        return [[g * (1.0 - second - third), g * second, g * third], [0.0, *(dot(g, side) for side in sides)]]

    return corners[0] + mix(sides, [second, third]), pull


def _weighted(cell: Any, corners: list[V3], weights: V3) -> Local:
    return mix(corners, weights), lambda g: [[g * x for x in weights], [dot(g, x) for x in corners]]


def _splat(cell: Any, place: V3, values: list[Any]) -> Local:
    sides = [(let(1.0 - x), x) for x in place]
    corners = [[sides[axis][n >> 2 - axis & 1] for axis in range(3)] for n in range(8)]
    weights = [let(x * y * z) for x, y, z in corners]

    def pull(g: list[Any]) -> Any:
        of_weights = [let(sum(map(mul, row, values))) for row in g]
        of_place = [
            sum(
                of_weights[n]
                * corners[n][axis - 1]
                * corners[n][axis - 2]
                * (2.0 * (n >> 2 - axis & 1) - 1.0)
                for n in range(8)
            )
            for axis in range(3)
        ]
        return [of_place, [sum(map(mul, column, weights)) for column in zip(*g)]]

    return [[x * weight for x in values] for weight in weights], pull


def _crossing(cell: list[Any], values: list[Any], offsets: list[V3] | None, frames: list[Any]) -> Local:
    (level, *frame), rise = frames[0], let(values[1] - values[0])
    per_rise = where(rise < 0.0, -1.0, 1.0) * inverse(magnitude(rise))
    share = where(per_rise != 0.0, (level - values[0]) / rise, 0.0)
    share = where(share < ON_NODE * real().eps, 0.0, where(share > 1.0 - ON_NODE * real().eps, 1.0, share))
    along = V3(*(where(cell[6] == axis, 1.0, 0.0) for axis in range(3)))
    place, spacing = along * share + V3(*cell[3:6]), V3(*frame[3:])
    point, edge = V3(*frame[:3]) + pairwise(mul, place, spacing), pairwise(mul, along, spacing)
    if offsets:
        point, edge = point + mix(offsets, [1.0 - share, share]), edge + offsets[1] - offsets[0]

    def pull(g: V3) -> Any:
        of_level = let(dot(g, edge) * per_rise)
        of_values = [of_level * (share - 1.0), 0.0 - of_level * share]
        return [of_values, [g * (1.0 - share), g * share], [of_level, g, pairwise(mul, g, place)]]

    return point, pull


EDGE_ERROR = Term(_edge_error, [CORNERS, NUMBER], Into.TOTAL)
COTANGENTS = Term(_cotangents, [CORNERS], Into.CORNERS, wide=True)
RING_SUMS = Term(_ring_sums, [CORNERS, NUMBER], Into.CORNERS, 4)
RING_OFFSET = [Term(partial(_ring_offset, squared), [Read(4)], Into.TOTAL) for squared in (False, True)]
FACE_NORMAL = Term(_face_normal, [CORNERS], Into.ROWS, 3, wide=True)
WINGS = Term(_wings, [CORNERS], Into.CORNERS, 4, wide=True)
BEND = Term(_bend, [Read(4)], Into.TOTAL)
SIZE = Term(_size, [CORNERS], Into.CORNERS)
AREA_SHARES = Term(_area_shares, [CORNERS, SIZES], Into.CORNERS, 3, wide=True)
ANGLE_SHARES = Term(_angle_shares, [CORNERS], Into.CORNERS, 3, wide=True)
DIRECTION = Term(_direction, [ROW], Into.ROWS, 3, wide=True)
ROOT_AREA = Term(_root_area, [CORNERS], Into.ROWS, wide=True)
BLEND = Term(_blend, [CORNERS, ROW], Into.ROWS, 3, missing=NAN, crowded=True)
WEIGHTED = Term(_weighted, [CORNERS, ROW], Into.ROWS, 3, crowded=True)
SPLAT = Term(_splat, [ROW, Read(4)], Into.CORNERS, 4)
CROSSING = Term(
    _crossing,
    [Read(1, slice(2)), Read(3, slice(2)), Read(7, slice(2, 3))],
    Into.ROWS,
    3,
    crowded=True,
    wide=True,
)
