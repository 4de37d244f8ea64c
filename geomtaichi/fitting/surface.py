"""A mesh or a cloud as something to fit to: the nearest point of it, and the normal there."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.families.normals import plane_normal
from geomtaichi.fitting.frame import Frame, frame_of, quantile, spread_evenly
from geomtaichi.fitting.guards import finite_rows
from geomtaichi.fitting.pieces import stray_faces, strays
from geomtaichi.graphs import components, first_equal, numbered
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.normals import face_normals
from geomtaichi.ops import knn
from geomtaichi.rows import sum_corners, take_corners, take_rows
from geomtaichi.sampling import SurfaceSamples, face_odds, place_on_faces
from geomtaichi.vectors import area_vectors, divide, length

_NEIGHBORS = 12
_SPARSE = 3  # A point whose neighbours are this many times as far as is usual may be on no surface.
_FLAT = 0.06  # The most of a neighbourhood's variance that lies across it, if it is a surface.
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
    """`verts` (V, 3) and `faces` (F, 3), moved into their own `frame`.

    Small pieces that are further than `gap` of its radius from the rest are left out.
    """

    def __init__(self, name: str, verts: Tensor, faces: Tensor, gap: float) -> None:
        verts, self.frame = mesh_frame(name, verts, faces)
        faces = faces[faces[:, 0] >= 0]
        if (stray := stray_faces(self.frame.enter(verts), faces, gap)).any():
            faces = faces[~stray]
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
        faces = self.index.faces
        runs = faces * len(self.index.verts) + faces.roll(1, 1)
        return len(runs.unique()) >= 0.999 * runs.numel()

    def diagonal(self) -> float:
        return box_diagonal(self.index.verts[self.index.faces.flatten()])


def _neighborhoods(points: Tensor) -> list[Tensor]:
    """Each point's neighbours (N, K), their normal (N, 3), their radius (N,) and their thickness (N,)."""
    index, parts = PointIndex(points, frozen=True), []
    for some in points.split(_CHUNK):
        found = index.knn(some, min(_NEIGHBORS, len(points)))
        normals, offsets = plane_normal(found.index.int(), points), take_corners(points, found.index)
        offsets = offsets - offsets.mean(1, keepdim=True)
        across = divide((offsets @ normals[..., None]).square().sum((1, 2)), offsets.square().sum((1, 2)))
        parts.append((found.index.int(), normals, found.distance[:, -1], across))
    return [torch.cat(column) for column in zip(*parts)]


def _averaged(values: Tensor, neighbors: Tensor) -> Tensor:
    for _ in range(2):
        values = values[neighbors].mean(1)
    return values


def _on_surface(neighbors: Tensor, radii: Tensor, thickness: Tensor) -> Tensor:
    """Points that are as dense as most, and sparser ones too if they form sheets, as outliers do not."""
    dense = radii <= _SPARSE * quantile(radii, 0.5)
    even = ~dense & (radii <= _SPARSE * radii[neighbors].amin(1))
    flat = even & (_averaged(thickness, neighbors) < _FLAT)
    if flat.sum() < (0.2 * even.sum()).clamp(min=_NEIGHBORS):
        return dense
    widest = 2 * quantile(radii[flat], 0.9)
    return dense | (radii <= widest)


class CloudSurface:
    """`points` (N, 3) in their own `frame`, each a small disc in the plane of its neighbours.

    The discs close the gaps between points, so that a fit is not drawn to the places that were sampled.
    A point counts by its share of the area. `gap` is as for a mesh.
    """

    oriented = False

    def __init__(self, name: str, points: Tensor, gap: float) -> None:
        everywhere = torch.ones_like(points[:, 0], dtype=torch.bool)
        points = finite_rows(name, points, everywhere)
        rough = frame_of(name, points, everywhere)
        local = rough.enter(points)
        # Repeats would crowd out a point's neighbours.
        distinct = numbered(first_equal(local))[0]
        points, local = points[distinct], local[distinct]
        neighbors, normals, radii, thickness = _neighborhoods(local)
        usual = _averaged(radii.clamp(min=torch.finfo(radii.dtype).eps).log(), neighbors).exp()
        trusted = _on_surface(neighbors, radii, thickness)
        areas = usual.square() * trusted
        gap *= float(frame_of(name, local, areas).radius)

        def near(stray: Tensor) -> Tensor:
            found = knn(local[stray], local[~stray & trusted])
            return found.distance[:, 0] <= usual[~stray & trusted][found.index[:, 0]].clamp(min=gap)

        # A link must be short by the standard of both its ends.
        heads = neighbors[:, 1:6].long()
        tails = torch.arange(len(heads), device=heads.device)[:, None].expand_as(heads)
        short = (local[heads] - local[:, None]).norm(dim=-1) <= 1.5 * radii[heads]
        links = torch.stack([tails, heads], -1)[short & trusted[heads] & trusted[:, None]]
        kept = ~strays(components(links, len(local))[0], areas, near)

        self.areas, self.frame = areas[kept], frame_of(name, points[kept], areas[kept])
        self.points, self.normals = self.frame.enter(points[kept]), normals[kept]
        self.index = PointIndex(self.points, frozen=True)
        widest = 2 * usual.where(trusted, quantile(radii, 0.5))
        self.reach = 0.6 * float(rough.radius / self.frame.radius) * radii.minimum(widest)[kept, None]

    def match(self, points: Tensor) -> Match:
        nearest = self.index.knn(points).index[..., 0]
        offset, normal = points - take_rows(self.points, nearest), take_rows(self.normals, nearest)
        along = offset - (offset * normal).sum(-1, keepdim=True) * normal
        span, reach = along.norm(dim=-1, keepdim=True), take_rows(self.reach, nearest)
        return _match(offset - along * torch.where(span > reach, reach / span, 1), normal, span > reach)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Points (count, 3), repeated where the cloud is sparse, and normals that may point either way."""
        chosen = spread_evenly(self.areas, count)
        return self.points[chosen], self.normals[chosen]

    def diagonal(self) -> float:
        return box_diagonal(self.points[self.areas > 0])


Surface = MeshSurface | CloudSurface
