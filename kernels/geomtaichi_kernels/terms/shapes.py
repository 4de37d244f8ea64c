"""A vector's length and a triangle's normal at any scale, and their derivatives."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    cross,
    dot,
    inline,
    largest,
    let,
    maximum,
    power_of_two,
    power_to,
    root,
    where,
)
from geomtaichi_kernels.geometry.triangle import inverse


@inline
class Polar(Bundle):
    """`length` and `unit`. At zero, both are zero, and so are their derivatives."""

    def __init__(self, vector: V3) -> None:
        power = power_to(0, largest(vector))
        self.scale = power_of_two(power)
        scaled = vector * self.scale
        norm = root(dot(scaled, scaled))
        self.length, self.per_norm = let(norm * power_of_two(0 - power)), inverse(norm)
        self.unit = scaled * self.per_norm

    def over_length(self, value: Any) -> Any:
        return value * self.per_norm * self.scale

    def pull(self, of_unit: V3) -> V3:
        return self.over_length(of_unit - self.unit * dot(self.unit, of_unit))


@inline
class Facet(Bundle):
    """A triangle, measured in a `unit` near its size. Side k is opposite corner k."""

    def __init__(self, corners: list[V3]) -> None:
        sides = [corners[k - 1] - corners[k - 2] for k in range(3)]
        power = power_to(0, maximum(largest(sides[1]), largest(sides[2])))
        self.scale, self.unit = power_of_two(power), power_of_two(0 - power)
        self.sides = _, u, v = [side * self.scale for side in sides]
        # CUDA would fuse one product into the difference, and leave a collapsed face some area.
        products = [(let(u[k - 2] * v[k - 1]), let(u[k - 1] * v[k - 2])) for k in range(3)]
        self.cross = V3(*(where(p == q, 0.0, p - q) for p, q in products))  # As long as twice the area.

    def dots(self) -> list[Any]:
        """Of the two sides at each corner: twice the area, times the cotangent of the angle."""
        return [let(0.0 - dot(self.sides[k - 2], self.sides[k - 1])) for k in range(3)]

    def pull(self, of_cross: V3, of_dots: list[Any] | None = None) -> list[V3]:
        """The gradient in each corner."""
        sides, pulled = self.sides, [cross(of_cross, side) for side in self.sides]
        if of_dots:
            against = [sides[k - 1] * of_dots[k - 2] + sides[k - 2] * of_dots[k - 1] for k in range(3)]
            pulled = [pulled[k] + against[k - 1] - against[k - 2] for k in range(3)]
        return [gradient * self.scale for gradient in pulled]
