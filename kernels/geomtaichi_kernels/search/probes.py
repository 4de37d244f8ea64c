"""Probes: what a search measures. Each has a lower `bound` for boxes and a `test` for a leaf."""

from typing import Any

import taichi as ti

from geomtaichi_kernels import triangle
from geomtaichi_kernels.lanes import (
    INF,
    V3,
    Bundle,
    dot,
    finite,
    inline,
    largest,
    let,
    magnitude,
    maximum,
    minimum,
    pairwise,
    power_of_two,
    power_to,
    real,
    real_as_id,
    residue,
    root,
    where,
)
from geomtaichi_kernels.tree.fill import box_of

# What is measured: from a point to points in either norm; to points that count only as within a
# radius or not; from a point to triangles; from a triangle to points.
EUCLIDEAN, MANHATTAN, WITHIN, TO_TRIANGLES, FROM_TRIANGLE = range(5)


@inline
def query_scale(power: Any, size: Any) -> Any:
    """The tree's scale, or less for a query so far away that its squares would overflow."""
    return power_of_two(minimum(power, power_to(real().far, size)))


@inline
def distance_limit(metric: int, radius: Any, scale: Any) -> Any:
    """The largest measure that is in range. For EUCLIDEAN, that is any whose root is at most the radius."""
    form = real()
    reach = minimum(ti.cast(radius, float) * scale, form.huge)
    if metric == MANHATTAN:
        return reach
    limit = minimum(reach * reach, form.huge)
    if metric == EUCLIDEAN:
        above = let(ti.bit_cast(ti.bit_cast(limit, form.bits) + 1, ti.lang.impl.get_runtime().default_fp))
        limit = where(root(above) <= reach, above, limit)
    return limit


@inline
def as_rank(metric: int, distance: Any, limit: Any) -> Any:
    """For WITHIN, all points strictly in range tie, so that the lowest indices win."""
    return where(distance < limit, 0.0, INF) if metric == WITHIN else distance


@inline
class Probe(Bundle):
    """One query, a point or the three corners of a triangle, in the scale of a tree."""

    def __init__(self, metric: int, corners: list[V3], power: Any, radius: Any) -> None:
        low, high = box_of(corners)
        size = largest(low) if len(corners) == 1 else maximum(largest(low), largest(high))
        scale = query_scale(power, size)
        self.metric = metric
        self.finite = let(finite(sum(map(residue, corners))))
        self.limit = distance_limit(metric, radius, scale) if metric < TO_TRIANGLES else let(real().huge)
        self.low = self.high = self.point = low * scale
        if metric == FROM_TRIANGLE:
            self.high = high * scale
            self.fields, self.turn = triangle.prepare(*(corner * scale for corner in corners))

    def _norm(self, offset: V3) -> Any:
        if self.metric == MANHATTAN:
            return let(magnitude(offset.x) + magnitude(offset.y) + magnitude(offset.z))
        return as_rank(self.metric, dot(offset, offset), self.limit)

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        gap = self._norm(
            pairwise(maximum, pairwise(maximum, low - self.high, self.low - high), V3(0.0, 0.0, 0.0))
        )
        if self.metric != FROM_TRIANGLE:
            return gap
        # A slanted triangle fills little of its box, so also measure it against the boxes' spheres.
        centre = (low + high) * 0.5
        half = pairwise(maximum, high - centre, centre - low)
        reach, span = root(triangle.measure(centre, self.fields).distance), largest(self.high - self.low)
        clear = maximum(reach - root(dot(half, half)) - (reach + span) * (32 * real().eps), 0.0)
        return maximum(clear * clear, gap)

    @inline
    def test(self, leaf: list[Any]) -> Bundle:
        """`distance` for each lane. `ids` turns the result into labels that sort by index."""
        if self.metric == TO_TRIANGLES:
            return triangle.measure(self.point, leaf[:-1])
        if self.metric == FROM_TRIANGLE:
            found = triangle.measure(V3(*leaf[:3]), self.fields)
            return Bundle(distance=where(leaf[0] < INF, found.distance, INF))
        return Bundle(distance=self._norm(self.point - V3(*leaf[:3])))

    @inline
    def ids(self, leaf: list[Any], found: Bundle) -> Any:
        ids = real_as_id(leaf[-1])
        return let(ids | triangle.feature(found)) if self.metric == TO_TRIANGLES else ids
