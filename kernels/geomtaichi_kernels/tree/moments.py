"""The solid angle of a distant node, and a bound on its error.

The expansion is that of Barill, Dickson, Schmidt, Levin and Jacobson, "Fast winding numbers for soups
and clouds", 2018, to the quadrupole. The bound is Taylor's remainder.
"""

from typing import Any, NamedTuple

from geomtaichi_kernels.dsl.lanes import (
    INF,
    V3,
    across,
    add,
    cross,
    dot,
    inline,
    lane,
    lane_numbers,
    largest,
    let,
    magnitude,
    maximum,
    minimum,
    put,
    real,
    root,
    where,
)
from geomtaichi_kernels.dsl.tasks import span
from geomtaichi_kernels.geometry import triangle
from geomtaichi_kernels.runtime.annotations import Int, Ints2, RealRows
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree.layout import BOUNDARY, MOMENT_ROWS, USE_MOMENTS, Tree, View, leaf_corners


class Moments(NamedTuple):
    """Integrals over a patch with normals n, at offsets x from its centroid. m is its mean normal."""

    centre: V3
    dipole: V3  # Of n.
    diagonal: V3  # Of n.x x.x, and so on.
    mixed: V3  # Of n.y x.z + n.z x.y, and so on.
    area: Any
    variance: Any  # The mean of |x|^2.
    radius: Any  # At least |x|.
    bend: Any  # At least the integral of |n - m|.
    thickness: Any  # At least |m . x|.


def _length(vector: V3) -> Any:
    return root(dot(vector, vector))


def _unit(vector: V3) -> V3:
    vector = vector * triangle.inverse(largest(vector))
    return vector * triangle.inverse(_length(vector))


def _rows(tree: View, node: Any) -> list[Any]:
    return tree.from_end((node + 1) * MOMENT_ROWS, MOMENT_ROWS)


def _moments(values: list[Any]) -> Moments:
    centre, dipole, diagonal, mixed = (V3(*values[i : i + 3]) for i in range(0, 12, 3))
    return Moments(centre, dipole, diagonal, mixed, *let(values[12:]))


def _values(moments: Moments) -> list[Any]:
    return [*moments.centre, *moments.dipole, *moments.diagonal, *moments.mixed, *moments[4:]]


@inline
def expand(tree: View, node: Any, point: V3) -> tuple[Any, Any]:
    """For each child, its solid angle and the most that this is off: inf for a child that is too near."""
    patch = _moments(_rows(tree, node))
    offset = patch.centre - point
    distance = _length(offset)
    near = let(1.0 / distance)
    x, y, z = u = offset * near
    form = dot(patch.diagonal, V3(x * x, y * y, z * z)) + dot(patch.mixed, V3(y * z, z * x, x * y))
    angle = (dot(patch.dipole, u) + (sum(patch.diagonal) - 3.0 * form) * near) * near * near

    # All in units of the gap. Seen from near its own plane, a flat patch has a much smaller remainder.
    gap = let(distance * (1 - 8 * real().eps) - patch.radius)
    per_gap = let(1.0 / gap)
    area, variance, bend = (let(v * per_gap * per_gap) for v in (patch.area, patch.variance, patch.bend))
    radius, thickness = let(patch.radius * per_gap), let(patch.thickness * per_gap)
    height = magnitude(dot(_unit(patch.dipole), offset)) * per_gap + thickness
    flat = radius * (area * thickness + bend * radius * (1.0 + 2.0 * radius * (1.0 + 2.0 * radius)))
    error = minimum(flat + 2.0 * area * variance * height, area * variance) * 3.0
    return let(angle), where(gap > patch.radius * 0.25 + real().tiny ** 0.25, error, INF)


def _merge(tree: View, node: Any, used: Any, parts: Moments, reach: Any) -> None:
    """Write the lanes' union into the node's lane of its parent. `reach(centre, normal)` gives each
    lane's radius and thickness about the union's."""
    parts = _moments([where(used, value, 0.0) for value in _values(parts)])
    weights = where(used, parts.area + real().tiny / real().eps, 0.0)
    weights = let(weights / across(add, weights))
    centre, dipole = (V3(*(across(add, v) for v in x)) for x in (parts.centre * weights, parts.dipole))
    x, n, normal = parts.centre - centre, parts.dipole, _unit(dipole)
    diagonal = parts.diagonal + V3(n.x * x.x, n.y * x.y, n.z * x.z)
    mixed = parts.mixed + V3(n.y * x.z + n.z * x.y, n.z * x.x + n.x * x.z, n.x * x.y + n.y * x.x)
    sums = *diagonal, *mixed, parts.area, (parts.variance + dot(x, x)) * weights
    bend = across(add, parts.bend + parts.area * _length(_unit(n) - normal))
    radius, thickness = (across(maximum, where(used, value, 0.0)) for value in reach(centre, normal))
    values = [*centre, *dipole, *(across(add, value) for value in sums), radius, bend, thickness]
    for row, value in zip(_rows(tree, tree.parent(node)), values, strict=True):
        put(lane(row, tree.place(node)), value)


@inline
def _leaf_moments(tree: View, node: Any) -> None:
    a, b, c = corners = leaf_corners(tree.leaf(node))
    dipole, zero = cross(b - a, c - a) * 0.5, V3(0.0, 0.0, 0.0)
    variance = (dot(b - a, b - a) + dot(c - b, c - b) + dot(a - c, a - c)) * (1 / 36)

    def reach(centre: V3, normal: V3) -> list[Any]:
        each = [(_length(x - centre), magnitude(dot(x - centre, normal))) for x in corners]
        return [maximum(maximum(p, q), r) for p, q, r in zip(*each)]

    faces = Moments((a + b + c) * (1 / 3), dipole, zero, zero, _length(dipole), variance, 0.0, 0.0, 0.0)
    _merge(tree, node, tree.used(node), faces, reach)


@inline
def _node_moments(tree: View, node: Any, children: Any) -> None:
    parts = _moments(_rows(tree, node))

    def reach(centre: V3, normal: V3) -> list[Any]:
        offset, tilt = parts.centre - centre, _length(_unit(parts.dipole) - normal)
        thickness = magnitude(dot(offset, normal)) + parts.thickness + parts.radius * tilt
        return [_length(offset) + parts.radius, thickness]

    _merge(tree, node, let(lane_numbers(tree.lanes) < children), parts, reach)


@ti.kernel
def level_moments(
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    height: Int,
    width: Int,
    block: Int,
):
    for task in range(info.shape[0] * ((width - 1) // block + 1)):
        item, begin, end = span(task, width, block)
        tree = View(True, rows, info, item, first_leaf, leaves_at, size)
        start, nodes, below = tree.level(height)
        for i in range(begin, where(tree.note(BOUNDARY) == USE_MOMENTS, minimum(end, nodes), 0)):
            if height == 0:
                _leaf_moments(tree, start + i)
            else:
                _node_moments(tree, start + i, below - (i << tree.shift))


def find_moments(backend: Backend, tree: Tree, faces: int) -> None:
    """Store the moments of the items that are marked to use them."""
    width, block = faces, 256 if backend.variant.wide else 1
    for height in range(tree.layout.depth):
        width = -(-width // tree.rows.shape[-1])
        launch(backend, level_moments, tree.rows.dtype, (), *tree.arguments(), height, width, block)
