"""Normals for a cloud, and thinning one."""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.neighbors import find_euclidean
from geomtaichi.autograd.functions.normals import plane_normal
from geomtaichi.autograd.functions.voxels import number_voxels, rows_for
from geomtaichi.core.checks import as_floats, check_count, check_shape
from geomtaichi.core.gathers import leading_rows, sum_corners, take_rows
from geomtaichi.core.tracing import plain_eager
from geomtaichi.core.value_checks import checked_lengths
from geomtaichi.ops.alignment import align
from geomtaichi_kernels.geometry.hits import MISSING


class Voxels(NamedTuple):
    """The voxels that hold a point, in order of x, then y, then z.

    Attributes:
        points: (..., M, 3), the mean of each one's points; in a batch, zero beyond `lengths`.
        lengths: (...) int64, how many there are.
        voxel: (..., N) int64, the row of `points` for each given point, or -1 if it is not finite.
    """

    points: Tensor
    lengths: Tensor
    voxel: Tensor


def own_neighbors(points: Tensor, k: int, lengths: Tensor | None) -> Tensor:
    """The hits (..., N, k) of a cloud in itself. Its padding has none."""
    hits = find_euclidean(points, points, k=k, lengths=lengths)[0]
    return (
        hits if lengths is None else hits.where(leading_rows(lengths, points.shape[-2])[..., None], MISSING)
    )


def estimate_normals(
    points: Tensor, k: int = 16, *, lengths: Tensor | None = None, viewpoint: Tensor | None = None
) -> Tensor:
    """Unit normals (..., N, 3) of `points` (..., N, 3): the thinnest axis of each one's `k` nearest.

    Args:
        k: at least 3. A point is one of its own neighbours.
        lengths: (...) integers. Only that many leading points of each cloud count; the rest get zeros.
        viewpoint: (..., 3), such as the scanner's position, which the normals then face. By default they
            face away from the cloud's mean, which is outward only on a shape that is roughly convex.

    Where the neighbours lie on a line, the normal is some direction across it. A point that is not finite
    gets NaN, and is nobody's neighbour.
    """
    check_shape("points", points, "N", 3)
    k, eye = check_count("k", k, 3), None
    if viewpoint is None:
        (points,) = as_floats(points=points)
    else:
        check_shape("viewpoint", viewpoint, 3)
        points, eye = as_floats(points=points, viewpoint=viewpoint[..., None, :])
    lengths = None if lengths is None else checked_lengths("lengths", lengths, points)
    points, lengths, eye = align(points=points, lengths=lengths, viewpoint=eye)
    if plain_eager(points) and points.sum().isfinite():
        return _normals(points, k, lengths, eye)
    # Move the points that count to the front, where `lengths` can select them.
    real = leading_rows(
        points.new_full((), points.shape[-2], dtype=torch.int64) if lengths is None else lengths,
        points.shape[-2],
    )
    good = real & points.isfinite().all(-1)
    places = torch.where(good, good.cumsum(-1) - 1, -1)
    packed = sum_corners(points.where(good[..., None], 0)[..., None, :], places[..., None], points.shape[-2])
    normals = take_rows(_normals(packed, k, good.sum(-1), eye), places)
    return normals.masked_fill((real & ~good)[..., None], torch.nan)


def _normals(points: Tensor, k: int, lengths: Tensor | None, eye: Tensor | None) -> Tensor:
    normals, fixed = plane_normal(own_neighbors(points, k, lengths), points), points.detach().double()
    if lengths is not None:
        fixed = fixed.where(leading_rows(lengths, points.shape[-2])[..., None], 0)
    if eye is not None:
        outward = eye.detach() - fixed
    else:
        count = points.shape[-2] if lengths is None else lengths[..., None, None]
        outward = fixed - (fixed / count).sum(-2, keepdim=True)
        # On a flat cloud that is rounding noise, and all keep the one side that the kernel chose.
        rounding = 16 * torch.finfo(points.dtype).eps * (fixed.abs() + outward.abs()).sum(-1, keepdim=True)
        outward = outward + rounding * normals.detach()
    return torch.where((normals.detach() * outward).sum(-1, keepdim=True) < 0, -normals, normals)


def voxel_downsample(points: Tensor, size: float) -> Voxels:
    """The mean of `points` (..., N, 3) in each cube of side `size`, on a grid with a corner at the origin.

    Points that are not finite are left out, so NaN pads a batch. M is the largest number of voxels in
    the batch; under `torch.compile` and `torch.export` it is N. The means are differentiable.
    """
    check_shape("points", points, "N", 3)
    if isinstance(size, bool) or not isinstance(size, (float, int, Real)):
        raise TypeError(f"size must be a number, got {type(size).__name__}")
    if not 0 < size < math.inf:
        raise ValueError(f"size must be positive and finite, got {size}")
    (points,) = as_floats(points=points)
    voxel, lengths = number_voxels(
        points, points.new_ones((1,) * points.ndim, dtype=torch.float64) * float(size)
    )
    with_ones = torch.nn.functional.pad(points.double(), (0, 1), value=1)
    sums = sum_corners(with_ones[..., None, :], voxel[..., None], rows_for(lengths, points.shape[-2]))
    return Voxels((sums[..., :3] / sums[..., 3:].detach().clamp(min=1)).to(points.dtype), lengths, voxel)
