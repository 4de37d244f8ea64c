"""Reading and checking the primitives that a tree is built from."""

from typing import Any

from geomtaichi_kernels.lanes import (
    V3,
    Bundle,
    at,
    cells,
    exponent,
    id_as_real,
    inline,
    let,
    maximum,
    put,
    real,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.batch import slot
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.tree.fill import box_of


class IndexOutOfRange(Exception):
    """A face or a length is out of range, and was not followed. It carries verts, faces and lengths."""


@inline
def source_of(
    triangles: bool, verts: Any, faces: Any, lengths: Any, slots: Any, item: Any, stride: Any = None
) -> Bundle:
    """One batch item's input. Its records start at a multiple of `stride`, by default of its capacity."""
    capacity = let((faces if triangles else verts).shape[1])
    return Bundle(
        verts=verts,
        faces=faces,
        lengths=lengths,
        capacity=capacity,
        verts_slot=let(slot(slots, item, 0)),
        cells_slot=let(slot(slots, item, 1)),
        records_at=let(item * (capacity if stride is None else stride)),
    )


@inline
def face_kind(source: Bundle, index: Any) -> tuple[Any, Any]:
    """Whether all three indices are in range, and whether the row is padding."""
    a, b, c = let(cells(source.faces, source.cells_slot, index, 3))
    valid = ((a | b | c) >= 0) & (maximum(maximum(a, b), c) < source.verts.shape[1])
    return let(valid), let((a & b & c) == -1)


@ti.func
def row_kind(triangles: Static, source: Static, index: Int):
    """Whether this row holds a primitive, and whether the input is out of range."""
    used, wrong = index < source.capacity, False
    if ti.static(triangles):
        if used:
            used, padding = face_kind(source, index)
            wrong = not (used or padding)
    elif source.lengths.shape[0] > 0:
        length = source.lengths[source.cells_slot]
        used, wrong = used and index < length, length < 0 or length > source.capacity
    return used, wrong


@inline
def top_exponent(corners: list[V3], top: Any) -> Any:
    for corner in corners:
        for x in corner:
            top = maximum(exponent(x), top)
    return top


@inline
def write_record(source: Bundle, records: Any, place: Any, corners: list[V3], index: Any) -> None:
    low, high = box_of(corners)
    centre = low * 0.5 + high * 0.5 if len(corners) > 1 else low
    usable = [where(exponent(x) > 2 * real().bias, 0.0, x) for x in centre]  # So that it can be ordered.
    put(at(records, source.records_at + place), vector([*usable, id_as_real(let(index))]))
