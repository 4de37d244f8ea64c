"""Probes that list the pairs of faces that meet, between two meshes or within one."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    NO_ID,
    V3,
    Bundle,
    across,
    at,
    finite,
    inline,
    lane_numbers,
    let,
    maximum,
    minimum,
    power_of_two,
    put,
    real_as_id,
    residue,
    where,
)
from geomtaichi_kernels.geometry.crossing import Fence, boxes_meet, meet
from geomtaichi_kernels.geometry.hits import BROKEN
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search.faces import load_face
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.tree.fill import corners_of
from geomtaichi_kernels.tree.layout import COUNT, ID_SHIFT, Kept, View

# The probe's `pairs` start with how many pairs were found, and how many are too many. Then come the pairs.
FOUND, MOST, HEADER = range(3)


@inline
def leaf_corners(leaf: list[Any]) -> list[V3]:
    return [V3(*leaf[i : i + 3]) for i in (0, 3, 6)]


@inline
def positions(tree: View, node: Any) -> Any:
    """The places in the tree's order of a leaf's faces. Those from the tree's COUNT on are repeats."""
    return let(lane_numbers(tree.lanes) + ((node - tree.first_leaf) << tree.shift))


@inline
def load_query(task: Bundle, face: Any) -> tuple[list[V3], Any, Any]:
    """The corners of a face of the queries, whether it is no padding, and whether it is finite."""
    corners = [V3(0.0, 0.0, 0.0) for _ in range(3)]
    present = let(load_face(task.queries, face, corners))
    return corners, present, let(finite(sum(map(residue, corners))))


@ti.func
def face_in_order(tree: Static, position: Int):
    """The face at this place in the tree's order, or face 0 beyond the last."""
    face = 0
    if position < tree.note(COUNT):
        ids = real_as_id(tree.leaf(tree.first_leaf + (position >> tree.shift))[-1])
        face = ids[position & (tree.lanes - 1)] >> ID_SHIFT
    return face


class Crossings(Probe):
    """A row is a face of the queries. Its one hit says whether it is BROKEN."""

    triangles, point_queries, one_mesh = True, False, False
    reads, output = ("queries", "query_faces", "targets", "target_faces"), "pairs"

    def __init__(self, task: Bundle, turn: Any) -> None:
        self.task, self.row, self.cutoff = task, let(task.queue.begin + turn), NO_ID - 1
        self.face = let(face_in_order(task.tree, self.row)) if self.one_mesh else self.row
        self.corners, present, self.valid = load_query(task, self.face)
        if self.one_mesh:
            present = let(self.row < task.tree.note(COUNT))
        self.active = let(present & self.valid & (at(task.pairs, FOUND) <= at(task.pairs, MOST)))
        # Scaling may overflow, but it keeps the order of coordinates, which is all that boxes need.
        self.fence = Fence([corner * power_of_two(task.power) for corner in self.corners])

    @ti.func
    def visit_node(self, tree: Static, node: Int, key: Int):
        wanted = boxes_meet(self.fence.low, self.fence.high, *tree.boxes(node))
        if ti.static(self.one_mesh):  # Each pair is found from its earlier face.
            own = tree.first_leaf + (self.row >> tree.shift)
            while tree.parent(own) > node:
                own = tree.parent(own)
            wanted = wanted & (tree.child(node, lane_numbers(tree.lanes)) >= own)
        return where(wanted, lane_numbers(tree.lanes), NO_ID)

    @inline
    def _suspects(self, tree: View, node: Any) -> Any:
        """For each lane, the face if it needs the exact test, else NO_ID."""
        leaf, places = tree.leaf(node), positions(tree, node)
        faces = where(places < tree.note(COUNT), real_as_id(leaf[-1]) >> ID_SHIFT, NO_ID)
        if self.one_mesh:
            faces = where(places > self.row, faces, NO_ID)
        return where(self.fence.separates(leaf_corners(leaf), self.one_mesh), NO_ID, faces)

    @ti.func
    def visit_leaf(self, tree: Static, node: Int):
        faces = self._suspects(tree, node)
        other = across(minimum, faces)
        while other != NO_ID:
            if meet(self.corners, corners_of(self.task.targets, True, other), self.one_mesh):
                self._append(other)
            faces = where(faces == other, NO_ID, faces)
            other = across(minimum, faces)

    @ti.func
    def _append(self, other: Int):
        task, first, second = self.task, self.face, other
        if ti.static(self.one_mesh):
            first, second = minimum(self.face, other), maximum(self.face, other)
        place = ti.atomic_add(task.pairs[FOUND], 1) + HEADER
        if place < task.pairs.shape[0]:
            row = ti.i64(task.item * task.hits.shape[1] + first)
            task.pairs[ti.i32(place)] = row * task.targets.faces.shape[1] + second

    @inline
    def write(self) -> None:
        put(at(self.task.hits, self.task.item, self.row, 0), where(self.valid, 0, BROKEN))


class SelfCrossings(Crossings):
    """A row is a place in the tree's order, so that the rows of a task lie together."""

    one_mesh = True


def list_pairs(
    probe: type[Crossings],
    backend: Backend,
    batch: tuple[int, ...],
    inputs: Inputs,
    kept: Kept | None,
    most: int,
) -> Tensor:
    """The sorted pairs (*batch, N, 2), padded with -1. If they overflow the buffer, it searches again."""
    like, rows, columns = inputs.queries, inputs.query_faces.shape[-2], inputs.target_faces.shape[-2]
    hits, items = empty(like, *batch, rows, 1, dtype=torch.int32), prod(batch)
    room = min(2 * items * (rows + columns), most)
    while True:
        buffer = empty(like, HEADER + room, dtype=torch.int64)
        buffer[FOUND].fill_(0)
        buffer[MOST].fill_(most)
        probe.run(backend, inputs, kept, 1, hits, buffer)
        found = int(buffer[FOUND])
        if found > most:
            raise ValueError(
                f"more than max_pairs={most:,} pairs of faces meet; raise it, split the batch, "
                "or remove doubled faces"
            )
        if found <= room:
            break
        room = found
    if not found:
        return empty(like, *batch, 0, 2, dtype=torch.int64)
    keys = buffer[HEADER : HEADER + found].sort().values
    item = keys // (rows * columns)
    pairs = torch.stack([keys // columns % rows, keys % columns], -1)
    bounds = torch.searchsorted(item, torch.arange(items + 1, device=item.device))
    counts = bounds.diff() * (hits.view(items, rows).amin(1) != BROKEN)
    places = torch.arange(int(counts.max()), device=item.device)
    result = empty(like, items, len(places), 2, dtype=torch.int64)
    torch.index_select(
        pairs, 0, (bounds[:-1, None] + places).clamp_(max=found - 1).flatten(), out=result.view(-1, 2)
    )
    return result.masked_fill_((places >= counts[:, None])[..., None], -1).view(*batch, len(places), 2)
