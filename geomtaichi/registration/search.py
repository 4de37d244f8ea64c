"""Propose poses, refine them together, and keep the one with the best evidence."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.statistics import quantile
from geomtaichi.registration import tuning
from geomtaichi.registration.descent import Problem, State, descend
from geomtaichi.registration.features import feature_poses
from geomtaichi.registration.poses import join, size_of
from geomtaichi.registration.verdict import Evidence, judge
from geomtaichi.solve.targets.patches import MARKERS, describe, flattened, is_flat, lone_points, spacings
from geomtaichi_kernels.registration.residuals import COUNT, accumulate, gaps_of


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
    # A pose that is not accepted is no reason to leave a start that fits, unless it is clearly closer.
    (before,) = judge(problem, initial)
    if before.fits and not found.evidence.clearly_closer_than(before):
        state = State.start(initial, _narrow(problem, initial))
        state = descend(
            problem, state, tuning.MANY, min(steps, tuning.SETTLING_STEPS), damping=tuning.SETTLING_DAMPING
        )
        return found._replace(state=state)
    return found


def _narrow(problem: Problem, poses: Tensor) -> Tensor:
    return problem.tolerance(poses).maximum((problem.fixed_scale or 0) / size_of(poses))


def _attempt(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Found:
    # A wide scale reaches far, but can drag a scan off a right pose. A narrow one does neither.
    narrow = _narrow(problem, initial)
    near = narrow if problem.fixed_scale else problem.near_scale(initial)
    guess = tightened(problem, State.start(initial, near), steps)
    alternatives: tuple[Tensor, ...] = ()
    if starts == 1:
        found = finished(problem, guess, steps)
        if found.evidence.accepted:
            return found
        guess = found.state
    for finalists in lots(problem, initial, starts, steps):
        lot = _joined(State.start(initial, narrow), finalists)
        state = _joined(guess, tightened(problem, lot, steps))
        state = state.take(upright(problem, state.poses, initial))
        evidence = judge(problem, state.poses)
        best = max(range(len(evidence)), key=lambda i: _merit(evidence, i, starts == 1))
        found = finished(problem, State(*(part[best : best + 1] for part in state)), steps)
        guess = found.state
        alternatives = (*alternatives, state.poses)
        if found.evidence.accepted:
            break
    return found._replace(alternatives=alternatives)


def lots(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Iterator[State]:
    """The finalists of every lot of proposals."""
    return (_finalists(problem, proposals, steps) for proposals in _proposals(problem, initial, starts))


def _joined(first: State, second: State) -> State:
    return State(*map(torch.cat, zip(first, second)))


def tightened(problem: Problem, state: State, steps: int = tuning.QUICK_STEPS) -> State:
    return descend(problem, state, tuning.SOME, min(steps, tuning.QUICK_STEPS))


def finished(problem: Problem, state: State, steps: int) -> Found:
    """One pose, refined on the points by which it is judged."""
    state = descend(problem, state, len(problem.ours.rows), steps)
    return Found(state, judge(problem, state.poses)[0])


def _closer(problem: Problem) -> Problem:
    """What holds a scan, like an object on a floor, may be lost in the sample or in the noise."""
    scan = problem.scan
    target = problem.target
    theirs = problem.theirs if target.mesh else flattened(target.rounded, problem.theirs)
    return problem._replace(ours=flattened(scan.rounded, describe(scan.rounded, tuning.MANY)), theirs=theirs)


def _as_lone_points(problem: Problem) -> Problem | None:
    """Points on a plane are held if the target has those very points, unless any place would do."""
    scan = problem.scan
    target = problem.target
    if target.mesh:
        return None
    apart = spacings(target.rounded)
    close, wide = quantile(apart, 0.25), quantile(apart, 0.75)
    if not tuning.SPARSE < close < tuning.IRREGULAR * wide:  # Dense, or a grid.
        return None
    ours = lone_points(scan.rounded, tuning.SAMPLE)
    theirs = lone_points(target.rounded, len(target.points))
    return problem._replace(ours=ours._replace(noise=0), theirs=theirs)


def _merit(evidence: list[Evidence], which: int, stay: bool) -> tuple[float, ...]:
    """With `stay`, the first pose wins unless another is clearly better."""
    qualities = [each.agreement if each.accepted else each.contact for each in evidence]
    own = evidence[which]
    kept = stay and which == 0 and qualities[0] > max(qualities) - tuning.CLEARLY_BETTER
    return own.accepted, own.fits, kept and own.fits, own.agrees, own.overlap * qualities[which] ** 4


def upright(problem: Problem, poses: Tensor, initial: Tensor) -> Tensor:
    """(S,): the first pose, and those that do not turn a planar scan over into its own mirror image."""
    first = torch.arange(len(poses), device=poses.device) == 0
    if len(problem.scan.points) <= MARKERS or not is_flat(problem.scan.rounded):
        return torch.ones_like(first)
    normal = torch.linalg.eigh(problem.scan.frame.covariance).eigenvectors[:, 0]
    return first | (
        torch.cosine_similarity(poses[..., :3] @ normal, initial[..., :3] @ normal) > tuning.TURNED_OVER
    )


def _wide(problem: Problem, poses: Tensor) -> Proposals:
    """With a scale that takes in most of the scan, however far away it is."""
    distance = gaps_of(problem.pair_first(tuning.FEW, poses), problem.settings(poses, problem.unit(poses)))[
        ..., 0
    ]
    scale = (2 * quantile(distance.nan_to_num(torch.inf), 0.5)).clamp(min=tuning.FAR)
    return Proposals(State.start(poses, scale), torch.ones_like(scale))


def _proposals(problem: Problem, initial: Tensor, starts: int | str) -> Iterator[Proposals]:
    """Each lot is made only if those before gave no pose that is accepted."""
    if isinstance(starts, str):
        for cells in tuning.CELLS:
            poses = problem.freedom.project(feature_poses(problem, initial, cells))
            scale = problem.near_scale(poses)
            yield Proposals(State.start(poses, scale), torch.zeros_like(scale))
    elif starts == 1:
        unit = problem.unit(initial)
        scales = torch.cat([_wide(problem, initial).state.scale, tuning.FAR * unit, tuning.MIDDLE * unit])
        yield Proposals(State.start(initial, scales), torch.arange(3, device=initial.device) == 0)
    else:  # Centre on centre, turned every way. In a similarity the units may differ, so radii are matched.
        linear = initial[..., :3] / (size_of(initial) if problem.freedom.scales else 1)
        turned = join(problem.freedom.turns(starts - 1) @ linear, initial.new_zeros(3))
        yield _wide(problem, torch.cat([initial, problem.freedom.project(turned)]))


def close_count(problem: Problem, poses: Tensor, scale: Tensor) -> Tensor:
    """(S,): about how many of some points lie within `scale` of the target."""
    settings = problem.settings(poses, scale.expand(len(poses)))
    return accumulate(problem.pair_first(tuning.SOME, poses), settings)[:, COUNT]


def _finalists(problem: Problem, proposals: Proposals, steps: int) -> State:
    """The few poses that end with most points close to the target, and fewest just further off."""
    state, pull = proposals
    if len(pull) > tuning.FINALISTS:
        state = descend(problem, state, tuning.FEW, min(steps, tuning.QUICK_STEPS), tight=False, pull=pull)
        scale = problem.tolerance(state.poses).maximum(state.scale.min())
        close, near = (close_count(problem, state.poses, factor * scale) for factor in (1, 4))
        best = (close**3 / near.clamp(min=1).square()).topk(tuning.FINALISTS).indices
        state = state.take(best)
        pull = pull[best]
    return descend(problem, state, tuning.SOME, min(steps, tuning.FINALIST_STEPS), tight=False, pull=pull)
