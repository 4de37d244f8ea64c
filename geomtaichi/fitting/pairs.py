"""The pairs of a non-rigid fit, and their distance terms."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from geomtaichi.core.gathers import sum_corners
from geomtaichi.core.robust import robust_weight
from geomtaichi.core.vectors import area_vectors, divide
from geomtaichi.fitting import tuning
from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.schedules import Stage, between
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.solve.targets.shape import Match, UnitShape
from geomtaichi.solve.targets.surface import Pairs, Surface


class Goal(NamedTuple):
    """What a mesh is fitted to, in the target's unit frame."""

    target: UnitShape
    direction: str
    robust: str | None
    scale: float | None
    landmarks: Tensor  # (L,) vertices of the whole mesh
    moves: Tensor  # (L, 3), from their rest positions to where they belong
    landmark_weight: float


class BothWays(NamedTuple):
    samples: Pairs | None  # from the target's samples to the mesh
    vertices: Match | None  # from the mesh's vertices to the target


class Expansion(NamedTuple):
    gradient: Tensor  # (V, 3)
    hessian: Tensor  # (V, 6), a symmetric block for each vertex: xx, yy, zz, xy, yz, zx
    normals: Tensor  # (V, 3), as long as the area around each vertex
    distance: Tensor  # (), the mean within pairs
    bridges: Tensor  # (V,), from 0 on or over the target to 1 where the mesh spans a gap in it


class DataTerm:
    """The pairs between one level of the mesh and the target."""

    def __init__(self, goal: Goal, level: Level, verts: Tensor, samples: float) -> None:
        self.goal = goal
        self.faces = level.faces
        self.edges = level.rings.edges
        self.count = len(verts)
        self.samples, self.normals = goal.target.sample(int(samples * max(self.count, tuning.LEAST_SAMPLED)))
        known = len(self.samples if goal.target.mesh else goal.target.points)
        self.share = min(self.count, 2 * known) / len(self.samples)
        self.mesh = Surface(verts, level.faces)
        # One way, the two may overlap in part. A pair that lands on a border has no counterpart (Turk and
        # Levoy, 1994).
        self.border = None if goal.direction == "both" else self.mesh.border
        self.landmarks = level.owner[goal.landmarks]
        self.positions = level.rest[self.landmarks] + goal.moves
        self.sign: Tensor | None = None

    def pair(self, verts: Tensor) -> BothWays:
        direction = self.goal.direction
        if direction != "mesh_to_target":
            self.mesh = self.mesh.moved_to(verts)
        return BothWays(
            None if direction == "mesh_to_target" else self.mesh.pair(self.samples),
            None if direction == "target_to_mesh" else self.goal.target.match(verts),
        )

    def expand(
        self, verts: Tensor, both: BothWays, stage: Stage, progress: float, bridged: bool
    ) -> Expansion:
        """Reject and weigh the pairs, and expand their squared distances about `verts`.

        A sample's Hessian is lumped onto its face's corners. That bounds the true one from above and
        equals it for smooth moves, and leaves the regulariser as all that couples vertices, so the
        sparsity pattern never changes.
        """
        goal = self.goal
        pairs, match = both
        sums = verts.new_zeros(len(verts), 9)
        means = []
        face_normals = area_vectors(verts.index_select(0, self.faces.flatten()).view(-1, 3, 3))
        normals = sum_corners(face_normals[:, None], self.faces, len(verts))
        bridges = torch.zeros_like(verts[:, 0])
        friction = between(stage.friction, progress)
        if pairs is not None:
            found = pairs.closest
            kept = torch.ones_like(found.distance) if self.border is None else ~pairs.on(self.border)
            means.append(divide((found.distance * kept).sum(), kept.sum()))
            multiple = tuning.MESH_SCALE if goal.target.mesh else tuning.CLOUD_SCALE
            kept = self._facing(face_normals.index_select(0, found.face), self.normals, kept)
            weights = self.share * kept * self._trust(found.distance, means[-1], multiple, progress)
            terms = _terms(
                found.point - self.samples, self.normals, weights, friction * tuning.SAMPLE_TANGENTIAL
            )
            shares = (found.barycentric[..., None] * terms[:, None]).flatten(0, 1)
            sums.scatter_add_(0, self.faces.index_select(0, found.face).view(-1, 1).expand_as(shares), shares)
        if match is not None:
            kept = torch.ones_like(match.distance) if self.border is None else ~match.beyond
            means.append(divide((match.distance * kept).sum(), kept.sum()))
            weights = self._trust(match.distance, means[-1], tuning.VERTEX_SCALE, progress)
            if bridged:  # A vertex of a bridge has the target beside it, and not above or below.
                aside = torch.linalg.cross(match.offset, normalize(normals, eps=1e-30)).square().sum(1)
                bridges = divide(aside, aside + edge_vectors(verts, self.edges).square().sum(1).mean())
            weights = weights * self._facing(normals, match.normal, kept)
            sums += _terms(match.offset, match.direction, weights, friction * tuning.VERTEX_TANGENTIAL)
        if len(self.positions):
            weights = torch.full_like(
                self.positions[:, 0], goal.landmark_weight * len(verts) / len(self.positions)
            )
            offsets = verts[self.landmarks] - self.positions
            sums.index_add_(0, self.landmarks, _terms(offsets, torch.zeros_like(offsets), weights, 1))
        return Expansion(sums[:, :3], sums[:, 3:], normals, torch.stack(means).mean(), bridges)

    def _trust(self, distance: Tensor, mean: Tensor, multiple: float, progress: float) -> Tensor:
        robust = self.goal.robust
        last = self.goal.scale
        if robust is None:
            return torch.ones_like(distance)
        if last is not None:
            return robust_weight(
                robust, distance / (last * max(1, tuning.WIDEST_SCALE / last) ** (1 - progress))
            )
        scale = (
            multiple
            * tuning.FIRST_WIDENING ** (1 - progress)
            * mean.clamp(min=tuning.LEAST_MEAN / self.count**0.5)
        )
        return robust_weight(robust, distance / scale)

    def _facing(self, ours: Tensor, theirs: Tensor, kept: Tensor) -> Tensor:
        """The `kept` pairs that face the same way, where the target's normals can tell."""
        if not self.goal.target.surface.oriented:
            return kept
        agreement = (ours * theirs).sum(-1) * kept
        if self.sign is None:  # Either mesh may be inside out, or be loose faces wound at random.
            vote = divide(agreement.sum(), agreement.abs().sum())
            self.sign = vote.sign() * (vote.abs() > tuning.CLEAR_VOTE)
        return kept * (self.sign * agreement >= 0)


def _terms(offset: Tensor, normal: Tensor, weights: Tensor, tangential: float) -> Tensor:
    """(N, 9): the gradient, then the Hessian, of `offset` squared in the metric n n^T + tangential I."""
    across, along = weights[:, None] * normal, weights[:, None] * tangential
    gradient = across * (normal * offset).sum(-1, keepdim=True) + along * offset
    return torch.cat([gradient, across * normal + along, across * normal.roll(-1, 1)], 1)
