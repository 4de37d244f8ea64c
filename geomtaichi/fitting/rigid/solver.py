"""`register`: its arguments and its result."""

import math

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_count, check_shape
from geomtaichi.fitting.guards import check_positive, finite_rows, solving
from geomtaichi.fitting.rigid.descent import Problem, State, descend, gaps_of
from geomtaichi.fitting.rigid.poses import Freedom, checked_initial, join, moved, size_of
from geomtaichi.fitting.rigid.result import Registration, with_reasons
from geomtaichi.fitting.rigid.scan import scans_of
from geomtaichi.fitting.rigid.search import SAMPLE, Found, beaten, contradicted, search
from geomtaichi.fitting.rigid.target import prepare
from geomtaichi.fitting.rigid.verdict import reasons
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi_kernels.clouds.residuals import LENIENCE, ROUNDING


def register(
    points: Tensor,
    verts: Tensor | MeshIndex | PointIndex,
    faces: Tensor | None = None,
    *,
    initial: Tensor | None = None,
    starts: int | str = 1,
    similarity: bool = False,
    weights: Tensor | None = None,
    target_lengths: Tensor | None = None,
    scale: float | None = None,
    steps: int = 50,
    lock_rotation: str = "",
    lock_translation: str = "",
) -> Registration:
    """Move the scan `points` (..., P, 3) onto a mesh, or onto the cloud `verts` if `faces` is None.

    `verts` is (..., V, 3) and `faces` (F, 3) or (..., F, 3); leading dimensions broadcast. `verts` may also
    be a `MeshIndex` or a `PointIndex`, which is prepared only once. The two may overlap only in part, and
    may hold outliers. Repeated points count once. The result has no gradient.

    Args:
        initial: (..., 4, 4), the transform to start from. The default is the identity.
        starts: "features" finds the pose with no guess, by matching local shape. A number is how many
            poses to try: `initial`, and others turned every way about the target's centre.
            One start reaches about 45 degrees.
        similarity: find a uniform scaling too.
        weights: (..., P), not negative. A point of weight zero is ignored and may be NaN, as padding.
        target_lengths: (...), the sizes of padded target clouds.
        scale: the distance at which outliers begin. By default it is estimated from the residuals.
        steps: the most Gauss-Newton steps in each stage. Early stages use a few of the points.
        lock_rotation: the target's axes about which the scan must not turn from `initial`, such as "xy".
        lock_translation: the target's axes along which the shift stays that of `initial`, such as "z".
    """
    check_shape("points", points, "P", 3)
    if not isinstance(starts, str):
        starts = check_count("starts", starts, 1)
    elif starts != "features":
        raise ValueError(f'starts must be a number of poses or "features", got {starts!r}')
    steps, free = check_count("steps", steps, 1), Freedom.parse(lock_translation, lock_rotation, similarity)
    check_positive(scale=scale)
    with solving("register", points.device):
        target = prepare(verts, faces, target_lengths, points)
        dtype = as_floats(points=points, verts=target.verts)[0].dtype
        guessed = initial is not None
        weights, initial = _checked_weights(weights, points), checked_initial(initial, points, similarity)
        shapes = {"points": points.shape[:-2], "weights": weights.shape[:-1]}
        own, size = batch_shape(**shapes), points.shape[-2]
        batch = batch_shape(**shapes, target=target.batch, initial=initial.shape[:-2])
        if math.prod(batch) == 0:
            return _nothing(points.new_empty(*batch, size, 3, dtype=dtype))
        points, weights = points.double(), weights.expand(*own, size)
        usable = finite_rows("points", points, weights > 0).reshape(math.prod(own), size, 3)
        scan = scans_of(usable, weights.reshape(usable.shape[:2]), _slots(own, batch, points.device), SAMPLE)

        initial, frame = initial.expand(*batch, 3, 4).reshape(-1, 1, 3, 4), scan.frame
        turn = initial[..., :3] / size_of(initial)[..., None, None]
        freedom = Freedom(free, turn, -frame.center / frame.radius, initial[..., 3])
        problem = Problem(scan, target, batch, _slots(target.batch, batch, points.device), freedom, scale)
        start = join(initial[..., :3] * frame.radius[:, None], moved(initial[:, 0], frame.center))
        found = search(problem, start, starts, steps)
        # A pose close to the user's own guess needs no second opinion, and that keeps tracking quick.
        rivalled = beaten(problem, found, start, ~(found.clear & guessed) & (starts != "features"))
        rivalled = rivalled | found.rivalled | contradicted(problem, found, start)
        return _result(problem, found, rivalled, points, weights > 0, dtype)


def _checked_weights(weights: Tensor | None, points: Tensor) -> Tensor:
    if weights is None:
        return points.new_ones(points.shape[-2], dtype=torch.float64)
    check_shape("weights", weights, points.shape[-2])
    weights = as_floats(points=points, weights=weights.detach().double())[1]
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("weights must be finite and not negative")
    return weights


def _slots(shape: tuple[int, ...], batch: tuple[int, ...], device: torch.device) -> Tensor:
    """For each item of `batch`, flattened, the item of `shape` that broadcasts to it."""
    return torch.arange(math.prod(shape), device=device).view(shape).expand(batch).flatten()


def _nothing(points: Tensor) -> Registration:
    batch, distance = points.shape[:-2], points[..., 0]
    error = distance.sum(-1)
    return Registration(points.new_empty(*batch, 4, 4), points, distance, distance > 0, error, error > 0)


def _finished(problem: Problem, found: Found, points: Tensor) -> tuple[State, Tensor]:
    """A sound pose after a last step on all `points` (B, P, 3), and their gaps (B, 1, P, 2) in the target."""
    whole = problem.scan.whole._replace(points=problem.scan.frame.enter(points))  # Also those of weight zero.
    pairs = problem.pair(whole, found.state.poses)
    state = descend(problem, whole, found.state, 1, tight=True, resting=~found.evidence.sound, pairs=pairs)
    # The step is far below the noise. A disc serves as well after it, but a closest point does not.
    pairs = problem.pair(whole, state.poses) if problem.target.mesh else pairs._replace(poses=state.poses)
    settings = problem.settings(state.poses, state.scale)
    settings[..., LENIENCE] *= problem.fixed_scale is None
    settings[..., ROUNDING].zero_()
    gaps = gaps_of(pairs, settings) * size_of(state.poses)[..., None, None]
    return state._replace(settled=found.state.settled), gaps


def _result(
    problem: Problem, found: Found, rivalled: Tensor, points: Tensor, used: Tensor, dtype: torch.dtype
) -> Registration:
    batch, frame, evidence = problem.batch, problem.scan.frame, found.evidence
    state, gaps = _finished(problem, found, points.expand(*batch, -1, 3).reshape(len(frame.center), -1, 3))
    pose = state.poses[:, 0]
    linear = pose[..., :3] / frame.radius
    pose = join(linear, pose[..., 3] - (frame.center @ linear.mT)[:, 0]).view(*batch, 3, 4)
    transform = torch.nn.functional.pad(pose, (0, 0, 0, 1))
    transform[..., 3, 3].fill_(1)

    distance, width = gaps.view(*batch, -1, 2).to(dtype).unbind(-1)
    inliers = (distance <= (problem.fixed_scale or width)) & used
    counted = inliers & (problem.scan.whole.weights > 0).view(inliers.shape)
    error = (distance.double().where(counted, 0).square().sum(-1) / counted.sum(-1)).sqrt()

    converged = (evidence.sound & state.settled & ~rivalled).view(batch)
    converged = with_reasons(converged, reasons(evidence, state.settled, rivalled))
    return Registration(
        transform.to(dtype),
        moved(pose, points).to(dtype),
        distance.contiguous(),
        inliers,
        error.to(dtype),
        converged,
    )
