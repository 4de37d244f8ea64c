"""Where two triangles come nearest, and where the segment in which they cross ends.

Their corners are numbered 0 to 5. The answer is a pair of features: a vertex, edge or face, and a vertex
or edge. Its code is five corner numbers of three bits each, three for the one and two for the other; a
smaller feature repeats its first corner. Coordinates arrive scaled to at most 2^far.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    INF,
    V3,
    Bundle,
    choose,
    cross,
    dot,
    inline,
    largest,
    let,
    maximum,
    minimum,
    put,
    real,
    root,
    where,
)
from geomtaichi_kernels.geometry import triangle
from geomtaichi_kernels.runtime.annotations import Static
from geomtaichi_kernels.runtime.compiler import ti

CORNERS, BITS = 5, 3


def _code(*corners: Any) -> Any:
    return let(sum(corner << BITS * place for place, corner in enumerate(corners)))


@inline
def unit(vector: V3) -> V3:
    return vector * triangle.inverse(root(dot(vector, vector)))


@inline
def unit_normal(corners: list[V3]) -> V3:
    return unit(cross(unit(corners[1] - corners[0]), unit(corners[2] - corners[0])))


@inline
def _edge(corners: list[V3], k: Any) -> tuple[V3, V3]:
    """The ends of edge k, which is known only at run time."""
    a, b, c = corners
    return choose(k == 0, a, choose(k == 1, b, c)), choose(k == 0, b, choose(k == 1, c, a))


@inline
def _piercing(start: V3, end: V3, origin: V3, normal: V3) -> tuple[Any, V3]:
    """Whether an edge passes through a plane, and where, from `origin`."""
    near, far = dot(start - origin, normal), dot(end - origin, normal)
    passes = let((minimum(near, far) <= 0.0) & (maximum(near, far) >= 0.0) & (near != far))
    return passes, (start - origin) + (end - start) * where(passes, near / (near - far), 0.0)


@inline
class Nearest(Bundle):
    """After `find`, the squared `distance` of two triangles, in scalars or lanes.

    With `named` there is also the `code`, and triangles may cross. Without, they must not.
    """

    def __init__(self, first: list[V3], second: list[V3], named: bool) -> None:
        self.triangles, self.named = (first, second), named
        self.distance, self.code = where(second[0].x < 0.0, INF, INF), let(0)

    def _offer(self, distance: Any, *corners: Any) -> None:
        if self.named:
            put(self.code, where(distance < self.distance, _code(*corners), self.code))
        put(self.distance, minimum(distance, self.distance))

    @inline
    def _against_face(self, side: int, prepared: Any, k: Any) -> None:
        """Corner k of one triangle, and the edge from it, against the other triangle."""
        (fields, rotation), (start, end) = prepared, _edge(self.triangles[side], k)
        found = triangle.measure(start, fields)
        if not self.named:
            return self._offer(found.distance)
        part = triangle.feature(found)
        own, following = 3 * side + k, 3 * side + (k + 1) % 3
        face = [let(3 - 3 * side + (rotation + i) % 3) for i in range(3)]
        ends = [let(3 - 3 * side + (rotation + i) % 3) for i in (part & 3, part >> 2, part & 3)]
        self._offer(found.distance, *(where(found.inside, x, y) for x, y in zip(face, ends)), own, own)
        a, b, c = (V3(*fields[i : i + 3]) for i in (0, 3, 6))
        passes, offset = _piercing(start, end, a, triangle.frame(b - a, c - a).normal)
        moved = [*(a - a), *(b - a), *(c - a), *fields[9:]]
        # A rounding more than zero, as an edge that all but lies in the plane pierces it anywhere.
        noise = let(maximum(largest(b - a), largest(end - start)) * (4 * real().eps))
        inside = let(passes & triangle.measure(offset, moved).inside)
        return self._offer(where(inside, noise * noise, INF), *face, own, following)

    @inline
    def _edge_against_edge(self, i: Any, j: Any) -> None:
        """Only within both: an end is a vertex, which `_against_face` has seen."""
        (a, b), (c, d) = _edge(self.triangles[0], i), _edge(self.triangles[1], j)
        base, other, offset = b - a, d - c, c - a
        per_base = triangle.inverse(dot(base, base))
        run, start = let(dot(other, base) * per_base), let(dot(offset, base) * per_base)
        across, offset = other - base * run, offset - base * start
        s = let(0.0 - dot(offset, across) * triangle.inverse(dot(across, across)))
        t, gap = let(start + run * s), offset + across * s
        within = let((minimum(s, t) > 0.0) & (maximum(s, t) < 1.0))
        self._offer(where(within, dot(gap, gap), INF), i, (i + 1) % 3, i, 3 + j, 3 + (j + 1) % 3)

    @ti.func
    def _corners_of(self, side: Static, prepared: Static):
        for k in range(3):
            self._against_face(side, prepared, k)

    @ti.func
    def find(self):
        for side in ti.static(range(2)):
            self._corners_of(side, triangle.prepare(*self.triangles[1 - side]))
        for i in range(3):
            for j in range(3):
                self._edge_against_edge(i, j)


@inline
class Ends(Bundle):
    """After `find`, the codes `first` and `last` of the edges and faces that meet at the ends of the
    segment in which two triangles cross. That has a length only if `start < stop`.

    Each triangle covers an interval of the line that their planes share, and the segment is the overlap
    (Möller, "A fast triangle-triangle intersection test", 1997).
    """

    def __init__(self, first: list[V3], second: list[V3]) -> None:
        origin = first[0]
        self.triangles = [[corner - origin for corner in corners] for corners in (first, second)]
        self.normals = [unit_normal(corners) for corners in self.triangles]
        self.line = cross(*self.normals)
        self.start, self.stop, self.first, self.last = let(-INF), let(INF), let(0), let(0)

    @inline
    def _widen(self, own: Bundle, side: int, k: Any) -> None:
        face, rotation = triangle.prepare(*self.triangles[1 - side])
        start, end = _edge(self.triangles[side], k)
        passes, offset = _piercing(start, end, V3(*face[:3]), self.normals[1 - side])
        place = dot(offset + V3(*face[:3]), self.line)
        corners = (3 - 3 * side + (rotation + i) % 3 for i in range(3))
        _extend(own, passes, place, _code(*corners, 3 * side + k, 3 * side + (k + 1) % 3))

    @ti.func
    def find(self):
        for side in ti.static(range(2)):
            own = Bundle(start=let(INF), stop=let(-INF), first=let(0), last=let(0))
            for k in range(3):
                self._widen(own, side, k)
            if own.start > self.start:
                self.start, self.first = own.start, own.first
            if own.stop < self.stop:
                self.stop, self.last = own.stop, own.last


def _extend(interval: Bundle, valid: Any, place: Any, code: Any) -> None:
    for end, name, better in (
        (interval.start, interval.first, let(valid & (place < interval.start))),
        (interval.stop, interval.last, let(valid & (place > interval.stop))),
    ):
        put(end, where(better, place, end))
        put(name, where(better, code, name))
