"""Whether two triangles meet: a quick test in lanes that rules out most pairs, and the exact one.

Triangles are closed sets, and a collapsed one is the segment or point that it is. Within `one_mesh`,
corners at equal positions are shared, and a shared vertex or edge alone does not count.
"""

from functools import reduce
from operator import and_, or_
from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    INF,
    V3,
    Bundle,
    choose,
    cross,
    dot,
    inline,
    lane,
    largest,
    let,
    maximum,
    minimum,
    pairwise,
    real,
    vector,
    where,
)
from geomtaichi_kernels.geometry.features import unit
from geomtaichi_kernels.geometry.predicates import orient3d, orient_along, orientation
from geomtaichi_kernels.geometry.triangle import box_of, inverse
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti

POINTS = 6  # The corners of both triangles. Numbers from here on stand for the three axes.


@inline
def same_point(a: V3, b: V3) -> Any:
    return let((a.x == b.x) & (a.y == b.y) & (a.z == b.z))


@inline
def boxes_meet(low: V3, high: V3, other_low: V3, other_high: V3) -> Any:
    return let(reduce(and_, ((a <= d) & (c <= b) for a, b, c, d in zip(low, high, other_low, other_high))))


@inline
class Fence(Bundle):
    """Seven planes that touch a triangle: its own, one through each edge and one through each corner.

    No component of their normals is above 2 or more than 6 eps off, so a height is within 32 eps of the
    largest offset that went into it, fused or not. Beyond 2^far that could overflow, and nothing is ruled
    out.
    """

    def __init__(self, corners: list[V3]) -> None:
        self.corners = corners
        self.low, self.high = box_of(corners)
        self.span = largest(self.high - self.low)
        self.in_range = let(maximum(largest(self.low), largest(self.high)) < 2.0 ** real().far)
        edges = [corners[(k + 1) % 3] - corners[k] for k in range(3)]
        along = [unit(edge) for edge in edges]
        self.normal = cross(along[2], along[0])
        up = self.normal * inverse(largest(self.normal))
        self.sides, self.tips = [], []
        for k in range(3):
            side, tip = cross(along[k], up), along[k - 1] - along[k]
            self.sides.append(self._if_behind(side, dot(side, edges[k - 1]), self.span))
            self.tips.append(
                self._if_behind(tip, minimum(dot(tip, edges[k - 1]), 0.0 - dot(tip, edges[k])), self.span)
            )

    @staticmethod
    def _doubt(reach: Any) -> Any:
        return let(reach * (64 * real().eps) + 64 * real().tiny)

    def _if_behind(self, normal: V3, depth: Any, reach: Any) -> V3:
        """A plane rules out nothing unless the rest of the triangle is surely behind it."""
        return choose(depth > self._doubt(reach), normal, V3(0.0, 0.0, 0.0))

    @inline
    def separates(self, others: list[V3], one_mesh: bool) -> Any:
        """Whether each of the other triangles surely does not count: its corners are beyond one plane, or
        are shared corners in that plane."""
        low, high = box_of(others)
        extent = pairwise(maximum, high - self.low, self.high - low)
        doubt = self._doubt(maximum(maximum(extent.x, extent.y), extent.z))
        offsets = [[x - corner for x in others] for corner in self.corners]
        shared = [[same_point(x, corner) for x in others] for corner in self.corners] if one_mesh else []

        def beyond(heights: list[Any], *touched: int) -> Any:
            if one_mesh:
                excused = (reduce(or_, (shared[k][i] for k in touched)) for i in range(3))
                heights = [where(mask, INF, height) for mask, height in zip(excused, heights)]
            return minimum(minimum(heights[0], heights[1]), heights[2])

        above = [dot(offset, self.normal) for offset in offsets[0]]
        gap = maximum(beyond(above, 0, 1, 2), beyond([let(0.0 - height) for height in above], 0, 1, 2))
        gap = where(gap < INF, gap, 0.0)  # A second copy of the face does count.
        for k in range(3):
            gap = maximum(gap, beyond([dot(x, self.sides[k]) for x in offsets[k]], k, (k + 1) % 3))
            gap = maximum(gap, beyond([dot(x, self.tips[k]) for x in offsets[k]], k))
        return let((where(self.in_range, gap, 0.0) > doubt) | ~boxes_meet(low, high, self.low, self.high))


@inline
def _table(first: list[V3], second: list[V3]) -> Any:
    axes = [V3(*(float(i == j) for j in range(3))) for i in range(3)]
    return vector([x for point in (*first, *second, *axes) for x in point])


@inline
def _point(table: Any, number: Any) -> V3:
    number = let(number)
    return V3(*(lane(table, 3 * number + axis) for axis in range(3)))


@inline
def _points(table: Any, *numbers: Any) -> list[V3]:
    return [_point(table, number) for number in numbers]


@inline
def _next(corner: Any) -> Any:
    return where(corner % 3 == 2, corner - 2, corner + 1)


@inline
def _shared(own: list[V3], others: list[V3]) -> Any:
    """A bit for each of `own` that is among `others`."""
    return let(
        sum(where(reduce(or_, (same_point(x, y) for y in others)), 1 << k, 0) for k, x in enumerate(own))
    )


@ti.func
def _meets_in_plane(table: Static, p: Int, q: Int, face: Int):
    """For a segment and a face in one plane. If they are apart, so are their boxes, or else the line
    through an edge parts them as seen along some axis."""
    meets = boxes_meet(*box_of(_points(table, p, q)), *box_of(_points(table, face, face + 1, face + 2)))
    for trial in range(12):
        if not meets:
            break
        axis, line, total, sign = trial >> 2, trial & 3, 0, 0
        start, end = where(line == 3, p, face + line), where(line == 3, q, _next(face + line))
        for k in range(3):
            point = where(line == 3, face + k, where(k == 0, p, where(k == 1, q, _next(end))))
            total += sign
            sign = orient_along(*_points(table, start, end, point, POINTS + axis))
        meets = not (abs(total) == 2 and (total == 2 * sign) == (line == 3))
    return meets


@ti.func
def _edge_meets(table: Static, p: Int):
    """Whether the edge that starts at corner `p` meets the other triangle."""
    q, face = _next(p), where(p < 3, 3, 0)
    ends, off_plane, lowest, highest = 0, 0, 0, 0
    for k in range(5):
        numbers = ti.Vector([face, face + 1, face + 2, where(k == 0, p, q)])
        if k >= 2:
            numbers = ti.Vector([p, q, face + k - 2, _next(face + k - 2)])
        sign = orient3d(*_points(table, numbers[0], numbers[1], numbers[2], numbers[3]))
        if k < 2:
            ends, off_plane = ends + sign, off_plane | sign
        else:
            lowest, highest = minimum(lowest, sign), maximum(highest, sign)
        if abs(ends) == 2:
            break
    meets = off_plane != 0 and abs(ends) < 2 and lowest * highest == 0
    if (off_plane | lowest | highest) == 0:
        meets = _meets_in_plane(table, p, q, face)
    return meets


@ti.func
def meet(first: Static, second: Static, one_mesh: Static):
    """Exactly. A collapsed face never counts against one with which it shares a corner."""
    table, edges, found = _table(first, second), 63, False
    if ti.static(one_mesh):
        own, other = _shared(first, second), _shared(second, first)
        if own != 0:
            # The signs of each normal, in balanced ternary. With a shared edge, `apex` is off it.
            normals, off_plane = ti.Vector([0, 0]), 0
            apex, other_apex = (own ^ 7) >> 1 & 3, 3 + minimum((other ^ 7) >> 1, 2)
            for k in range(7):
                face = k // 3 & 1
                last = where(k < 6, POINTS + k % 3, other_apex)
                a, b, c, d = _points(table, 3 * face, 3 * face + 1, 3 * face + 2, last)
                off_plane = orientation(a, b, c, d, k < 6)
                if k < 6:
                    normals[face] = 3 * normals[face] + off_plane
            edges = 0
            if normals[0] != 0 and normals[1] != 0:
                if own == 7:
                    found = True
                elif own & (own - 1) != 0:  # They overlap only if folded flat onto each other.
                    alike = same_point(*_points(table, _next(apex), _next(other_apex)))
                    found = off_plane == 0 and normals[0] == where(alike, normals[1], -normals[1])
                else:  # If they meet away from the shared corner, then also on an edge opposite it.
                    edges = 1 << _next(own >> 1) | 1 << _next(3 + (other >> 1))
    for p in range(POINTS):
        if not found and edges >> p & 1 != 0:
            found = _edge_meets(table, p)
    return found
