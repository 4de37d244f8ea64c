"""The distance terms of a non-rigid fit."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.surface import CloudSurface, Surface
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import divide
from geomtaichi.robust import robust_weight

# How firmly a pair is held along the surface, against 1 across it.
_VERTEX_TANGENTIAL, _SAMPLE_TANGENTIAL = 0.03, 0.1
# Where outliers begin, in mean distances. A vertex that ends far off spans a hole or a hollow, and folds
# the mesh if it is pulled hard. A sample that is far off, above all one of a mesh, is more likely on a limb
# still to be reached.
_VERTEX_SCALE, _CLOUD_SCALE, _MESH_SCALE = 5, 30, 200
_WIDEST_SCALE = 0.5  # From which a scale that the caller gives is approached.


class Goal(NamedTuple):
    """What a mesh is pulled towards, in the target's unit frame."""

    target: Surface
    direction: str
    robust: str | None
    scale: float | None
    landmarks: Tensor  # (L,) vertices of the whole mesh
    moves: Tensor  # (L, 3), from their rest positions to where they belong
    landmark_weight: float


class Expansion(NamedTuple):
    gradient: Tensor  # (V, 3)
    blocks: Tensor  # (V, 3, 3), the Hessian
    distance: float  # the mean within pairs
    slack: Tensor  # (V,), from 0 on the target to 1 unusually far from it


class DataTerm:
    """The pairs between one level of the mesh and the target."""

    def __init__(self, goal: Goal, level: Level, verts: Tensor) -> None:
        self.goal, self.faces, count = goal, level.faces, len(verts)
        self.samples, self.normals = goal.target.sample(max(2 * count, 2000))
        self.share = min(count / len(self.samples), 2)
        self.multiple = _CLOUD_SCALE if isinstance(goal.target, CloudSurface) else _MESH_SCALE
        self.index = MeshIndex(verts, level.faces)
        self.pinned = level.owner[goal.landmarks]
        self.pins = level.rest[self.pinned] + goal.moves
        self.sign: Tensor | None = None

    def expand(
        self, verts: Tensor, face_normals: Tensor, normals: Tensor, progress: float, tangential: float
    ) -> Expansion:
        """Pair the two surfaces, and expand their squared distances about `verts`.

        A sample's Hessian is shared among its face's corners. That bounds the true one from above and
        equals it for smooth moves, and leaves the regulariser as all that couples vertices.
        """
        goal, sums, means = self.goal, verts.new_zeros(len(verts), 12), []
        slack = torch.zeros_like(verts[:, 0])
        if goal.direction != "mesh_to_target":
            found = self.index.refit(verts).closest_point(self.samples)
            trust = self._trust(
                found.distance, self._usual_scale(found.distance, self.multiple, progress), progress
            )
            weights = self.share * trust * self._facing(face_normals[found.face], self.normals)
            terms = _terms(found.point - self.samples, self.normals, weights, tangential * _SAMPLE_TANGENTIAL)
            sums += sum_corners(
                found.barycentric[..., None] * terms[:, None], self.faces[found.face], len(verts)
            )
            means.append(found.distance.mean())
        if goal.direction != "target_to_mesh":
            match = goal.target.match(verts)
            scale = self._usual_scale(match.distance, _VERTEX_SCALE, progress)
            weights = self._trust(match.distance, scale, progress) * self._facing(normals, match.normal)
            sums += _terms(match.offset, match.direction, weights, tangential * _VERTEX_TANGENTIAL)
            slack = (1 - robust_weight("cauchy", match.distance / scale)).square()
            means.append(match.distance.mean())
        if len(self.pins):
            weights = torch.full_like(self.pins[:, 0], goal.landmark_weight * len(verts) / len(self.pins))
            offsets = verts[self.pinned] - self.pins
            sums.index_add_(0, self.pinned, _terms(offsets, torch.zeros_like(offsets), weights, 1))
        return Expansion(sums[:, :3], sums[:, 3:].reshape(-1, 3, 3), float(sum(means)) / len(means), slack)

    def _usual_scale(self, distance: Tensor, multiple: float, progress: float) -> Tensor:
        # The floor is about a fiftieth of an edge. Without it, the corners of a box would be outliers.
        floor = 0.07 / len(self.index.verts) ** 0.5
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
    """(N, 12): the gradient, then the Hessian, of `offset` squared in the metric n n^T + grip I."""
    pulled, held = weights[:, None] * normal, weights[:, None] * tangential
    hessian = (pulled[:, :, None] * normal[:, None]).flatten(1)
    hessian[:, ::4] += held
    return torch.cat([pulled * (normal * offset).sum(-1, keepdim=True) + held * offset, hessian], 1)
