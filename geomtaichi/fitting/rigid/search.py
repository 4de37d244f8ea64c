"""Which poses to start from, and which result to keep."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.frame import quantile
from geomtaichi.fitting.rigid.descent import Problem, State, descend, gaps_of
from geomtaichi.fitting.rigid.features import feature_poses
from geomtaichi.fitting.rigid.poses import join, separation, size_of
from geomtaichi.fitting.rigid.verdict import Evidence, confirmed, judge, unexplained
from geomtaichi_kernels.clouds.residuals import COUNT, WIDEN
from geomtaichi_kernels.clouds.residuals import accumulate as sums_of

# Robust scales to start from, in units of the smaller shape's radius.
_NEAR, _FAR = 0.08, 0.4
_APART = 0.25  # Poses this far apart are different answers.
_FINALISTS = 4
SAMPLE = 2048  # Points on which poses are judged.
_FEW, _SOME = 200, 512  # Points in the early stages.
_CLEAR = 0.8  # With this much agreement, nothing further from `initial` is tried.


class Found(NamedTuple):
    state: State  # One pose for each scan.
    evidence: Evidence
    clear: Tensor  # (B, 1) bool, whether it was near `initial`, and so good that nothing else was tried
    rivalled: Tensor  # (B, 1) bool, whether a very different pose has as good a claim

    def unless(self, other: Tensor, found: "Found") -> "Found":
        """`found` for the scans marked `other` (B, 1), and this for the rest."""

        def pick(a: Tensor, b: Tensor) -> Tensor:
            return torch.where(other.view(-1, *[1] * (a.ndim - 1)), b, a)

        state, evidence = map(pick, self.state, found.state), map(pick, self.evidence, found.evidence)
        return Found(State(*state), Evidence(*evidence), *map(pick, self[2:], found[2:]))


def search(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Found:
    """The best pose from `initial` (B, 1, 3, 4) and the other `starts`."""
    found = _attempt(problem, initial, starts, steps)
    if found.evidence.sound.all():
        return found
    # What would pin the pose may be too small to show in the sample, like an object on a wide floor.
    sizes = (problem.scan.whole.weights > 0).sum(1, keepdim=True)
    loose = found.evidence.fits & ~found.evidence.sound & (sizes > 2 * SAMPLE)
    if loose.any():
        closer = problem._replace(scan=problem.scan.resampled(8 * SAMPLE))
        again = _attempt(closer, initial if starts == 1 else found.state.poses, 1, steps)
        found = found.unless(loose & again.evidence.sound, again)
    slides = found.evidence.fits & ~found.evidence.pinned
    if not problem.target.mesh and slides.any():
        found = _point_to_point(problem, found, initial, slides, steps)
    # With no evidence for a move, a scan that fitted as well at the start only settles where it was.
    before, after = judge(problem, initial), found.evidence
    margin = 0.03 + (0.93 - after.contact).clamp(min=0)  # A poor fit is a poor reason to leave.
    stay = ~after.sound & before.fits & (before.contact > after.contact - margin)
    if stay.any():
        start = State.start(initial, _narrow_scale(problem, initial))
        state = descend(problem, problem.scan.whole, start, min(steps, 2), tight=True, damping=0.05)
        found = found.unless(stay, found._replace(state=state))
    return found


def _point_to_point(problem: Problem, found: Found, initial: Tensor, slides: Tensor, steps: int) -> Found:
    """Points on a plane are pinned after all if the target holds those very points, unless they form a
    grid or are so dense that any place would do."""
    spacings = [cloud.spacing() for cloud in problem.target.clouds]
    close, wide = (torch.stack([quantile(gaps, share) for gaps in spacings]) for share in (0.25, 0.75))
    slides = slides & ((close < 0.7 * wide) & (close > 0.006))[problem.targets, None]
    if not slides.any():
        return found
    target, scan = problem.target.as_lone_points(), problem.scan
    scan = scan._replace(patches=target.patches[:1, :1].expand_as(scan.patches), noise=0 * scan.noise)
    again = _attempt(problem._replace(scan=scan, target=target), initial, 1, steps)
    return found.unless(slides & again.evidence.sound & (again.evidence.overlap > 0.7), again)


def contradicted(problem: Problem, found: Found, initial: Tensor) -> Tensor:
    """(B, 1): whether a pose far from `initial` fits a small part, and leaves much beside it unexplained.

    Where two scans of one shape part, one of them ends. Where two shapes only touch, both go on.
    """
    overlap, poses = found.evidence.overlap, found.state.poses
    suspect = found.evidence.sound & (overlap < 0.4) & (separation(initial, poses) > _APART)
    return suspect & (unexplained(problem, poses) > 0.4 * overlap) if suspect.any() else suspect


def beaten(problem: Problem, found: Found, initial: Tensor, suspect: Tensor) -> Tensor:
    """(B, 1): whether a `suspect` pose leaves surfaces unexplained that another pose explains.

    A room fits itself well when it is turned half way round, but for its furniture.
    """
    # Near `initial`, only a scan that mostly overlaps is likely to have met a symmetry by chance.
    suspect = suspect & found.evidence.sound & (found.evidence.overlap > 0.4 + 0.3 * found.clear)
    if suspect.any():
        suspect = suspect & (unexplained(problem, found.state.poses) > 0.03)
    if not suspect.any():
        return suspect
    problem, some = problem._replace(fixed_scale=None), problem.scan.sample.head(_SOME)
    rivals = descend(problem, some, _from_features(problem, initial, 6), 10, tight=True).poses
    evidence = judge(problem, torch.cat([found.state.poses, rivals], 1))
    better = evidence.sound & (evidence.overlap > 1.03 * evidence.overlap[:, :1])
    return suspect & (better[:, 1:] & (separation(rivals, found.state.poses) > _APART)).any(1, keepdim=True)


def _attempt(problem: Problem, initial: Tensor, starts: int | str, steps: int) -> Found:
    """A wide robust scale reaches far, but can drag a scan off a right pose; a narrow one does neither.
    So both are tried on a few points, the evidence decides, and the winner is refined."""
    some, scales = problem.scan.sample.head(_SOME), _narrow_scale(problem, initial)
    if problem.fixed_scale is None:
        scales = torch.cat([scales, scales.maximum(_NEAR * problem.unit(initial))], 1)
    near = State.start(initial, scales)
    if starts == 1:
        near = descend(problem, some, near, min(steps, 15), tight=True)
    clear = torch.zeros_like(near.settled[:, :1])
    if starts == 1:
        # Where the two have met, judging one is enough.
        met = separation(near.poses, near.poses[:, :1]) < 0.25 * scales[:, :1]
        near = near.take(torch.arange(met.shape[1], device=met.device) * ~met)
        evidence = judge(problem, near.poses[:, :1] if met.all() else near.poses)
        clear = (evidence.sound & (evidence.agreement >= _CLEAR)).any(1, keepdim=True)
        best = _best(evidence, True)
        found = Found(near.take(best), evidence.take(best), clear, torch.zeros_like(clear))
    if not clear.all():
        if starts == 1:
            far = _from_afar(problem, initial, steps)
        elif starts == "features":
            far = _from_features(problem, initial, steps)
        else:
            far = _from_all_sides(problem, initial, int(starts), steps)
        tried = descend(problem, some, near.beside(far), min(steps, 15), tight=True)
        evidence = judge(problem, tried.poses)
        best = _best(evidence, starts == 1)
        if problem.fixed_scale is not None and starts == 1:  # Only a sound pose is worth leaving it for.
            best = best * evidence.sound.gather(1, best)
        other = Found(
            tried.take(best),
            evidence.take(best),
            clear,
            _ambiguous(tried, evidence, best, initial, problem.unit(initial)),
        )
        found = found.unless(~clear, other) if starts == 1 else other
    return _refined(problem, found, steps)


def _refined(problem: Problem, found: Found, steps: int) -> Found:
    """On the sample, and on the whole scan unless the sample pins the pose firmly."""
    firm = found.evidence.firm & found.evidence.sound
    state = descend(problem, problem.scan.sample, found.state, steps, tight=True)
    if not firm.all():
        state = descend(problem, problem.scan.whole, state, steps, tight=True, resting=firm)
    stale = ~firm | (separation(state.poses, found.state.poses) > 0.25 * problem.tolerance(state.poses))
    found = found._replace(state=state)
    return (
        found.unless(stale, found._replace(evidence=confirmed(problem, state.poses)))
        if stale.any()
        else found
    )


def _best(evidence: Evidence, stay: bool) -> Tensor:
    """The pose (B, 1) with the best evidence. With `stay`, the first unless another is clearly better."""
    quality = torch.where(evidence.sound, evidence.agreement, evidence.contact)
    score = evidence.overlap * quality**4
    if stay:
        score[:, 0] += evidence.fits[:, 0] & (quality[:, 0] > quality.amax(1) - 0.05)
    return (score + 2 * evidence.fits + 4 * evidence.sound).argmax(1, keepdim=True)


def _ambiguous(tried: State, evidence: Evidence, best: Tensor, initial: Tensor, unit: Tensor) -> Tensor:
    """(B, 1): whether the `best` pose is far from `initial` and has a tiny overlap, or a small one that
    another matches. Any corner of a box fits any other."""
    pose, overlap = tried.take(best).poses, evidence.overlap.gather(1, best)
    rivals = evidence.fits & (evidence.overlap > 0.9 * overlap) & (separation(tried.poses, pose) > _APART)
    doubtful = (rivals.any(1, keepdim=True) & (overlap < 0.3)) | (overlap < 0.15 * unit.square())
    return doubtful & (separation(initial, pose) > _APART)


def _narrow_scale(problem: Problem, poses: Tensor) -> Tensor:
    return problem.tolerance(poses) if problem.fixed_scale is None else problem.fixed_scale / size_of(poses)


def _wide_scale(problem: Problem, poses: Tensor) -> Tensor:
    """A scale (B, S) that takes in most of the scan, however far away it is."""
    few = problem.scan.even.head(_FEW)
    distance = gaps_of(problem.pair(few, poses), problem.settings(poses, problem.unit(poses)))[..., 0]
    distance = distance.where(few.weights[:, None] > 0, torch.inf).sort(-1).values
    middle = ((few.weights > 0).sum(1) // 2)[:, None, None]
    return (2 * distance.take_along_dim(middle, -1)[..., 0]).clamp(min=_FAR)


def _from_afar(problem: Problem, initial: Tensor, steps: int) -> State:
    """From `initial` with wide scales. At the widest, points beyond the target's border pull too."""
    unit = problem.unit(initial)
    scales = torch.cat([_wide_scale(problem, initial), _FAR * unit, 0.4 * _FAR * unit], 1)
    pull = torch.arange(3, device=initial.device) == 0
    some = problem.scan.even.head(_SOME)
    return descend(problem, some, State.start(initial, scales), min(steps, 40), tight=False, pull=pull)


def _from_all_sides(problem: Problem, initial: Tensor, starts: int, steps: int) -> State:
    """From `initial`, and from poses that lay centre on centre and are turned every way."""
    linear = initial[..., :3]
    if problem.freedom.free[6]:  # The units may differ, so match the radii.
        linear = linear * problem.in_scan_units(problem.target.radius, initial)[..., None, None]
    turned = join(problem.freedom.turns(starts - 1) @ linear, problem.target.frame.center[problem.targets])
    poses = torch.cat([initial, problem.freedom.project(turned)], 1)
    state, pull = State.start(poses, _wide_scale(problem, poses)), initial.new_ones(1)
    state = descend(problem, problem.scan.even.head(_FEW), state, min(steps, 15), tight=False, pull=pull)
    state = _finalists(problem, state, (2 * state.scale.amin(1, keepdim=True)).clamp(min=0.02))
    return descend(problem, problem.scan.even.head(_SOME), state, min(steps, 30), tight=False, pull=pull)


def _from_features(problem: Problem, initial: Tensor, steps: int) -> State:
    poses = problem.freedom.project(feature_poses(problem, initial))
    state = State.start(poses, problem.tolerance(poses).maximum(_NEAR * problem.unit(poses)))
    state = descend(problem, problem.scan.sample.head(_FEW), state, min(steps, 6), tight=True)
    return _finalists(problem, state, problem.tolerance(state.poses))


def _finalists(problem: Problem, state: State, scale: Tensor) -> State:
    """The few poses that put most points within `scale` of the target, and fewest just outside it."""
    pairs = problem.pair(problem.scan.sample.head(_SOME), state.poses)
    settings = problem.settings(state.poses, scale.expand_as(state.scale))
    close = sums_of(pairs, settings)[..., COUNT]
    settings[..., WIDEN].fill_(4)
    score = close * (close / sums_of(pairs, settings)[..., COUNT].clamp(min=1)).square()
    return state.take(score.topk(min(_FINALISTS, score.shape[1])).indices)
