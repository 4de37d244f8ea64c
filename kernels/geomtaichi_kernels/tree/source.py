"""Reading and checking the primitives that a tree is built from."""

from typing import Any

from geomtaichi_kernels.lanes import V3, Bundle, at, cells, id_as_real, inline, let, maximum, put, vector
from geomtaichi_kernels.runtime.batch import slot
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


@inline
def write_record(source: Bundle, records: Any, place: Any, corners: list[V3], index: Any) -> None:
    low, high = box_of(corners)
    centre = low * 0.5 + high * 0.5 if len(corners) > 1 else low
    put(at(records, source.records_at + place), vector([*centre, id_as_real(let(index))]))
