"""A z-buffer: the faces' boxes, and how their pixels are dealt out to tasks. It works in float64."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    cells,
    clamp,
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
from geomtaichi_kernels.geometry.hits import MISSING
from geomtaichi_kernels.raster.triangles import TILE, Blurred, Triangle, corners_of
from geomtaichi_kernels.runtime.annotations import (
    Given3,
    Int,
    Ints1,
    Ints2,
    Ints3,
    Longs1,
    Longs3,
    Real,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.runtime.replay import clear
from geomtaichi_kernels.tree.layout import MAX_FACES


@ti.func
def _extent(corners: Static, axis: Static, end: Real, margin: Real):
    """The first and the last-plus-one column or row of a face."""
    low, high = end + margin, 0.0 - margin
    for a in ti.static(corners):
        place = a[axis] * (1.0 / a.z)
        low, high = where(a.z > 0.0, minimum(place, low), low), where(a.z > 0.0, maximum(place, high), high)
    if minimum(minimum(corners[0].z, corners[1].z), corners[2].z) <= 0.0:
        for a, b in ti.static(zip(corners, (corners[1], corners[2], corners[0]))):
            # An edge that passes the camera leaves the picture on the side where it passes.
            if (a.z > 0.0) != (b.z > 0.0):
                side = a[axis] * magnitude(b.z) + b[axis] * magnitude(a.z)
                low, high = where(side <= 0.0, 0.0, low), where(side >= 0.0, end, high)
    return ti.i32(clamp(low - margin + 0.4999, 0.0, end)), ti.i32(clamp(high + margin + 0.5001, 0.0, end))


@inline
def _box(
    points: Any, faces: Any, slots: list[Any], face: Any, sizes: list[Any], margin: Any
) -> tuple[list[Any], Any]:
    """The extents of a face, and whether it is not finite."""
    corners, box = corners_of(points, faces, slots, face), []
    real = let(cells(faces, slots[1], face, 3)[0] >= 0)
    sound = finite(residue(corners[0] + corners[1] + corners[2]))
    for axis, size in enumerate(sizes):
        first, last = _extent(corners, axis, ti.cast(size, float), margin)
        box += [first, where(real & sound, last, 0)]
    return box, real & ~sound


@ti.kernel
def bound_faces(
    dtype: Static, points: Given3, faces: Longs3, slots: Ints2, boxes: Ints3, broken: Ints1, width: Int,
    height: Int, margin: Real, block: Int,
):  # fmt: skip
    for task in range(count_tasks(boxes, block)):
        item, begin, end = span(task, boxes.shape[1], block)
        for face in range(begin, end):
            box, flawed = _box(points, faces, slots_of(slots, item, 2), face, [width, height], margin)
            store(boxes, item, face, box)
            if flawed:
                ti.atomic_max(broken[item], 1)


@inline
def _triangle(plan: tuple[Any, ...], *arguments: Any) -> Triangle:
    """A plan is the points' dtype, and the options of a blurred face if it is one."""
    return (Blurred if plan[1:] else Triangle)(*arguments, *plan[1:])


@ti.kernel
def draw_bands(
    plan: Static, points: Given3, faces: Longs3, slots: Ints2, boxes: Ints3, keys: Longs3, margin: Real,
    layers: Int, block: Int,
):  # fmt: skip
    """On the CPU a task owns some rows."""
    for task in range(count_tasks(keys, block)):
        item, begin, end = span(task, keys.shape[1], block)
        for place in range(
            (item * keys.shape[1] + begin) * keys.shape[2], (item * keys.shape[1] + end) * keys.shape[2]
        ):
            put(flat(keys, place), ti.i64(MISSING))
        for face in range(boxes.shape[1]):
            left, right, top, bottom = cells(boxes, item, face, 4)
            if (maximum(top, begin) < minimum(bottom, end)) & (left < right):
                triangle = _triangle(
                    plan,
                    corners_of(points, faces, slots_of(slots, item, 2), face),
                    keys,
                    item,
                    face,
                    margin,
                    layers,
                )
                triangle.draw(left, right, maximum(top, begin), minimum(bottom, end), False)


@ti.kernel
def draw_tiles(
    plan: Static, points: Given3, faces: Longs3, slots: Ints2, boxes: Ints3, keys: Longs3, margin: Real,
    layers: Int, ends: Longs1, tasks: Int,
):  # fmt: skip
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
            number, across = ti.i32(ends[first] - 1 - tile), (right - left + TILE - 1) // TILE
            x, y = left + number % across * TILE, top + number // across * TILE
            triangle = _triangle(
                plan,
                corners_of(points, faces, slots_of(slots, item, 2), face),
                keys,
                item,
                face,
                margin,
                layers,
            )
            triangle.draw(x, minimum(x + TILE, right), y, minimum(y + TILE, bottom), True)


@ti.kernel
def read_keys(broken: Ints1, keys: Longs3, block: Int):
    """Each key becomes its face."""
    for task in range(keys.shape[0] * ((keys.shape[1] * keys.shape[2] - 1) // block + 1)):
        item, begin, end = span(task, keys.shape[1] * keys.shape[2], block)
        sound, first = broken[item] == 0, item * keys.shape[1] * keys.shape[2]
        for place in range(first + begin, first + end):
            key = flat(keys, place)
            put(flat(keys, place), where((key != MISSING) & sound, key & (MAX_FACES - 1), ti.i64(MISSING)))


def draw(
    backend: Backend, batch: Any, inputs: list[Tensor], results: list[Tensor], height: int, width: int,
    layers: int, margin: float, *options: bool,
) -> None:  # fmt: skip
    """From points (..., V, 3) and checked faces (..., F, 3) to the nearest faces (..., H, W `layers`), and
    whether a mesh is broken (...). The `options` are those of `Blurred`, or none for one sharp layer."""
    (points, faces), (keys, broken), items = inputs, results, prod(batch)
    count, slots = faces.shape[-2], slot_table(batch, *inputs)
    clear(backend, broken)
    if not items * count * points.shape[-2]:
        keys.fill_(MISSING)
        return
    boxes = empty(broken, items, count, 4)
    mesh, plan = (points, faces, slots, boxes), (points.dtype, *map(bool, options))
    block = grain(backend, items, count, 1024)
    launch(backend, bound_faces, torch.float64, plan[:1], *mesh, broken, width, height, margin, block)
    if backend.variant.wide:
        launch(
            backend,
            draw_bands,
            torch.float64,
            (plan,),
            *mesh,
            keys,
            margin,
            layers,
            grain(backend, items, height, 16),
        )
    else:
        tiles = ((boxes[..., 1::2] - boxes[..., ::2]).clamp(min=0) + TILE - 1) // TILE
        ends = (tiles[..., 0].long() * tiles[..., 1]).flatten().cumsum(0)
        tasks = items * (count + height * width // 16)
        launch(
            backend,
            draw_tiles,
            torch.float64,
            (plan,),
            *mesh,
            keys.fill_(MISSING),
            margin,
            layers,
            ends,
            tasks,
        )
    launch(
        backend,
        read_keys,
        torch.float32,
        (),
        broken,
        keys,
        grain(backend, items, height * width * layers, 4096),
    )
