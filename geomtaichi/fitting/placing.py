"""Where a non-rigid fit starts from."""

import torch
from torch import Tensor

from geomtaichi.fitting.frame import Frame
from geomtaichi.mesh.rotations import best_rotation


def place(
    verts: Tensor, own: Frame, target: Frame, marked: Tensor, marks: Tensor, *, whole: bool, stretch: bool
) -> Tensor:
    """`verts` (V, 3), in float64, laid over the target. The rows `marked` belong at `marks` (L, 3).

    If each shape is the `whole` of the other their centres and sizes can be matched, and with `stretch`
    their proportions too. Otherwise only landmarks can tell.
    """
    identity = torch.eye(3, dtype=verts.dtype, device=verts.device)
    turn = identity
    if len(marks) >= 3:
        ours, theirs = verts[marked] - verts[marked].mean(0), marks - marks.mean(0)
        covariance = theirs.T @ ours
        # Landmarks on a line leave the roll open; the identity settles it.
        turn = best_rotation(covariance + 1e-6 * covariance.norm() * identity)
        if not whole and ours.any() and theirs.any():
            return _resized(ours.norm(), theirs.norm()) * (
                verts - verts[marked].mean(0)
            ) @ turn.T + marks.mean(0)
    if not whole:
        return verts
    if stretch:
        linear = _power(target.covariance, 0.5) @ turn @ _power(own.covariance, -0.5)
    else:
        linear = _resized(own.radius, target.radius) * turn
    return (verts - own.center) @ linear.T + target.center


def _resized(ours: Tensor, theirs: Tensor) -> Tensor:
    """The factor that matches two sizes, or 1 if a change of pose could explain the difference."""
    return torch.where((theirs / ours).log().abs() > 0.3, theirs / ours, 1)


def _power(covariance: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(covariance)
    return axes * (values + 1e-3 * values.sum()) ** exponent @ axes.T  # A flat shape keeps some thickness.
