"""Keeps a remeshing true to the old surface. A step that loses part of it, or makes faces cross, is taken
again with the vertices there held. With all of them held it changes no shape, so that always ends."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from geomtaichi.core.gathers import spans
from geomtaichi.core.vectors import area_vectors, divide
from geomtaichi.index import MeshIndex
from geomtaichi.ops import knn, self_intersections
from geomtaichi.surfaces.editing import Original
from geomtaichi.surfaces.isotropic import Remeshing, Step, mean_sizes

# In wanted lengths: how far apart the witnesses lie, and how far from the new surface one may be.
_SPACING, _REACH = 0.7, 0.5


def _witnesses(points: Tensor, faces: Tensor) -> Tensor:
    """`points` (V, 4), and more in rows along the longest side of each of `faces`."""
    corners = points[faces]
    bases, first = (corners - corners.roll(-1, 1))[..., :3].norm(dim=2).max(1)
    corners = points[faces.gather(1, (first[:, None] + torch.arange(3, device=faces.device)) % 3)]
    steps = _SPACING * mean_sizes(corners[..., 3])
    heights = divide(2 * area_vectors(corners[..., :3]).norm(dim=1), bases)
    along, up = (bases / steps).ceil().long() + 1, (heights / steps).long() + 1
    face, place = spans(torch.zeros_like(along), along * up)
    a, b, c = corners[face].unbind(1)
    along, up = along[face], up[face]
    on_base = a.lerp(b, ((place % along).to(a) / (along - 1))[:, None])
    return torch.cat([points, on_base.lerp(c, ((place // along).to(a) / up)[:, None])])


class Watch:
    def __init__(self, old: Original, mesh: Remeshing) -> None:
        self.old = old
        witnesses = _witnesses(mesh.points, mesh.mesh[1][mesh.stretches().amax(1) > _SPACING**2])
        self.witnesses = witnesses[:, :3].contiguous()
        self.reach = _REACH * witnesses[:, 3]

    @cached_property
    def uncrossed(self) -> bool:
        """Whether the last mesh that was accepted has no crossings."""
        return not len(self_intersections(self.old.verts, self.old.faces))

    def _faults(self, mesh: Remeshing) -> tuple[Tensor, Tensor]:
        """The places (N, 3) where the surface is lost, the worst near each face; and those of crossings."""
        points, faces = mesh.mesh
        found = MeshIndex(points, faces, frozen=True)._find(self.witnesses)
        excess = found.distance() / self.reach
        far = (excess > 1).nonzero()[:, 0]
        worst = excess.new_zeros(len(faces)).scatter_reduce_(0, found.face[far], excess[far], "amax")
        crossing = self_intersections(self.old.under(points)[0], faces).unique()
        return self.witnesses[far[excess[far] == worst[found.face[far]]]], points[faces[crossing]].mean(1)

    def run(self, mesh: Remeshing, steps: Sequence[Step]) -> Remeshing:
        """Most remeshings need no care, so they are first tried with only their result checked."""
        trial = mesh.holding(torch.zeros_like(mesh.ranks))
        for step in steps:
            step(trial)
        lost, crossing = self._faults(trial)
        if not len(lost) and not (len(crossing) and self.uncrossed):
            return trial
        for step in steps:
            mesh = self._carefully(mesh, step)
        return mesh

    def _carefully(self, mesh: Remeshing, step: Step) -> Remeshing:
        points, held, count = mesh.mesh[0], torch.zeros_like(mesh.ranks), 1
        while True:
            step(trial := mesh.holding(held))
            lost, crossing = self._faults(trial)
            places = torch.cat([lost, crossing]) if self.uncrossed else lost
            loose = (held == 0).nonzero()[:, 0]
            if not len(places) or not len(loose):
                self.uncrossed = not len(crossing)
                return trial
            held.index_fill_(0, loose[knn(places, points[loose], min(count, len(loose))).index.flatten()], 1)
            count *= 2
