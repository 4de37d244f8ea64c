"""A point's projection onto the vertex, edge or plane that a search found, and its local derivative.

With weights w, nearest point q, offset r = p - q, and g the gradients of the weights in p, moving p
by dp and the corners by dv gives, for u = dp - sum(w dv) and m = sum(g (r . dv)):

    d distance = direction . u      dw = g . (u + m)      dq = sum(w dv) + along_feature(u) + m
"""

from collections.abc import Sequence
from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    choose,
    clamp,
    dot,
    inline,
    largest,
    let,
    maximum,
    minimum,
    power_of_two,
    power_to,
    real,
    root,
    where,
)
from geomtaichi_kernels.geometry import hits, triangle


def _mix(weights: list[Any], vectors: Sequence[V3]) -> V3:
    return vectors[0] * weights[0] + vectors[1] * weights[1] + vectors[2] * weights[2]


@inline
class Projection(Bundle):
    """Corners, weights and their derivatives are in the hit's order, for scalars or lanes."""

    def __init__(self, flags: Any, point: V3, corners: list[V3], squared: Any) -> None:
        self.flags = flags
        first, second = (let(self.flags >> shift & 3) for shift in (hits.FIRST_SHIFT, hits.SECOND_SHIFT))
        self.corners = [first, second, let(3 - first - second)]
        reach = maximum(
            maximum(largest(point), largest(corners[0])), maximum(largest(corners[1]), largest(corners[2]))
        )
        power = power_to(real().home, reach)
        self.scale, self.unit = power_of_two(power), power_of_two(0 - power)
        p, a, b, c = (x * self.scale for x in (point, *corners))
        self.from_first, self.base, self.side = p - a, b - a, c - a
        self.axes = triangle.frame(self.base, self.side)
        self.inside, self.on_vertex = (let(self.flags & hits.DIMENSION == dimension) for dimension in (2, 0))

        t, offset = triangle.segment(self.from_first, self.base)
        offset = choose(self.on_vertex, self.from_first, offset)
        height = dot(p - c, self.axes.normal)
        self.distance2 = where(self.inside, height * height, dot(offset, offset))
        self.scaled_offset = choose(self.inside, self.axes.normal * height, offset)
        self.length = root(self.distance2)
        self.sign = where(self.flags & hits.NEGATIVE != 0, -1.0, 1.0)
        self.squared = let(squared != 0)
        self.distance = where(self.squared, self.distance2 * self.unit, self.length * self.sign) * self.unit
        # A point that is inside has a negative distance, even where rounding leaves none.
        self.distance = where((self.sign < 0.0) & (self.distance == 0.0), -real().tiny, self.distance)
        self.weights = self._weights(where(self.on_vertex, 0.0, minimum(t, 1.0)))
        self.origin = corners[0]

    def _weights(self, t: Any) -> list[Any]:
        axes = self.axes
        apex = where(self.inside, clamp(dot(self.from_first, axes.up) * axes.per_height, 0.0, 1.0), 0.0)
        # In a sliver rounding can put the point past a shallow edge: bring it back across, not along.
        left = let(t < axes.foot)
        run, room = where(left, axes.foot, 1.0 - axes.foot), where(left, t, 1.0 - t)
        apex = where(run * axes.per_height > axes.per_length, minimum(room / run, apex), apex)
        second = clamp(t - axes.foot * apex, 0.0, 1.0 - apex)
        return [let(1.0 - apex - second), second, apex]

    @inline
    def in_face_order(self, values: list[Any]) -> V3:
        first, second, _ = self.corners
        return V3(*(where(first == k, values[0], where(second == k, values[1], values[2])) for k in range(3)))

    @inline
    def in_hit_order(self, values: V3) -> list[Any]:
        return [where(k == 0, values.x, where(k == 1, values.y, values.z)) for k in self.corners]

    @inline
    def point(self) -> V3:
        return self.origin + (self.base * self.weights[1] + self.side * self.weights[2]) * self.unit

    @inline
    def size(self) -> Any:
        """The face's extent in scaled units, which sets the level of rounding noise."""
        return maximum(largest(self.base), largest(self.side))

    @inline
    def outward(self) -> V3:
        """The unit vector from the face towards the point. On the face the offset is rounding noise
        and the normal takes its place; with no normal and no offset, it is zero."""
        normal = self.axes.normal * where(self.flags & hits.REVERSED != 0, -1.0, 1.0)
        touching = (self.length <= self.size() * (4 * real().eps)) & (self.axes.per_height > 0.0)
        facing = normal * where(dot(self.scaled_offset, normal) < 0.0, -1.0, 1.0)
        return choose(self.inside | touching, facing, self.scaled_offset * triangle.inverse(self.length))

    @inline
    def direction(self) -> V3:
        """The gradient of `distance` in the point."""
        along, against, reverse = (
            let(self.flags & flag != 0) for flag in (hits.ALONG_NORMAL, hits.AGAINST_NORMAL, hits.REVERSED)
        )
        normal = self.axes.normal * where(against != reverse, -1.0, 1.0)
        signed = choose(along | against, normal, self.outward() * self.sign)
        return choose(self.squared, self.scaled_offset * (2.0 * self.unit), signed)

    def _basis(self) -> tuple[V3, V3, list[V3]]:
        """Two axes that span the feature (zero where it has fewer), and g in scaled units."""
        axes, zero = self.axes, V3(0.0, 0.0, 0.0)
        along, up = choose(self.on_vertex, zero, axes.along), choose(self.inside, axes.up, zero)
        third = up * axes.per_height
        second = along * axes.per_length - third * axes.foot
        return along, up, [zero - second - third, second, third]

    @inline
    def push(self, d_point: V3, *d_corners: V3) -> tuple[Any, V3, V3]:
        """Tangents of the distance, the nearest point and the weights."""
        along, up, g = self._basis()
        carried = _mix(self.weights, d_corners)
        u = d_point - carried
        m = _mix([dot(self.scaled_offset, d) for d in d_corners], g)
        d_nearest = carried + along * dot(along, u) + up * dot(up, u) + m
        return (
            dot(self.direction(), u),
            d_nearest,
            self.in_face_order([dot(g_k, u + m) * self.scale for g_k in g]),
        )

    @inline
    def pull(self, of_distance: Any) -> tuple[V3, list[V3]]:
        """Gradients in the point and the corners, from the cotangent of the distance."""
        pulled = self.direction() * of_distance
        return pulled, [pulled * (0.0 - w) for w in self.weights]

    @inline
    def pull_nearest(self, of_nearest: V3, of_weights: list[Any]) -> tuple[V3, list[V3]]:
        """The same, from the cotangents of the nearest point and the weights."""
        along, up, g = self._basis()
        y = along * dot(along, of_nearest) + up * dot(up, of_nearest) + _mix(of_weights, g) * self.scale
        return y, [(of_nearest - y) * w + self.scaled_offset * dot(g_k, y) for w, g_k in zip(self.weights, g)]
