"""Where a non-rigid fit starts from."""

import torch
from torch import Tensor

from geomtaichi.fitting.frame import Frame
from geomtaichi.fitting.rigid import register
from geomtaichi.fitting.surface import Surface, sample_evenly
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.rotations import best_rotation

_SAMPLES, _STARTS = 500, 24
ALIGNED = 1e-3  # The mean gap, in target radii, under which a rigid move has left no large ones to make.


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


def turn(verts: Tensor, faces: Tensor, target: Surface, direction: str) -> tuple[Tensor, float]:
    """`verts` (V, 3), in the target's frame and in float64, moved rigidly onto it; and the mean gap left.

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

    best = torch.eye(4, dtype=verts.dtype, device=verts.device)
    least = gap(best)
    # A part fits its whole roughly in many places.
    for starts, share in (1, 1.0), (_STARTS, 0.7 if direction == "both" else 0.3):
        if least < ALIGNED and starts > 1:
            break
        if direction == "mesh_to_target":
            found = register(ours, target.index, starts=starts, steps=15)
            pose = found.transform.double()
        else:
            found = register(theirs, mesh, starts=starts, steps=15)
            pose = torch.linalg.inv(found.transform.double())
        if (left := gap(pose)) < share * least:
            best, least = pose, left
    return moved(verts, best), least


def _resized(ours: Tensor, theirs: Tensor) -> Tensor:
    """The factor that matches two sizes, or 1 if a change of pose could explain the difference."""
    return torch.where((theirs / ours).log().abs() > 0.3, theirs / ours, 1)


def _power(covariance: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(covariance)
    return axes * (values + 1e-3 * values.sum()) ** exponent @ axes.T  # A flat shape keeps some thickness.
