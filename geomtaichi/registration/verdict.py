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
    normal_matrix,
)
from geomtaichi_kernels.registration.step import SCALE_PER_MEAN

_BAND = 4  # Points within this many tolerances of the target could have fitted it.
_LEAST_OVERLAP = 0.08
_LEAST_CONTACT = 0.7  # Gaussian noise gives 0.94, and surfaces that cross give 0.25.
_MOST_DOUBT = 0.005  # The standard error of the pose in its loosest direction, over the radius.
_FEW_POINTS, _SHARE_OF_FEW = 30, 0.55  # So many points must fit, or this share of a scan that has too few.
# The agreement that is needed: a line that falls with the overlap, between two bounds.
_AGREEMENT, _AGREEMENT_SLOPE, _AGREEMENT_RANGE = 0.85, 0.5, (0.55, 0.8)
_AGREEMENT_STEP = 0.025  # It is measured to within this.
_HEADROOM = 1.3  # The tolerance over the scale that the residuals ask for.
_NOISY_NORMALS = 0.0125  # In a scan with more noise, the normals would only blur a mesh's.
_CHANCE, _MOST_CHANCE = 4, 0.3  # Noise may explain this over sqrt(points) of the resistance, up to a bound.
_NOT_A_LINE = 0.95  # The share of a scan's spread that counts, so that rolling a line still moves it.
_SURFACE_ROUGHNESS = 0.35  # A patch that is rougher than this share of its reach fills a volume.
_OFF, _OVER = 2, 0.4  # A point is off the target from so many tolerances, and over it up to so many radii.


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
        least, most = _AGREEMENT_RANGE
        return self.agreement > min(max(_AGREEMENT - _AGREEMENT_SLOPE * self.overlap, least), most)

    @property
    def accepted(self) -> bool:
        return self.fits and self.constrained and self.agrees


def judge(problem: Problem, poses: Tensor) -> list[Evidence]:
    """The evidence for each of `poses` (S, 3, 4)."""
    pairs = problem.pair_first(len(problem.ours.rows), poses)
    unit = problem.unit(poses)
    highest = problem.tolerance(poses)
    lowest = problem.tolerance(poses, 0)
    settings = problem.settings(poses, highest)
    for _ in range(2):  # A sparse cloud looks noisier than it is, and the residuals may show it.
        sums = accumulate(pairs, settings)
        asked = (SCALE_PER_MEAN * settings[:, SCALE] * sums[:, RATIO] / sums[:, WEIGHT]).nan_to_num(torch.inf)
        settings[:, SCALE] = (_HEADROOM * asked).clamp(lowest, highest)
    # Noise in the normals makes a plane seem to resist sliding. Products of the target's normals with the
    # scan's are free of it, as the two have independent noise. A mesh's need no help from a sparse scan's.
    own = None if problem.target.mesh and problem.ours.noise > _NOISY_NORMALS else problem.ours.rows
    plain = accumulate(pairs, settings)
    close = accumulate(pairs, settings, own)
    settings[:, WIDEN].fill_(_BAND)
    band = accumulate(pairs, settings, own)

    basis = problem.freedom.basis(poses)
    count = close[:, COUNT]
    tolerance = settings[:, SCALE]
    matrices = normal_matrix(torch.stack([plain, close, band]))
    apparent, resisting, possible = basis.mT @ matrices @ basis
    doubt = (_MOST_DOUBT * unit).maximum(tolerance / 2)
    needed = (tolerance / 4 / doubt).square()[:, None, None] * _mass(problem, poses)
    # Noise in the positions makes a line seem to resist rolling.
    needed.diagonal(dim1=1, dim2=2)[:, 3:] += 3 * problem.ours.noise**2 * close[:, WEIGHT, None]
    needed = basis.mT @ needed @ basis
    chance = (_CHANCE / count.sqrt()).clamp(max=_MOST_CHANCE)
    constrained = _positive(resisting - chance[:, None, None] * apparent - needed)
    shares = torch.arange(_AGREEMENT_STEP, 1, _AGREEMENT_STEP, dtype=poses.dtype, device=poses.device)[
        :, None, None, None
    ]
    agreement = _AGREEMENT_STEP * _positive(resisting - shares * possible).sum(0)

    total = pairs.weights.sum()
    # A small target may lie in a large scan. Among few points, a small share can fit by chance.
    enough = count > (_LEAST_OVERLAP * unit.square() * total).maximum(
        (_SHARE_OF_FEW * total).clamp(max=_FEW_POINTS)
    )
    contact = (close[:, WEIGHT] / band[:, WEIGHT]).nan_to_num()
    return [
        Evidence(*row)
        for row in torch.stack([count / total, enough, contact, agreement, constrained], 1).tolist()
    ]


def _mass(problem: Problem, poses: Tensor) -> Tensor:
    """(S, 7, 7): the mean square by which a step moves the scan, as if it were not quite a line."""
    frame = problem.scan.frame
    turn = poses[..., :3] / size_of(poses)[:, None, None]
    spread = turn @ frame.covariance @ turn.mT / frame.radius**2
    identity = torch.eye(7, dtype=poses.dtype, device=poses.device)
    return identity - _NOT_A_LINE * torch.nn.functional.pad(spread, (3, 1, 3, 1))


def _positive(matrices: Tensor) -> Tensor:
    """Whether symmetric matrices are positive definite."""
    return torch.linalg.cholesky_ex(matrices).info == 0


def unexplained(problem: Problem, pose: Tensor) -> float:
    """The share of the scan that is a surface over the target, but not on it."""
    patches = problem.ours.rows
    pairs = problem.pair_first(len(patches), pose)
    # A stray point has a patch too, but its neighbours fill a volume.
    surfaces = pairs._replace(
        weights=pairs.weights * (patches[:, ROUGH] < _SURFACE_ROUGHNESS * patches[:, REACH])
    )
    near, far = (
        accumulate(surfaces, problem.settings(pose, scale))[0, COUNT]
        for scale in (_OFF * problem.tolerance(pose), _OVER * problem.unit(pose))
    )
    return float((far - near) / pairs.weights.sum())
