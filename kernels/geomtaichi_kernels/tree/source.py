"""Reading and checking the primitives that a tree is built from."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    NAN,
    V3,
    Bundle,
    at,
    cells,
    exponent,
    finite,
    id_as_real,
    inline,
    let,
    maximum,
    put,
    real_as_id,
    residue,
    split,
    vector,
    where,
)
from geomtaichi_kernels.dsl.tasks import slot
from geomtaichi_kernels.geometry.triangle import box_of
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti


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
    valid = finite(residue(centre))
    values = [*(where(valid, x, 0.0) for x in centre), id_as_real(where(valid, index, ~index))]
    put(at(records, source.records_at + place), vector(values))


@inline
def read_record(records: Any, place: Any) -> tuple[Any, V3]:
    """The index and the centre. One that is not finite was stored as zero with ~index, to be ordered."""
    *centre, stored = split(at(records, place))
    index = real_as_id(stored)
    return where(index < 0, ~index, index), V3(where(index < 0, NAN, centre[0]), centre[1], centre[2])
