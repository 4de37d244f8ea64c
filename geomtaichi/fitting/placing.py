"""Where a non-rigid fit starts from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.families.rotations import best_rotation
from geomtaichi.fitting.frame import Frame
from geomtaichi.fitting.rigid import register
from geomtaichi.fitting.surface import Surface, sample_evenly
from geomtaichi.index import MeshIndex

_SAMPLES, _DENSE_SAMPLES, _STARTS = 500, 5000, 24
# The mean gap, in target radii, under which a rigid move has left no large ones to make; and that over which
# it may have put a part in the wrong place.
_ALIGNED, _ROUGH = 1e-3, 0.05


class Turned(NamedTuple):
    verts: Tensor
    aligned: bool  # whether only small moves are left
    doubtful: bool  # whether a part was turned far, to a place that it fits only roughly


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
        ours, theirs = verts[marked] - verts[marked].mean(0), marks - marks.mean(0)
        covariance = theirs.T @ ours
        # Landmarks on a line leave the roll open; the identity settles it.
        rotation = best_rotation(covariance + 1e-6 * covariance.norm() * identity)
        if not whole and ours.any() and theirs.any():
            return _resized(ours.norm(), theirs.norm()) * (
                verts - verts[marked].mean(0)
            ) @ rotation.T + marks.mean(0)
    if not whole:
        return verts
    if stretch:
        linear = _power(target.covariance, 0.5) @ rotation @ _power(own.covariance, -0.5)
    else:
        linear = _resized(own.radius, target.radius) * rotation
    return (verts - own.center) @ linear.T + target.center


def turn(verts: Tensor, faces: Tensor, target: Surface, direction: str) -> Turned:
    """`verts` (V, 3), in the target's frame and in float64, moved rigidly onto it.

    Shapes that differ in pose may fit nearly as well back to front, so a large turn must be clearly better.
    """
    theirs = target.sample(_SAMPLES)[0]
    mesh = MeshIndex(verts.to(theirs.dtype), faces, frozen=True)
    ours = sample_evenly(mesh.verts, faces, _SAMPLES).points

    def moved(points: Tensor, pose: Tensor) -> Tensor:
        return points @ pose[:3, :3].T.to(points.dtype) + pose[:3, 3].to(points.dtype)

    def gap(pose: Tensor) -> float:
        gaps = []
        if direction != "target_to_mesh":
            gaps.append(target.match(moved(ours, pose)).distance)
        if direction != "mesh_to_target":
            gaps.append(mesh.distance(moved(theirs, torch.linalg.inv(pose))))
        return float(torch.cat(gaps).mean())

    def registered(starts: int | str, count: int = _SAMPLES) -> Tensor:
        if direction == "mesh_to_target":
            points = sample_evenly(mesh.verts, faces, count).points
            return register(points, target.index, starts=starts, steps=15).transform.double()
        found = register(target.sample(count)[0], mesh, starts=starts, steps=15)
        return torch.linalg.inv(found.transform.double())

    def closest(*poses: Tensor) -> tuple[Tensor, float]:
        return min(((pose, gap(pose)) for pose in poses), key=lambda pair: pair[1])

    part = direction != "both"
    best, least = closest(torch.eye(4, dtype=verts.dtype, device=verts.device), registered(1))
    if least >= _ALIGNED:
        rivals, share = [registered(_STARTS)], 0.7
        if part:  # Its centre is not that of its whole, and it fits roughly in many places.
            rivals.append(registered("features", _DENSE_SAMPLES))
            share = 1 if _turned_far(best) else 0.3  # A pose far from the given one has no claim to stay.
        far, left = closest(*rivals)
        if left < share * least:
            best, least = far, left
    return Turned(moved(verts, best), least < _ALIGNED, part and least > _ROUGH and _turned_far(best))


def _turned_far(pose: Tensor) -> bool:
    return float(pose[:3, :3].trace()) < 1 + 2 * math.cos(math.radians(30))


def _resized(ours: Tensor, theirs: Tensor) -> Tensor:
    """The factor that matches two sizes, or 1 if a change of pose could explain the difference."""
    return torch.where((theirs / ours).log().abs() > 0.3, theirs / ours, 1)


def _power(covariance: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(covariance)
    return axes * (values + 1e-3 * values.sum()) ** exponent @ axes.T  # A flat shape keeps some thickness.
