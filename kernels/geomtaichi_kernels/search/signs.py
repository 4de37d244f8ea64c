"""Probes that need the winding number: alone, and with the nearest face."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    NAN,
    NO_ID,
    V3,
    Bundle,
    choose,
    finite,
    inline,
    largest,
    let,
    maximum,
    minimum,
    put,
    read3,
    real,
    residue,
    root,
    spread,
    where,
)
from geomtaichi_kernels.dsl.tasks import optional
from geomtaichi_kernels.geometry import hits as hit_rows
from geomtaichi_kernels.geometry import triangle
from geomtaichi_kernels.runtime.annotations import Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search import winding
from geomtaichi_kernels.search.faces import NearestFace
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.search.winding import SIGN_ONLY, Winding
from geomtaichi_kernels.tree import reuse
from geomtaichi_kernels.tree.layout import (
    BOUNDARY,
    COUNT,
    USE_MOMENTS,
    Kept,
    Tree,
    plane_rounding,
    query_scale,
)


class WithWinding(Probe):
    triangles = True

    @classmethod
    def tree_for(cls, backend: Backend, inputs: Inputs, kept: Kept | None) -> Tree:
        tree = super().tree_for(backend, inputs, kept)
        with nullcontext() if kept is None else reuse.lock:
            consistent = winding.prepare(backend, tree, inputs.targets, inputs.target_faces, kept is not None)
        if not consistent and inputs.limits is None:  # A winding number is defined for any faces.
            raise ValueError(
                "this mesh has no inside, as some neighbouring faces are wound against each other or "
                "doubled. Use faces = geomtaichi.orient_faces(verts, faces), which mends all but a one-sided "
                "surface"
            )
        return tree

    @classmethod
    def slowest(cls, tree: Tree, primitives: int) -> int:
        """Each edge of the boundary, or in a soup each face, has a solid angle to add."""
        edges = tree.info.numpy()[..., BOUNDARY]
        return primitives + 12 * int(primitives if (edges == USE_MOMENTS).any() else edges.max(initial=0))


class Inside(WithWinding):
    """Each hit is 1 inside and 0 outside. With a tolerance in `limits`, `numbers` are the winding numbers.

    `Winding` walks the tree itself, as often as it must, so this probe has no walk of its own.
    """

    reads, output = ("queries", "limits"), "numbers"

    @classmethod
    def allocate(cls, inputs: Inputs, batch: tuple[int, ...], k: int) -> list[Tensor]:
        like, rows = inputs.queries, inputs.queries.shape[-2]
        numbers = empty(like, *batch, 0 if inputs.limits is None else rows, dtype=torch.float64)
        return [empty(like, *batch, rows, 1, dtype=torch.int32), numbers]

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, query = task.queue.take(turn)
        self.point = query * query_scale(task.power, largest(query))
        self.start(task, row, finite(residue(query)), 0.0)
        self.active = let(False)

    @inline
    def visit_node(self, tree: Any, node: Any, key: Any) -> Any:
        return spread(NO_ID, tree.lanes)

    @inline
    def visit_leaf(self, tree: Any, node: Any) -> None:
        pass

    @ti.func
    def write(self):
        task = self.task
        inside, number = 0, where(self.why == hit_rows.BROKEN, NAN, 0.0)
        if self.why != hit_rows.BROKEN and task.tree.note(COUNT) > 0:
            found = Winding(task.tree, self.point)
            found.settle(
                task.tree, task.stack, optional(task.limits.array, task.limits.slot, 0, 0, SIGN_ONLY)
            )
            inside, number = where(found.inside(), 1, 0), found.number
        task.hits[task.item, self.row, 0] = inside
        if task.numbers.shape[0] > 0:
            put(self.own(task.numbers), ti.f64(number))


class SignedNearestFace(WithWinding, NearestFace):
    """Also flags the points that are inside, as `Inside` finds them.

    Within rounding of a face, the offset from it says nothing of where the outside is. The gradient is
    then the normal or its opposite, and a second point, just in front of the face, decides which.
    """

    @inline
    def _in_front(self, hit: list[Any], front: V3) -> Any:
        """Set `front`, and say whether it is needed."""
        mesh = self.task.targets
        a, b, c = corners = [read3(mesh.verts, mesh.verts_slot, i) * self.scale for i in hit[:3]]
        axes, size = triangle.frame(b - a, c - a), maximum(largest(b - a), largest(c - a))
        rounding = plane_rounding(corners, axes.normal) + size * real().eps ** 2
        front.set(self.point + axes.normal * (rounding * where(hit[3] & hit_rows.REVERSED != 0, -2.0, 2.0)))
        return (root(self.best.distance) <= minimum(rounding, size * (4 * real().eps))) & (
            axes.per_height > 0.0
        )

    @ti.func
    def _flag(self, hit: Static):
        task = self.task
        flags, front, points = hit[3], V3(*self.point), 1
        # No face is larger than this, even in a refitted tree.
        if self.best.distance <= ti.static((4 * real().eps * 2.0 ** (real().home + 4)) ** 2):
            points = where(self._in_front(hit, front), 2, 1)
        for turn in range(points):
            found = Winding(task.tree, choose(turn == 0, self.point, front))
            found.settle(task.tree, task.stack, SIGN_ONLY)
            if turn == 0:
                flags |= where(found.inside(), hit_rows.NEGATIVE, 0)
            else:
                flags |= where(found.inside(), hit_rows.AGAINST_NORMAL, hit_rows.ALONG_NORMAL)
        task.hits[task.item, self.row, 3] = flags

    @inline
    def record(self) -> None:
        NearestFace.record(self)
        self._flag(hit_rows.read(self.task.hits, self.task.item, self.row))
