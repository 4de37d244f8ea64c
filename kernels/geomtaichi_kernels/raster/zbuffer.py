"""A z-buffer in homogeneous coordinates (Olano and Greer, 1997), which needs no clipping at the camera.

A vertex is (u z, v z, z) for the pixel (u, v) and the depth z. All tests are in float64, and allow for their
own rounding, so no pixel slips between two faces. A pixel keeps the least key: a depth's leading bits, then
the face. So the order of the faces changes nothing.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    cells,
    clamp,
    cross,
    dot,
    finite,
    flat,
    inline,
    let,
    magnitude,
    maximum,
    minimum,
    put,
    residue,
    store,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, slots_of, span
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.annotations import Given3, Int, Ints1, Ints2, Ints3, Longs1, Longs3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree.layout import MAX_FACES

HIT = 5  # A pixel's three vertices, its column and its row.
_EMPTY = (1 << 63) - 1
_TILE = 8  # A GPU thread draws at most so many pixels squared of one face.
_ROUNDING = 2.0**-49


def _corners(points: Any, faces: Any, slots: list[Any], face: Any) -> list[V3]:
    rows = [maximum(ti.cast(row, ti.i32), 0) for row in cells(faces, slots[1], face, 3)]
    return [V3(*(ti.cast(x, float) for x in cells(points, slots[0], row, 3))) for row in rows]


@inline
def _box(points: Any, faces: Any, slots: list[Any], face: Any, sizes: list[Any]) -> tuple[list[Any], Any]:
    """The first and the last-plus-one column and row of a face, and whether it is not finite."""
    corners, box = _corners(points, faces, slots, face), []
    real = let(cells(faces, slots[1], face, 3)[0] >= 0)
    sound = finite(residue(corners[0] + corners[1] + corners[2]))
    for axis, size in enumerate(sizes):
        end = ti.cast(size, float)
        low, high = let(end), let(0.0)
        for a, b in zip(corners, corners[1:] + corners[:1]):
            place = let(a[axis] / a.z)
            low, high = (
                where(a.z > 0.0, minimum(place, low), low),
                where(a.z > 0.0, maximum(place, high), high),
            )
            # An edge that passes the camera leaves the picture on the side where it passes.
            passes, side = (
                let((a.z > 0.0) != (b.z > 0.0)),
                a[axis] * magnitude(b.z) + b[axis] * magnitude(a.z),
            )
            low, high = where(passes & (side <= 0.0), 0.0, low), where(passes & (side >= 0.0), end, high)
        first, last = (ti.cast(clamp(x, 0.0, end), ti.i32) for x in (low + 0.4999, high + 0.5001))
        box += [first, where(real & sound, last, 0)]
    return box, real & ~sound


@ti.kernel
def bound_faces(
    dtype: Static, points: Given3, faces: Longs3, slots: Ints2, boxes: Ints3, broken: Ints1, width: Int,
    height: Int, block: Int,
):  # fmt: skip
    for task in range(count_tasks(boxes, block)):
        item, begin, end = span(task, boxes.shape[1], block)
        for face in range(begin, end):
            box, flawed = _box(points, faces, slots_of(slots, item, 2), face, [width, height])
            store(boxes, item, face, box)
            if flawed:
                ti.atomic_max(broken[item], 1)


@inline
class Triangle(Bundle):
    """Each edge is a plane through the camera, which is positive on the face's side."""

    def __init__(self, points: Any, faces: Any, slots: Any, item: Any, face: Any, keys: Any) -> None:
        corners = _corners(points, faces, slots_of(slots, item, 2), face)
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
    def paint(self, column: Any, row: Any, atomic: bool) -> None:
        pixel = V3(ti.cast(column, float) + 0.5, ti.cast(row, float) + 0.5, 1.0)
        a, b, c = (dot(plane, pixel) for plane in self.planes)
        total = let(a + b + c)
        inside = (minimum(minimum(a, b), c) + self.slack >= 0.0) & (total > 0.0)
        key = (ti.bit_cast(self.volume / total, ti.i64) + MAX_FACES // 2) & -MAX_FACES | ti.cast(
            self.face, ti.i64
        )
        key = where(inside, key, ti.lang.expr.Expr(_EMPTY, dtype=ti.i64))
        cell = flat(self.keys, (self.item * self.keys.shape[1] + row) * self.keys.shape[2] + column)
        let(ti.atomic_min(cell, key)) if atomic else put(cell, minimum(cell, key))

    @ti.func
    def _columns(self, row: Int, left: Int, right: Int):
        """Those of a row that the face may cover."""
        low, high = float(left), float(right)
        for plane in ti.static(self.planes):
            place = (plane.y * (float(row) + 0.5) + plane.z + 2.0 * self.slack) / (0.0 - plane.x)
            low = where(plane.x > 0.0, clamp(place, low, float(right)), low)
            high = where(plane.x < 0.0, clamp(place + 1.0, float(left), high), high)
        return ti.i32(low), ti.i32(high)

    @ti.func
    def draw(self, left: Int, right: Int, top: Int, bottom: Int, atomic: Static):
        for row in range(top, where(self.solid, bottom, top)):
            first, last = left, right
            if right - left > 2 * _TILE:
                first, last = self._columns(row, left, right)
            for column in range(first, last):
                self.paint(column, row, atomic)


@ti.kernel
def draw_bands(
    dtype: Static, points: Given3, faces: Longs3, slots: Ints2, boxes: Ints3, keys: Longs3, block: Int
):
    """On the CPU a task owns some rows."""
    for task in range(count_tasks(keys, block)):
        item, begin, end = span(task, keys.shape[1], block)
        for place in range(
            (item * keys.shape[1] + begin) * keys.shape[2], (item * keys.shape[1] + end) * keys.shape[2]
        ):
            put(flat(keys, place), ti.i64(_EMPTY))
        for face in range(boxes.shape[1]):
            left, right, top, bottom = cells(boxes, item, face, 4)
            if (maximum(top, begin) < minimum(bottom, end)) & (left < right):
                triangle = Triangle(points, faces, slots, item, face, keys)
                triangle.draw(left, right, maximum(top, begin), minimum(bottom, end), False)


@ti.kernel
def draw_tiles(
    dtype: Static,
    points: Given3,
    faces: Longs3,
    slots: Ints2,
    boxes: Ints3,
    keys: Longs3,
    ends: Longs1,
    tasks: Int,
):
    """On a GPU the tiles of all boxes are dealt out evenly. `ends` is their running count."""
    for task in range(tasks):
        for turn in range(ti.i32((ends[ends.shape[0] - 1] - task + tasks - 1) // tasks)):
            tile, first, last = ti.i64(turn) * tasks + task, 0, ends.shape[0] - 1
            while first < last:
                middle = (first + last) >> 1
                before = ends[middle] <= tile
                first, last = where(before, middle + 1, first), where(before, last, middle)
            item, face = first // boxes.shape[1], first % boxes.shape[1]
            left, right, top, bottom = cells(boxes, item, face, 4)
            number, across = ti.i32(ends[first] - 1 - tile), (right - left + _TILE - 1) // _TILE
            x, y = left + number % across * _TILE, top + number // across * _TILE
            triangle = Triangle(points, faces, slots, item, face, keys)
            triangle.draw(x, minimum(x + _TILE, right), y, minimum(y + _TILE, bottom), True)


@ti.kernel
def read_keys(faces: Longs3, slots: Ints2, broken: Ints1, keys: Longs3, hits: Ints3, block: Int):
    """Each key becomes its face."""
    for task in range(count_tasks(hits, block)):
        item, begin, end = span(task, hits.shape[1], block)
        slot, row, column = slots_of(slots, item, 2)[1], begin // keys.shape[2], begin % keys.shape[2]
        code = where(broken[item] == 0, MISSING, BROKEN)
        for pixel in range(begin, end):
            key, face, a, b, c = flat(keys, item * hits.shape[1] + pixel), -1, code, code, code
            if (key != ti.i64(_EMPTY)) & (code == MISSING):
                face = ti.i32(key & (MAX_FACES - 1))
                a, b, c = (
                    ti.i32(faces[slot, face, 0]),
                    ti.i32(faces[slot, face, 1]),
                    ti.i32(faces[slot, face, 2]),
                )
            store(hits, item, pixel, [a, b, c, column, row])
            put(flat(keys, item * hits.shape[1] + pixel), ti.i64(face))
            row, column = (
                where(column + 1 < keys.shape[2], row, row + 1),
                where(column + 1 < keys.shape[2], column + 1, 0),
            )


def draw(
    backend: Backend, batch: Any, inputs: list[Tensor], results: list[Tensor], height: int, width: int
) -> None:
    """From points (..., V, 3) and checked faces (..., F, 3) to hits (..., H W, HIT) and faces (..., H, W)."""
    (points, faces), (hits, keys), items = inputs, results, prod(batch)
    count, slots, statics = faces.shape[-2], slot_table(batch, *inputs), (points.dtype,)
    if not items * count * points.shape[-2]:
        for result in results:
            result.fill_(MISSING)
        return
    boxes, broken = empty(hits, items, count, 4), hits.new_zeros(items)
    mesh = points, faces, slots, boxes
    launch(
        backend,
        bound_faces,
        torch.float64,
        statics,
        *mesh,
        broken,
        width,
        height,
        grain(backend, items, count, 1024),
    )
    if backend.variant.wide:
        launch(backend, draw_bands, torch.float64, statics, *mesh, keys, grain(backend, items, height, 16))
    else:
        tiles = ((boxes[..., 1::2] - boxes[..., ::2]).clamp(min=0) + _TILE - 1) // _TILE
        ends, tasks = (
            (tiles[..., 0].long() * tiles[..., 1]).flatten().cumsum(0),
            items * (count + height * width // 16),
        )
        launch(backend, draw_tiles, torch.float64, statics, *mesh, keys.fill_(_EMPTY), ends, tasks)
    launch(
        backend,
        read_keys,
        torch.float32,
        (),
        faces,
        slots,
        broken,
        keys,
        hits,
        grain(backend, items, height * width, 4096),
    )
