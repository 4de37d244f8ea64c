"""Inside or outside, from the generalised winding number (Barill, Dickson, Schmidt, Levin and Jacobson,
"Fast winding numbers for soups and clouds", 2018).

A distant node counts as one dipole, and near leaves add exact solid angles. A sum that is too close
to one half to trust is done again with nodes opened from further away, in the end all of them.
"""

from math import pi
from typing import Any

import taichi as ti
import torch

from geomtaichi_kernels import hits as hit_rows
from geomtaichi_kernels import triangle
from geomtaichi_kernels.evaluate.projection import Projection
from geomtaichi_kernels.lanes import (
    NO_ID,
    V3,
    Bundle,
    across,
    add,
    choose,
    cross,
    dot,
    inline,
    lane,
    lane_numbers,
    let,
    magnitude,
    maximum,
    minimum,
    put,
    read3,
    real,
    root,
    spread,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Ints2, RealRows
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import span
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.search.faces import NearestFace
from geomtaichi_kernels.search.probe import Inputs
from geomtaichi_kernels.search.walk import walk
from geomtaichi_kernels.tree.layout import COUNT, HAS_MOMENTS, Kept, Tree, View

# A node is a dipole beyond REACH times its radius, and the sum is then trusted if it is further than
# DOUBT from one half. The error falls with the square of the reach.
REACH, DOUBT, ROUNDS = 2.0, 0.3, 5


@inline
def _lanes_under(tree: View, count: Any) -> Any:
    return let(lane_numbers(tree.lanes) < count)


@inline
def _leaf_corners(tree: View, node: Any) -> tuple[list[V3], Any]:
    rows = tree.leaf(node)
    used = _lanes_under(tree, tree.note(COUNT) - ((node - tree.first_leaf) << tree.shift))
    return [V3(*rows[i : i + 3]) for i in (0, 3, 6)], used


@inline
def _write_moments(
    tree: View, node: Any, used: Any, centres: V3, areas: V3, balls: list[tuple[V3, Any]]
) -> None:
    """Merge lanes into the node's lane of its parent: centre, summed area vector, and bounding radius."""
    zero = V3(0.0, 0.0, 0.0)
    areas = choose(used, areas, zero)
    size = magnitude(areas.x) + magnitude(areas.y) + magnitude(areas.z)
    weights = where(used, size + real().tiny / real().eps, 0.0)
    weights = let(weights / across(add, weights))
    centre = V3(*(across(add, x) for x in choose(used, centres, zero) * weights))
    reach = spread(0.0, tree.lanes)
    for point, radius in balls:
        reach = maximum(where(used, root(dot(point - centre, point - centre)) + radius, 0.0), reach)
    values = [*centre, *(across(add, x) for x in areas), across(maximum, reach)]
    for row, value in zip(tree.moments(tree.parent(node)), values):
        put(lane(row, tree.place(node)), value)


@inline
def _leaf_moments(tree: View, node: Any) -> None:
    (a, b, c), used = _leaf_corners(tree, node)
    _write_moments(
        tree, node, used, (a + b + c) * (1 / 3), cross(b - a, c - a) * 0.5, [(a, 0.0), (b, 0.0), (c, 0.0)]
    )


@inline
def _node_moments(tree: View, node: Any, children: Any) -> None:
    rows = tree.moments(node)
    centres = V3(*rows[:3])
    _write_moments(tree, node, _lanes_under(tree, children), centres, V3(*rows[3:6]), [(centres, rows[6])])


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
        for i in range(begin, minimum(end, nodes)):
            if height == 0:
                _leaf_moments(tree, start + i)
            else:
                _node_moments(tree, start + i, below - (i << tree.shift))


@inline
def _angle(y: Any, x: Any) -> Any:
    """atan2, which Taichi has only for scalars. After two halvings a short series will do."""
    size = root(x * x + y * y)
    behind = let(x < 0.0)
    t = let(y / maximum(size + magnitude(x), real().tiny))
    t = let(t / (1.0 + root(1.0 + t * t)))
    t2, series = let(t * t), 1 / 13
    for odd in 11, 9, 7, 5, 3, 1:
        series = let(1 / odd - t2 * series)
    angle = let(4.0 * t * series)
    return where(behind, where(y < 0.0, -pi, pi) - angle, angle)


@inline
def _solid_angles(tree: View, node: Any, point: V3, nudge: V3) -> Any:
    """Van Oosterom and Strackee, "The solid angle of a plane triangle", 1983."""
    corners, used = _leaf_corners(tree, node)
    a, b, c = (ray * triangle.inverse(root(dot(ray, ray))) for ray in (x - point - nudge for x in corners))
    angles = _angle(dot(a, cross(b - a, c - a)), let(1.0 + dot(a, b) + dot(b, c) + dot(c, a)))
    return where(used, 2.0 * angles, 0.0)


@inline
class _AngleSum(Bundle):
    """Visits the nodes that lie within `reach` times their radius, and takes the rest as dipoles."""

    cutoff = NO_ID - 1

    def __init__(self, lanes: int, point: V3, nudge: V3, reach: Any) -> None:
        self.point, self.nudge, self.reach, self.total = point, nudge, reach, spread(0.0, lanes)

    @inline
    def visit_node(self, tree: View, node: Any, key: Any) -> Any:
        rows, boxes = tree.moments(node), tree.node(node)
        used = let(boxes[0] <= boxes[3])
        ray = V3(*rows[:3]) - self.point
        length2 = dot(ray, ray)
        length = root(length2)
        far = let(length > rows[6] * self.reach)
        angles = dot(ray * (1.0 / length), V3(*rows[3:6])) / length2  # In this order, or it overflows.
        put(self.total, self.total + where(used & far, angles, 0.0))
        return where(used, where(far, NO_ID, lane_numbers(tree.lanes)), NO_ID)

    @inline
    def visit_leaf(self, tree: View, node: Any) -> None:
        put(self.total, self.total + _solid_angles(tree, node, self.point, self.nudge))


@inline
def _nudge(hit: list[Any], point: V3, verts: Any, slot: Any, scale: Any) -> V3:
    """A step off the surface for a point within rounding of it, so that its sign agrees with its gradient."""
    found = Projection(hit[3], point, [read3(verts, slot, i) for i in hit[:3]], 0)
    clearance = found.size() * (64 * real().eps)
    return found.outward() * (maximum(clearance - found.length, 0.0) * (found.unit * scale))


class SignedNearestFace(NearestFace):
    """Also flags the hits of the points that are inside."""

    @classmethod
    def tree_for(cls, backend: Backend, inputs: Inputs, kept: Kept | None) -> Tree:
        tree = super().tree_for(backend, inputs, kept)
        if backend.cuda or not tree.info[..., HAS_MOMENTS].all():  # On a GPU, asking would cost a sync.
            width, block = inputs.target_faces.shape[-2], 256 if backend.variant.wide else 1
            for height in range(tree.layout.depth):
                width = -(-width // tree.rows.shape[-1])
                launch(backend, level_moments, tree.rows.dtype, (), *tree.arguments(), height, width, block)
            with torch.inference_mode():  # The tree may have been made in that mode.
                tree.info[..., HAS_MOMENTS] = 1
        return tree

    @ti.func
    def record(self):
        NearestFace.record(self)
        task = self.task
        hit = hit_rows.read(task.hits, task.item, self.row)
        nudge = _nudge(hit, self.query, task.targets.verts, task.targets.verts_slot, self.scale)
        reach, doubt, margin = REACH, DOUBT, 0.0
        for attempt in range(ROUNDS):
            reach = where(attempt == ROUNDS - 1, real().huge, reach)
            angles = _AngleSum(task.tree.lanes, self.point, nudge, reach)
            walk(task.tree, angles, task.stack)
            margin = abs(across(add, angles.total) / (4 * pi)) - 0.5
            if abs(margin) > doubt:
                break
            reach, doubt = reach * 2.0, doubt / 3.0
        task.hits[task.item, self.row, 3] = hit[3] | where(margin > 0.0, hit_rows.NEGATIVE, 0)
