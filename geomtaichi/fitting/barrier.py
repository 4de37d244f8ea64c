"""Keeps a mesh from crossing itself, by taking back the moves that would make it."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from geomtaichi.blocks.regularizers import Laplacian
from geomtaichi.fitting.frame import Frame
from geomtaichi.fitting.levels import Level
from geomtaichi.index import MeshIndex
from geomtaichi.ops import self_intersections

_SMOOTHINGS = 6
_MOST_SMOOTHED = 0.5  # Smoothing a larger share of the vertices would shrink the whole mesh.


class Barrier:
    """For a `level` whose faces do not cross at rest.

    Positions are tested after they leave `frame`, so that rounding cannot undo the answer.
    """

    def __init__(self, level: Level, frame: Frame) -> None:
        self.level, self.frame, self.laplacian = level, frame, Laplacian(level.rings, level.rest.dtype)
        self.index: MeshIndex | None = None

    def on(self, level: Level) -> "Barrier":
        """One for a coarser level, less the faces that coarsening made cross."""
        pairs = self_intersections(self.frame.leave(level.rest), level.faces)
        kept = torch.ones_like(level.faces[:, 0], dtype=torch.bool).index_fill(0, pairs.flatten(), False)
        return Barrier(level._replace(faces=level.faces[kept]), self.frame)

    def crossing(self, verts: Tensor) -> Tensor | None:
        """(V, 1): one at the corners of faces that cross and zero elsewhere, or None if there are none."""
        placed, faces = self.frame.leave(verts), self.level.faces
        self.index = MeshIndex(placed, faces, frozen=True) if self.index is None else self.index.refit(placed)
        pairs = self.index.self_intersections()
        return (
            torch.zeros_like(verts[:, :1]).index_fill_(0, faces[pairs].flatten(), 1) if len(pairs) else None
        )

    def advance(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """As much of the move from the clear `before` as stays clear, and the share (V, 3) taken back.

        Two faces whose corners all stay put cannot cross. So each round stops another vertex, and it ends.
        """
        verts, held = after, torch.zeros_like(after)
        while (hit := self.crossing(verts)) is not None:
            held = held.maximum(hit)
            for _ in range(2):  # Neighbours are held too, or the stopped vertices would become spikes.
                held = held.maximum((1.5 * self._around(held)).clamp(max=1))
            verts = torch.where(held >= 1, before, after.lerp(before, held))
        return verts, held

    def untangle(self, verts: Tensor, earlier: Iterable[Tensor] = ()) -> Tensor:
        """A clear mesh near `verts`; failing that, near one of the `earlier` ones or else the rest shape."""
        for candidate in chain([verts], earlier):
            if (clear := self._smoothed(candidate)) is not None:
                return clear
        return self.level.rest

    def _smoothed(self, verts: Tensor) -> Tensor | None:
        """Most crossings are small folds, which smoothing a growing region round them irons out."""
        region, self.index = torch.zeros_like(verts), None  # The last tree may suit another shape.
        for count in range(_SMOOTHINGS):
            if (hit := self.crossing(verts)) is None:
                return verts
            region = region.maximum(hit)
            for _ in range(1 + count // 2):
                region = (self._around(region) > 0.01).to(verts.dtype)
            if region.mean() > _MOST_SMOOTHED:
                return None
            for _ in range(3 * 2**count):
                verts = verts.lerp(self._around(verts), 0.8 * region)
        return verts if self.crossing(verts) is None else None

    def _around(self, values: Tensor) -> Tensor:
        """The mean (V, 3) over each vertex's neighbours."""
        return values - self.laplacian(values[None], linearize=False).errors[0]
