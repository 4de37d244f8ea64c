"""Where a non-rigid fit starts from."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from geomtaichi.autograd.functions.rotations import best_rotation
from geomtaichi.fitting import tuning
from geomtaichi.fitting.descent import trial
from geomtaichi.fitting.levels import Level, finest
from geomtaichi.fitting.pairs import Goal
from geomtaichi.fitting.quality import gaps, mean_gap, strain
from geomtaichi.fitting.schedules import Recipe
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.ops import point_face_distance
from geomtaichi.registration.poses import join, moved, rotation
from geomtaichi.registration.solver import nearest_pose
from geomtaichi.solve.targets.frame import Frame, mesh_frame
from geomtaichi.solve.targets.shape import UnitShape


def place(
    verts: Tensor, own: Frame, target: Frame, marked: Tensor, marks: Tensor, *, whole: bool, stretch: bool
) -> Tensor:
    """`verts` (V, 3), in float64, laid over the target. The rows `marked` belong at `marks` (L, 3).

    If each shape is the `whole` of the other their centres and sizes can be matched, and with `stretch`
    their proportions too. Otherwise only landmarks can tell.
    """
    identity = torch.eye(3, dtype=verts.dtype, device=verts.device)
    turned = identity
    if len(marks) >= 3:
        ours = verts[marked] - verts[marked].mean(0)
        theirs = marks - marks.mean(0)
        covariance = theirs.T @ ours
        # Landmarks on a line leave the roll open; the identity settles it.
        turned = best_rotation(covariance + 1e-6 * covariance.norm() * identity)
        if not whole and ours.any() and theirs.any():
            size = _resized(float(theirs.norm() / ours.norm()))
            return (verts - verts[marked].mean(0)) @ turned.T * size + marks.mean(0)
    if not whole:
        return verts
    if stretch:
        linear = _power(target.covariance, 0.5) @ turned @ _power(own.covariance, -0.5)
    else:
        linear = _resized(target.radius / own.radius) * turned
    return (verts - own.center) @ linear.T + target.center


def turn(verts: Tensor, faces: Tensor, target: UnitShape, direction: str) -> tuple[Tensor, str | None]:
    """`verts` (V, 3), in the target's frame in float64, moved rigidly onto it, and why that is in doubt.

    Shapes that differ in pose may fit nearly as well back to front, so a large turn must be much better.
    """
    registered = partial(_registered, verts, faces, target, direction)

    def closest(*poses: Tensor) -> tuple[Tensor, float]:
        placed = [moved(pose[:3], verts).to(target.dtype) for pose in poses]
        means = [mean_gap(gaps(each, faces, target, direction, tuning.RIGID_SAMPLES)) for each in placed]
        return poses[means.index(min(means))], min(means)

    part = direction != "both"
    best, least = closest(torch.eye(4, dtype=verts.dtype, device=verts.device), registered(1))
    if least >= tuning.ALIGNED:
        # A part's centre is not that of its whole, and it fits roughly in many places.
        far, left = closest(
            registered(tuning.STARTS), *([registered("features", tuning.DENSE_SAMPLES)] if part else [])
        )
        if left < (tuning.WHOLE_GAIN if not part else 1 if _turned_far(best) else tuning.PART_GAIN) * least:
            best = far
            least = left
    doubt = "the template was turned far, to a place that it fitted only roughly"
    return moved(best[:3], verts), doubt if part and least > tuning.ROUGH and _turned_far(best) else None


def _registered(
    verts: Tensor,
    faces: Tensor,
    target: UnitShape,
    direction: str,
    starts: int | str,
    count: int = tuning.RIGID_SAMPLES,
) -> Tensor:
    """The transform (4, 4) of the mesh onto the target. Of the two, it is the part that is moved."""
    verts = verts.to(target.dtype)
    if direction == "mesh_to_target":
        whole = UnitShape(
            "target_verts", *((target.mesh.verts, target.mesh.faces) if target.mesh else [target.points])
        )
        return nearest_pose(sample_evenly(verts, faces, count).points, whole, starts, tuning.RIGID_STEPS)
    whole = UnitShape("verts", verts, faces)
    return nearest_pose(target.sample(count)[0], whole, starts, tuning.RIGID_STEPS).inverse()


def _half_turns(rest: Tensor, faces: Tensor, goal: Goal) -> Iterator[Tensor]:
    """Poses (3, 4) that turn the template round, and leave it about as near to the target."""
    frame = mesh_frame("verts", rest, faces)[1]
    turns = rotation(0.0, torch.linalg.eigh(frame.covariance).eigenvectors.T)
    samples, own = sample_evenly(rest, faces, tuning.RIGID_SAMPLES).points.double(), _gap(rest, faces, goal)
    for pose in join(turns, frame.center - turns @ frame.center):
        refined = _registered(moved(pose, rest.double()), faces, goal.target, goal.direction, 1)[:3]
        pose = join(refined[:, :3] @ pose[:, :3], moved(refined, pose[None, :, 3])[0])
        # A template that is its own half turn is as right either way.
        differs = (
            _turned_far(pose)
            and point_face_distance(moved(pose, samples), rest, faces).max() > tuning.SYMMETRIC
        )
        if differs and _gap(moved(pose, rest.double()).to(rest.dtype), faces, goal) < tuning.RIVAL_GAP * own:
            yield pose


def _gap(verts: Tensor, faces: Tensor, goal: Goal) -> float:
    return mean_gap(gaps(verts, faces, goal.target, goal.direction, tuning.RIGID_SAMPLES))


def least_strained(levels: list[Level], goal: Goal, recipe: Recipe) -> tuple[list[Level], str | None]:
    """The template as it lies, or turned round if it then bends onto the target with less strain; and why
    that is in doubt. A rigid fit cannot tell, as a change of pose leaves wider gaps."""
    rest, faces = levels[0][:2]
    starts = [levels] + [
        [level._replace(rest=moved(pose, level.rest.double()).to(rest.dtype)) for level in levels]
        for pose in _half_turns(rest, faces, goal)
    ]
    if len(starts) == 1:
        return levels, None
    stage = recipe.rough._replace(steps=tuning.TRIAL_STEPS, stiffness=tuning.TRIAL_STIFFNESS)
    costs = []
    for start in starts:
        verts = trial(goal, recipe, start[-1], stage)
        gap = _gap(finest(start, len(start) - 1, verts), faces, goal)
        costs.append(strain(verts, start[-1]) + tuning.GAP_WEIGHT * gap)
    best, second = sorted(costs)[:2]
    if second < tuning.AS_GOOD * best:
        return levels, "the template fits about as well when it is turned round"
    return starts[costs.index(best)], None


def _turned_far(pose: Tensor) -> bool:
    return float(pose[:3, :3].trace()) < 1 + 2 * math.cos(math.radians(tuning.FAR_DEGREES))


def _resized(factor: float) -> float:
    """1 if a change of pose could explain the difference in size."""
    return factor if abs(math.log(factor)) > tuning.POSE_RESIZES else 1


def _power(covariance: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(covariance)
    return axes * (values + tuning.LEAST_THICKNESS * values.sum()) ** exponent @ axes.T
