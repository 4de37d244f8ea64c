"""A cloud or a mesh of about unit size as a solid: a field that is negative inside, and samples to fit to."""

from math import pi

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from geomtaichi.core.statistics import quantile
from geomtaichi.core.vectors import area_vectors
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.ops import Neighbors, knn, voxel_downsample
from geomtaichi.surfaces.isotropic import FACE_AREA
from geomtaichi.surfaces.orientation import orient_normals
from geomtaichi.surfaces.poisson import CELL, Box, finest_spacing, grid_round, poisson_field
from geomtaichi_kernels.clouds.principal import MIDDLE, NORMAL, THINNEST, WIDEST, principal_axes

NEIGHBORS = 16
_THIN = 0.4  # A neighbourhood is a surface if only one of its spreads is under this share of the next.
_FRINGE = 0.4  # Of the mean count of points in the voxels round one.
_FEWEST = 500  # A cloud is thinned no further than to so many points.
_CLOUD_EDGE = 1.4  # The default edge, in the spacing of the points.
_FEWEST_CELLS = 128  # Along a mesh's diagonal. Its default edge is no longer than such a cell.
_BAND = 2  # The field of a mesh is cut off at so many cells from it.
_SAMPLES = 3  # Of a mesh, for the area of a cell's face.


def _box(points: Tensor) -> Box:
    return torch.stack(points.aminmax(dim=0)).tolist()


class Cloud:
    """Distinct `points` (N, 3) with no strays, and perhaps their oriented `normals`.

    They are averaged in ever larger voxels until their neighbourhoods look like a surface. That evens out
    their density, and sees past noise, repeated frames and scan lines.
    """

    def __init__(self, points: Tensor, normals: Tensor | None) -> None:
        self.samples = points
        self.finest = finest_spacing(_box(points))
        size = max(
            CELL * float(quantile(_spacings(knn(points[::8], points, NEIGHBORS).distance), 0.5)), self.finest
        )
        while True:
            self.points, (distance, index) = _thinned(points, size)
            axes = principal_axes(index, self.points)
            flat = (axes[:, THINNEST] < _THIN * axes[:, MIDDLE]) & (axes[:, MIDDLE] > _THIN * axes[:, WIDEST])
            if flat.float().mean() > 0.5 or len(self.points) < 2 * _FEWEST:
                break
            size *= 1.5
        voxel = knn(points, self.points).index[:, 0]
        if normals is None:
            self.normals = orient_normals(self.points, axes[:, NORMAL])
        else:
            self.normals = normalize(torch.zeros_like(self.points).index_add_(0, voxel, normals))
        self.sample_normals = self.normals[voxel]
        self.area = float(_spacings(distance).square().sum())
        self.spacing = (self.area / len(self.points)) ** 0.5
        self.edge = _CLOUD_EDGE * self.spacing

    def field(self, edge: float) -> tuple[Tensor, Tensor]:
        field, bounds = poisson_field(
            self.points, self.normals, spacing=max(CELL * self.spacing, self.finest)
        )
        if field[0].mean() + field[:, 0].mean() + field[..., 0].mean() < 0:  # The normals point inwards.
            field, self.sample_normals = -field, -self.sample_normals
        return field, bounds

    def distance(self, nodes: Tensor) -> Tensor:
        """To balls that are wide enough to close the gaps between the points."""
        return knn(nodes, self.points).distance[:, 0] - self.spacing


def _thinned(points: Tensor, size: float) -> tuple[Tensor, Neighbors]:
    """The voxels' means and their neighbours. Those that hold only the fringe of the noise are left out."""
    means, _, voxel = voxel_downsample(points, size)
    found, counts = knn(means, means, min(NEIGHBORS, len(means))), voxel.bincount().float()
    if (full := counts >= _FRINGE * counts[found.index].mean(1)).all():
        return means, found
    return means[full], knn(means[full], means[full], min(NEIGHBORS, int(full.sum())))


def _spacings(distance: Tensor) -> Tensor:
    """The root of each point's area, from the distances (N, K) to its neighbours."""
    return distance[:, -1] * (pi / distance.shape[1]) ** 0.5


class Shell:
    """A mesh whose `faces` (F, 3) are oriented."""

    def __init__(self, verts: Tensor, faces: Tensor) -> None:
        self.index = MeshIndex(verts, faces, frozen=True)
        self.distance = self.index.distance
        self.box = _box(verts[faces.flatten()])
        self.areas = area_vectors(verts[faces])
        self.area = float(self.areas.norm(dim=1).sum())
        self.coarsest = sum((high - low) ** 2 for low, high in zip(*self.box)) ** 0.5 / _FEWEST_CELLS
        self.edge = min((self.area / len(faces) / FACE_AREA) ** 0.5, self.coarsest)

    def field(self, edge: float) -> tuple[Tensor, Tensor]:
        """From coarse to fine, measured afresh only near the surface."""
        spacing = max(min(edge / 1.5, self.coarsest), finest_spacing(self.box))
        count = int(_SAMPLES * self.area / spacing**2) + 1
        self.samples, face, _ = sample_evenly(self.index.verts, self.index.faces, count)
        self.sample_normals = normalize(self.areas[face], eps=1e-30)
        box, sizes = grid_round(self.box, spacing)
        bounds, field = self.areas.new_tensor(box), self.areas.new_zeros(1, 1, 2, 2, 2)
        for cells in 8, 4, 2, 1:
            shape = [(size - 1) // cells + 1 for size in sizes]
            field = interpolate(field, shape, mode="trilinear", align_corners=True)
            near = (field[0, 0].abs() < 0.9 * _BAND).nonzero()
            field[0, 0][near.unbind(1)] = self._values(bounds[0] + near * (cells * spacing), cells * spacing)
        return field[0, 0] / (2 * _BAND), bounds

    def _values(self, nodes: Tensor, cell: float) -> Tensor:
        """The signed distance in cells. Across a hole, the winding number gives a smooth lid."""
        inside = self.index.winding_number(nodes, tolerance=0.02).abs() - 0.5
        size = (self.distance(nodes) / cell).minimum(4 * _BAND * inside.abs()).clamp(1e-3, _BAND)
        return size.where(inside <= 0, -size)
