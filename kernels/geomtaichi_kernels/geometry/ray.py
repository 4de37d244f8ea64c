"""Where a ray meets a triangle, for lanes in the search and for scalars in the evaluation.

After Woop, Benthin and Wald, "Watertight ray/triangle intersection", 2013. Corners are projected along
the ray, each the same way whichever face it belongs to, and the ray becomes the origin of the plane.
Two faces then cannot both leave it to the other side of their common edge.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    choose,
    dot,
    each,
    inline,
    largest,
    let,
    magnitude,
    maximum,
    power_of_two,
    power_to,
    real,
    root,
    where,
)
from geomtaichi_kernels.runtime.compiler import ti

EDGES = (1, 2), (2, 0), (0, 1)  # The edge opposite each corner.


@inline
class Ray(Bundle):
    """`step` is the direction scaled by the power of two `scale`, and `length` is its length."""

    def __init__(self, origin: V3, direction: V3) -> None:
        self.origin, self.scale = origin, power_of_two(power_to(0, largest(direction)))
        self.step = x, y, z = direction * self.scale
        self.length = root(dot(self.step, self.step))
        self.mostly_x = let(magnitude(x) > maximum(magnitude(y), magnitude(z)))
        self.mostly_y = let(magnitude(y) > magnitude(z))
        # With no division, the corner at origin + direction lands exactly on the ray.
        self.right = self._for_axis(V3(0.0 - y, x, 0.0), V3(0.0, 0.0 - z, y), V3(z, 0.0, 0.0 - x))
        self.up = self._for_axis(V3(0.0 - z, 0.0, x), V3(y, 0.0 - x, 0.0), V3(0.0, z, 0.0 - y))
        self.stretch = let(self.length / self.main(self.step))

    def _for_axis(self, x: V3, y: V3, z: V3) -> V3:
        return choose(self.mostly_x, x, choose(self.mostly_y, y, z))

    @inline
    def main(self, vector: V3) -> Any:
        """The coordinate in which the ray moves fastest."""
        return where(self.mostly_x, vector.x, where(self.mostly_y, vector.y, vector.z))

    @inline
    def project(self, corners: list[V3]) -> list[V3]:
        """x and y across the ray, and z the distance along it."""
        offsets = (corner - self.origin for corner in corners)
        return [V3(dot(v, self.right), dot(v, self.up), self.main(v) * self.stretch) for v in offsets]


@inline
def may_meet(projected: list[V3]) -> Any:
    """True wherever the ray meets the triangle. Rounding can make two products equal, but not swap them."""
    pairs = [(let(projected[i].x * projected[j].y), let(projected[i].y * projected[j].x)) for i, j in EDGES]
    (a, b), (c, d), (e, f) = pairs
    return let(((a >= b) & (c >= d) & (e >= f)) | ((a <= b) & (c <= d) & (e <= f)))


def _halves(value: Any) -> tuple[Any, Any]:
    """Two numbers of half the precision that sum to `value`, so that their products are exact."""
    form = real()
    dropped = form.mantissa // 2 + 1

    def rounded(x: Any) -> Any:
        return ti.bit_cast(
            (ti.bit_cast(x, form.bits) + (1 << (dropped - 1))) >> dropped << dropped, form.dtype
        )

    high = each(rounded, value)
    return high, let(value - high)


@inline
def meet(projected: list[V3]) -> Bundle:
    """Whether the ray's line meets the triangle (`inside`), at what `distance`, and with what `weights`.

    The areas have half as many digits again as the format, so a face seen almost edge on is still
    met in the right place. One that is exactly edge on is not met.
    """
    halves = [list(zip(_halves(corner.x), _halves(corner.y))) for corner in projected]
    areas, front, back = [], [], []
    for i, j in EDGES:
        big, left, right, small = (let(p[0] * q[1] - p[1] * q[0]) for p in halves[i] for q in halves[j])
        areas.append(let(big + (left + right + small)))
        noise = let(magnitude(projected[i].x * projected[j].y) * (8 * real().eps ** 1.5))
        front.append(areas[-1] + noise >= 0.0)
        back.append(areas[-1] <= noise)
    total = let(areas[0] + areas[1] + areas[2])
    solid = let(magnitude(total) > real().tiny)
    weights = V3(*(maximum(area / where(solid, total, 1.0), 0.0) for area in areas))
    a, b, c = (corner.z for corner in projected)
    return Bundle(
        inside=let(solid & ((front[0] & front[1] & front[2]) | (back[0] & back[1] & back[2]))),
        distance=let(a + (b - a) * weights.y + (c - a) * weights.z),
        weights=weights,
    )
