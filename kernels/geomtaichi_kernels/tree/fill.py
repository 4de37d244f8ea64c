"""Write the leaves and boxes of a tree whose primitives are in order."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    add,
    cells,
    finite,
    id_as_real,
    inline,
    lane,
    lane_numbers,
    let,
    maximum,
    minimum,
    pairwise,
    power_of_two,
    power_to,
    put,
    read3,
    read_padded,
    real,
    real_as_id,
    residue,
    spread,
    where,
)
from geomtaichi_kernels.geometry import triangle
from geomtaichi_kernels.geometry.triangle import box_of
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.tree import disc
from geomtaichi_kernels.tree.layout import COUNT, ID_SHIFT, POWER, UNFIT, View


@inline
def corners_of(source: Bundle, triangles: bool, index: Any) -> list[V3]:
    """The point, or the three corners of the face, with this index."""
    if not triangles:
        return [read_padded(source.verts, source.verts_slot, index)]
    corners = (ti.cast(cell, ti.i32) for cell in cells(source.faces, source.cells_slot, index, 3))
    return [read3(source.verts, source.verts_slot, corner) for corner in corners]


@inline
def _blank(tree: View) -> list[V3]:
    return [V3(*[spread(0.0, tree.lanes)] * 3) for _ in range(3 if tree.triangles else 1)]


@inline
def _set_lane(corners: list[V3], place: Any, values: list[V3]) -> None:
    for corner, value in zip(corners, values):
        for row, x in zip(corner, value):
            put(lane(row, place), x)


@inline
def _report(tree: View, node: Any, low: V3, high: V3, ids: Any) -> None:
    """Write the union of these lanes into the node's own lane of its parent."""
    values = [
        *(across(minimum, x) for x in low),
        *(across(maximum, x) for x in high),
        id_as_real(across(minimum, ids)),
    ]
    place = let(tree.place(node))
    for row, value in zip(tree.node(tree.parent(node)), values):
        put(lane(row, place), value)


@inline
def _write_leaf(tree: View, node: Any, corners: list[V3], ids: Any, used: Any) -> None:
    corners = [corner * power_of_two(tree.note(POWER)) for corner in corners]
    low, high = box_of(corners)
    if tree.triangles:  # Spare lanes repeat the last triangle.
        fields, rotation = triangle.prepare(*corners)
        ids = let(ids << ID_SHIFT | rotation << 4)
        if tree.lanes >= 8:  # Only packets read it.
            box = V3(*(across(minimum, x) for x in low)), V3(*(across(maximum, x) for x in high))
            put(tree.leaf(node)[-2], disc.around(corners, V3(*fields[12:15]), *box))
    else:
        fields = [where(lane_numbers(tree.lanes) < used, x, INF) for x in corners[0]]
    rows = tree.leaf(node)
    for row, value in [*zip(rows, fields), (rows[-1], id_as_real(ids))]:
        put(row, value)
    _report(tree, node, low, high, ids)


@inline
def _all_finite(corners: list[V3]) -> Any:
    return finite(across(add, residue(sum(corners[1:], corners[0]))))


@ti.func
def fill_leaf(tree: Static, source: Static, records: Static, old_rows: Static, leaf: Int):
    """The order comes from `records`, or in a refit from the rows of the tree as it was."""
    node, first = tree.first_leaf + leaf, leaf << tree.shift
    used = minimum(tree.note(COUNT) - first, tree.lanes)
    ids, corners = spread(0, tree.lanes), _blank(tree)
    if old_rows.shape[0] > 0:
        ids = real_as_id(old_rows[tree.ids_row(node)]) >> (ID_SHIFT if ti.static(tree.triangles) else 0)
    else:
        for place in range(tree.lanes):
            record = records[source.records_at + first + minimum(place, used - 1)]
            ids[place] = real_as_id(record[3])
            if ti.static(not tree.triangles):  # A point's record is the point.
                _set_lane(corners, place, [V3(record[0], record[1], record[2])])
    if old_rows.shape[0] > 0 or tree.triangles:
        for place in range(tree.lanes):
            _set_lane(corners, place, corners_of(source, tree.triangles, ids[place]))
    _write_leaf(tree, node, corners, ids, used)
    if old_rows.shape[0] > 0 and not _all_finite(corners):
        tree.info[tree.slot, UNFIT] = 1


@inline
def _close(tree: View, node: Any, children: Any) -> tuple[V3, V3, Any]:
    """Empty the lanes past a node's last child, and return all its lanes."""
    used = let(lane_numbers(tree.lanes) < children)
    rows = tree.node(node)
    for row, blank in zip(rows, [INF] * 3 + [-INF] * 3 + [id_as_real(let(NO_ID))]):
        put(row, where(used, row, blank))
    return V3(*rows[:3]), V3(*rows[3:6]), real_as_id(rows[6])


@ti.func
def finish_node(tree: Static, node: Int, children: Int):
    """Run once all children have written their lanes."""
    low, high, ids = _close(tree, node, children)
    if node > 0:
        _report(tree, node, low, high, ids)
    elif _scale_drifted(low, high):
        tree.info[tree.slot, UNFIT] = 1


@inline
def _scale_drifted(low: V3, high: V3) -> Any:
    """A refit keeps the old scale, which is safe only near the size that it was chosen for."""
    reach = pairwise(maximum, high, low * -1.0)
    change = power_to(real().home, across(maximum, maximum(maximum(reach.x, reach.y), reach.z)))
    return (change < -2) | (change > 8)
