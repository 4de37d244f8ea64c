"""Rigid and similarity registration."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_count, check_shape
from geomtaichi.fitting.frame import Frame, frame_of, spread_evenly
from geomtaichi.fitting.guards import check_positive, finite_rows, solving
from geomtaichi.fitting.surface import CloudSurface, MeshSurface, Surface
from geomtaichi.mesh.rows import take_rows
from geomtaichi.ranges import checked_lengths
from geomtaichi.robust import robust_weight

# Lengths are in units of the scan's radius.
_FIRST_SCALE = 0.4
_LEAST_SCALE = 1e-4
_MOST_ERROR = 0.05  # More than this is a wrong pose, not noise.
_SHRINK = 0.7
_FINALISTS = 4


class Registration(NamedTuple):
    """What `register` found. Lengths are in the target's units."""

    transform: Tensor  # (..., 4, 4), from the scan to the target
    points: Tensor  # (..., P, 3), the moved scan: points @ transform[:3, :3].T + transform[:3, 3]
    distance: Tensor  # (..., P), from each moved point to the target
    inliers: Tensor  # (..., P) bool, the points that ended close enough to count
    error: Tensor  # (...), the root mean square of their distances
    converged: Tensor  # (...) bool, whether the pose came to rest, and on the target


class _State(NamedTuple):
    """S poses for each batch item, from the scan's unit frame to the target's."""

    pose: Tensor  # (..., S, 4, 4) float64
    scale: Tensor  # (..., S), of the robust weight
    settled: Tensor  # (..., S) bool


def register(
    points: Tensor,
    verts: Tensor,
    faces: Tensor | None = None,
    *,
    initial: Tensor | None = None,
    starts: int = 1,
    similarity: bool = False,
    weights: Tensor | None = None,
    target_lengths: Tensor | None = None,
    scale: float | None = None,
    steps: int = 50,
) -> Registration:
    """Move the scan `points` (..., P, 3) onto a mesh, or onto the cloud `verts` if `faces` is None.

    `verts` is (..., V, 3) and `faces` (F, 3) or (..., F, 3); leading dimensions broadcast. The scan may
    cover only part of the target, and may hold outliers. The result has no gradient.

    Args:
        initial: (..., 4, 4), the transform to start from. The default is the identity.
        starts: how many poses to try, as one batch: `initial`, and others turned every way about the
            target's centre. One start reaches about 45 degrees; use 64 if the orientation is unknown.
        similarity: find a uniform scaling too.
        weights: (..., P), not negative. A point of weight zero is ignored and may be NaN, as padding.
        target_lengths: (...), the sizes of padded target clouds.
        scale: the distance at which outliers begin. By default it is estimated from the residuals.
        steps: the most Gauss-Newton steps in each stage. Early stages use a few of the points.
    """
    check_shape("points", points, "P", 3)
    check_shape("verts", verts, "V", 3)
    starts, steps = check_count("starts", starts, 1), check_count("steps", steps, 1)
    check_positive(scale=scale)
    points, verts = as_floats(points=points, verts=verts)
    with solving("register", points.device):
        target = _target(verts, faces, target_lengths)
        weights, initial = _checked_weights(weights, points), _checked_initial(initial, points)
        batch = batch_shape(
            points=points.shape[:-2],
            target=target.batch,
            weights=weights.shape[:-1],
            initial=initial.shape[:-2],
        )
        weights = weights.expand(*batch, -1)
        usable = finite_rows("points", points, weights > 0)
        frame = frame_of("points", usable, weights)
        leaving, entering = _matrix(target.frame), _matrix(frame).inverse()
        poses = _starts(leaving.inverse() @ initial @ _matrix(frame), starts, similarity)
        fixed = None if scale is None else scale / target.frame.radius[..., 0]
        solver = _Solver(target, similarity, fixed, steps)
        state = solver.search(frame.enter(usable.double()), weights, poses)

        transform = leaving @ state.pose[..., 0, :, :] @ entering
        moved = _moved(transform, points.double())
        distance = target.match(target.frame.enter(moved).to(points.dtype)).distance
        inliers = (distance <= state.scale * _size(state.pose)) & (weights > 0)
        distance = distance * target.frame.radius[..., 0]
        error = (distance.where(inliers, 0).square().sum(-1) / inliers.sum(-1)).sqrt()
        close = error < _MOST_ERROR * _size(transform) * frame.radius[..., 0, 0]
        transform, moved, distance, error = (x.to(points.dtype) for x in (transform, moved, distance, error))
        return Registration(transform, moved, distance, inliers, error, state.settled[..., 0] & close)


def _target(verts: Tensor, faces: Tensor | None, lengths: Tensor | None) -> Surface:
    if faces is not None and lengths is not None:
        raise ValueError("target_lengths is for clouds; pad the faces of a mesh with rows of -1")
    if faces is not None:
        return MeshSurface("verts", verts, faces)
    return CloudSurface(
        "verts", verts, None if lengths is None else checked_lengths("target_lengths", lengths, verts)
    )


def _checked_weights(weights: Tensor | None, points: Tensor) -> Tensor:
    if weights is None:
        return points.new_ones(points.shape[-2], dtype=torch.float64)
    check_shape("weights", weights, points.shape[-2])
    weights = as_floats(points=points, weights=weights.detach().double())[1]
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("weights must be finite and not negative")
    return weights


def _checked_initial(initial: Tensor | None, points: Tensor) -> Tensor:
    identity = torch.eye(4, dtype=torch.float64, device=points.device)
    if initial is None:
        return identity
    check_shape("initial", initial, 4, 4)
    initial = as_floats(points=points, initial=initial.detach().double())[1]
    linear = initial[..., :3, :3] / _size(initial)[..., None, None]
    faults = torch.cat(
        [(linear @ linear.mT - identity[:3, :3]).flatten(-2), initial[..., 3, :] - identity[3]], -1
    )
    if not (initial.isfinite().all() and (faults.abs() < 1e-2).all()):
        raise ValueError(
            "initial must be a rotation, uniformly scaled or not, with the shift in its last column "
            "and (0, 0, 0, 1) as its last row"
        )
    return initial


def _affine(linear: Tensor, shift: Tensor) -> Tensor:
    """The transforms (..., 4, 4) of `linear` (..., 3, 3) followed by `shift` (..., 3)."""
    matrix = torch.nn.functional.pad(linear, (0, 1, 0, 1))
    matrix[..., :3, 3], matrix[..., 3, 3] = shift, 1
    return matrix


def _matrix(frame: Frame) -> Tensor:
    """`frame.leave` as a transform."""
    return _affine(frame.radius * torch.eye(3, device=frame.center.device), frame.center[..., 0, :])


def _moved(transform: Tensor, points: Tensor) -> Tensor:
    return points @ transform[..., :3, :3].mT + transform[..., None, :3, 3]


def _size(transform: Tensor) -> Tensor:
    """The factor by which it scales; NaN for a reflection."""
    return torch.linalg.det(transform[..., :3, :3]) ** (1 / 3)


def _rotation(vector: Tensor) -> Tensor:
    """Rotations (..., 3, 3) about `vector` (..., 3), by twice the arctangent of its length (Cayley's map)."""
    identity = torch.eye(3, dtype=vector.dtype, device=vector.device)
    skew = torch.linalg.cross(*torch.broadcast_tensors(identity, vector[..., None, :]))
    return identity + 2 * (skew + skew @ skew) / (1 + vector.square().sum(-1)[..., None, None])


def _starts(pose: Tensor, count: int, similarity: bool) -> Tensor:
    """`pose` (..., 4, 4), and poses that lay centre on centre, turned evenly: (..., count, 4, 4)."""
    # Quaternions on a spiral with two irrational frequencies cover the rotations evenly.
    order = torch.arange(count - 1, dtype=pose.dtype, device=pose.device) + 0.5
    inner, outer = (order / (count - 1)).sqrt(), (1 - order / (count - 1)).sqrt()
    a, b = 2 * math.pi * order / 2**0.5, 2 * math.pi * order / 1.533751168755204
    vector = torch.stack([inner * a.sin(), inner * a.cos(), outer * b.sin()], -1) / (outer * b.cos())[:, None]
    linear = pose[..., :3, :3]
    if similarity:  # The units may differ, so match the radii.
        linear = linear / _size(pose)[..., None, None]
    turned = _affine(_rotation(vector) @ linear[..., None, :, :], pose.new_zeros(3))
    return torch.cat([pose[..., None, :, :], turned], -3)


class _Solver(NamedTuple):
    target: Surface
    similarity: bool
    fixed_scale: Tensor | None  # (..., 1), in the target's unit frame
    steps: int

    def search(self, points: Tensor, weights: Tensor, poses: Tensor) -> _State:
        """The best of `poses` (..., S, 4, 4), refined. Each stage has more points and fewer poses."""
        settled = torch.zeros_like(poses[..., 0, 0], dtype=torch.bool)
        state = _State(poses, torch.full_like(poses[..., 0, 0], math.inf), settled)
        for count, steps, keep in (200, 15, _FINALISTS), (1000, 50, 1):
            if state.pose.shape[-3] > keep or keep == 1:
                few = take_rows(points, spread_evenly(weights, count))
                state = self.descend(few, torch.ones_like(few[..., 0]), state, min(steps, self.steps), 1e-2)
                state = self.best(few, state, keep)
        return self.descend(points, weights, state, self.steps, 1e-3)

    def residuals(self, points: Tensor, pose: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Distances (..., S, P), the same with a sign, and the gradient of those, in the scan's frame.

        Measured there, shrinking the scan gains nothing, so a similarity does not collapse it.
        """
        moved = _moved(pose, points[..., None, :, :])
        found = self.target.match(moved.flatten(-3, -2).to(self.target.index.dtype))
        size = _size(pose)[..., None]
        offset, direction = (x.double().view(moved.shape) for x in (found.offset, found.direction))
        signed = (offset * direction).sum(-1) / size
        return signed.abs(), signed, direction @ (pose[..., :3, :3] / size[..., None])

    def best(self, points: Tensor, state: _State, keep: int) -> _State:
        if state.pose.shape[-3] <= keep:
            return state
        distance = self.residuals(points, state.pose)[0]
        # At one scale for all, wide enough that the pose need not be exact yet.
        scale = (2 * state.scale.amin(-1)).clamp(min=0.02)[..., None, None]
        chosen = robust_weight("welsch", distance / scale).sum(-1).topk(keep).indices
        pose = state.pose.take_along_dim(chosen[..., None, None], -3)
        return _State(pose, state.scale.gather(-1, chosen), state.settled.gather(-1, chosen))

    def descend(self, points: Tensor, weights: Tensor, state: _State, steps: int, tolerance: float) -> _State:
        """Step until no point moves by `tolerance` times the robust scale."""
        pose, scale, settled = state.pose, state.scale, torch.zeros_like(state.settled)
        weights = weights[..., None, :]
        for _ in range(steps):
            distance, signed, gradient = self.residuals(points, pose)
            if scale.isinf().any():
                scale = (2 * distance.median(-1).values).clamp(min=_FIRST_SCALE)
            trust = weights * robust_weight("welsch", distance / scale[..., None])
            trust = (trust / trust.sum(-1, keepdim=True)).nan_to_num()
            step = self.solve(points[..., None, :, :], signed, gradient, trust)
            if self.fixed_scale is None:  # For Gaussian noise this settles near three deviations.
                goal = (4 * (trust * distance).sum(-1)).clamp(min=_LEAST_SCALE)
            else:
                goal = self.fixed_scale / _size(pose)
            narrowed = goal.maximum(_SHRINK * scale).minimum(scale.clamp(min=_FIRST_SCALE))
            linear = _rotation(step[..., 3:6] / 2) * step[..., 6:].sum(-1).exp()[..., None, None]
            # What has settled stays put, so that it does not depend on the rest of the batch.
            pose = torch.where(settled[..., None, None], pose, pose @ _affine(linear, step[..., :3]))
            resting = (step.norm(dim=-1) < tolerance * scale) & (narrowed > 0.95 * scale)
            scale, settled = torch.where(settled, scale, narrowed), settled | resting
            if settled.all():
                break
        return _State(pose, scale, settled)

    def solve(self, points: Tensor, signed: Tensor, gradient: Tensor, trust: Tensor) -> Tensor:
        """The Gauss-Newton step (..., S, 6 or 7): shift, turn and the logarithm of the scaling."""
        columns = [gradient, torch.linalg.cross(points.expand_as(gradient), gradient)]
        if self.similarity:
            columns.append(((points * gradient).sum(-1) - signed)[..., None])
        jacobian = torch.cat(columns, -1)
        weighted = (trust[..., None] * jacobian).mT
        # Damping holds still what the shape leaves free, such as a plane's slide, and fades with the error.
        # The shift's is capped, so that a distant scan comes over before it turns.
        damping = 1e-6 + 0.1 * (trust * signed.square()).sum(-1, keepdim=True)
        damping = damping.repeat_interleave(jacobian.shape[-1], -1)
        damping[..., :3].clamp_(max=0.1)
        hessian = weighted @ jacobian + damping.diag_embed()
        return -torch.linalg.solve(hessian, weighted @ signed[..., None])[..., 0]
