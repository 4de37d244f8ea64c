"""Where a non-rigid fit starts from."""

import math

import torch
from torch import Tensor

from geomtaichi.autograd.functions.rotations import best_rotation
from geomtaichi.fitting.quality import gaps, mean_gap
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.registration import register
from geomtaichi.registration.poses import moved
from geomtaichi.solve.targets.frame import Frame
from geomtaichi.solve.targets.shape import UnitShape

_SAMPLES, _DENSE_SAMPLES, _STARTS = 500, 5000, 24
# The mean gap, in target radii, under which no other pose is tried; and that over which a part may be in the
# wrong place.
_ALIGNED, _ROUGH = 1e-3, 0.05
_STEPS = 15  # The template is yet to bend, so its pose need not be exact.
_FAR_DEGREES = 30
# The share of the gap that a far pose must leave: of a whole shape, and of a part that has not turned far.
_WHOLE_GAIN, _PART_GAIN = 0.7, 0.3
_POSE_RESIZES = 0.3  # A change of pose can explain this much of the logarithm of the size.
_LEAST_THICKNESS = 1e-3  # The share of its variance that a flat shape keeps across itself.


def place(
    verts: Tensor, own: Frame, target: Frame, marked: Tensor, marks: Tensor, *, whole: bool, stretch: bool
) -> Tensor:
    """`verts` (V, 3), in float64, laid over the target. The rows `marked` belong at `marks` (L, 3).

    If each shape is the `whole` of the other their centres and sizes can be matched, and with `stretch`
    their proportions too. Otherwise only landmarks can tell.
    """
    identity = torch.eye(3, dtype=verts.dtype, device=verts.device)
    rotation = identity
    if len(marks) >= 3:
        ours = verts[marked] - verts[marked].mean(0)
        theirs = marks - marks.mean(0)
        covariance = theirs.T @ ours
        # Landmarks on a line leave the roll open; the identity settles it.
        rotation = best_rotation(covariance + 1e-6 * covariance.norm() * identity)
        if not whole and ours.any() and theirs.any():
            size = _resized(float(theirs.norm() / ours.norm()))
            return (verts - verts[marked].mean(0)) @ rotation.T * size + marks.mean(0)
    if not whole:
        return verts
    if stretch:
        linear = _power(target.covariance, 0.5) @ rotation @ _power(own.covariance, -0.5)
    else:
        linear = _resized(target.radius / own.radius) * rotation
    return (verts - own.center) @ linear.T + target.center


def turn(verts: Tensor, faces: Tensor, target: UnitShape, direction: str) -> tuple[Tensor, bool]:
    """`verts` (V, 3), in the target's frame in float64, moved rigidly onto it, and whether that is in doubt.

    Shapes that differ in pose may fit nearly as well back to front, so a large turn must be much better.
    """
    mesh = MeshIndex(verts.to(target.dtype), faces, frozen=True)
    whole = target.mesh or PointIndex(target.points, frozen=True) if direction == "mesh_to_target" else mesh

    def registered(starts: int | str, count: int = _SAMPLES) -> Tensor:
        part = target.sample(count)[0] if whole is mesh else sample_evenly(mesh.verts, faces, count).points
        pose = register(part, whole, starts=starts, steps=_STEPS).transform.double()
        return pose.inverse() if whole is mesh else pose

    def closest(*poses: Tensor) -> tuple[Tensor, float]:
        placed = [moved(pose[:3], verts).to(target.dtype) for pose in poses]
        means = [mean_gap(gaps(each, faces, target, direction, _SAMPLES)) for each in placed]
        return poses[means.index(min(means))], min(means)

    part = direction != "both"
    best, least = closest(torch.eye(4, dtype=verts.dtype, device=verts.device), registered(1))
    if least >= _ALIGNED:
        # A part's centre is not that of its whole, and it fits roughly in many places.
        far, left = closest(registered(_STARTS), *([registered("features", _DENSE_SAMPLES)] if part else []))
        if left < (_WHOLE_GAIN if not part else 1 if _turned_far(best) else _PART_GAIN) * least:
            best = far
            least = left
    return moved(best[:3], verts), part and least > _ROUGH and _turned_far(best)


def _turned_far(pose: Tensor) -> bool:
    return float(pose[:3, :3].trace()) < 1 + 2 * math.cos(math.radians(_FAR_DEGREES))


def _resized(factor: float) -> float:
    """1 if a change of pose could explain the difference in size."""
    return factor if abs(math.log(factor)) > _POSE_RESIZES else 1


def _power(covariance: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(covariance)
    return axes * (values + _LEAST_THICKNESS * values.sum()) ** exponent @ axes.T
