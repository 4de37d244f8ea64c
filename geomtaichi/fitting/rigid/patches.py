"""What a cloud is like around each of its points: a disc, a piece of line, or a lone point.

The kind follows from the principal axes of the point's neighbours, at the finest scale that shows one
(Demantké et al., 2011). Each coarser scale takes its neighbours from a quarter as many points.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.families.neighbors import find_euclidean
from geomtaichi.families.trees import keep_tree
from geomtaichi.fitting.frame import quantile, scrambled
from geomtaichi.fitting.rigid.planes import large_planes
from geomtaichi.ops import knn
from geomtaichi_kernels.clouds.principal import principal_axes
from geomtaichi_kernels.clouds.residuals import PATCH, RANK

_NEIGHBORS = 14
_LEVELS = 4
_THIN = 0.3  # A spread that is less than this share of the next counts as none.
_MARKERS = 32  # So few points show no surface.
_VOTERS = 192


class Shape(NamedTuple):
    """The neighbourhoods of P points."""

    values: Tensor  # (P, 15): axes, thinnest first; the spread along each; and the point less their mean

    @property
    def normal(self) -> Tensor:
        return self.values[:, :3]

    @property
    def spreads(self) -> Tensor:
        return self.values[:, 9:12]

    @property
    def extent(self) -> Tensor:
        return self.spreads.norm(dim=-1)

    @property
    def height(self) -> Tensor:
        """How far the point is from its neighbours' plane."""
        return (self.normal * self.values[:, 12:]).sum(-1).abs()

    @property
    def line(self) -> Tensor:
        return self.values[:, 10] < _THIN * self.values[:, 11]

    @property
    def plane(self) -> Tensor:
        return (self.values[:, 9] < _THIN * self.values[:, 10]) & ~self.line


class Cloud:
    """Distinct `points` (N, 3) in a unit frame, and coarser copies that are made as they are needed."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.trees: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}
        self.order = scrambled(len(self.points), points.device)
        self.levels = sum(len(self.points) >= 4 * _NEIGHBORS * 4**level for level in range(1, _LEVELS)) + 1

    def shape(self, queries: Tensor, level: int) -> Shape:
        if level not in self.trees:
            points = self.points[self.order < 0.25**level] if level else self.points
            self.trees[level] = points, keep_tree(points, watch=False)
        points, tree = self.trees[level]
        values = principal_axes(find_euclidean(queries, points, k=_NEIGHBORS, kept=tree)[1], points)
        values[:, 12:] = queries - values[:, 12:]
        return Shape(values)

    def patches(self, queries: Tensor, target: bool = False) -> tuple[Tensor, Tensor]:
        """Rows (P, PATCH) for `queries` (P, 3), which are among the points, and the cloud's noise."""
        if len(self.points) <= _MARKERS:
            return self.lone_points(len(queries))
        base, ribbons = self._base_level()
        shape = self.shape(queries, base)
        lines, promoted = shape.line, self._widen(shape, queries, base)
        line, plane, spreads, extent = shape.line, shape.plane, shape.spreads, shape.extent
        volume = (line | plane).float().mean() < 0.25
        rank = torch.where(line, 2, torch.where(volume & ~plane, 3, 1))
        rough = torch.where(line, spreads[:, 1], spreads[:, 0]).maximum(shape.height * promoted)
        noise, usual = quantile(rough, 0.4), quantile(extent, 0.5)
        # If many lines proved to lie on surfaces, they are a scanner's: another sweep draws others.
        rings = ribbons or bool((lines & promoted).sum() > 0.3 * lines.sum() + 0.05 * len(lines))
        rough = torch.where(line & (rings or plane.float().mean() > 0.9), extent, rough)
        if rings or (target and plane.float().mean() > 0.5):
            loose = (~plane | (rough > 2 * noise)) & rings
            normals = large_planes(queries, shape.normal, loose, noise, 0.01 if rings else 0.15)
            flat = normals.any(-1)
            shape.values[:, :3] = normals.where(flat[:, None], shape.normal)
            rank, rough = rank.masked_fill(flat, 1), noise.where(flat, rough)
            extent = extent.where(~(flat & line), torch.inf)  # A ring stands for the floor around it.
        # In a volume, each axis counts by how thin the neighbourhood is along it.
        axes = shape.values[:, :9].unflatten(1, (3, 3))
        axes = axes * torch.where(rank[:, None] == 3, (spreads[:, :1] / spreads).square(), 1)[..., None]
        extra = 3 * (rough.square() - noise.square()).clamp(min=0).sqrt() * (rank < 3)
        reach = 0.9 * extent.minimum(4 * usual)
        return torch.cat([axes.flatten(1), torch.stack([extra, reach, rank], -1)], -1), noise

    def spacing(self) -> Tensor:
        """How far some of the points are from their nearest neighbours."""
        return knn(self.points[self.order < 2048 / len(self.points)], self.points, 2).distance[:, 1]

    def lone_points(self, count: int) -> tuple[Tensor, Tensor]:
        """As `patches`, for a cloud whose very points are expected in the other."""
        rows = self.points.new_zeros(count, PATCH)
        rows[:, 0:9:4], rows[:, RANK] = 1, 3
        return rows, 0.03 * quantile(self.spacing(), 0.5)

    def _base_level(self) -> tuple[int, bool]:
        """The finest level at which most neighbourhoods show the shape and not the noise, and whether
        a finer one showed a scanner's lines, which noise along the rays makes into ribbons."""
        voters = self.points[self.order < _VOTERS / len(self.points)]
        fine, rings = self.shape(voters, 0), False
        for level in range(self.levels - 1):
            coarse = self.shape(voters, level + 1)
            as_thin = coarse.spreads < 2 * fine.spreads
            blob = ~fine.plane & ~fine.line
            ribbon = fine.plane & coarse.plane & ((fine.normal * coarse.normal).sum(-1).abs() < 0.8)
            strip = blob | (fine.plane & (coarse.spreads[:, 0] < 0.1 * coarse.spreads[:, 1]))
            noisy = (blob & ~coarse.line & as_thin[:, 0]) | (strip & coarse.line & as_thin[:, 1]) | ribbon
            share, ribbons = torch.stack([noisy, ribbon]).float().mean(1).tolist()
            if share < 0.5 and ribbons < 0.25:
                return level, rings
            fine, rings = coarse, rings or ribbons >= 0.25
        return 0, False  # No level shows a shape: the points fill a volume.

    def _widen(self, shape: Shape, queries: Tensor, base: int) -> Tensor:
        """Replace lines and blobs in `shape` where a coarser level shows a plane, and return where."""
        promoted, line = torch.zeros_like(shape.line), shape.line
        if self.levels == base + 1 or shape.plane.float().mean() > 0.9:  # The rest are edges and corners.
            return promoted
        if line.any():
            spreads = principal_axes(self.order.argsort()[None, :256], self.points)[0, 9:12]
            line = line & (spreads[0] > 0.02 * spreads[1])  # The lines of a flat cloud are all that it has.
        pending = line | ~(shape.plane | shape.line)
        for level in range(base + 1, self.levels):
            rows = (pending & ~promoted).nonzero()[:, 0]
            if not len(rows):
                break
            fine, coarse, steps = Shape(shape.values[rows]), self.shape(queries[rows], level), level - base
            # Along a curve a neighbourhood grows fourfold at each level, and across a surface twofold.
            # Noise is as thick at every level, and a curved surface is not.
            real = torch.where(
                fine.line,
                coarse.extent < 0.65 * 4**steps * fine.extent,
                coarse.spreads[:, 0] < 1.5 * fine.spreads[:, 0],
            )
            better = real & coarse.plane & (coarse.height < _THIN * coarse.spreads[:, 1])
            shape.values[rows] = torch.where(better[:, None], coarse.values, fine.values)
            promoted[rows] = better
        return promoted
