"""Propose poses, refine them together, and keep the one with the best evidence."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.frame import quantile
from geomtaichi.fitting.patches import MARKERS, describe, is_flat, lone_points, spacings
from geomtaichi.fitting.rigid.descent import Problem, State, descend
from geomtaichi.fitting.rigid.features import feature_poses
from geomtaichi.fitting.rigid.poses import join, rotation, separation, size_of
from geomtaichi.fitting.rigid.verdict import Evidence, judge, unexplained
from geomtaichi_kernels.clouds.residuals import COUNT, accumulate, gaps_of

_FEW, _SOME, SAMPLE, MANY = 200, 512, 2048, 16_384  # The points of each stage.
_NEAR, _FAR = 0.08, 0.4  # Robust scales to start from, in units of the smaller shape's radius.
_APART = 0.25  # Poses this far apart are different answers.
_FINALISTS = 4
_CELLS = 1000, 2500, 400  # How finely the smaller shape is cut for its features, in the order of trying.


class Proposals(NamedTuple):
    state: State
    pull: Tensor  # (S,): whether points beyond the target's border count, which draws a scan from afar


class Found(NamedTuple):
    state: State  # of one pose
    evidence: Evidence


def search(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Found:
    """The best pose from `initial` (1, 3, 4) and the other `starts`."""
    # A wide scale reaches far, but can drag a scan off a right pose. A narrow one does neither.
    narrow = problem.tolerance(initial).maximum((problem.fixed_scale or 0) / size_of(initial))
    scales = (
        narrow if problem.fixed_scale else torch.cat([narrow, narrow.maximum(_NEAR * problem.unit(initial))])
    )
    guess = State.start(initial, scales)
    if starts == 1:
        found = _finished(
            problem, descend(problem, State.start(initial, scales[-1:]), _SOME, min(steps, 15)), steps
        )
        if found.evidence.accepted:
            return found
    for proposals in _proposals(problem, initial, starts):
        state = descend(
            problem,
            State(*map(torch.cat, zip(guess, _finalists(problem, proposals, steps)))),
            _SOME,
            min(steps, 15),
        )
        evidence, upright = judge(problem, state.poses), _upright(problem, state.poses, initial)
        best = max(
            range(len(evidence)), key=lambda i: (i == 0 or upright[i], _merit(evidence, i, starts == 1))
        )
        found = _finished(problem, State(*(part[best : best + 1] for part in state)), steps)
        if found.evidence.accepted:
            return found
        guess = found.state
    for other in _other_models(problem, found.evidence):
        again = _finished(
            other, State.start(initial if starts == 1 else found.state.poses, scales[-1:]), steps
        )
        if again.evidence.accepted:
            return again
    # With no evidence for a move, a scan that fitted as well at the start only settles where it was.
    (before,) = judge(problem, initial)
    if before.fits and before.contact > found.evidence.contact - 0.03 - max(0.93 - found.evidence.contact, 0):
        return found._replace(
            state=descend(problem, State.start(initial, narrow), MANY, min(steps, 2), damping=0.05)
        )
    return found


def _finished(problem: Problem, state: State, steps: int) -> Found:
    """One pose, refined on the points by which it is judged."""
    state = descend(problem, state, len(problem.ours.rows), steps)
    return Found(state, judge(problem, state.poses)[0])


def _other_models(problem: Problem, evidence: Evidence) -> list[Problem]:
    """Ways to look again at a scan that lies on the target, but is not held there."""
    scan, target, others = problem.scan, problem.target, []
    # What holds it may be too small to show in the sample, like an object on a wide floor.
    if evidence.fits and len(scan.points) > 2 * SAMPLE:
        others.append(problem._replace(ours=describe(scan.rounded, MANY)))
    # Points on a plane are held if the target has those very points, unless any place would do.
    if evidence.fits and not evidence.constrained and not target.mesh:
        close, wide = (quantile(spacings(target.rounded), share) for share in (0.25, 0.75))
        if 0.006 < close < 0.7 * wide:
            ours, theirs = lone_points(scan.rounded, SAMPLE), lone_points(target.rounded, len(target.points))
            others.append(problem._replace(ours=ours._replace(noise=0), theirs=theirs))
    return others


def _merit(evidence: list[Evidence], which: int, stay: bool) -> tuple[float, ...]:
    """With `stay`, the first pose wins unless another is clearly better."""
    qualities = [each.agreement if each.accepted else each.contact for each in evidence]
    own, kept = evidence[which], stay and which == 0 and qualities[0] > max(qualities) - 0.05
    return own.accepted, own.fits, kept and own.fits, own.overlap * qualities[which] ** 4


def _upright(problem: Problem, poses: Tensor, initial: Tensor) -> list[bool]:
    """Whether each pose keeps a planar scan's side up. Turned over, it would be its own mirror image."""
    if len(problem.scan.points) <= MARKERS or not is_flat(problem.scan.rounded):
        return [True] * len(poses)
    normal = torch.linalg.eigh(problem.scan.frame.covariance).eigenvectors[:, 0]
    return (torch.cosine_similarity(poses[..., :3] @ normal, initial[..., :3] @ normal) > -0.9).tolist()


def _wide(problem: Problem, poses: Tensor) -> Proposals:
    """With a scale that takes in most of the scan, however far away it is."""
    distance = gaps_of(problem.pair_first(_FEW, poses), problem.settings(poses, problem.unit(poses)))[..., 0]
    scale = (2 * quantile(distance.nan_to_num(torch.inf), 0.5)).clamp(min=_FAR)
    return Proposals(State.start(poses, scale), torch.ones_like(scale))


def _proposals(problem: Problem, initial: Tensor, starts: int | str) -> Iterator[Proposals]:
    """Each lot is made only if those before gave no pose that is accepted."""
    if isinstance(starts, str):
        for cells in _CELLS:
            poses = problem.freedom.project(feature_poses(problem, initial, cells))
            scale = problem.tolerance(poses).maximum(_NEAR * problem.unit(poses))
            yield Proposals(State.start(poses, scale), torch.zeros_like(scale))
    elif starts == 1:
        unit = problem.unit(initial)
        scales = torch.cat([_wide(problem, initial).state.scale, _FAR * unit, 0.4 * _FAR * unit])
        yield Proposals(State.start(initial, scales), torch.arange(3, device=initial.device) == 0)
    else:  # Centre on centre, turned every way. In a similarity the units may differ, so radii are matched.
        linear = initial[..., :3] / (size_of(initial) if problem.freedom.free[6] else 1)
        turned = join(problem.freedom.turns(starts - 1) @ linear, initial.new_zeros(3))
        yield _wide(problem, torch.cat([initial, problem.freedom.project(turned)]))


def _close(problem: Problem, poses: Tensor, scale: Tensor) -> Tensor:
    """(S,): about how many of some points lie within `scale` of the target."""
    settings = problem.settings(poses, scale.expand(len(poses)))
    return accumulate(problem.pair_first(_SOME, poses), settings)[:, COUNT]


def _finalists(problem: Problem, proposals: Proposals, steps: int) -> State:
    """The few poses that end with most points close to the target, and fewest just further off."""
    state, pull = proposals
    if len(pull) > _FINALISTS:
        state = descend(problem, state, _FEW, min(steps, 15), tight=False, pull=pull)
        scale = problem.tolerance(state.poses).maximum(state.scale.min())
        close, near = (_close(problem, state.poses, factor * scale) for factor in (1, 4))
        best = (close**3 / near.clamp(min=1).square()).topk(_FINALISTS).indices
        state, pull = state.take(best), pull[best]
    return descend(problem, state, _SOME, min(steps, 40), tight=False, pull=pull)


def ambiguous(problem: Problem, found: Found, initial: Tensor, guessed: bool) -> bool:
    """Whether an accepted pose may fit by chance."""
    pose, overlap = found.state.poses, found.evidence.overlap
    far = bool(separation(initial, pose) > _APART)
    if overlap < 0.4:
        # Where two scans of one shape part, one of them ends. Where two shapes only touch, both go on.
        return far and (
            overlap < 0.15 * float(problem.unit(pose)) ** 2 or unexplained(problem, pose) > 0.4 * overlap
        )
    if (guessed and not far) or unexplained(problem, pose) < 0.03:
        return False
    # A room fits itself when it is turned half way round, but for its furniture.
    problem, axes = (
        problem._replace(fixed_scale=None),
        torch.linalg.eigh(problem.scan.frame.covariance).eigenvectors,
    )
    turned = problem.freedom.project(join(pose[..., :3] @ rotation(0.0, axes.T), pose[..., 3]))
    rivals = descend(problem, State.start(turned, _FAR * problem.unit(turned)), _FEW, 8).poses
    close = _close(problem, torch.cat([pose, rivals]), _NEAR * problem.unit(pose))
    rivals = rivals[(close[1:] > 0.9 * close[0]) & (separation(rivals, pose) > _APART)]
    if not len(rivals):
        return False
    rivals = descend(problem, State.start(rivals, _NEAR * problem.unit(rivals)), _SOME, 15).poses
    return any(other.accepted and other.overlap > 1.03 * overlap for other in judge(problem, rivals))
