"""Poses from matches of local shape, with no guess.

Both shapes are thinned to one grid. Each point gets a histogram of the angles between it and its
neighbours, after the point feature histograms of Rusu et al. (2009), and is matched to the most alike.
Most matches are wrong. The right ones keep their distances from each other, and are found by second-order
spatial compatibility (Chen et al., CVPR 2022). Nothing is random.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.statistics import quantile
from geomtaichi.core.vectors import matmul
from geomtaichi.ops import knn
from geomtaichi.ops.clouds import voxel_downsample
from geomtaichi.registration import tuning
from geomtaichi.registration.descent import Problem
from geomtaichi.registration.poses import fitted, size_of
from geomtaichi_kernels.clouds.principal import (
    NORMAL,
    principal_axes,
)
from geomtaichi_kernels.registration.features import compatibility, histograms


class _Keypoints(NamedTuple):
    points: Tensor  # (N, 3), in cells
    normals: Tensor
    descriptors: Tensor


def feature_poses(problem: Problem, initial: Tensor, cells: int) -> Tensor:
    """Likely poses (S, 3, 4), of the size of `initial` (1, 3, 4) or, in a similarity, the target's."""
    target = problem.target
    count = 5 * tuning.MOST_CELLS
    ours = problem.scan.rounded[:count][problem.scan.on_surface(count)]
    theirs = (
        target.sample(count)[0].float() if target.mesh else target.rounded[:count][target.on_surface(count)]
    )
    theirs = theirs[torch.randperm(len(theirs), generator=torch.Generator().manual_seed(0), device="cpu")]
    sizes = [float(size_of(initial)), *([1.0] if problem.freedom.scales else [])]
    return torch.cat([size * _poses(ours, theirs / size, cells) for size in sizes])


def _poses(ours: Tensor, theirs: Tensor, cells: int) -> Tensor:
    """Rigid poses (S, 3, 4) from one cloud to another, with about `cells` on the smaller."""
    if len(ours) * len(theirs) <= tuning.ALL_PAIRS**2:
        cell = tuning.MARKER_CELL * float(quantile(knn(ours, ours, 2).distance[:, 1], 0.5))
        ends = torch.stack([ours.repeat_interleave(len(theirs), 0), theirs.repeat(len(ours), 1)]) / cell
        normals = torch.zeros_like(ends)
    else:
        (ours, our_area), (theirs, their_area) = _surface(ours), _surface(theirs)
        cell = max(min(our_area, their_area) / cells, max(our_area, their_area) / tuning.MOST_CELLS) ** 0.5
        a, b = _keypoints(ours / cell), _keypoints(theirs / cell)
        here, there = _match(a.descriptors, b.descriptors)
        ends = torch.stack([a.points[here], b.points[there]])
        normals = torch.stack([a.normals[here], b.normals[there]])
    poses = _consensus(ends, normals)
    poses[..., 3] *= cell
    return poses


def _surface(points: Tensor) -> tuple[Tensor, float]:
    """The shuffled `points` that are not far away, and the area that they cover."""
    few = points[: tuning.AREA_SAMPLE]
    k = min(tuning.LOCAL, len(few))
    area = torch.pi / k * knn(few, few, k).distance[:, -1].square().sum()
    return points[points.abs().amax(-1) < tuning.FARTHEST], float(area)


def _keypoints(points: Tensor) -> _Keypoints:
    points = voxel_downsample(points, 1.0).points
    neighbors = knn(points, points, tuning.DESCRIPTOR_NEIGHBORS, radius=tuning.DESCRIPTOR_RADIUS).index
    normals = principal_axes(neighbors[:, : tuning.NORMAL_NEIGHBORS], points)[:, NORMAL]
    counts = histograms(points, normals, neighbors, tuning.DESCRIPTOR_RADIUS)
    # The distance between roots of histograms is Hellinger's, which their largest bins do not rule.
    return _Keypoints(points, normals, (counts / counts.sum(-1, keepdim=True).clamp(min=1)).sqrt())


def _match(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of each that are alike. The shape with fewer points asks, as more of them have a partner."""
    if len(ours) > len(theirs):
        return _match(theirs, ours)[::-1]
    if len(ours) > tuning.MATCHES:  # Leave out the commonest shapes, such as a floor.
        rows = (
            knn(ours, ours[:: len(ours) // tuning.COMMON_SAMPLE], 4)
            .distance[:, -1]
            .topk(tuning.MATCHES)
            .indices
        )
    else:
        rows = torch.arange(len(ours), device=ours.device)
    k = min(max(1, int(tuning.MATCHES / len(rows) + 0.25)), tuning.MOST_PARTNERS, len(theirs))
    return rows.repeat_interleave(k), knn(ours[rows], theirs, k).index.flatten()


def _consensus(ends: Tensor, normals: Tensor) -> Tensor:
    """Different poses (S, 3, 4) that many of the matches `ends` (2, M, 3) agree on, best first."""
    agree = compatibility(ends, normals, 1.0)
    degree = agree.sum(1)
    seeds = (agree @ degree).topk(min(tuning.SEEDS, len(agree))).indices
    common = (agree[seeds] @ agree) * agree[seeds]  # For each partner of a seed, how many they share.
    weights, group = common.topk(min(tuning.GROUP, len(agree)))
    within = agree[group[:, :, None], group[:, None, :]]
    for _ in range(3):  # Towards the leading eigenvector, which marks the largest clique.
        weights = weights * (within * weights[:, None]).sum(-1)
        weights = weights / weights.amax(1, keepdim=True).clamp(min=1e-30)
    weights = torch.zeros_like(common).scatter_(1, group, weights).scatter_(1, seeds[:, None], 1.0)
    source, target = ends
    support = _support(fitted(source, target, weights).float(), source, target)
    chosen = []
    score = support.sum(1)
    for _ in range(tuning.POSES):  # A match counts for one pose only, so that the next is different.
        chosen.append(support.index_select(0, score.argmax()[None]))
        support = support * (chosen[-1] == 0)
        score = support.sum(1)
    return fitted(source, target, torch.cat(chosen))


def _support(poses: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Weights (S, M) that fall to zero for the matches that a pose misses by two cells."""
    gaps = matmul(poses[..., :3].flatten(0, 1), source.T).unflatten(0, (-1, 3)) + poses[..., 3:] - target.T
    return (1 - gaps.square().sum(1) / 4).clamp(min=0)
