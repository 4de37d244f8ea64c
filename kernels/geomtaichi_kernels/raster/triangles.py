"""How a face paints the pixels of its box.

A vertex is (u z, v z, z) for the pixel (u, v) and the depth z. A pixel keeps its least keys, each a depth's
leading bits and then the face. So the order of the faces changes nothing. Keys are below MISSING, which
stands for none.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    cells,
    clamp,
    cross,
    dot,
    flat,
    inline,
    let,
    magnitude,
    maximum,
    minimum,
    put,
    where,
)
from geomtaichi_kernels.geometry.footprint import Footprint
from geomtaichi_kernels.geometry.hits import MISSING
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.tree.layout import MAX_FACES

TILE = 8  # A GPU thread draws at most so many pixels squared of one face.
_ROUNDING = 2.0**-49


@inline
def corners_of(points: Any, faces: Any, slots: list[Any], face: Any) -> list[V3]:
    rows = [maximum(ti.cast(row, ti.i32), 0) for row in cells(faces, slots[1], face, 3)]
    return [V3(*(ti.cast(x, float) for x in cells(points, slots[0], row, 3))) for row in rows]


@inline
def _long(value: int) -> Any:
    return ti.lang.expr.Expr(value, dtype=ti.i64)


@inline
class Triangle(Bundle):
    """In homogeneous coordinates (Olano and Greer, 1997), which need no clipping at the camera. Each edge is
    a plane through it, positive on the face's side. The tests allow for their own rounding, so no pixel slips
    between two faces."""

    def __init__(self, corners: list[V3], keys: Any, item: Any, face: Any, margin: Any, *_: Any) -> None:
        self.margin = margin
        planes = [cross(corners[k - 2], corners[k - 1]) for k in range(3)]
        volume = dot(planes[0], corners[0])
        depth = maximum(maximum(magnitude(corners[0].z), magnitude(corners[1].z)), magnitude(corners[2].z))
        reach = let(ti.cast(keys.shape[1] + keys.shape[2], float) * depth)
        for corner in corners:
            reach = maximum(reach, magnitude(corner.x) + magnitude(corner.y))
        self.slack = let(_ROUNDING * reach * reach)
        self.solid = let(magnitude(volume) > self.slack * depth)
        self.planes = [plane * where(volume < 0.0, -1.0, 1.0) for plane in planes]
        self.volume, self.keys, self.item, self.face = magnitude(volume), keys, item, face

    @inline
    def key(self, seen: Any, depth: Any) -> Any:
        bits = (ti.bit_cast(depth, ti.i64) + MAX_FACES // 2) & -MAX_FACES | _long(-(1 << 63))
        return where(seen, bits | ti.cast(self.face, ti.i64), _long(MISSING))

    @inline
    def offer(self, key: Any, column: Any, row: Any, atomic: bool) -> Any:
        """Gives the key that has lost."""
        cell = flat(self.keys, (self.item * self.keys.shape[1] + row) * self.keys.shape[2] + column)
        old = let(ti.atomic_min(cell, key) if atomic else cell)
        if not atomic:
            put(cell, minimum(old, key))
        return maximum(old, key)

    @inline
    def paint(self, column: Any, row: Any, atomic: bool) -> None:
        pixel = V3(ti.cast(column, float) + 0.5, ti.cast(row, float) + 0.5, 1.0)
        a, b, c = (dot(plane, pixel) for plane in self.planes)
        total = let(a + b + c)
        inside = (minimum(minimum(a, b), c) + self.slack >= 0.0) & (total > 0.0)
        self.offer(self.key(inside, self.volume / total), column, row, atomic)

    @ti.func
    def _columns(self, row: Int, left: Int, right: Int):
        """Those of a row that the face may cover."""
        low, high = float(left), float(right)
        for plane in ti.static(self.planes):
            place = (
                plane.y * (float(row) + 0.5)
                + plane.z
                + 2.0 * self.slack
                + self.margin * (ti.abs(plane.x) + ti.abs(plane.y))
            ) / (0.0 - plane.x)
            low = where(plane.x > 0.0, clamp(place, low, float(right)), low)
            high = where(plane.x < 0.0, clamp(place + 1.0, float(left), high), high)
        return ti.i32(low), ti.i32(high)

    @ti.func
    def draw(self, left: Int, right: Int, top: Int, bottom: Int, atomic: Static):
        for row in range(top, where(self.solid, bottom, top)):
            first, last = left, right
            if right - left > 2 * TILE:
                first, last = self._columns(row, left, right)
            for column in range(first, last):
                self.paint(column, row, atomic)


@inline
class Blurred(Triangle):
    """Ahead of the camera, and grown by `margin` pixels. A pixel keeps `layers` keys side by side, in
    order."""

    def __init__(
        self, corners: list[V3], keys: Any, item: Any, face: Any, margin: Any, layers: Any, *options: bool
    ) -> None:
        super().__init__(corners, keys, item, face, margin)
        self.corners = [V3(c.x / c.z, c.y / c.z, c.z) for c in corners]
        self.layers, self.options = layers, options

    @inline
    def _measured(self, column: Any, row: Any) -> Any:
        seen = Footprint(self.corners, column, row, *self.options)
        return self.key(
            (seen.inside | (seen.squared < self.margin * self.margin)) & (seen.depth > 0.0), seen.depth
        )

    @ti.func
    def paint(self, column: Int, row: Int, atomic: Static):
        key, place = self._measured(column, row), column * self.layers
        while (key != MISSING) & (place < (column + 1) * self.layers):
            key = self.offer(key, place, row, atomic)
            place += 1
