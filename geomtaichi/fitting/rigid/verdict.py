"""The evidence that a pose is right. None of it depends on the `scale` that the user gave."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.rigid.descent import Problem, State, descend, scale_from
from geomtaichi.fitting.rigid.poses import nudged, separation, size_of
from geomtaichi_kernels.clouds.residuals import COUNT, SCALE, WEIGHT, WIDEN
from geomtaichi_kernels.clouds.residuals import accumulate as sums_of

_BAND = 4  # Points within this many tolerances of the target could have fitted it.
_LEAST_OVERLAP = 0.08
_LEAST_CONTACT = 0.7  # Gaussian noise gives 0.94, and surfaces that cross give 0.25.
_MOST_DOUBT = 0.005  # The standard error of the pose in its loosest direction, over the radius.


class Evidence(NamedTuple):
    """For S poses of B scans. All but the last are (B, S)."""

    overlap: Tensor  # The share of the scan that lies on the target, to within the noise.
    enough: Tensor  # Whether that is enough to judge by.
    contact: Tensor  # Of the points over the target and close to it, the share that lie on it.
    agreement: Tensor  # The same, among those that resist a motion, for the motion with the lowest share.
    pinned: Tensor  # Whether the points on the target seem to resist every motion.
    firm: Tensor  # Whether they do so beyond doubt.
    stiffness: Tensor  # (B, S, n, n), how they resist the motions that are free, less what noise explains

    def take(self, chosen: Tensor) -> "Evidence":
        """For the poses `chosen` (B, K)."""
        stiffness = self.stiffness.take_along_dim(chosen[..., None, None], 1)
        return Evidence._make([*(part.gather(1, chosen) for part in self[:-1]), stiffness])

    @property
    def fits(self) -> Tensor:
        return self.enough & (self.contact > _LEAST_CONTACT)

    @property
    def agrees(self) -> Tensor:
        """The smaller the overlap, the more places there are where it could fit by chance."""
        return self.agreement > (0.85 - 0.5 * self.overlap).clamp(0.55, 0.8)

    @property
    def sound(self) -> Tensor:
        return self.fits & self.pinned & self.agrees


def judge(problem: Problem, poses: Tensor) -> Evidence:
    """The evidence for `poses` (B, S, 3, 4), from a sample of each scan."""
    scan, pairs = problem.scan, problem.pair(problem.scan.sample, poses)
    unit = problem.unit(poses)
    highest, lowest = problem.tolerance(poses), problem.tolerance(poses, noise=0)
    settings = problem.settings(poses, highest)
    for _ in range(2):  # A sparse cloud looks noisier than it is, and the residuals may show it.
        asked = scale_from(sums_of(pairs, settings), settings[..., SCALE])
        settings[..., SCALE] = (1.3 * asked).clamp(lowest, highest)
    # Noise in the normals makes a plane seem to resist sliding. Products of the target's normals with the
    # scan's are free of it, as the two have independent noise.
    plain, close = sums_of(pairs, settings), sums_of(pairs, settings, scan.patches)
    settings[..., WIDEN].fill_(_BAND)
    band = sums_of(pairs, settings, scan.patches)
    # A scan that is too sparse to have normals can still be judged on a mesh, whose own are exact.
    sparse = (highest > 0.05 * unit)[..., None] & problem.target.mesh
    if problem.target.mesh:
        close, band = plain.where(sparse, close), sums_of(pairs, settings).where(sparse, band)

    basis, count, tolerance = problem.freedom.basis(poses), close[..., COUNT], settings[..., SCALE]
    apparent, resisting, possible = (
        basis.mT @ sums[..., :64].unflatten(-1, (8, 8))[..., :7, :7] @ basis for sums in (plain, close, band)
    )
    identity = torch.eye(basis.shape[-1], dtype=poses.dtype, device=poses.device)
    doubt = (_MOST_DOUBT * unit).maximum(tolerance / 2)
    needed = (tolerance / 4 / doubt).square()[..., None, None] * (basis.mT @ _mass(problem, poses) @ basis)
    stiffness = resisting - (4 / count.sqrt()).clamp(max=0.3)[..., None, None] * apparent - needed
    ample = torch.where(sparse[..., 0], 0.01, 0.002) * close[..., WEIGHT] * unit.square()
    firm = _positive(resisting - 0.6 * apparent - ample[..., None, None] * identity)
    shares = torch.arange(0.025, 1, 0.025, dtype=poses.dtype, device=poses.device)[:, None, None, None, None]
    agreement = 0.025 * _positive(resisting - shares * possible).sum(0)

    total = scan.sample.weights.sum(1, keepdim=True)
    # A small target may lie in a large scan. Among few points, a small share can fit by chance.
    least = (_LEAST_OVERLAP * unit.square() * total).maximum((0.55 * total).clamp(max=30))
    contact = (close[..., WEIGHT] / band[..., WEIGHT]).nan_to_num()
    return Evidence(count / total, count > least, contact, agreement, _positive(stiffness), firm, stiffness)


def _mass(problem: Problem, poses: Tensor) -> Tensor:
    """(B, S, 7, 7): the mean square by which a step moves the scan, as if it were not quite a line."""
    frame, turn = problem.scan.frame, poses[..., :3] / size_of(poses)[..., None, None]
    spread = turn @ (frame.covariance / frame.radius.square())[:, None] @ turn.mT
    identity = torch.eye(7, dtype=poses.dtype, device=poses.device)
    return identity - 0.95 * torch.nn.functional.pad(spread, (3, 1, 3, 1))


def _positive(matrices: Tensor) -> Tensor:
    """Whether symmetric matrices are positive definite."""
    return torch.linalg.cholesky_ex(matrices).info == 0


def confirmed(problem: Problem, poses: Tensor) -> Evidence:
    """`judge` for one pose (B, 1, 3, 4) of each scan. One that is barely pinned is pushed each way along
    its two loosest directions, and has to come back."""
    evidence = judge(problem, poses)
    if not (evidence.sound & ~evidence.firm).any() or not any(problem.freedom.free):
        return evidence
    problem, unit = problem._replace(fixed_scale=None), problem.unit(poses)
    reach = (2 * problem.tolerance(poses)).clamp(0.04 * unit, 0.15 * unit)
    loosest = torch.linalg.eigh(evidence.stiffness.nan_to_num()).eigenvectors[..., :2]
    pushes = (problem.freedom.basis(poses) @ loosest)[:, 0].mT * reach[..., None]
    pushed = problem.freedom.project(nudged(poses, torch.cat([0 * pushes[:, :1], pushes, -pushes], 1)))
    state = State.start(pushed, reach.expand(pushed.shape[:2]))
    back = descend(problem, problem.scan.sample.head(1024), state, 15, tight=True).poses
    returned = (separation(back, back[:, :1]) < 0.4 * separation(pushed, poses))[:, 1:].all(1, keepdim=True)
    return evidence._replace(pinned=evidence.pinned & (evidence.firm | returned))


def unexplained(problem: Problem, poses: Tensor) -> Tensor:
    """(B, S): the share of the scan that is a surface over the target, but not on it."""
    sample = problem.scan.sample
    pairs = problem.pair(sample._replace(weights=sample.weights * problem.scan.on_surface), poses)
    near, far = (
        sums_of(pairs, problem.settings(poses, scale))[..., COUNT]
        for scale in (2 * problem.tolerance(poses), 0.4 * problem.unit(poses))
    )
    return (far - near) / sample.weights.sum(1, keepdim=True)


def reasons(evidence: Evidence, settled: Tensor, rivalled: Tensor) -> list[str]:
    """For one pose of each scan, why it is not called converged, or an empty string."""
    passed = evidence.enough, evidence.fits, evidence.pinned, evidence.agrees, settled, ~rivalled
    rows = torch.cat([evidence.overlap, evidence.contact, *passed], 1).tolist()
    return [
        next((text.format(overlap, contact) for text, flag in zip(_REASONS, flags) if not flag), "")
        for overlap, contact, *flags in rows
    ]


_ADVICE = '; a better initial pose may help, or starts="features"'
_REASONS = (
    "only {0:.0%} of the scan lies on the target" + _ADVICE,
    "the gaps are wider than the noise: only {1:.0%} of the points near the target lie on it" + _ADVICE,
    "the scan lies on the target, but could slide or turn there, as on a plane, a cylinder or a sphere",
    "{0:.0%} of the scan lies on the target, but the parts that would pin it there do not" + _ADVICE,
    "the pose was still moving; allow more steps",
    "{0:.0%} of the scan lies on the target, but another pose may fit as well or better" + _ADVICE,
)
