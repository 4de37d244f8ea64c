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
from geomtaichi.core.statistics import quantile
from geomtaichi.core.vectors import matmul
from geomtaichi.ops import knn
from geomtaichi_kernels.clouds.principal import (
    AXES,
    MEAN,
    MIDDLE,
    NORMAL,
    SPREADS,
    THINNEST,
    WIDEST,
    principal_axes,
)
from geomtaichi_kernels.registration.residuals import PATCH, RANK

NEIGHBORS = 14
MARKERS = 32  # So few points show no surface.
_THIN = 0.3  # A spread that is less than this share of the next counts as none.
_PLANAR, _PLANAR_SAMPLE = 0.02, 256  # The same share for a whole cloud, and the points that it is judged on.
_THINNING = 4  # Each coarser copy has this fraction of the points, and so twice the spacing.
_THICKER = 1.5  # A coarser plane that is thicker by more than this is curved, and not just noisy.
_DEVIATIONS = 4  # A point further than this from a coarser plane is not on it.
_MOSTLY, _RARELY = 0.5, 0.25  # Shares of a cloud's patches that make it a surface, and a volume.
_NOISE_QUANTILE = 0.4  # Under the median, as edges and curves thicken some patches.
_REACH, _LARGEST = 0.9, 4  # A patch's radius over its extent, and the most that has over the usual one.
_LARGE_PLANE, _PARALLEL = 0.2, 0.9  # Its least share of the patches, and the cosine within which they lie.
_PLANE_DEVIATIONS, _LEAST_SLACK = 3.5, 1e-5  # Its half-thickness, and float32's rounding in the unit frame.
_PLANE_SEEDS, _PLANE_VOTERS, _PLANE_ROUNDS = 64, 1024, 4
_SPACING_SAMPLE = 2048
_LONE_NOISE = 0.03  # Lone points show no noise, so it is taken as this share of their spacing.


class Patches(NamedTuple):
    rows: Tensor  # (P, PATCH), in float64
    noise: float  # the usual distance of a point from the surface


def is_flat(points: Tensor) -> bool:
    """Whether a cloud lies in one plane, going by the first of its shuffled `points` (N, 3)."""
    spreads = principal_axes(
        torch.arange(min(len(points), _PLANAR_SAMPLE), device=points.device)[None], points
    )[0, SPREADS]
    return bool(spreads[0] < _PLANAR * spreads[1])


def _kinds(shapes: Tensor) -> tuple[Tensor, Tensor]:
    line = shapes[:, MIDDLE] < _THIN * shapes[:, WIDEST]
    return line, (shapes[:, THINNEST] < _THIN * shapes[:, MIDDLE]) & ~line


def _shapes(queries: Tensor, points: Tensor, tree: Sequence[Tensor], flat: bool) -> tuple[Tensor, Tensor]:
    """The principal axes (P, COLUMNS) round `queries`, and how far (P,) each stands for the surface."""
    fine = principal_axes(find_euclidean(queries, points, k=NEIGHBORS, kept=tree)[1], points)
    extent = fine[:, SPREADS].norm(dim=1)
    fewer = points[: len(points) // _THINNING]
    if len(fewer) < _THINNING * NEIGHBORS:
        return fine, extent
    tree = keep_tree(fewer, watch=False)
    nearest = find_euclidean(queries, fewer, kept=tree)[1][:, 0]
    coarse, wide = (part.index_select(0, nearest) for part in _shapes(fewer, fewer, tree, flat))
    (line, plane), (long, level) = _kinds(fine), _kinds(coarse)
    height = ((queries - coarse[:, MEAN]) * coarse[:, NORMAL]).sum(1).abs()
    # Noise is as thick at every scale, and a curved surface is not. The lines of a flat cloud are all that it
    # has. In a volume, some neighbourhoods look thin by chance.
    shaped = (long | level) & ((long | level).float().mean() > _MOSTLY)
    better = torch.where(
        plane,
        level & (coarse[:, THINNEST] < _THICKER * fine[:, THINNEST]),
        torch.where(line, level & (not flat), shaped),
    )
    better &= height < _DEVIATIONS * coarse[:, THINNEST]
    return torch.where(better[:, None], coarse, fine), torch.where(better & line, wide, extent)


def describe(points: Tensor, count: int, tree: Sequence[Tensor] = ()) -> Patches:
    """The first `count` of distinct, shuffled `points` (N, 3), whose `tree` may be known."""
    if len(points) <= MARKERS:
        return lone_points(points, count)
    shapes, extent = _shapes(points[:count], points, tree, is_flat(points))
    line, plane = _kinds(shapes)
    spreads = shapes[:, SPREADS]
    volume = ~plane & ~line & ((line | plane).float().mean() < _RARELY)
    rough = torch.where(line, spreads[:, 1], spreads[:, 0])
    noise, usual = quantile(rough, _NOISE_QUANTILE), quantile(extent, 0.5)
    # A line among surfaces is the scanner's, and another sweep draws it elsewhere.
    rough = torch.where(line & (plane.float().mean() > _MOSTLY), extent, rough)
    # In a volume, each axis counts by how thin the neighbourhood is along it.
    shares = torch.where(volume[:, None], (spreads[:, :1] / spreads).square(), 1)
    axes = (shapes[:, AXES].unflatten(1, (3, 3)) * shares[..., None]).flatten(1)
    extra = 3 * (rough.square() - noise.square()).clamp(min=0).sqrt() * ~volume
    rest = torch.stack([extra, _REACH * extent.minimum(_LARGEST * usual), 1 + line + 2 * volume], 1)
    return Patches(torch.cat([axes, rest], 1).double(), float(noise))


def flattened(points: Tensor, patches: Patches) -> Patches:
    """The `patches` of the first of `points` (N, 3), with one normal for each large plane, by consensus.

    A few neighbours give a floor noisy normals, which resist a slide more than a small object on it does.
    """
    rows = patches.rows.clone()
    slack = max(_PLANE_DEVIATIONS * patches.noise, _LEAST_SLACK)
    rest = (rows[:, RANK] == 1).nonzero()[:, 0]
    while len(rest) > _LARGE_PLANE * len(rows):
        places = points[rest]
        normals = rows[rest, NORMAL].float()
        heights = matmul(normals[:_PLANE_SEEDS], places[:_PLANE_VOTERS].T) - (normals * places)[
            :_PLANE_SEEDS
        ].sum(1, keepdim=True)
        best = (heights.abs() < slack).sum(1).argmax()
        center = places[best]
        normal = normals[best]
        for _ in range(_PLANE_ROUNDS):
            inside = (((places - center) @ normal).abs() < slack) & ((normals @ normal).abs() > _PARALLEL)
            plane = principal_axes(inside.nonzero().T, places)[0]
            normal, center = plane[NORMAL], plane[MEAN]
        if inside.sum() < _LARGE_PLANE * len(rows):
            break
        rows[rest[inside], NORMAL] = normal.double()
        rest = rest[~inside]
    return patches._replace(rows=rows)


def spacings(points: Tensor) -> Tensor:
    """How far some of the shuffled `points` are from their nearest neighbours."""
    return knn(points[:_SPACING_SAMPLE], points, 2).distance[:, 1]


def lone_points(points: Tensor, count: int) -> Patches:
    """As `describe`, for a cloud whose very points are expected in the other."""
    rows = points.new_zeros(min(count, len(points)), PATCH, dtype=torch.float64)
    rows[:, AXES] = torch.eye(3, device=points.device).flatten()
    rows[:, RANK] = 3
    return Patches(rows, _LONE_NOISE * float(quantile(spacings(points), 0.5)))
