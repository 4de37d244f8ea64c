"""Keeps a mesh from crossing itself, by taking back the moves that would make it."""

import torch
from torch import Tensor

from geomtaichi.fitting.levels import Level
from geomtaichi.index import MeshIndex
from geomtaichi.ops import self_intersections
from geomtaichi.solve.regularizers import Laplacian
from geomtaichi.solve.targets.frame import Frame

_SMOOTHINGS = 6
_PATIENCE = 4  # The most steps between two tests.
_MOST_SMOOTHED = 0.5  # Smoothing a larger share of the vertices would shrink the whole mesh.


class Guard:
    """Positions are tested after they leave `frame`, so that rounding cannot undo the answer.

    Unless the level is the `whole` mesh, the faces that coarsening made cross are not watched.
    """

    def __init__(self, level: Level, frame: Frame, whole: bool = True) -> None:
        self.faces, self.frame, self.laplacian = level.faces, frame, Laplacian(level.rings, level.rest.dtype)
        if not whole:
            pairs = self_intersections(frame.leave(level.rest), level.faces)
            self.faces = level.faces[pairs.flatten().bincount(minlength=len(level.faces)) == 0]
        self.index: MeshIndex | None = None
        self.safe, self.waited, self.patience = level.rest, 0, 1
        # Held vertices are damped, so that the others allow for them.
        self.drag = torch.zeros_like(level.rest)

    def crossing(self, verts: Tensor) -> Tensor | None:
        """(V, 1): one at the corners of faces that cross and zero elsewhere, or None if there are none."""
        placed, faces = self.frame.leave(verts), self.faces
        self.index = MeshIndex(placed, faces, frozen=True) if self.index is None else self.index.refit(placed)
        pairs = self.index.self_intersections()
        return (
            torch.zeros_like(verts[:, :1]).index_fill_(0, faces[pairs].flatten(), 1) if len(pairs) else None
        )

    def check(self, verts: Tensor, move: Tensor, now: bool) -> tuple[Tensor, Tensor]:
        """As much of `verts` and of the last `move` as does not cross. It tests less often while all is well.

        Two faces whose corners all stay put cannot cross. So each round stops another vertex, and it ends.
        """
        self.waited += 1
        if self.waited < self.patience and not now:
            return verts, move
        wanted, held = verts, torch.zeros_like(verts)
        while (hit := self.crossing(verts)) is not None:
            held = held.maximum(hit)
            for _ in range(2):  # Neighbours are held too, or the stopped vertices would become spikes.
                held = held.maximum((1.5 * self._around(held)).clamp(max=1))
            verts = torch.where(held >= 1, self.safe, wanted.lerp(self.safe, held))
        self.patience = min(self.patience + 1, _PATIENCE) if verts is wanted else 1
        self.safe, self.drag, self.waited = verts, (self.drag + held) / 2, 0
        return verts, move * (1 - held)

    def untangle(self, verts: Tensor) -> Tensor | None:
        """A mesh near `verts` that does not cross, from which the guard goes on, if there is one.

        Most crossings are small folds, which smoothing a growing region round them irons out.
        """
        region, self.index = torch.zeros_like(verts), None  # The last tree may suit another shape.
        for count in range(_SMOOTHINGS + 1):
            if (hit := self.crossing(verts)) is None:
                self.safe = verts
                return verts
            region = region.maximum(hit)
            for _ in range(1 + count // 2):
                region = (self._around(region) > 0.01).to(verts.dtype)
            if count == _SMOOTHINGS or region.mean() > _MOST_SMOOTHED:
                break
            for _ in range(3 * 2**count):
                verts = verts.lerp(self._around(verts), 0.8 * region)
        return None

    def _around(self, values: Tensor) -> Tensor:
        """The mean (V, 3) over each vertex's neighbours."""
        return values - self.laplacian(values[None], linearize=False).errors[0]
