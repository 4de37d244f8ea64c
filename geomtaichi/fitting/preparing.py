"""From `fit_mesh`'s arguments to a job in the target's unit frame."""

import math

from torch import Tensor

from geomtaichi.core.checks import as_floats, as_long, check_shape
from geomtaichi.fitting import tuning
from geomtaichi.fitting.job import Job, Options
from geomtaichi.fitting.levels import levels_of, welded
from geomtaichi.fitting.pairs import Goal
from geomtaichi.fitting.pieces import stray_faces, trimmed
from geomtaichi.fitting.placing import least_strained, place, turn
from geomtaichi.fitting.quality import gaps, mean_gap
from geomtaichi.fitting.schedules import on_levels
from geomtaichi.solve.targets.frame import mesh_frame
from geomtaichi.solve.targets.inputs import finite_rows


def prepare(
    verts: Tensor, faces: Tensor, target_verts: Tensor, target_faces: Tensor | None, options: Options
) -> Job:
    recipe, direction = options.recipe, options.direction
    finite, own = mesh_frame("verts", verts, faces)
    start, faces, rows = welded(finite, faces)
    marked, marks = _checked_landmarks(options.landmarks, verts, rows)
    # A mesh with loose pieces of its own needs those of the target.
    loose = stray_faces(own.enter(start), faces, tuning.GAPS["both"])[0].any()
    target, left_out = trimmed(
        "target_verts", target_verts, target_faces, math.inf if loose else tuning.GAPS[direction]
    )
    frame = target.frame

    start = start.double()
    if options.align:
        start = place(
            start, own, frame, marked, marks, whole=direction == "both", stretch=not recipe.template
        )
    start = frame.enter(start)
    searches = options.align and recipe.template and not len(marks)
    start, doubt = turn(start, faces, target, direction) if searches else (start, None)
    moves = (frame.enter(marks) - start[marked]).to(verts.dtype)
    scale = options.scale and options.scale / frame.radius
    goal = Goal(target, direction, options.robust, scale, marked, moves, options.landmark_weight)

    start = start.to(verts.dtype)
    gap = max(
        mean_gap(gaps(start, faces, target, direction, tuning.FIRST_SAMPLES)), float(moves.norm(dim=1).sum())
    )
    levels = levels_of(start, faces, math.inf if gap < recipe.near else recipe.coarsest)
    if searches and gap >= recipe.near:
        levels, tie = least_strained(levels, goal, recipe)
        doubt = doubt or tie
    last = options.stiffness * (recipe.last if target.mesh else recipe.last_on_cloud)
    return Job(
        goal, recipe, levels, on_levels(recipe, levels, last, options.steps, gap), rows, left_out, doubt
    )


def _checked_landmarks(
    landmarks: tuple[Tensor, Tensor] | None, verts: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Their rows in the welded mesh, and their positions in float64."""
    if landmarks is None:
        return rows[:0], verts[:0].double()
    if not isinstance(landmarks, tuple | list) or len(landmarks) != 2:
        raise TypeError("landmarks must be a pair: vertex indices (L,) and positions (L, 3)")
    indices, positions = landmarks
    check_shape("landmarks[0]", indices, "L", batched=False)
    check_shape("landmarks[1]", positions, len(indices), 3, batched=False)
    indices = as_long("landmarks[0]", indices, verts.device)
    bad = (indices < 0) | (indices >= len(rows)) | (rows[indices.clamp(0, len(rows) - 1)] < 0)
    if bad.any():
        raise ValueError(
            f"landmarks must name vertices in [0, {len(rows) - 1}] that a face uses; "
            f"got {int(indices[bad][0])}"
        )
    positions = as_floats(verts=verts, landmarks=positions)[1]
    return rows[indices], finite_rows("landmarks[1]", positions.double(), ~bad)
