"""The terms on vertices (u z, v z, z) in a picture. Their twins in torch say what each is."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import NAN, V3, dot, let, magnitude, where
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.terms.mesh import Local
from geomtaichi_kernels.terms.term import Into, Read, Term


def _reciprocal(value: Any) -> Any:
    return let(where(value < 0.0, -1.0, 1.0) * inverse(magnitude(value)))


def _fragment(cell: list[Any], corners: list[V3]) -> Local:
    u, v = (let(index + 0.5) for index in cell[3:])
    xs, ys = [let(c.x - u * c.z) for c in corners], [let(c.y - v * c.z) for c in corners]
    areas = [let(xs[k - 2] * ys[k - 1] - ys[k - 2] * xs[k - 1]) for k in range(3)]
    per_area = _reciprocal(areas[0] + areas[1] + areas[2])
    second, third = (let(area * per_area) for area in areas[1:])
    weights, depths = V3(1.0 - second - third, second, third), V3(*(c.z for c in corners))

    def pull(g: list[Any]) -> Any:
        of_weights = V3(*g[:3]) + depths * g[3]
        mean = dot(of_weights, weights)
        of_areas = [let((x - mean) * per_area) for x in of_weights]
        pulled = []
        for k in range(3):
            x = let(of_areas[k - 1] * ys[k - 2] - of_areas[k - 2] * ys[k - 1])
            y = let(of_areas[k - 2] * xs[k - 1] - of_areas[k - 1] * xs[k - 2])
            pulled.append(V3(x, y, g[3] * weights[k] - u * x - v * y))
        return [pulled]

    return [weights, depths.x + (depths.y - depths.x) * second + (depths.z - depths.x) * third], pull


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


FRAGMENT = Term(_fragment, [Read(3, slice(3))], Into.ROWS, 4, missing=NAN, crowded=True)
CONTOUR = Term(_contour, [Read(3, slice(2))], Into.ROWS)
