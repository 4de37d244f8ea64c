"""What a cloud is like around each of its points: a disc, a piece of line, or a lone point.

The kind follows from the principal axes of the point's neighbours (Demantké et al., 2011). They are taken
from a thinner copy of the cloud wherever that shows a plane better: under noise, on a floor, or between a
lidar's rings.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.neighbors import find_euclidean
from geomtaichi.autograd.functions.trees import keep_tree
from geomtaichi.core.vectors import matmul
from geomtaichi.ops import knn
from geomtaichi.solve.targets.frame import quantile
from geomtaichi_kernels.clouds.principal import principal_axes
from geomtaichi_kernels.registration.residuals import PATCH, RANK

NEIGHBORS = 14
MARKERS = 32  # So few points show no surface.
_THIN = 0.3  # A spread that is less than this share of the next counts as none.


class Patches(NamedTuple):
    rows: Tensor  # (P, PATCH), in float64
    noise: float  # the usual distance of a point from the surface


def is_flat(points: Tensor) -> bool:
    """Whether a cloud lies in one plane, going by the first of its shuffled `points` (N, 3)."""
    spreads = principal_axes(torch.arange(min(len(points), 256), device=points.device)[None], points)[0, 9:12]
    return bool(spreads[0] < 0.02 * spreads[1])


def _kinds(shapes: Tensor) -> tuple[Tensor, Tensor]:
    line = shapes[:, 10] < _THIN * shapes[:, 11]
    return line, (shapes[:, 9] < _THIN * shapes[:, 10]) & ~line


def _shapes(queries: Tensor, points: Tensor, tree: Sequence[Tensor], flat: bool) -> tuple[Tensor, Tensor]:
    """The principal axes (P, COLUMNS) round `queries`, and how far (P,) each stands for the surface."""
    fine = principal_axes(find_euclidean(queries, points, k=NEIGHBORS, kept=tree)[1], points)
    extent, fewer = fine[:, 9:12].norm(dim=1), points[: len(points) // 4]
    if len(fewer) < 4 * NEIGHBORS:
        return fine, extent
    tree = keep_tree(fewer, watch=False)
    nearest = find_euclidean(queries, fewer, kept=tree)[1][:, 0]
    coarse, wide = (part.index_select(0, nearest) for part in _shapes(fewer, fewer, tree, flat))
    (line, plane), (long, level) = _kinds(fine), _kinds(coarse)
    height = ((queries - coarse[:, 12:]) * coarse[:, :3]).sum(1).abs()
    # Noise is as thick at every scale, and a curved surface is not. The lines of a flat cloud are all that it
    # has. In a volume, some neighbourhoods look thin by chance.
    shaped = (long | level) & ((long | level).float().mean() > 0.5)
    better = torch.where(
        plane, level & (coarse[:, 9] < 1.5 * fine[:, 9]), torch.where(line, level & (not flat), shaped)
    )
    better &= height < 4 * coarse[:, 9]
    return torch.where(better[:, None], coarse, fine), torch.where(better & line, wide, extent)


def describe(points: Tensor, count: int, tree: Sequence[Tensor] = ()) -> Patches:
    """The first `count` of distinct, shuffled `points` (N, 3), whose `tree` may be known."""
    if len(points) <= MARKERS:
        return lone_points(points, count)
    shapes, extent = _shapes(points[:count], points, tree, is_flat(points))
    (line, plane), spreads = _kinds(shapes), shapes[:, 9:12]
    volume = ~plane & ~line & ((line | plane).float().mean() < 0.25)
    rough = torch.where(line, spreads[:, 1], spreads[:, 0])
    noise, usual = quantile(rough, 0.4), quantile(extent, 0.5)
    # A line among surfaces is the scanner's, and another sweep draws it elsewhere.
    rough = torch.where(line & (plane.float().mean() > 0.5), extent, rough)
    # In a volume, each axis counts by how thin the neighbourhood is along it.
    shares = torch.where(volume[:, None], (spreads[:, :1] / spreads).square(), 1)
    axes = (shapes[:, :9].unflatten(1, (3, 3)) * shares[..., None]).flatten(1)
    extra = 3 * (rough.square() - noise.square()).clamp(min=0).sqrt() * ~volume
    rest = torch.stack([extra, 0.9 * extent.minimum(4 * usual), 1 + line + 2 * volume], 1)
    return Patches(torch.cat([axes, rest], 1).double(), float(noise))


def flattened(points: Tensor, patches: Patches) -> Patches:
    """The `patches` of the first of `points` (N, 3), with one normal for each large plane, by consensus.

    A few neighbours give a floor noisy normals, which resist a slide more than a small object on it does.
    """
    rows, slack = patches.rows.clone(), max(3.5 * patches.noise, 1e-5)
    rest = (rows[:, RANK] == 1).nonzero()[:, 0]
    while len(rest) > 0.2 * len(rows):
        places, normals = points[rest], rows[rest, :3].float()
        heights = matmul(normals[:64], places[:1024].T) - (normals * places)[:64].sum(1, keepdim=True)
        best = (heights.abs() < slack).sum(1).argmax()
        center, normal = places[best], normals[best]
        for _ in range(4):
            inside = (((places - center) @ normal).abs() < slack) & ((normals @ normal).abs() > 0.9)
            normal, _, _, _, center = principal_axes(inside.nonzero().T, places)[0].split(3)
        if inside.sum() < 0.2 * len(rows):
            break
        rows[rest[inside], :3], rest = normal.double(), rest[~inside]
    return patches._replace(rows=rows)


def spacings(points: Tensor) -> Tensor:
    """How far some of the shuffled `points` are from their nearest neighbours."""
    return knn(points[:2048], points, 2).distance[:, 1]


def lone_points(points: Tensor, count: int) -> Patches:
    """As `describe`, for a cloud whose very points are expected in the other."""
    rows = points.new_zeros(min(count, len(points)), PATCH, dtype=torch.float64)
    rows[:, 0:9:4], rows[:, RANK] = 1, 3
    return Patches(rows, 0.03 * float(quantile(spacings(points), 0.5)))
