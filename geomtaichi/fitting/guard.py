"""Keeps a mesh from crossing itself, by taking back the moves that would make it."""

from collections.abc import Callable

import torch
from torch import Tensor

from geomtaichi.fitting import tuning
from geomtaichi.fitting.levels import Level
from geomtaichi.ops import point_face_distance, self_intersections
from geomtaichi.solve.regularizers import Laplacian
from geomtaichi.solve.targets.surface import Surface


class Guard:
    """Positions are tested as `leave` gives them to the user, so that rounding cannot undo the answer.

    Unless it is `strict`, faces that cross at rest are not watched, nor are those near them, which the
    crossing may move to. `radius` is the mesh's size.
    """

    def __init__(
        self,
        level: Level,
        leave: Callable[[Tensor], Tensor] = torch.clone,
        radius: float = 1,
        strict: bool = False,
    ) -> None:
        self.faces = level.faces
        self.leave = leave
        self.laplacian = Laplacian(level.rings, level.rest.dtype)
        if not strict and len(pairs := self_intersections(leave(level.rest), level.faces)):
            apart = (
                point_face_distance(level.rest, level.rest, level.faces[pairs.unique()])
                > tuning.NEAR_CROSSING * radius
            )
            self.faces = level.faces[apart[level.faces].all(1)]
        self.mesh = Surface(level.rest, self.faces)
        self.safe = level.rest
        self.waited = 0
        self.patience = 1
        # Held vertices are damped, so that the others allow for them.
        self.drag = torch.zeros_like(level.rest)

    def pairs(self, verts: Tensor) -> Tensor:
        """The corners (N, 2, 3) of the faces that cross."""
        self.mesh = self.mesh.moved_to(self.leave(verts))
        return self.faces[self.mesh.crossings()]

    def crossing(self, verts: Tensor) -> Tensor | None:
        """(V, 1): one at the corners of faces that cross and zero elsewhere, or None if there are none."""
        corners = self.pairs(verts).flatten()
        return torch.zeros_like(verts[:, :1]).index_fill_(0, corners, 1) if len(corners) else None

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
                held = held.maximum((tuning.HOLD_SPREAD * self.around(held)).clamp(max=1))
            verts = torch.where(held >= 1, self.safe, wanted.lerp(self.safe, held))
        self.patience = min(self.patience + 1, tuning.PATIENCE) if verts is wanted else 1
        self.safe = verts
        self.drag = (self.drag + held) / 2
        self.waited = 0
        return verts, move * (1 - held)

    def iron(self, verts: Tensor) -> Tensor | None:
        """A mesh near `verts` that does not cross, from which the guard goes on, if there is one.

        Most crossings are small folds, which smoothing a growing region round them irons out.
        """
        region = torch.zeros_like(verts)
        self.mesh = Surface(verts, self.faces)  # The last tree may suit another shape.
        for count in range(tuning.IRONINGS + 1):
            if (hit := self.crossing(verts)) is None:
                self.safe = verts
                return verts
            region = region.maximum(hit)
            for _ in range(1 + count // 2):
                region = (self.around(region) > tuning.TOUCHED).to(verts.dtype)
            if count == tuning.IRONINGS or region.mean() > tuning.MOST_SMOOTHED:
                break
            for _ in range(3 * 2**count):
                verts = verts.lerp(self.around(verts), tuning.IRONING_RATE * region)
        return None

    def around(self, values: Tensor) -> Tensor:
        """The mean (V, 3) over each vertex's neighbours."""
        return values - self.laplacian(values[None], linearize=False).errors[0]
