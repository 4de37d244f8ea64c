"""A mesh's edges on the CPU, by two counting sorts of its half-edges: on the high end, then on the low."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import cells, flat, inline, let, maximum, minimum, put, store, where
from geomtaichi_kernels.evaluate.rows import SMALL
from geomtaichi_kernels.runtime.annotations import Ints3, Longs3
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.runtime.replay import clear


@inline
def _ends(faces: Any, item: Any, face: Any) -> list[Any]:
    """The low and the high end of each side. One whose ends are equal is no edge, and goes in bucket 0."""
    corners = [let(ti.cast(x, ti.i32)) for x in cells(faces, item, face, 3)]
    sides = [(corners[k - 2], corners[k - 1]) for k in range(3)]
    return [[where(a == b, 0, end(a, b) + 1) for end in (minimum, maximum)] for a, b in sides]


@inline
def _next(starts: Any, item: Any, bucket: Any, which: int) -> Any:
    cell = cells(starts, item, bucket, 2)[which]
    place = let(cell)
    put(cell, place + 1)
    return place


@ti.kernel
def sort_edges(
    faces: Longs3, starts: Ints3, by_high: Ints3, by_low: Ints3, edges: Longs3, face_edges: Longs3
):
    for item in range(faces.shape[0]):
        sides = by_low.shape[1]
        for face in range(faces.shape[1]):
            ends = _ends(faces, item, face)
            for k, which in ti.static(ti.ndrange(3, 2)):
                _next(starts, item, ends[k][which], which)
        lows, highs = 0, 0
        for bucket in range(starts.shape[1]):
            low, high = cells(starts, item, bucket, 2)
            store(starts, item, bucket, [lows, highs])
            lows, highs = lows + low, highs + high
        for face in range(faces.shape[1]):
            ends = _ends(faces, item, face)
            for k in ti.static(range(3)):
                store(
                    by_high, item, _next(starts, item, ends[k][1], 1), [ends[k][0], ends[k][1], 3 * face + k]
                )
        for i in range(sides):
            record = cells(by_high, item, i, 3)
            store(by_low, item, _next(starts, item, record[0], 0), record)
        edge, last_low, last_high = -1, 0, 0
        for i in range(sides):
            low, high, side = cells(by_low, item, i, 3)
            edge, last_low, last_high = edge + where((low != last_low) | (high != last_high), 1, 0), low, high
            store(edges, item, maximum(edge, 0), [ti.i64(low - 1), ti.i64(high - 1)])
            put(flat(face_edges, item * sides + side), ti.i64(edge))
        for i in range(edge + 1, sides):
            store(edges, item, i, [ti.i64(-1), ti.i64(-1)])


def find(backend: Backend, faces: Tensor, vertices: int, edges: Tensor, face_edges: Tensor) -> None:
    """Fill `edges` (..., 3 F, 2) and `face_edges` (..., F, 3) for faces that use the first `vertices`."""
    items, sides = prod(faces.shape[:-2]), edges.shape[-2]
    starts = clear(backend, empty(faces, items, vertices + 1, 2, dtype=torch.int32))
    records = [empty(faces, items, sides, 3, dtype=torch.int32) for _ in range(2)]
    serial = items == 1 or items * sides <= SMALL
    launch(backend, sort_edges, torch.float32, (), faces, starts, *records, edges, face_edges, serial=serial)
