"""A triangle in a picture, seen from a pixel's centre that need not lie in it."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import V3, Bundle, clamp, dot, inline, let, magnitude, minimum, where
from geomtaichi_kernels.geometry.triangle import inverse


@inline
def sign(value: Any) -> Any:
    return where(value < 0.0, -1.0, 1.0)


@inline
def opposite_areas(xs: list[Any], ys: list[Any]) -> list[Any]:
    """Twice the area between the origin and the side opposite each corner."""
    return [let(xs[k - 2] * ys[k - 1] - ys[k - 2] * xs[k - 1]) for k in range(3)]


@inline
class Footprint(Bundle):
    """For `corners` (u, v, z) with z > 0. The weights are corrected for `perspective`, and `clipped` at
    zero."""

    def __init__(self, corners: list[V3], column: Any, row: Any, perspective: bool, clipped: bool) -> None:
        self.xs, self.ys = (
            [let(c.x - (column + 0.5)) for c in corners],
            [let(c.y - (row + 0.5)) for c in corners],
        )
        self.depths, areas = V3(*(c.z for c in corners)), V3(*opposite_areas(self.xs, self.ys))
        side = sign(areas.x + areas.y + areas.z)
        self.inside = let(minimum(minimum(areas.x * side, areas.y * side), areas.z * side) >= 0.0)
        self.factors = V3(*(side / z if perspective else side for z in self.depths))
        if clipped:
            self.factors = V3(*(where(area * side < 0.0, 0.0, x) for area, x in zip(areas, self.factors)))
        parts = V3(*(area * x for area, x in zip(areas, self.factors)))
        self.total = let(parts.x + parts.y + parts.z)
        self.weights = parts * inverse(magnitude(self.total))
        self.depth = dot(self.weights, self.depths)
        self._find_border()

    def _find_border(self) -> None:
        """The nearest point `x`, `y` of a side, the corners' `shares` in it, and its `squared` distance."""
        best: list[Any] = []
        for a, b in (0, 1), (0, 2), (1, 2):
            dx, dy = let(self.xs[b] - self.xs[a]), let(self.ys[b] - self.ys[a])
            along = clamp((0.0 - self.xs[a] * dx - self.ys[a] * dy) * inverse(dx * dx + dy * dy), 0.0, 1.0)
            x, y = let(self.xs[a] + along * dx), let(self.ys[a] + along * dy)
            found = [let(x * x + y * y), x, y, *({a: 1.0 - along, b: along}.get(k, 0.0) for k in range(3))]
            best = [where(found[0] < best[0], new, old) for new, old in zip(found, best)] if best else found
        self.squared, self.x, self.y, *self.shares = best
