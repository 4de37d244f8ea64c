"""Normals and local frames of clouds."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.normals import plane_normal
from geomtaichi.compat.pytorch3d.clouds import real_points
from geomtaichi.core.checks import check_count
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.value_checks import require
from geomtaichi.core.vectors import cross, unit
from geomtaichi.ops.clouds import own_neighbors


def _neighborhoods(pointclouds: Any, size: int) -> tuple[Tensor, Tensor]:
    """Each point's neighbours (N, P, size), and the points (N, P, 3)."""
    points, real = real_points("pointclouds", pointclouds)
    if points.shape[2] != 3:
        raise ValueError("The pointclouds argument has to be of shape (minibatch, N, 3)")
    k, lengths = check_count("neighborhood_size", size, 1), real.sum(1)
    points = require(points, lengths > k, "neighborhood_size has to be less than the size of each cloud.")
    return own_neighbors(points, k, lengths), points


def _offsets(hits: Tensor, points: Tensor) -> Tensor:
    return take_corners(points, hits.long()) - points[:, :, None]


def _towards_most(axes: Tensor, offsets: Tensor) -> Tensor:
    ahead = ((offsets.detach() * axes.detach()[:, :, None]).sum(-1) > 0).sum(-1, keepdim=True)
    return torch.where(2 * ahead < offsets.shape[2], -axes, axes)


def estimate_pointcloud_normals(
    pointclouds: Any,
    neighborhood_size: int = 50,
    disambiguate_directions: bool = True,
    *,
    use_symeig_workaround: bool = True,
) -> Tensor:
    """Unit normals (N, P, 3) of `pointclouds` (N, P, 3) or `Pointclouds`, and zeros for padding.

    With `disambiguate_directions` each points to the side where at least half of its neighbours are
    (Tombari et al., 2010), which on a convex shape is the inside. The last flag has no effect.
    """
    hits, points = _neighborhoods(pointclouds, neighborhood_size)
    normals = plane_normal(hits, points)
    return _towards_most(normals, _offsets(hits, points.detach())) if disambiguate_directions else normals


def estimate_pointcloud_local_coord_frames(
    pointclouds: Any,
    neighborhood_size: int = 50,
    disambiguate_directions: bool = True,
    *,
    use_symeig_workaround: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each neighbourhood's variances (N, P, 3) along its principal axes, rising, and those axes as the
    columns of (N, P, 3, 3). The first is the normal. The arguments are as for
    `estimate_pointcloud_normals`."""
    hits, points = _neighborhoods(pointclouds, neighborhood_size)
    normal, offsets = plane_normal(hits, points), _offsets(hits, points)
    centred = offsets - offsets.mean(2, keepdim=True)

    def along(axis: Tensor) -> Tensor:
        return (centred * axis[:, :, None]).sum(-1)

    # Any two axes across the normal, turned by the angle that takes away their covariance.
    u = unit(cross(normal, torch.nn.functional.one_hot(normal.abs().argmin(-1), 3).to(normal)))
    v = cross(normal, u)
    a, b = along(u), along(v)
    cosine, sine = unit(torch.stack([(a * a - b * b).sum(-1), 2 * (a * b).sum(-1)], -1)).split(1, -1)
    angle = torch.atan2(sine, cosine + (sine == 0) * (cosine == 0)) / 2
    longest = angle.cos() * u + angle.sin() * v
    if disambiguate_directions:
        normal, longest = _towards_most(normal, offsets), _towards_most(longest, offsets)
    axes = normal, cross(normal, longest), longest
    return torch.stack([along(axis).square().mean(-1) for axis in axes], -1), torch.stack(axes, -1)
