"""Propose poses, refine them together, and keep the one with the best evidence."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.statistics import quantile
from geomtaichi.registration.descent import Problem, State, descend
from geomtaichi.registration.features import feature_poses
from geomtaichi.registration.poses import join, rotation, separation, size_of
from geomtaichi.registration.verdict import Evidence, judge, unexplained
from geomtaichi.solve.targets.patches import MARKERS, describe, flattened, is_flat, lone_points, spacings
from geomtaichi_kernels.registration.residuals import COUNT, accumulate, gaps_of

_FEW, _SOME, SAMPLE, MANY = 200, 512, 2048, 16_384  # The points of each stage.
_NEAR, _MIDDLE, _FAR = 0.08, 0.16, 0.4  # Robust scales to start from, in units of the smaller shape's radius.
_APART = 0.25  # Poses this far apart are different answers.
_FINALISTS = 4
_CELLS = 1000, 2500, 400  # How finely the smaller shape is cut for its features, in the order of trying.
_QUICK_STEPS, _FINALIST_STEPS, _RIVAL_STEPS = 15, 40, 8  # The most that proposals get, at each stage.
_SETTLING_STEPS, _SETTLING_DAMPING = 2, 0.05  # For a scan that is left where it was.
_FULL_CONTACT, _CONTACT_NOISE = 0.93, 0.03  # What Gaussian noise gives, and how much that varies.
_CLEARLY_BETTER = 0.05  # The gain in quality for which the guess is given up.
_SPARSE, _IRREGULAR = 0.006, 0.7  # For lone points: the least spacing, and the most between its quartiles.
_TURNED_OVER = -0.9  # The cosine between a plane's two normals.
_SMALL_OVERLAP, _TINY_OVERLAP = 0.4, 0.15  # Under the first, many places fit. Under the second, any may.
# The share of the scan that is over the target and off it: the most against a small overlap, and what counts
# as none beside a large one.
_MOST_LEFT, _NONE_LEFT = 0.4, 0.03
_AS_GOOD, _BETTER, _PROMISING = 0.95, 1.03, 0.9  # A rival's overlap, against the pose's own.


class Proposals(NamedTuple):
    state: State
    pull: Tensor  # (S,): whether points beyond the target's border count, which draws a scan from afar


class Found(NamedTuple):
    state: State  # of one pose
    evidence: Evidence
    alternatives: tuple[Tensor, ...] = ()  # the finalists (S, 3, 4) of each lot of proposals


def search(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Found:
    """The best pose from `initial` (1, 3, 4) and the other `starts`."""
    found = _attempt(problem, initial, starts, steps)
    if found.evidence.slides and len(problem.scan.points) > MARKERS:
        again = _attempt(_closer(problem), initial, starts, steps)
        found = again if again.evidence.agrees else found
    if found.evidence.slides and (lone := _as_lone_points(problem)):
        again = _attempt(lone, initial if starts == 1 else found.state.poses, 1, steps)
        found = again if again.evidence.accepted else found
    if found.evidence.accepted:
        return found
    # With no evidence for a move, a scan that fitted as well at the start only settles where it was.
    (before,) = judge(problem, initial)
    doubt = _CONTACT_NOISE + max(_FULL_CONTACT - found.evidence.contact, 0)  # A poor fit proves less.
    if before.fits and before.contact > found.evidence.contact - doubt:
        state = State.start(initial, _narrow(problem, initial))
        state = descend(problem, state, MANY, min(steps, _SETTLING_STEPS), damping=_SETTLING_DAMPING)
        return found._replace(state=state)
    return found


def _narrow(problem: Problem, poses: Tensor) -> Tensor:
    return problem.tolerance(poses).maximum((problem.fixed_scale or 0) / size_of(poses))


def _attempt(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Found:
    # A wide scale reaches far, but can drag a scan off a right pose. A narrow one does neither.
    narrow = _narrow(problem, initial)
    near = narrow if problem.fixed_scale else narrow.maximum(_NEAR * problem.unit(initial))
    guess = _tightened(problem, State.start(initial, near), steps)
    alternatives: tuple[Tensor, ...] = ()
    if starts == 1:
        found = _finished(problem, guess, steps)
        if found.evidence.accepted:
            return found
        guess = found.state
    for proposals in _proposals(problem, initial, starts):
        lot = _joined(State.start(initial, narrow), _finalists(problem, proposals, steps))
        state = _joined(guess, _tightened(problem, lot, steps))
        state = state.take(_upright(problem, state.poses, initial))
        evidence = judge(problem, state.poses)
        best = max(range(len(evidence)), key=lambda i: _merit(evidence, i, starts == 1))
        found = _finished(problem, State(*(part[best : best + 1] for part in state)), steps)
        guess = found.state
        alternatives = (*alternatives, state.poses)
        if found.evidence.accepted:
            break
    return found._replace(alternatives=alternatives)


def _joined(first: State, second: State) -> State:
    return State(*map(torch.cat, zip(first, second)))


def _tightened(problem: Problem, state: State, steps: int = _QUICK_STEPS) -> State:
    return descend(problem, state, _SOME, min(steps, _QUICK_STEPS))


def _finished(problem: Problem, state: State, steps: int) -> Found:
    """One pose, refined on the points by which it is judged."""
    state = descend(problem, state, len(problem.ours.rows), steps)
    return Found(state, judge(problem, state.poses)[0])


def _closer(problem: Problem) -> Problem:
    """What holds a scan, like an object on a floor, may be lost in the sample or in the noise."""
    scan = problem.scan
    target = problem.target
    theirs = problem.theirs if target.mesh else flattened(target.rounded, problem.theirs)
    return problem._replace(ours=flattened(scan.rounded, describe(scan.rounded, MANY)), theirs=theirs)


def _as_lone_points(problem: Problem) -> Problem | None:
    """Points on a plane are held if the target has those very points, unless any place would do."""
    scan = problem.scan
    target = problem.target
    if target.mesh:
        return None
    apart = spacings(target.rounded)
    close, wide = quantile(apart, 0.25), quantile(apart, 0.75)
    if not _SPARSE < close < _IRREGULAR * wide:  # Dense, or a grid.
        return None
    ours = lone_points(scan.rounded, SAMPLE)
    theirs = lone_points(target.rounded, len(target.points))
    return problem._replace(ours=ours._replace(noise=0), theirs=theirs)


def _merit(evidence: list[Evidence], which: int, stay: bool) -> tuple[float, ...]:
    """With `stay`, the first pose wins unless another is clearly better."""
    qualities = [each.agreement if each.accepted else each.contact for each in evidence]
    own = evidence[which]
    kept = stay and which == 0 and qualities[0] > max(qualities) - _CLEARLY_BETTER
    return own.accepted, own.fits, kept and own.fits, own.agrees, own.overlap * qualities[which] ** 4


def _upright(problem: Problem, poses: Tensor, initial: Tensor) -> Tensor:
    """(S,): the first pose, and those that do not turn a planar scan over into its own mirror image."""
    first = torch.arange(len(poses), device=poses.device) == 0
    if len(problem.scan.points) <= MARKERS or not is_flat(problem.scan.rounded):
        return torch.ones_like(first)
    normal = torch.linalg.eigh(problem.scan.frame.covariance).eigenvectors[:, 0]
    return first | (
        torch.cosine_similarity(poses[..., :3] @ normal, initial[..., :3] @ normal) > _TURNED_OVER
    )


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
        scales = torch.cat([_wide(problem, initial).state.scale, _FAR * unit, _MIDDLE * unit])
        yield Proposals(State.start(initial, scales), torch.arange(3, device=initial.device) == 0)
    else:  # Centre on centre, turned every way. In a similarity the units may differ, so radii are matched.
        linear = initial[..., :3] / (size_of(initial) if problem.freedom.scales else 1)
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
        state = descend(problem, state, _FEW, min(steps, _QUICK_STEPS), tight=False, pull=pull)
        scale = problem.tolerance(state.poses).maximum(state.scale.min())
        close, near = (_close(problem, state.poses, factor * scale) for factor in (1, 4))
        best = (close**3 / near.clamp(min=1).square()).topk(_FINALISTS).indices
        state = state.take(best)
        pull = pull[best]
    return descend(problem, state, _SOME, min(steps, _FINALIST_STEPS), tight=False, pull=pull)


def ambiguous(problem: Problem, found: Found, initial: Tensor, guessed: bool, starts: int | str) -> bool:
    """Whether an accepted pose explains only part of what it could, and another explains about as much.

    Any corner of a box fits any other, and a room fits itself when turned, but for its furniture.
    """
    pose = found.state.poses
    overlap = found.evidence.overlap
    alternatives = list(found.alternatives)
    far = bool(separation(initial, pose) > _APART)
    small = overlap < _SMALL_OVERLAP
    if not far and (guessed or small):
        return False
    left = unexplained(problem, pose)
    problem = problem._replace(fixed_scale=None)
    # Where two scans of one shape part, one of them ends. Where two shapes only touch, both go on.
    if small and (overlap < _TINY_OVERLAP * float(problem.unit(pose)) ** 2 or left > _MOST_LEFT * overlap):
        return True
    if not small and left < _NONE_LEFT:
        return False
    if not far:  # The common case, in which features would cost more than the rest.
        alternatives = [_half_turns(problem, pose)]
    elif starts != "features":
        proposals = next(_proposals(problem, initial, "features"))
        alternatives.append(_tightened(problem, _finalists(problem, proposals, _QUICK_STEPS)).poses)
    poses = torch.cat([pose, *alternatives])
    poses = poses[_upright(problem, poses, initial) & (separation(poses, pose) > _APART)]
    least = overlap * (_AS_GOOD if far else _BETTER)  # To be near the start is evidence too.
    return len(poses) > 0 and any(other.fits and other.overlap > least for other in judge(problem, poses))


def _half_turns(problem: Problem, pose: Tensor) -> Tensor:
    """Up to three poses (S, 3, 4), turned about the scan's principal axes, that promise to fit as well."""
    axes = torch.linalg.eigh(problem.scan.frame.covariance).eigenvectors
    turned = problem.freedom.project(join(pose[..., :3] @ rotation(0.0, axes.T), pose[..., 3]))
    poses = descend(problem, State.start(turned, _FAR * problem.unit(turned)), _FEW, _RIVAL_STEPS).poses
    close = _close(problem, torch.cat([pose, poses]), _NEAR * problem.unit(pose))
    poses = poses[close[1:] > _PROMISING * close[0]]
    return _tightened(problem, State.start(poses, _NEAR * problem.unit(poses))).poses if len(poses) else poses
