"""The evidence that a pose is right. None of it depends on the `scale` that the user gave."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.registration.descent import Problem
from geomtaichi.registration.poses import size_of
from geomtaichi_kernels.registration.residuals import (
    COUNT,
    RATIO,
    REACH,
    ROUGH,
    SCALE,
    WEIGHT,
    WIDEN,
    accumulate,
)
from geomtaichi_kernels.registration.step import SCALE_PER_MEAN

_BAND = 4  # Points within this many tolerances of the target could have fitted it.
_LEAST_OVERLAP = 0.08
_LEAST_CONTACT = 0.7  # Gaussian noise gives 0.94, and surfaces that cross give 0.25.
_MOST_DOUBT = 0.005  # The standard error of the pose in its loosest direction, over the radius.


class Evidence(NamedTuple):
    overlap: float  # The share of the scan that lies on the target, to within the noise.
    enough: bool  # Whether that is enough to judge by.
    contact: float  # Of the points over the target and close to it, the share that lie on it.
    agreement: float  # The same, among those that resist a motion, for the motion with the lowest share.
    constrained: bool  # Whether the points on the target resist every motion.

    @property
    def fits(self) -> bool:
        return self.enough and self.contact > _LEAST_CONTACT

    @property
    def slides(self) -> bool:
        return self.fits and not self.constrained

    @property
    def agrees(self) -> bool:
        """The smaller the overlap, the more places there are where it could fit by chance."""
        return self.agreement > min(max(0.85 - 0.5 * self.overlap, 0.55), 0.8)

    @property
    def accepted(self) -> bool:
        return self.fits and self.constrained and self.agrees


def judge(problem: Problem, poses: Tensor) -> list[Evidence]:
    """The evidence for each of `poses` (S, 3, 4)."""
    pairs, unit = problem.pair_first(len(problem.ours.rows), poses), problem.unit(poses)
    highest, lowest = problem.tolerance(poses), problem.tolerance(poses, 0)
    settings = problem.settings(poses, highest)
    for _ in range(2):  # A sparse cloud looks noisier than it is, and the residuals may show it.
        sums = accumulate(pairs, settings)
        asked = (SCALE_PER_MEAN * settings[:, SCALE] * sums[:, RATIO] / sums[:, WEIGHT]).nan_to_num(torch.inf)
        settings[:, SCALE] = (1.3 * asked).clamp(lowest, highest)
    # Noise in the normals makes a plane seem to resist sliding. Products of the target's normals with the
    # scan's are free of it, as the two have independent noise. A mesh's need no help from a sparse scan's.
    own = None if problem.target.mesh and problem.ours.noise > 0.0125 else problem.ours.rows
    plain, close = accumulate(pairs, settings), accumulate(pairs, settings, own)
    settings[:, WIDEN].fill_(_BAND)
    band = accumulate(pairs, settings, own)

    basis, count, tolerance = problem.freedom.basis(poses), close[:, COUNT], settings[:, SCALE]
    matrices = torch.stack([plain, close, band])[..., :64].unflatten(-1, (8, 8))[..., :7, :7]
    apparent, resisting, possible = basis.mT @ matrices @ basis
    doubt = (_MOST_DOUBT * unit).maximum(tolerance / 2)
    needed = (tolerance / 4 / doubt).square()[:, None, None] * _mass(problem, poses)
    # Noise in the positions makes a line seem to resist rolling.
    needed.diagonal(dim1=1, dim2=2)[:, 3:] += 3 * problem.ours.noise**2 * close[:, WEIGHT, None]
    needed = basis.mT @ needed @ basis
    constrained = _positive(resisting - (4 / count.sqrt()).clamp(max=0.3)[:, None, None] * apparent - needed)
    shares = torch.arange(0.025, 1, 0.025, dtype=poses.dtype, device=poses.device)[:, None, None, None]
    agreement = 0.025 * _positive(resisting - shares * possible).sum(0)

    total = pairs.weights.sum()
    # A small target may lie in a large scan. Among few points, a small share can fit by chance.
    enough = count > (_LEAST_OVERLAP * unit.square() * total).maximum((0.55 * total).clamp(max=30))
    contact = (close[:, WEIGHT] / band[:, WEIGHT]).nan_to_num()
    return [
        Evidence(*row)
        for row in torch.stack([count / total, enough, contact, agreement, constrained], 1).tolist()
    ]


def _mass(problem: Problem, poses: Tensor) -> Tensor:
    """(S, 7, 7): the mean square by which a step moves the scan, as if it were not quite a line."""
    frame, turn = problem.scan.frame, poses[..., :3] / size_of(poses)[:, None, None]
    spread = turn @ frame.covariance @ turn.mT / frame.radius**2
    identity = torch.eye(7, dtype=poses.dtype, device=poses.device)
    return identity - 0.95 * torch.nn.functional.pad(spread, (3, 1, 3, 1))


def _positive(matrices: Tensor) -> Tensor:
    """Whether symmetric matrices are positive definite."""
    return torch.linalg.cholesky_ex(matrices).info == 0


def unexplained(problem: Problem, pose: Tensor) -> float:
    """The share of the scan that is a surface over the target, but not on it."""
    patches = problem.ours.rows
    pairs = problem.pair_first(len(patches), pose)
    # A stray point has a patch too, but its neighbours fill a volume.
    surfaces = pairs._replace(weights=pairs.weights * (patches[:, ROUGH] < 0.35 * patches[:, REACH]))
    near, far = (
        accumulate(surfaces, problem.settings(pose, scale))[0, COUNT]
        for scale in (2 * problem.tolerance(pose), 0.4 * problem.unit(pose))
    )
    return float((far - near) / pairs.weights.sum())
