"""The terms on vertices in a picture. Their twins in torch say what each is."""

from functools import partial
from itertools import product
from typing import Any

from geomtaichi_kernels.dsl.lanes import INF, NAN, V3, dot, let, magnitude, where
from geomtaichi_kernels.geometry.footprint import Footprint, opposite_areas, sign
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.terms.mesh import Local
from geomtaichi_kernels.terms.term import Into, Read, Term


def _reciprocal(value: Any) -> Any:
    return let(sign(value) * inverse(magnitude(value)))


def _from_areas(of_areas: list[Any], xs: list[Any], ys: list[Any]) -> list[tuple[Any, Any]]:
    """The cotangents of each corner's x and y, for those of `opposite_areas`."""
    return [
        (
            let(of_areas[k - 1] * ys[k - 2] - of_areas[k - 2] * ys[k - 1]),
            let(of_areas[k - 2] * xs[k - 1] - of_areas[k - 1] * xs[k - 2]),
        )
        for k in range(3)
    ]


def _fragment(cell: list[Any], corners: list[V3]) -> Local:
    u, v = (let(index + 0.5) for index in cell[3:])
    xs, ys = [let(c.x - u * c.z) for c in corners], [let(c.y - v * c.z) for c in corners]
    areas = opposite_areas(xs, ys)
    per_area = _reciprocal(areas[0] + areas[1] + areas[2])
    second, third = (let(area * per_area) for area in areas[1:])
    weights, depths = V3(1.0 - second - third, second, third), V3(*(c.z for c in corners))

    def pull(g: list[Any]) -> Any:
        of_weights = V3(*g[:3]) + depths * g[3]
        mean = dot(of_weights, weights)
        pulled = _from_areas([let((x - mean) * per_area) for x in of_weights], xs, ys)
        return [[V3(x, y, g[3] * weight - u * x - v * y) for (x, y), weight in zip(pulled, weights)]]

    return [weights, depths.x + (depths.y - depths.x) * second + (depths.z - depths.x) * third], pull


def _blurred(perspective: bool, clipped: bool, cell: list[Any], corners: list[V3]) -> Local:
    seen = Footprint(corners, cell[3], cell[4], perspective, clipped)
    side = where(seen.inside, -1.0, 1.0)

    def pull(g: list[Any]) -> Any:
        of_weights, per_total = V3(*g[:3]) + seen.depths * g[3], inverse(magnitude(seen.total))
        mean = let(dot(of_weights, seen.weights) * sign(seen.total))
        of_areas = [let((x - mean) * per_total * factor) for x, factor in zip(of_weights, seen.factors)]
        pulled = []
        for k, (x, y) in enumerate(_from_areas(of_areas, seen.xs, seen.ys)):
            of_border, z = let(2.0 * g[4] * side * seen.shares[k]), g[3]
            if perspective:
                z = z - (of_weights[k] - mean) / seen.depths[k]
            pulled.append(V3(x + of_border * seen.x, y + of_border * seen.y, z * seen.weights[k]))
        return [pulled]

    return [seen.weights, seen.depth, side * seen.squared], pull


def _contour(cell: list[Any], ends: list[V3]) -> Local:
    vertical = where(cell[3] == 0, 0.0, 1.0)
    line, span = V3(vertical, 1.0 - vertical, -0.5 - cell[2]), ends[1] - ends[0]
    per_rise = _reciprocal(dot(line, span))
    share = let(0.0 - dot(line, ends[0]) * per_rise)
    point = ends[0] + span * share
    per_depth = _reciprocal(point.z)
    place = let(where(cell[3] == 0, point.x, point.y) * per_depth)

    def pull(g: Any) -> Any:
        of_point = V3(1.0 - vertical, vertical, 0.0 - place) * (g * per_depth)
        of_point = of_point - line * (dot(of_point, span) * per_rise)
        return [[of_point * (1.0 - share), of_point * share]]

    return place, pull


FRAGMENT = Term(
    _fragment,
    [Read(3, slice(3))],
    Into.ROWS,
    4,
    missing=(NAN, NAN, NAN, INF),
    crowded=True,
    wide=True,
    pixels=True,
)
BLURRED = {
    options: Term(partial(_blurred, options[0], options[1]), [Read(3, slice(3))], Into.ROWS, 5, crowded=True)
    for options in product((False, True), repeat=2)
}
CONTOUR = Term(_contour, [Read(3, slice(2))], Into.ROWS)
