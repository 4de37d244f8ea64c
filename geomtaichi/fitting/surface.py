"""A mesh or a cloud as something to fit to: the nearest point of it, and the normal there."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.checks import batch_shape
from geomtaichi.families.normals import plane_normal
from geomtaichi.fitting.frame import Frame, frame_of, spread_evenly
from geomtaichi.fitting.guards import finite_rows
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.normals import area_vectors, face_normals
from geomtaichi.mesh.rows import leading_rows, sum_corners, take_corners, take_rows
from geomtaichi.mesh.vectors import length
from geomtaichi.ops import knn
from geomtaichi.ranges import checked_cells
from geomtaichi.sampling import SurfaceSamples, face_odds, place_on_faces

_NEIGHBORS = 12
_STRAY = 3  # A point whose neighbours are this many times as far as is usual is on no surface.
_CHUNK = 16_384  # Points whose normals are found at once, which bounds memory.


class Match(NamedTuple):
    offset: Tensor  # (..., P, 3), from the surface to the query
    distance: Tensor  # (..., P)
    normal: Tensor  # (..., P, 3)
    direction: Tensor  # (..., P, 3), in which the distance changes fastest, with either sign


def _match(offset: Tensor, normal: Tensor, beside: Tensor) -> Match:
    """`beside` marks queries that are not straight above their piece of surface."""
    distance = offset.norm(dim=-1, keepdim=True)
    # In the unit frame, the direction of a shorter offset is rounding noise.
    beside = beside & (distance > 64 * torch.finfo(offset.dtype).eps)
    return Match(offset, distance[..., 0], normal, torch.where(beside, offset / distance, normal))


def box_diagonal(points: Tensor) -> float:
    return float((points.amax(0) - points.amin(0)).double().norm())


def sample_evenly(verts: Tensor, faces: Tensor, count: int) -> SurfaceSamples:
    """Like `sample_surface`, but repeatable, and each face gets its share to within about one point."""
    generator = torch.Generator(verts.device).manual_seed(0)
    u, v = torch.rand(2, count, generator=generator, dtype=torch.float64, device=verts.device)
    return place_on_faces(verts, faces, spread_evenly(face_odds(verts, faces), count), u, v)


def mesh_frame(name: str, verts: Tensor, faces: Tensor) -> tuple[Tensor, Frame]:
    """Finite vertices, and the frame of the surface, whichever way it is cut into faces."""
    uses = sum_corners(verts.new_ones(faces.shape[-2], 1, 1), faces, verts.shape[-2])
    verts = finite_rows(name, verts, uses[..., 0] > 0)
    corners = take_corners(verts.double(), faces)
    areas = length(area_vectors(corners))
    if not (areas > 0).any(-1).all():
        raise ValueError(f"{name} has no face with an area; a cloud is given without faces")
    # These three points have the same mean and covariance as the whole triangle.
    points = (corners + corners.mean(-2, keepdim=True)) / 2
    return verts, frame_of(name, points.flatten(-3, -2), areas.repeat_interleave(3, -1))


class MeshSurface:
    """`verts` (..., V, 3) and `faces` (..., F, 3), moved into their own `frame`."""

    def __init__(self, name: str, verts: Tensor, faces: Tensor) -> None:
        faces = checked_cells("faces", faces, 3, verts)
        self.batch = batch_shape(verts=verts.shape[:-2], faces=faces.shape[:-2])
        verts, self.frame = mesh_frame(name, verts, faces)
        self.index = MeshIndex(self.frame.enter(verts), faces, frozen=True)
        self.normals = face_normals(self.index.verts, faces)

    def match(self, points: Tensor) -> Match:
        found = self.index.closest_point(points)
        on_edge = found.barycentric.prod(-1, keepdim=True) == 0
        return _match(points - found.point, take_rows(self.normals, found.face), on_edge)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Evenly spread points (count, 3), and their normals."""
        samples = sample_evenly(self.index.verts, self.index.faces, count)
        return samples.points, self.normals[samples.face]

    @cached_property
    def oriented(self) -> bool:
        """Whether neighbouring faces are wound alike: then next to no edge is run twice the same way."""
        faces = self.index.faces[self.index.faces[:, 0] >= 0]
        runs = faces * len(self.index.verts) + faces.roll(1, 1)
        return len(runs.unique()) >= 0.999 * runs.numel()

    def diagonal(self) -> float:
        faces = self.index.faces
        return box_diagonal(self.index.verts[faces[faces >= 0]])


def _distinct(points: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """A padded cloud and its lengths, without the repeats that would crowd out a point's neighbours."""
    own = torch.arange(points.shape[-2], device=points.device)
    first = real & (knn(points, points, lengths=real.sum(-1)).index[..., 0] == own)
    return take_rows(points, (~first).byte().argsort(dim=-1, stable=True)), first.sum(-1)


class CloudSurface:
    """`points` (..., N, 3) in their own `frame`, each a small disc in the plane of its neighbours.

    The discs close the gaps between points, so that a fit is not drawn to the places that were sampled.
    """

    oriented = False

    def __init__(self, name: str, points: Tensor, lengths: Tensor | None = None) -> None:
        self.batch = batch_shape(verts=points.shape[:-2], lengths=() if lengths is None else lengths.shape)
        real = torch.ones_like(points[..., 0], dtype=torch.bool)
        if lengths is not None:
            real = leading_rows(lengths, points.shape[-2])
        points = finite_rows(name, points, real)
        self.frame = frame_of(name, points, real)
        points, lengths = _distinct(self.frame.enter(points), real)
        self.points, self.index = points, PointIndex(points, lengths=lengths, frozen=True)
        real = leading_rows(lengths, points.shape[-2])
        normals, reach = zip(*map(self._planes, self.points.split(_CHUNK, -2)))
        self.normals, self.reach = torch.cat(normals, -2), torch.cat(reach, -2)
        usual = self.reach.where(real[..., None], torch.inf).sort(-2).values
        usual = usual.take_along_dim((lengths[..., None, None] - 1) // 2, -2)
        self.trusted = real & (self.reach[..., 0] <= _STRAY * usual[..., 0])
        self.reach = 0.6 * self.reach.minimum(2 * usual)

    def _planes(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The normal (..., P, 3) and the radius (..., P, 1) of each point's neighbourhood."""
        found = self.index.knn(points, _NEIGHBORS)
        radius = found.distance.where(found.index >= 0, 0).amax(-1, keepdim=True)
        return plane_normal(found.index.int(), self.points), radius

    def match(self, points: Tensor) -> Match:
        nearest = self.index.knn(points).index[..., 0]
        offset, normal = points - take_rows(self.points, nearest), take_rows(self.normals, nearest)
        along = offset - (offset * normal).sum(-1, keepdim=True) * normal
        span, reach = along.norm(dim=-1, keepdim=True), take_rows(self.reach, nearest)
        return _match(offset - along * torch.where(span > reach, reach / span, 1), normal, span > reach)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """At most `count` of the points, and their normals, which may point either way."""
        chosen = self.trusted.nonzero()[:, 0]
        if count < len(chosen):
            chosen = spread_evenly(self.trusted, count)
        return self.points[chosen], self.normals[chosen]

    def diagonal(self) -> float:
        return box_diagonal(self.points[self.trusted])


Surface = MeshSurface | CloudSurface
