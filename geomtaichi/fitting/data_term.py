"""The distance terms of a non-rigid fit."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.growth import Front
from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.surface import CloudSurface, Surface
from geomtaichi.index import MeshIndex
from geomtaichi.robust import robust_weight
from geomtaichi.vectors import divide

# A pair's point-to-point weight, against 1 for point-to-plane.
_VERTEX_TANGENTIAL, _SAMPLE_TANGENTIAL = 0.03, 0.1
# Where outliers begin, in mean distances. A vertex far from the target usually lies over a hole or a
# concavity, and a large weight there folds the mesh. A sample far from the mesh is usually on a part that the
# mesh has yet to reach, and is hardly ever clutter if the target is a mesh.
_VERTEX_SCALE, _CLOUD_SCALE, _MESH_SCALE = 5, 30, 200
_WIDEST_SCALE = 0.5  # A scale that the caller gives is annealed down from this one.


class Goal(NamedTuple):
    """What a mesh is fitted to, in the target's unit frame."""

    target: Surface
    direction: str
    robust: str | None
    scale: float | None
    landmarks: Tensor  # (L,) vertices of the whole mesh
    moves: Tensor  # (L, 3), from their rest positions to where they belong
    landmark_weight: float


class Expansion(NamedTuple):
    gradient: Tensor  # (V, 3)
    hessian: Tensor  # (V, 6), a symmetric block for each vertex: xx, yy, zz, xy, yz, zx
    distance: Tensor  # (), the mean within pairs
    outlying: Tensor  # (V,), from 0 on the target to 1 unusually far from it


class DataTerm:
    """The pairs between one level of the mesh and the target, or if `growing`, a part of it that spreads."""

    def __init__(self, goal: Goal, level: Level, verts: Tensor, samples: float, growing: bool) -> None:
        self.goal, self.faces, self.count = goal, level.faces, len(verts)
        self.samples, self.normals = goal.target.sample(int(samples * max(self.count, 1000)))
        known = len(goal.target.points) if isinstance(goal.target, CloudSurface) else len(self.samples)
        self.share = min(self.count, 2 * known) / len(self.samples)
        self.multiple = _CLOUD_SCALE if isinstance(goal.target, CloudSurface) else _MESH_SCALE
        self.index = MeshIndex(verts, level.faces, frozen=True)
        self.pinned = level.owner[goal.landmarks]
        self.pins = level.rest[self.pinned] + goal.moves
        self.front = Front(self.samples) if growing else None
        self.sign: Tensor | None = None

    def expand(
        self, verts: Tensor, face_normals: Tensor, normals: Tensor, progress: float, tangential: float
    ) -> Expansion:
        """Pair the two surfaces, and expand their squared distances about `verts`.

        A sample's Hessian is lumped onto its face's corners. That bounds the true one from above and
        equals it for smooth moves, and leaves the regulariser as all that couples vertices, so the
        sparsity pattern never changes.
        """
        goal, sums, means = self.goal, verts.new_zeros(len(verts), 9), []
        outlying = torch.zeros_like(verts[:, 0])
        if goal.direction != "mesh_to_target":
            found = self.index.refit(verts).closest_point(self.samples)
            trust = self._trust(
                found.distance, self._usual_scale(found.distance, self.multiple, progress), progress
            )
            facing = self._facing(face_normals.index_select(0, found.face), self.normals)
            weights = self.share * trust * facing * (self.front.weights(progress) if self.front else 1)
            terms = _terms(found.point - self.samples, self.normals, weights, tangential * _SAMPLE_TANGENTIAL)
            shares = (found.barycentric[..., None] * terms[:, None]).flatten(0, 1)
            sums.scatter_add_(0, self.faces.index_select(0, found.face).view(-1, 1).expand_as(shares), shares)
            means.append(found.distance.mean())
        if goal.direction != "target_to_mesh":
            match = goal.target.match(verts)
            scale = self._usual_scale(match.distance, _VERTEX_SCALE, progress)
            weights = self._trust(match.distance, scale, progress) * self._facing(normals, match.normal)
            sums += _terms(match.offset, match.direction, weights, tangential * _VERTEX_TANGENTIAL)
            outlying = (1 - robust_weight("cauchy", match.distance / scale)).square()
            means.append(match.distance.mean())
        if len(self.pins):
            weights = torch.full_like(self.pins[:, 0], goal.landmark_weight * len(verts) / len(self.pins))
            offsets = verts[self.pinned] - self.pins
            sums.index_add_(0, self.pinned, _terms(offsets, torch.zeros_like(offsets), weights, 1))
        return Expansion(sums[:, :3], sums[:, 3:], torch.stack(means).mean(), outlying)

    def _usual_scale(self, distance: Tensor, multiple: float, progress: float) -> Tensor:
        # The floor is about a fiftieth of an edge. Without it, the corners of a box would be outliers.
        floor = 0.07 / self.count**0.5
        return multiple * 6 ** (1 - progress) * distance.mean().clamp(min=floor)

    def _trust(self, distance: Tensor, usual_scale: Tensor, progress: float) -> Tensor:
        robust, last = self.goal.robust, self.goal.scale
        if robust is None:
            return torch.ones_like(distance)
        scale = usual_scale if last is None else last * max(1, _WIDEST_SCALE / last) ** (1 - progress)
        return robust_weight(robust, distance / scale)

    def _facing(self, ours: Tensor, theirs: Tensor) -> Tensor | int:
        """Whether each pair faces the same way, where the target's normals can tell."""
        if not self.goal.target.oriented:
            return 1
        agreement = (ours * theirs).sum(-1)
        if self.sign is None:  # Either mesh may be inside out, or be loose faces wound at random.
            vote = divide(agreement.sum(), agreement.abs().sum())
            self.sign = vote.sign() * (vote.abs() > 0.3)
        return self.sign * agreement >= 0


def _terms(offset: Tensor, normal: Tensor, weights: Tensor, tangential: float) -> Tensor:
    """(N, 9): the gradient, then the Hessian, of `offset` squared in the metric n n^T + tangential I."""
    across, along = weights[:, None] * normal, weights[:, None] * tangential
    gradient = across * (normal * offset).sum(-1, keepdim=True) + along * offset
    return torch.cat([gradient, across * normal + along, across * normal.roll(-1, 1)], 1)
