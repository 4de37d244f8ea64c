"""What a face search hands to the evaluation: a row of four int32 for each point.

The first three are the face's vertex indices, nearest part first: a vertex is the first, an edge
runs from the first to the second, and for the inside they are the base and the apex. The fourth
holds the flags below. A row with no face starts with MISSING or BROKEN.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import at, cells, inline, let, store, where
from geomtaichi_kernels.geometry import triangle
from geomtaichi_kernels.runtime.compiler import ti

MISSING, BROKEN = -1, -2  # Nothing was found; the input was not finite. Neighbour searches use them too.
PADDING = -3  # A loss leaves this row out.

DIMENSION = 3  # 0 for a vertex, 1 for an edge, 2 for the inside.
FIRST_SHIFT, SECOND_SHIFT = 2, 4  # Which of the face's corners come first and second.
REVERSED = 1 << 6  # The three are against the face's winding.
NEGATIVE = 1 << 7  # The point is inside the mesh, and its distance is signed.
# The point is within rounding of the face: whatever the offset, the gradient is the normal or its opposite.
ALONG_NORMAL, AGAINST_NORMAL = 1 << 8, 1 << 9


@inline
def _wrap(corner: Any) -> Any:
    return where(corner >= 3, corner - 3, corner)


@inline
def write(hits: Any, item: Any, row: Any, mesh: Any, face: Any, rotation: Any, feature: Any) -> None:
    """Record a `triangle.feature` of a face that `triangle.prepare` rotated by `rotation` corners."""
    inside = let(feature == triangle.INSIDE)
    first, second = let(feature & 3), let(feature >> 2)
    dimension = where(inside, 2, where(first == second, 0, 1))
    second = where(dimension == 1, second, first + 1)
    first, second = _wrap(first + rotation), _wrap(second + rotation)
    ids = [
        let(ti.cast(at(mesh.faces, mesh.cells_slot, face, k), ti.i32))
        for k in (first, second, 3 - first - second)
    ]
    reverse = where(_wrap(first + 1) == second, 0, REVERSED)
    store(hits, item, row, [*ids, dimension | first << FIRST_SHIFT | second << SECOND_SHIFT | reverse])


@inline
def write_nothing(hits: Any, item: Any, row: Any, why: Any) -> None:
    store(hits, item, row, [why, why, why, 0])


@inline
def read(hits: Any, item: Any, row: Any) -> list[Any]:
    return let(cells(hits, item, row, 4))
