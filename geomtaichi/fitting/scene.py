"""A mesh and an obstacle as one array of vertices."""

from collections.abc import Callable

import torch
from torch import Tensor

from geomtaichi.autograd.functions.gaps import find_facing_face, find_near_face
from geomtaichi.contact.solids import is_solid
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.levels import Level
from geomtaichi.ops import contains, intersections


class Scene(Guard):
    """The mesh has the first `own` vertices of `level` and its first `cut` faces, and the obstacle the rest.

    It also guards against crossings between the two, and remembers each pair of faces that it has seen cross.
    """

    def __init__(
        self, level: Level, own: int, cut: int, leave: Callable[[Tensor], Tensor], margin: float
    ) -> None:
        self.margin = margin  # in the user's units
        self.level = level
        self.own = own
        self.parts = level.faces[:cut], level.faces[cut:]
        self.alone = cut == len(level.faces)
        self.solids = [not self.alone and bool(is_solid(level.rest, faces)) for faces in self.parts]
        self.seen: list[Tensor] = []
        super().__init__(level._replace(faces=self.parts[0]), leave, strict=self.alone)

    def pairs(self, verts: Tensor) -> Tensor:
        points, (ours, theirs) = self.leave(verts), self.parts
        first, second = intersections(points, ours, points, theirs).unbind(1)
        self.seen.append(torch.cat([super().pairs(verts), torch.stack([ours[first], theirs[second]], 1)]))
        return self.seen[-1]

    def near(self, verts: Tensor, reach: float) -> Tensor:
        """The corners (N, 2, 3) of each face with the nearest within `reach` that the margin applies to."""
        ours, theirs = self.parts
        find = find_facing_face if self.alone else find_near_face
        limits, found = verts.new_full((1, 1), reach), []
        for a, b in [(ours, ours)] if self.alone else [(ours, theirs), (theirs, ours)]:
            _, partner = find(verts, verts, query_faces=a, target_faces=b, limits=limits)
            found.append(torch.stack([a, b[partner]], 1)[partner >= 0])
        return torch.cat(found)

    def faults(self, verts: Tensor) -> Tensor:
        """The vertices (N,) of faces that cross, and those that lie in the other mesh."""
        found = [self.pairs(verts).flatten()]
        for ours, theirs, solid in zip(self.parts[::-1], self.parts, self.solids):
            if solid:
                rows = ours.unique()
                found.append(rows[contains(verts[rows], verts, theirs)])
        return torch.cat(found).unique()

    def is_free(self, verts: Tensor) -> bool:
        """Whether the obstacle is in its place, and there are no faults, and the margin is kept."""
        if not torch.equal(verts[self.own :], self.level.rest[self.own :]) or len(self.faults(verts)):
            return False
        return not self.margin or not len(self.near(self.leave(verts), self.margin))
