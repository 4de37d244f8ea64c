"""The large planes of a cloud, such as floors and walls, found one after another by consensus.

A few neighbours give a floor noisy normals, which resist a slide more than a small object on it does.
A lone ring of a lidar gives it none at all. The whole plane gives both the right one.
"""

import torch
from torch import Tensor

from geomtaichi.families.neighbors import find_euclidean
from geomtaichi.fitting.frame import scrambled
from geomtaichi_kernels.clouds.principal import principal_axes

_MOST_PLANES = 10
_CANDIDATES, _VOTERS = 192, 1024


def large_planes(points: Tensor, normals: Tensor, loose: Tensor, noise: Tensor, least: float) -> Tensor:
    """For each of `points` (N, 3), the normal (N, 3) of its plane, or zero.

    A plane holds at least the share `least` of the points. They have to agree with it in their `normals`
    (N, 3), unless those are `loose` (N,).
    """
    found, slack = torch.zeros_like(points), (3.5 * noise).clamp(min=1e-5)
    rows = scrambled(len(points), points.device).argsort()
    for _ in range(_MOST_PLANES):
        if len(rows) < max(least * len(points), 32):
            break
        rest, own, free = points[rows], normals[rows], loose[rows]
        few, voters = rest[:_CANDIDATES], slice(_VOTERS)
        local = principal_axes(find_euclidean(few, few, k=8)[1], few)
        heights = local[:, :3] @ rest[voters].T - (local[:, :3] * local[:, 12:]).sum(-1, keepdim=True)
        votes = (heights.abs() < slack) & (((local[:, :3] @ own[voters].T).abs() > 0.9) | free[voters])
        count, best = votes.sum(1).max(0)
        if count * len(rows) < 0.5 * least * len(points) * votes.shape[1]:
            break
        plane = local[best]
        for _ in range(3):
            inside = ((rest - plane[12:]) @ plane[:3]).abs() < slack
            inside &= ((own @ plane[:3]).abs() > 0.9) | free
            plane = principal_axes(inside.nonzero().T, rest)[0] if inside.any() else plane
        if inside.sum() >= least * len(points) and plane[10] > 0.05 * plane[11]:
            found[rows[inside]] = plane[:3]
        rows = rows[~inside]
    return found
