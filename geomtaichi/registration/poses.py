"""Poses as matrices (..., 3, 4): a rotation times a uniform scaling, and then a shift."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.checks import as_floats, check_shape

_MOST_SHEAR, _ROUNDED_SIZE = 0.02, 0.01  # What rounding a transform to two or three digits can explain.


def join(linear: Tensor, shift: Tensor) -> Tensor:
    return torch.cat([linear, shift[..., None].expand(*linear.shape[:-1], 1)], -1)


def moved(pose: Tensor, points: Tensor) -> Tensor:
    return points @ pose[..., :3].mT + pose[..., None, :, 3]


def size_of(pose: Tensor) -> Tensor:
    """The factor (...) by which it scales."""
    return pose[..., 0, :3].norm(dim=-1)


def rotation(real: Tensor | float, vector: Tensor) -> Tensor:
    """Rotations (..., 3, 3) from quaternions of any length: `real` (..., 1, 1) and `vector` (..., 3)."""
    identity = torch.eye(3, dtype=vector.dtype, device=vector.device)
    skew = torch.linalg.cross(*torch.broadcast_tensors(identity, vector[..., None, :]))
    return identity + (real * skew + skew @ skew) * (2 / (real**2 + vector.square().sum(-1)[..., None, None]))


def separation(a: Tensor, b: Tensor) -> Tensor:
    """About how far apart (...) two poses put a scan, in its own units."""
    difference = (a - b).square()
    return (difference[..., :3].sum((-2, -1)) / 3 + difference[..., 3].sum(-1)).sqrt() / size_of(b)


def checked_initial(initial: Tensor | None, points: Tensor, similarity: bool) -> Tensor:
    """The nearest exact pose to a transform (..., 4, 4) that may have been rounded."""
    identity = torch.eye(4, dtype=torch.float64, device=points.device)
    if initial is None:
        return identity[:3]
    check_shape("initial", initial, 4, 4)
    initial = as_floats(points=points, initial=initial.detach().double())[1]
    linear = initial[..., :3, :3]
    left, stretch, right = torch.linalg.svd(linear.nan_to_num(0, 0, 0))
    size = stretch.mean(-1, keepdim=True)
    turn = left @ right
    faults = torch.cat([stretch / size - 1, initial[..., 3, :] - identity[3]], -1)
    if not (initial.isfinite().all() & (faults.abs() < _MOST_SHEAR).all() & (turn.det() > 0).all()):
        raise ValueError(
            "initial must be a rotation, uniformly scaled or not, with the shift in its last column "
            "and (0, 0, 0, 1) as its last row"
        )
    if not similarity:  # A scaling that rounding cannot explain is a change of units, and is kept.
        size = size.where((size - 1).abs() > _ROUNDED_SIZE, 1)
    return join(size[..., None] * turn, initial[..., :3, 3])


def fitted(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Rigid poses (S, 3, 4) float64 that best take `source` to `target` (M, 3) under `weights` (S, M)."""
    source = source.double()
    target = target.double()
    weights = weights.double()
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
    here = weights @ source
    there = weights @ target
    products = (weights @ (target[:, :, None] * source[:, None]).flatten(1)).unflatten(1, (3, 3))
    # For so few matrices an SVD is quicker than `best_rotation`.
    left, _, right = torch.linalg.svd(products - there[:, :, None] * here[:, None])
    left[..., 2] *= (left @ right).det().sign()[:, None]
    turn = left @ right
    return join(turn, there - (turn @ here[..., None])[..., 0])


class Freedom(NamedTuple):
    """Which of a step's seven parameters may change: the shift, the turn, and the scaling."""

    free: tuple[bool, ...]
    initial: Tensor  # (3, 3), the rotation from which locked turns are measured
    origin: Tensor  # (3,), the origin of the scan's coordinates, in its unit frame
    place: Tensor  # (3,), where `initial` puts that origin, in the target's

    @property
    def scales(self) -> bool:
        return self.free[-1]

    @staticmethod
    def parse(lock_translation: str, lock_rotation: str, similarity: bool) -> tuple[bool, ...]:
        locks = {"lock_translation": lock_translation, "lock_rotation": lock_rotation}
        for name, axes in locks.items():
            if not isinstance(axes, str):
                raise TypeError(f'{name} must be a string of axes such as "xy", got {type(axes).__name__}')
            if set(axes) - set("xyz"):
                raise ValueError(f'{name} must name axes among x, y and z, such as "xy"; got {axes!r}')
        return (*(axis not in axes for axes in locks.values() for axis in "xyz"), bool(similarity))

    def basis(self, poses: Tensor) -> Tensor:
        """Columns (S, 7, n), or (7, n) for all, that span the steps allowed from `poses` (S, 3, 4)."""
        basis = torch.eye(7, dtype=poses.dtype, device=poses.device)
        if not all(self.free[:3]):  # A step turns about the scan's centre, which would move its origin.
            arm = (poses[..., :3] @ self.origin[..., None]).mT / size_of(poses)[..., None, None]
            moves = torch.cat([torch.linalg.cross(*torch.broadcast_tensors(basis[:3, :3], arm)), arm], -2)
            basis = basis.repeat(len(poses), 1, 1)
            for axis in range(3):
                if not self.free[axis]:
                    basis[..., axis, 3:] = -moves[..., axis]
        if all(self.free[:6]):
            return basis[..., : sum(self.free)]
        return torch.cat([basis[..., i : i + free] for i, free in enumerate(self.free)], -1)

    def project(self, poses: Tensor) -> Tensor:
        """The nearest poses (S, 3, 4) that leave the locked axes as `initial` has them."""
        if all(self.free[:6]):
            return poses
        linear = poses[..., :3]
        shift = poses[..., 3]
        if not all(self.free[3:6]):
            size = size_of(poses)[..., None, None]
            linear = size * _without_axes(linear @ self.initial.mT / size, self.free[3:6]) @ self.initial
        held = self.place - (linear @ self.origin[..., None])[..., 0]
        return join(linear, torch.stack([(shift if self.free[i] else held)[..., i] for i in range(3)], -1))

    def turns(self, count: int) -> Tensor:
        """Rotations (count, 3, 3) that cover those allowed evenly."""
        order = (torch.arange(count, dtype=torch.float64, device=self.origin.device) + 0.5) / count
        if sum(self.free[3:6]) == 1:
            half = math.pi * order
            return rotation(
                half.cos()[:, None, None], torch.stack([half.sin() * x for x in self.free[3:6]], -1)
            )
        # Super-Fibonacci spirals (Alexa, CVPR 2022). The second constant is the root of x^4 = x + 4.
        inner = order.sqrt()
        outer = (1 - order).sqrt()
        angle = 2 * math.pi * count * order
        a = angle / 2**0.5
        b = angle / 1.533751168755204
        vector = torch.stack([inner * a.sin(), inner * a.cos(), outer * b.sin()], -1)
        return rotation((outer * b.cos())[:, None, None], vector)


def _without_axes(turn: Tensor, free: tuple[bool, ...]) -> Tensor:
    """Rotations (..., 3, 3) with the parts of their quaternions that are not `free` set to zero."""
    identity = torch.eye(3, dtype=turn.dtype, device=turn.device)
    trace = turn.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    axial = torch.linalg.cross(turn, identity.expand_as(turn)).sum(-2, keepdim=True)
    # Four times the quaternion's product with itself. Its longest row is safe at any angle.
    outer = torch.cat(
        [
            torch.cat([1 + trace, axial], -1),
            torch.cat([axial.mT, turn + turn.mT + (1 - trace) * identity], -1),
        ],
        -2,
    )
    outer = torch.stack([outer[..., i] * kept for i, kept in enumerate((True, *free))], -1)
    outer[..., 0, 0] += 1e-9  # A half turn about a locked axis leaves nothing.
    row = outer.take_along_dim(outer.square().sum(-1, keepdim=True).argmax(-2, keepdim=True), -2)
    return rotation(row[..., :1], row[..., 0, 1:])
