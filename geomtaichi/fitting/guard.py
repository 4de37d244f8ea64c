"""Keeps a mesh from crossing itself, by taking back the moves that would make it."""

import torch
from torch import Tensor

from geomtaichi.fitting.levels import Level
from geomtaichi.ops import self_intersections
from geomtaichi.solve.regularizers import Laplacian
from geomtaichi.solve.targets.frame import Frame
from geomtaichi.solve.targets.surface import Surface

_SMOOTHINGS = 6
_PATIENCE = 4  # The most steps between two tests.
_MOST_SMOOTHED = 0.5  # Smoothing a larger share of the vertices would shrink the whole mesh.
_HOLD_SPREAD = 1.5  # A neighbour is held by this times the mean hold round it.
_TOUCHED, _SMOOTHING_RATE = 0.01, 0.8  # The least mean that grows a region, and a smoothing's step.


class Guard:
    """Positions are tested after they leave `frame`, so that rounding cannot undo the answer.

    Unless the level is the `whole` mesh, the faces that coarsening made cross are not watched.
    """

    def __init__(self, level: Level, frame: Frame, whole: bool = True) -> None:
        self.faces = level.faces
        self.frame = frame
        self.laplacian = Laplacian(level.rings, level.rest.dtype)
        if not whole:
            pairs = self_intersections(frame.leave(level.rest), level.faces)
            self.faces = level.faces[pairs.flatten().bincount(minlength=len(level.faces)) == 0]
        self.mesh = Surface(level.rest, self.faces)
        self.safe = level.rest
        self.waited = 0
        self.patience = 1
        # Held vertices are damped, so that the others allow for them.
        self.drag = torch.zeros_like(level.rest)

    def crossing(self, verts: Tensor) -> Tensor | None:
        """(V, 1): one at the corners of faces that cross and zero elsewhere, or None if there are none."""
        self.mesh = self.mesh.moved_to(self.frame.leave(verts))
        pairs = self.mesh.crossings()
        return (
            torch.zeros_like(verts[:, :1]).index_fill_(0, self.faces[pairs].flatten(), 1)
            if len(pairs)
            else None
        )

    def check(self, verts: Tensor, move: Tensor, now: bool) -> tuple[Tensor, Tensor]:
        """As much of `verts` and of the last `move` as does not cross. It tests less often while all is well.

        Two faces whose corners all stay put cannot cross. So each round stops another vertex, and it ends.
        """
        self.waited += 1
        if self.waited < self.patience and not now:
            return verts, move
        wanted = verts
        held = torch.zeros_like(verts)
        while (hit := self.crossing(verts)) is not None:
            held = held.maximum(hit)
            for _ in range(2):  # Neighbours are held too, or the stopped vertices would become spikes.
                held = held.maximum((_HOLD_SPREAD * self._around(held)).clamp(max=1))
            verts = torch.where(held >= 1, self.safe, wanted.lerp(self.safe, held))
        self.patience = min(self.patience + 1, _PATIENCE) if verts is wanted else 1
        self.safe = verts
        self.drag = (self.drag + held) / 2
        self.waited = 0
        return verts, move * (1 - held)

    def untangle(self, verts: Tensor) -> Tensor | None:
        """A mesh near `verts` that does not cross, from which the guard goes on, if there is one.

        Most crossings are small folds, which smoothing a growing region round them irons out.
        """
        region = torch.zeros_like(verts)
        self.mesh = Surface(verts, self.faces)  # The last tree may suit another shape.
        for count in range(_SMOOTHINGS + 1):
            if (hit := self.crossing(verts)) is None:
                self.safe = verts
                return verts
            region = region.maximum(hit)
            for _ in range(1 + count // 2):
                region = (self._around(region) > _TOUCHED).to(verts.dtype)
            if count == _SMOOTHINGS or region.mean() > _MOST_SMOOTHED:
                break
            for _ in range(3 * 2**count):
                verts = verts.lerp(self._around(verts), _SMOOTHING_RATE * region)
        return None

    def _around(self, values: Tensor) -> Tensor:
        """The mean (V, 3) over each vertex's neighbours."""
        return values - self.laplacian(values[None], linearize=False).errors[0]
