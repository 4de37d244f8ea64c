"""The generalised winding number, to within a known error.

It is an exact count of crossings, less a term for each boundary edge (solid_angle.py). Distant blocks of
those edges are summed as one. A mesh with very many of them sums distant nodes by their moments instead
(tree/moments.py). Both come with a bound on the error, and the sum is refined until that is small enough.
"""

from math import pi
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    add,
    clamp,
    inline,
    lane_numbers,
    let,
    maximum,
    minimum,
    put,
    real,
    root,
    spread,
    where,
)
from geomtaichi_kernels.geometry import solid_angle
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search.walk import walk
from geomtaichi_kernels.tree import boundary, moments
from geomtaichi_kernels.tree.layout import (
    BOUNDARY,
    CONSISTENT,
    FLIPPED,
    HAS_WINDING,
    USE_MOMENTS,
    Tree,
    View,
    leaf_corners,
)

# The error that a first round allows one block of edges, and one node. They affect only the time.
BLOCK_ERROR, NODE_ERROR = 1 / 8, 1 / 256
SIGN_ONLY = -1.0  # In place of a tolerance.


def prepare(backend: Backend, tree: Tree, verts: Tensor, faces: Tensor, kept: bool) -> bool:
    """Store in a mesh's tree what `Winding` reads, unless a kept one has it already. Gives whether its faces
    are wound consistently."""
    states, count = tree.info[..., HAS_WINDING], faces.shape[-2]
    if count == 0 or states.numel() == 0:
        return True
    if kept and all(known := states.flatten().tolist()):
        return FLIPPED not in known
    with torch.inference_mode():  # The tree may have been made in that mode.
        many_edges, doubts = boundary.find_boundary(backend, tree, count)
        if many_edges:
            moments.find_moments(backend, tree, count)
        mesh = [
            x.expand(*states.shape, -1, -1).reshape(states.numel(), -1, 3) for x in (verts, faces) if doubts
        ]
        flipped = any(boundary.has_flipped(mesh[0][item], mesh[1][item]) for item in doubts)
        states.fill_(FLIPPED if flipped else CONSISTENT)
    return not flipped


@inline
class _Crossed(Bundle):
    """Visits the faces over or under the point, and counts those that the ray crosses."""

    cutoff = NO_ID - 1

    @inline
    def visit_node(self, tree: View, node: Any, key: Any) -> Any:
        (low, high), (x, y, _z) = tree.boxes(node), self.total.point
        over = (low.x <= x) & (x <= high.x) & (low.y <= y) & (y <= high.y)
        ahead = (high.z >= self.total.lowest) & (low.z <= self.total.highest)
        return where(over & ahead, lane_numbers(tree.lanes), NO_ID)

    @inline
    def visit_leaf(self, tree: View, node: Any) -> None:
        solid_angle.count_crossings(leaf_corners(tree.leaf(node)), tree.used(node), self.total)


@inline
class _Near(_Crossed):
    """Visits the faces whose moments would be too far off, and adds all three edges of each."""

    @inline
    def visit_node(self, tree: View, node: Any, key: Any) -> Any:
        (low, high), (angles, errors) = tree.boxes(node), moments.expand(tree, node, self.total.point)
        return self.total.estimate(low.x <= high.x, angles * (self.total.up / (4 * pi)), errors * (0.25 / pi))

    @inline
    def _add_side(self, tree: View, node: Any, side: Any) -> None:
        self.total.add_edges(*solid_angle.edge(side, *leaf_corners(tree.leaf(node))), tree.used(node))

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        _Crossed.visit_leaf(self, tree, node)
        for side in range(3):
            self._add_side(tree, node, side)


@inline
class Winding(Bundle):
    """After `settle`: the `number` at `point`, whether that `touches` a face, and `inside()`.

    `count` and `turns` are in lanes, and sum to the number times `up`. `errors` bounds what has been summed
    roughly, at most `allowed` at a time, and `terms` counts the edges that have been summed one by one.
    """

    def __init__(self, tree: View, point: V3) -> None:
        self.point, self.edges = V3(*point), let(tree.note(BOUNDARY))
        low, high = tree.boxes(0)
        upper = let(2.0 * point.z > across(minimum, low.z) + across(maximum, high.z))  # The shorter way out.
        self.up = where(upper, 1.0, -1.0)
        self.lowest, self.highest = where(upper, point.z, -INF), where(upper, INF, point.z)
        self.count, self.turns, self.errors = (spread(zero, tree.lanes) for zero in (0, 0.0, 0.0))
        self.touches, self.terms, self.allowed, self.number = let(0), let(0), let(0.0), let(0.0)

    @inline
    def threshold(self) -> Any:
        """A number that is one half to rounding, as it is next to a flat sheet, is not above it."""
        return 0.5 + (root(ti.cast(self.terms, float)) + 4.0) * (4 * real().eps)

    @inline
    def inside(self) -> Any:
        return let((self.touches == 0) & (abs(self.number) > self.threshold()))

    @ti.func
    def settle(self, tree: Static, stack: Static, tolerance: Value):
        """Refine the number to within `tolerance`, or for SIGN_ONLY until `inside()` is certain."""
        self.allowed = where(self.edges == USE_MOMENTS, NODE_ERROR, BLOCK_ERROR)
        self.allowed = where(tolerance >= 0.0, minimum(tolerance * 0.25, self.allowed), self.allowed)
        if self.edges != USE_MOMENTS:
            walk(tree, _Crossed(total=self), stack)
        self.number = across(add, self.count) * self.up
        while self.edges != 0 and (self.touches == 0 or tolerance >= 0.0):
            self.turns, self.errors, self.terms = spread(0.0, tree.lanes), spread(0.0, tree.lanes), 0
            if self.edges == USE_MOMENTS:
                self.count = spread(0, tree.lanes)
                walk(tree, _Near(total=self), stack)
            else:
                self._add_boundary(tree)
            self.number = (across(add, self.count) + across(add, self.turns)) * self.up
            error = across(add, self.errors)
            room = where(tolerance >= 0.0, tolerance, abs(abs(self.number) - self.threshold()))
            if error <= maximum(room, real().eps) or self.allowed <= 0.0:
                break
            # The whole error falls about as the root of what each part is allowed.
            self.allowed *= clamp(0.5 * (room / error) * (room / error), 2.0**-12, 0.25)
            self.allowed = where(self.allowed > real().eps ** 2, self.allowed, 0.0)

    @inline
    def estimate(self, used: Any, turns: Any, errors: Any) -> Any:
        """Add the lanes whose error is allowed, and give the keys of the others."""
        errors = let(errors)
        far = let(used & (errors < self.allowed))
        put(self.turns, self.turns + where(far, turns, 0.0))
        put(self.errors, self.errors + where(far, errors, 0.0))
        return where(far, NO_ID, where(used, lane_numbers(errors.n), NO_ID))

    @inline
    def add_edges(self, a: V3, b: V3, used: Any) -> None:
        turns = let(solid_angle.strip_turns(a, b, self))
        put(self.turns, self.turns - where(used, turns, 0.0))
        put(self.terms, self.terms + turns.n)

    @inline
    def _estimate_blocks(self, blocks: boundary.Summary, used: Any) -> Any:
        """The strips' term is the line integral of a field whose derivative, at s from the ray, is under
        2.1 / (4 pi s^2). Take the field at the centre."""
        offset = blocks.centre - self.point
        drop, length, away2 = solid_angle.height_under_ray(offset, self.up)
        turns = (offset.y * blocks.chord.x - offset.x * blocks.chord.y) / (length * drop * (4 * pi))
        gap = let(root(away2) * (1 - 8 * real().eps) - blocks.radius)
        errors = where(gap > real().tiny ** 0.125, blocks.moment / (gap * gap) * (2.11 / (4 * pi)), INF)
        return self.estimate(used, turns, errors)

    @ti.func
    def _add_boundary(self, tree: Static):
        blocks = (self.edges + tree.lanes - 1) >> tree.shift
        for group in range((blocks + tree.lanes - 1) >> tree.shift):
            first = group << tree.shift
            near = self._estimate_blocks(
                boundary.summary(tree, group), lane_numbers(tree.lanes) < blocks - first
            )
            place = across(minimum, near)
            while place != NO_ID:
                self.add_edges(*boundary.edges(tree, first + place), True)
                near = where(near == place, NO_ID, near)
                place = across(minimum, near)
