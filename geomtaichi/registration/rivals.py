"""An accepted pose against the others that could be right: any corner of a box fits any other, and a room
fits itself when turned, but for its furniture."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.registration import tuning
from geomtaichi.registration.descent import Problem, State, descend
from geomtaichi.registration.poses import join, moved, rotation, separation
from geomtaichi.registration.search import Found, close_count, finished, lots, tightened, upright
from geomtaichi.registration.verdict import judge, runs_on, unexplained
from geomtaichi.status import Status
from geomtaichi_kernels.registration.residuals import gaps_of


class Outcome(NamedTuple):
    found: Found
    doubt: Status | None = None


def challenged(problem: Problem, found: Found, initial: Tensor, guessed: bool, steps: int) -> Outcome:
    """The best of the accepted pose and its rivals, and what is left to doubt about it."""
    free = problem._replace(fixed_scale=None)
    others, searched = [*found.alternatives], False
    for _ in range(tuning.CHALLENGES):
        pose = found.state.poses
        far = bool(separation(initial, pose) > tuning.APART)
        over, left = unexplained(free, pose)
        if (
            far
            and not searched
            and (left > tuning.NONE_LEFT or found.evidence.overlap < tuning.SMALL_OVERLAP)
        ):
            others += [
                lot.poses
                for wider in ("features", tuning.SPIRAL)
                for lot in lots(free, initial, wider, steps)
            ]
            searched = True
        poses = _promising(free, pose, torch.cat([_turned(free, pose), *others]), initial)
        gains = _gains(free, found.state, poses, over)
        if not (gains > tuning.SIGNIFICANT).any():
            break
        best = poses.take(gains.argmax()[None])
        if not (winner := finished(problem, best, steps)).evidence.accepted:
            return Outcome(found, Status.AMBIGUOUS)
        others.append(pose)
        found = winner
    else:
        return Outcome(found, Status.AMBIGUOUS)
    if left > tuning.NONE_LEFT and runs_on(free, pose) > tuning.MOST_RUNNING_ON:
        return Outcome(found, Status.POOR_FIT)
    if not far and (guessed or found.evidence.overlap < tuning.SMALL_OVERLAP):
        return Outcome(found)
    return Outcome(found, Status.AMBIGUOUS if _in_doubt(free, found, poses.poses, gains, far, left) else None)


def _in_doubt(problem: Problem, found: Found, rivals: Tensor, gains: Tensor, far: bool, left: float) -> bool:
    """Whether a pose that no rival beats may still be wrong. To be near the start is evidence for it."""
    pose, overlap = found.state.poses, found.evidence.overlap
    small = overlap < tuning.SMALL_OVERLAP
    # Where two scans of one shape part, one of them ends. Where two shapes only touch, both go on.
    if small and (
        overlap < tuning.TINY_OVERLAP * float(problem.unit(pose)) ** 2 or left > tuning.MOST_LEFT * overlap
    ):
        return True
    clean = not small and left < tuning.NONE_LEFT
    if clean:
        rivals = rivals[(gains > -tuning.TIED) & far]
    least = overlap * (tuning.AS_GOOD if far else tuning.BETTER)
    return any(
        other.fits and other.overlap > least and not _is_symmetry(problem, pose[0], rival)
        for rival, other in zip(rivals, judge(problem, rivals) if len(rivals) else ())
    )


def _spread_turns(covariance: Tensor) -> Tensor:
    """Rotations (S, 3, 3) about the principal axes that about keep a shape's spread, as a symmetry must."""
    axes = torch.linalg.eigh(covariance).eigenvectors.T
    halves = torch.arange(1, tuning.TURNS, dtype=axes.dtype, device=axes.device)[:, None, None] * (
        math.pi / tuning.TURNS
    )
    turns = rotation(halves.cos()[..., None], halves.sin() * axes)
    # A half turn across an axis of symmetry may be about any line, which a further turn about it covers.
    turns = torch.cat([turns, turns @ rotation(0.0, axes.roll(1, 0))]).flatten(0, 1)
    turns = turns[
        (turns @ covariance @ turns.mT - covariance).norm(dim=(1, 2)) < tuning.SAME_SPREAD * covariance.norm()
    ]
    return turns[~(torch.cdist(turns.flatten(1), turns.flatten(1)) < 0.1).tril(-1).any(1)]


def _turned(problem: Problem, pose: Tensor) -> Tensor:
    """The pose (1, 3, 4) after the target's near symmetries and the scan's half turns, roughly refined."""
    axes = torch.linalg.eigh(problem.scan.frame.covariance).eigenvectors
    own = join(pose[..., :3] @ rotation(0.0, axes.T), pose[..., 3])
    turned = problem.freedom.project(torch.cat([own, _spread_turns(problem.target.frame.covariance) @ pose]))
    state = State.start(turned, tuning.RIVAL_SCALE * problem.unit(turned))
    return descend(problem, state, tuning.RIVAL_POINTS, tuning.RIVAL_STEPS).poses


def _promising(problem: Problem, pose: Tensor, poses: Tensor, initial: Tensor) -> State:
    """Those of `poses` that are other answers and bring about as many points close, refined."""
    poses = torch.cat([pose, poses])
    scale = problem.near_scale(pose)
    close = close_count(problem, poses, scale)
    apart = separation(poses[:, None], poses) > tuning.APART
    repeated = (~apart & (close > close[:, None])).any(1)
    poses = poses[
        upright(problem, poses, initial) & apart[0] & ~repeated & (close > tuning.PROMISING * close[0])
    ]
    state = State.start(poses, scale.expand(len(poses)))
    if len(poses):
        state = tightened(problem, state)
    return state.take(separation(state.poses, pose) > tuning.APART)


def _gains(problem: Problem, own: State, rivals: State, over: Tensor) -> Tensor:
    """(S,): by how many standard errors each rival fits better, in a paired test.

    It takes only the points that the pose has `over` the target. So a larger overlap alone gains nothing.
    """
    if not len(rivals.poses):
        return rivals.scale
    poses = torch.cat([own.poses, rivals.poses])
    scale = rivals.scale.minimum(own.scale)
    pairs = problem.pair_first(len(over), poses)
    distance = gaps_of(pairs, problem.settings(poses, problem.unit(poses)))[..., 0].nan_to_num(torch.inf)
    ours, theirs = (1 / (1 + (part / scale[:, None]) ** 4) for part in (distance[:1], distance[1:]))
    changes = (theirs - ours) * over * pairs.weights
    return changes.sum(1) / (changes.square().sum(1) + 1).sqrt()


def _is_symmetry(problem: Problem, pose: Tensor, rival: Tensor) -> bool:
    """Whether the move from one pose (3, 4) to the other takes the target onto itself."""
    points = problem.target.sample(len(problem.ours.rows))[0]
    inverse = torch.linalg.inv(pose[:, :3])
    turned = moved(rival, moved(join(inverse, -inverse @ pose[:, 3]), points.double())).to(points.dtype)
    limit = 2 * problem.tolerance(pose[None]) / problem.unit(pose[None])
    return bool((problem.target.match(turned).distance > limit).double().mean() <= tuning.ASYMMETRIC)
