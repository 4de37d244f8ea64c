"""`register`: its arguments and its result."""

from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from geomtaichi.core.checks import MeshLike, as_floats, batch_shape, check_count, check_positive, check_shape
from geomtaichi.core.modules import identical
from geomtaichi.core.solving import solving
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.registration import tuning
from geomtaichi.registration.descent import Problem, descend
from geomtaichi.registration.poses import Freedom, checked_initial, join, moved, size_of
from geomtaichi.registration.result import Registration
from geomtaichi.registration.rivals import challenged
from geomtaichi.registration.search import search
from geomtaichi.solve.targets.inputs import finite_rows, unpacked
from geomtaichi.solve.targets.patches import describe
from geomtaichi.solve.targets.shape import UnitShape
from geomtaichi.status import Status
from geomtaichi_kernels.registration.residuals import LENIENCE, ROUNDING, gaps_of

# For each index that has been a target: its data as it was, and the surfaces made from that.
_kept: WeakKeyDictionary[Any, tuple[list[Tensor], dict[tuple[int, ...], UnitShape]]] = WeakKeyDictionary()


def register(
    points: Tensor,
    verts: Tensor | MeshLike | PointIndex,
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
    be a `Mesh`, a result that has `verts` and `faces`, or an index, which is prepared only once. The two may
    overlap only in part, and may hold outliers. Repeated points count once. A coordinate that is not finite
    raises `ValueError`, unless it is padding. The result has no gradient, and the function raises under a
    `torch.func` transform.

    Args:
        initial: (..., 4, 4), the transform to start from; by default the identity. A rounded one is made
            rigid again, and a shear or stretch of over 2% is an error. A uniform scaling that is over 1%
            from 1 is kept, as a change of units.
        starts: "features" finds the pose with no guess, by matching local shape. A number is how many
            poses to try: `initial`, and others turned every way about the target's centre.
            One start reaches about 45 degrees.
        similarity: find a uniform scaling too. With several `starts`, the two units may differ by any
            factor, if the shapes cover about the same part.
        weights: (..., P), not negative. A point of weight zero is ignored and may be NaN, which pads a batch
            of scans. A repeated point has its first weight.
        target_lengths: (...), the sizes of padded target clouds. Pad a mesh's faces with rows of -1.
        scale: the distance at which outliers begin, in the target's units, unless the noise is wider. Wider
            scales are tried only if it gives no fit. By default it settles near three standard deviations
            of the noise.
        steps: the most Gauss-Newton steps in each stage. Early stages use a few of the points.
        lock_rotation: the target's axes about which the scan must not turn from `initial`, such as "xy".
        lock_translation: the target's axes along which `transform[:3, 3]` keeps its value in `initial`,
            such as "z".
    """
    check_shape("points", points, "P", 3)
    if not isinstance(starts, str):
        starts = check_count("starts", starts, 1)
    elif starts != "features":
        raise ValueError(f'starts must be a number of poses or "features", got {starts!r}')
    steps = check_count("steps", steps, 1)
    free = Freedom.parse(lock_translation, lock_rotation, similarity)
    check_positive(scale=scale)
    with solving("register", points.device):
        index = verts if isinstance(verts, MeshIndex | PointIndex) else None
        verts, faces, lengths = unpacked("verts", verts, "faces", faces, target_lengths)
        promoted = as_floats(points=points, verts=verts)[1]
        verts = as_floats(verts=verts)[0] if index else promoted
        dtype = promoted.dtype
        weights = _checked_weights(weights, points)
        start = checked_initial(initial, points, similarity)
        cells = faces if faces is not None else lengths
        theirs = batch_shape(verts=verts.shape[:-2], faces=_batch(faces, 2), lengths=_batch(lengths, 0))
        shapes = {"points": points.shape[:-2], "weights": weights.shape[:-1], "initial": start.shape[:-2]}
        batch = batch_shape(**shapes, target=theirs)
        size = points.shape[-2]
        surfaces = _surfaces(index, verts, cells)
        points = points.detach()
        results = []
        finite_rows("points", points, weights > 0)
        for item in product(*map(range, batch)):
            if (key := _within(item, theirs)) not in surfaces:
                cloud = _item(verts, 2, item)[: None if lengths is None else int(_item(lengths, 0, item))]
                surfaces[key] = UnitShape("verts", cloud, None if faces is None else _item(faces, 2, item))
            given = _item(points, 2, item), _item(weights, 1, item), surfaces[key], _item(start, 2, item)
            results.append(_registered(*given, initial is not None, free, scale, starts, steps))
        sizes = [(4, 4), (size, 3), (size,), (size,), (), (), ()]
        types = [dtype] * 3 + [torch.bool, dtype, torch.bool, torch.int64]
        parts = [torch.stack(part) for part in zip(*results)] or [points.new_empty(0)] * len(sizes)
        return Registration(
            *(part.view((*batch, *shape)).to(kind) for part, shape, kind in zip(parts, sizes, types))
        )


def nearest_pose(points: Tensor, target: UnitShape, starts: int | str, steps: int) -> Tensor:
    """The transform (4, 4) in float64 that the `starts` lead to, for a caller that weighs the rivals."""
    given = _checked_weights(None, points), target, checked_initial(None, points, False)
    free = Freedom.parse("", "", False)
    return _registered(points, *given, False, free, None, starts, steps, challenge=False).transform


def _batch(values: Tensor | None, axes: int) -> tuple[int, ...]:
    return () if values is None else values.shape[: values.ndim - axes]


def _within(item: tuple[int, ...], batch: tuple[int, ...]) -> tuple[int, ...]:
    """The item of `batch` that broadcasts to `item`."""
    return tuple(place % size for place, size in zip(item[len(item) - len(batch) :], batch))


def _item(values: Tensor, axes: int, item: tuple[int, ...]) -> Tensor:
    return values[_within(item, _batch(values, axes))]


def _surfaces(index: Any, verts: Tensor, cells: Tensor | None) -> dict[tuple[int, ...], UnitShape]:
    """Where to keep the targets. An index keeps its own until its data changes."""
    if index is None:
        return {}
    data = [part.detach() for part in (verts, cells) if part is not None]
    if index not in _kept or not all(map(identical, data, _kept[index][0])):
        _kept[index] = [part.clone() for part in data], {}
    return _kept[index][1]


def _checked_weights(weights: Tensor | None, points: Tensor) -> Tensor:
    if weights is None:
        return points.new_ones(points.shape[-2], dtype=torch.float64)
    check_shape("weights", weights, points.shape[-2])
    weights = as_floats(points=points, weights=weights.detach().double())[1]
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("weights must be finite and not negative")
    return weights


def _registered(
    points: Tensor, weights: Tensor, target: UnitShape, initial: Tensor, guessed: bool,
    free: tuple[bool, ...], scale: float | None, starts: int | str, steps: int, challenge: bool = True,
) -> Registration:  # fmt: skip
    """For one scan."""
    used = weights.nonzero()[:, 0]
    scan = UnitShape("points", points.index_select(0, used), weights=weights[used])
    scan.weights /= scan.weights.mean()
    ours, theirs = scan.frame, target.frame
    freedom = Freedom(
        free, initial[:, :3] / size_of(initial), -ours.center / ours.radius, theirs.enter(initial[:, 3])
    )
    sample = describe(scan.rounded[: tuning.MANY], tuning.SAMPLE)
    problem = Problem(scan, sample, target, target.patches, freedom, scale and scale / theirs.radius)
    start = join(
        initial[:, :3] * (ours.radius / theirs.radius), theirs.enter(moved(initial, ours.center[None])[0])
    )[None]
    found = search(problem, start, starts, steps)
    found, doubt = (
        challenged(problem, found, start, guessed, steps)
        if challenge and found.evidence.accepted
        else (found, None)
    )
    state, evidence, _ = found
    passed = {
        Status.LOW_OVERLAP: evidence.enough,
        Status.POOR_FIT: evidence.fits,
        Status.UNCONSTRAINED: evidence.constrained,
        Status.UNSUPPORTED: evidence.agrees,
        Status.STILL_MOVING: bool(state.settled),
    }
    status = next((fault for fault in passed if not passed[fault]), doubt or Status.CONVERGED)

    # Every point gets a distance, and those that count take a last step.
    points = points.double()
    counted = torch.zeros_like(weights).index_put_((used[scan.rows],), scan.weights)
    pairs = problem.pair(ours.enter(points), counted, state.poses)
    if evidence.accepted:
        state = descend(problem, state, 0, 1, pairs=pairs)
        # The step is far below the noise. A disc serves as well after it, but a closest point does not.
        pairs = problem.pair(*pairs[:2], state.poses) if target.mesh else pairs._replace(poses=state.poses)
    settings = problem.settings(state.poses, state.scale)
    settings[:, LENIENCE] *= scale is None
    settings[:, ROUNDING].zero_()
    distance, width = (gaps_of(pairs, settings)[0] * (size_of(state.poses) * theirs.radius)).unbind(1)
    inliers = (distance <= (scale or width)) & (weights > 0)
    once = inliers & (counted > 0)

    linear = state.poses[0, :, :3] * (theirs.radius / ours.radius)
    pose = join(linear, theirs.leave(state.poses[0, :, 3]) - linear @ ours.center)
    error = (distance.where(once, 0).square().sum() / once.sum()).sqrt()
    transform = torch.cat([pose, pose.new_tensor([[0, 0, 0, 1]])])
    number = used.new_full((), status)
    return Registration(
        transform, moved(pose, points), distance, inliers, error, number == Status.CONVERGED, number
    )
