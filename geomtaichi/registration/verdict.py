"""The evidence that a pose is right. None of it depends on the `scale` that the user gave."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.ops import knn
from geomtaichi.registration import tuning
from geomtaichi.registration.descent import Problem
from geomtaichi.registration.poses import moved, size_of
from geomtaichi_kernels.clouds.principal import NORMAL
from geomtaichi_kernels.registration.residuals import (
    COUNT,
    RATIO,
    SCALE,
    WEIGHT,
    WIDEN,
    accumulate,
    gaps_of,
    normal_matrix,
)
from geomtaichi_kernels.registration.step import SCALE_PER_MEAN


class Evidence(NamedTuple):
    overlap: float  # The share of the scan that lies on the target, to within the noise.
    enough: bool  # Whether that is enough to judge by.
    contact: float  # Of the points over the target and close to it, the share that lie on it.
    agreement: float  # The same, among those that resist a motion, for the motion with the lowest share.
    constrained: bool  # Whether the points on the target resist every motion.

    @property
    def fits(self) -> bool:
        return self.enough and self.contact > tuning.LEAST_CONTACT

    def clearly_closer_than(self, other: "Evidence") -> bool:
        """By more than chance, and by more than it falls short of full contact itself."""
        shortfall = max(tuning.FULL_CONTACT - self.contact, 0)
        return self.contact - other.contact >= tuning.CONTACT_NOISE + shortfall

    @property
    def slides(self) -> bool:
        return self.fits and not self.constrained

    @property
    def agrees(self) -> bool:
        """The smaller the overlap, the more places there are where it could fit by chance."""
        least, most = tuning.AGREEMENT_RANGE
        return self.agreement > min(
            max(tuning.AGREEMENT - tuning.AGREEMENT_SLOPE * self.overlap, least), most
        )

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
        settings[:, SCALE] = (tuning.HEADROOM * asked).clamp(lowest, highest)
    # Noise in the normals makes a plane seem to resist sliding. Products of the target's normals with the
    # scan's are free of it, as the two have independent noise. A mesh's need no help from a sparse scan's.
    own = None if problem.target.mesh and problem.ours.noise > tuning.NOISY_NORMALS else problem.ours.rows
    plain = accumulate(pairs, settings)
    close = accumulate(pairs, settings, own)
    settings[:, WIDEN].fill_(tuning.BAND)
    band = accumulate(pairs, settings, own)

    basis = problem.freedom.basis(poses)
    count = close[:, COUNT]
    tolerance = settings[:, SCALE]
    matrices = normal_matrix(torch.stack([plain, close, band]))
    apparent, resisting, possible = basis.mT @ matrices @ basis
    doubt = (tuning.MOST_DOUBT * unit).maximum(tolerance / 2)
    needed = (tolerance / 4 / doubt).square()[:, None, None] * _mass(problem, poses)
    # Noise in the positions makes a line seem to resist rolling.
    needed.diagonal(dim1=1, dim2=2)[:, 3:] += 3 * problem.ours.noise**2 * close[:, WEIGHT, None]
    needed = basis.mT @ needed @ basis
    chance = (tuning.CHANCE / count.sqrt()).clamp(max=tuning.MOST_CHANCE)
    constrained = _positive(resisting - chance[:, None, None] * apparent - needed)
    shares = torch.arange(
        tuning.AGREEMENT_STEP, 1, tuning.AGREEMENT_STEP, dtype=poses.dtype, device=poses.device
    )[:, None, None, None]
    agreement = tuning.AGREEMENT_STEP * _positive(resisting - shares * possible).sum(0)

    total = pairs.weights.sum()
    # A small target may lie in a large scan. Among few points, a small share can fit by chance.
    enough = count > (tuning.LEAST_OVERLAP * unit.square() * total).maximum(
        (tuning.SHARE_OF_FEW * total).clamp(max=tuning.FEW_POINTS)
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
    return identity - tuning.NOT_A_LINE * torch.nn.functional.pad(spread, (3, 1, 3, 1))


def _positive(matrices: Tensor) -> Tensor:
    """Whether symmetric matrices are positive definite."""
    return torch.linalg.cholesky_ex(matrices).info == 0


def _off(problem: Problem, pose: Tensor) -> tuple[Tensor, Tensor]:
    """For the points that a pose is judged on: which are over the target, and which of those off it."""
    target, points = problem.target, problem.scan.points[: len(problem.ours.rows)]
    beyond = target.match(moved(pose[0], points).to(target.dtype)).beyond
    distance = gaps_of(problem.pair_first(len(points), pose), problem.settings(pose, problem.unit(pose)))[
        0, :, 0
    ]
    near = distance < tuning.OFF * problem.tolerance(pose)
    over = near | (~beyond & (distance < tuning.OVER * problem.unit(pose)))
    return over, over & ~near & problem.scan.on_surface(len(points))


def unexplained(problem: Problem, pose: Tensor) -> tuple[Tensor, float]:
    """Which points are over the target; and the share of the scan that is a surface over it, but off it."""
    over, off = _off(problem, pose)
    weights = problem.scan.weights[: len(off)]
    return over, float((weights * off).sum() / weights.sum())


def runs_on(problem: Problem, pose: Tensor) -> float:
    """The share of the scan that is off a mesh, yet in one plane with points on it nearby.

    Clutter stands apart or at an angle. A face that goes on where the model's ends is in the wrong place.
    """
    over, off = _off(problem, pose)
    points, normals = problem.scan.points[: len(off)], problem.ours.rows[:, NORMAL]
    on = (over & ~off).nonzero()[:, 0]
    if not problem.target.mesh or not len(on):
        return 0
    distance, nearest = (part[:, 0] for part in knn(points[off], points[on]))
    heights = ((points[off] - points[on[nearest]]) * normals[on[nearest]]).sum(1).abs()
    parallel = (normals[off] * normals[on[nearest]]).sum(1).abs() > tuning.PARALLEL
    level = parallel & (heights < problem.tolerance(pose)) & (distance < tuning.OVER * problem.unit(pose))
    return float(level.sum() / len(off))
