"""One mesh or cloud in its unit frame, with the patches that both solvers fit to."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.trees import keep_tree
from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.core.statistics import spread_evenly
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.normals import face_normals
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.ops import knn
from geomtaichi.solve.targets.frame import frame_of, mesh_frame
from geomtaichi.solve.targets.inputs import finite_rows
from geomtaichi.solve.targets.patches import NEIGHBORS, Patches, describe
from geomtaichi.solve.targets.surface import Surface
from geomtaichi.surfaces.strays import on_surface
from geomtaichi_kernels.clouds.principal import NORMAL
from geomtaichi_kernels.registration.residuals import REACH

_FARTHEST = 1e6  # In radii. The squares of such coordinates still fit in float32.
_ROUNDINGS = 64  # In the unit frame, the direction of an offset of fewer is noise.


class Match(NamedTuple):
    offset: Tensor  # (P, 3), from the surface to the query
    distance: Tensor  # (P,)
    normal: Tensor  # (P, 3)
    direction: Tensor  # (P, 3), in which the distance changes fastest, with either sign
    beyond: Tensor  # (P,) bool, whether the query is past a border


class UnitShape:
    """One mesh, or one cloud with `weights` (N,), moved into its own `frame`.

    A cloud's `points` are the distinct ones, shuffled, so that the first few are a fair sample. Each stands
    for a small patch. Patches close the gaps, so that a fit is not drawn to the places that were sampled.
    """

    def __init__(
        self, name: str, verts: Tensor, faces: Tensor | None = None, weights: Tensor | None = None
    ) -> None:
        self.dtype = verts.dtype
        self.mesh = None
        self._on_surface: dict[int, Tensor] = {}
        if faces is not None:
            faces = faces[faces[:, 0] >= 0]
            verts, self.frame = mesh_frame(name, verts, faces)
            self.mesh = MeshIndex(self.frame.enter(verts), faces, frozen=True)
        else:
            weights = verts.new_ones(len(verts)) if weights is None else weights
            verts = finite_rows(name, verts)
            rows = numbered(first_equal(verts))[0].nonzero()[:, 0]
            generator = torch.Generator(verts.device).manual_seed(0)
            self.rows = rows[torch.randperm(len(rows), generator=generator, device=verts.device)]
            verts = verts.index_select(0, self.rows)
            self.weights = weights[self.rows]
            self.frame = frame_of(name, verts, self.weights)
            self.points = self.frame.enter(verts.double())
            # In the unit frame float32 serves for searching. The clamp leaves a stray nobody's neighbour.
            self.rounded = self.points.clamp(-_FARTHEST, _FARTHEST).float()
        # How far the precision of the given coordinates moves a point.
        self.rounding = torch.finfo(self.dtype).eps * (
            float(self.frame.center.abs().max()) / self.frame.radius + 1
        )

    @cached_property
    def surface(self) -> Surface:
        if self.mesh:
            return Surface.of(self.mesh)
        return Surface(self.rounded, tree=keep_tree(self.rounded, watch=False))

    @cached_property
    def patches(self) -> Patches:
        """A row for each point or each face, which starts with the normal."""
        if self.mesh:
            return Patches(face_normals(self.mesh.verts.double(), self.mesh.faces), 0)
        return describe(self.rounded, len(self.points), self.surface.tree)

    def on_surface(self, count: int) -> Tensor:
        """Whether each of a cloud's first `count` points lies on a surface, judged among those alone."""
        if count not in self._on_surface:
            points = self.rounded[:count]
            self._on_surface[count] = on_surface(points, knn(points, points, min(NEIGHBORS, len(points))))
        return self._on_surface[count]

    def nearest(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The face or point (P,) nearest to each of `queries` (P, 3), and the anchors of `PosedPairs`."""
        pairs = self.surface.pair(queries.to(self.surface.points.dtype))
        return pairs.element, pairs.closest.point.double() if self.mesh else self.points

    def match(self, queries: Tensor) -> Match:
        """With a cloud's patches taken as discs."""
        if self.mesh:
            pairs = self.surface.pair(queries)
            offset = pairs.offset
            normal = self.patches.rows[pairs.element].to(queries.dtype)
            beside = pairs.closest.barycentric.prod(1) == 0
            beyond = pairs.on(self.surface.border)
        else:
            rows = self.nearest(queries)[0]
            patch = self.patches.rows[rows].to(queries.dtype)
            offset = (queries - self.points[rows]).to(queries)
            normal = torch.nn.functional.normalize(patch[:, NORMAL])
            height = (offset * normal).sum(1)
            along = offset - height[:, None] * normal
            past = (along.norm(dim=1) - patch[:, REACH]).clamp(min=0)
            offset = height[:, None] * normal + past[:, None] * torch.nn.functional.normalize(along)
            beside = past > 0
            beyond = past > height.abs()
        distance = offset.norm(dim=1)
        beside &= distance > _ROUNDINGS * torch.finfo(offset.dtype).eps
        return Match(
            offset, distance, normal, torch.where(beside[:, None], offset / distance[:, None], normal), beyond
        )

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Points (count, 3) spread by area or by weight, and their normals. A cloud's point either way."""
        if self.mesh:
            points, rows, _ = sample_evenly(self.mesh.verts, self.mesh.faces, count)
        else:
            rows = spread_evenly(self.weights, count)
            points = self.points[rows].to(self.dtype)
        return points, self.patches.rows[rows, NORMAL].to(self.dtype)

    def diagonal(self) -> float:
        points = self.mesh.verts[self.mesh.faces.flatten()] if self.mesh else self.points[self.weights > 0]
        return float((points.amax(0) - points.amin(0)).double().norm())
