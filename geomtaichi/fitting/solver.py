"""Non-rigid fitting of a mesh to a mesh or a cloud."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from geomtaichi.core.checks import (
    MeshLike,
    as_floats,
    as_long,
    check_choice,
    check_count,
    check_positive,
    check_shape,
)
from geomtaichi.core.connectivity import cell_by_cell, first_equal, numbered
from geomtaichi.core.reprs import brief
from geomtaichi.core.robust import PENALTIES
from geomtaichi.core.solving import solving
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.fitting.descent import AT_REST, deform
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.levels import finest, levels_of
from geomtaichi.fitting.pairs import Goal
from geomtaichi.fitting.pieces import stray_faces, trimmed
from geomtaichi.fitting.placing import place, turn
from geomtaichi.fitting.quality import distorted, folded_edges, gaps, mean_gap, missed
from geomtaichi.fitting.schedules import BEND, DISPLACE, GROW, on_levels
from geomtaichi.index import PointIndex
from geomtaichi.ops import self_intersections
from geomtaichi.solve.targets.frame import mesh_frame
from geomtaichi.solve.targets.inputs import finite_rows, unpacked
from geomtaichi.status import Status

# How far from the rest, in target radii, a small piece of the target is stray. Shadows cut up a partial scan.
_GAPS = {"both": 0.02, "target_to_mesh": 0.3, "mesh_to_target": math.inf}
_LEAST_OVERLAP = 0.2  # One way, gaps past a border are left out if this share of the samples remains.
_FIRST_SAMPLES = 1000  # Enough to tell how far the mesh starts from the target.


class FitStep(NamedTuple):
    """One step of `fit_mesh`. Lengths are in the target's units.

    Attributes:
        step: its number, from 0.
        stiffness: the regulariser's weight.
        error: the mean distance within pairs, before the step.
        movement: how far the step moved the surface on average, not counting sliding.
    """

    step: int
    stiffness: float
    error: float
    movement: float


class MeshFit(NamedTuple):
    """What `fit_mesh` made. Lengths are in the target's units.

    Attributes:
        verts: (V, 3), the fitted vertices.
        faces: (F, 3), as given.
        error: the mean distance between the surfaces, over the directions that were fitted.
        relative_error: the same over the diagonal of the target's bounding box.
        folded_edges: how many edges have faces that meet at under 30 degrees. A few are natural on a thin
            fin.
        converged: whether `status` is `Status.CONVERGED`: the mesh came to rest, and on the target.
        message: "converged", or the `status` in words.
        history: a `FitStep` for each step.
        status: a `Status`.
    """

    verts: Tensor
    faces: Tensor
    error: float
    relative_error: float
    folded_edges: int
    converged: bool
    message: str
    history: tuple[FitStep, ...]
    status: Status

    @property
    def self_intersections(self) -> int:
        """How many pairs of faces cross or touch. They are counted at each call."""
        return len(self_intersections(self.verts, self.faces))

    def __repr__(self) -> str:
        return brief(self)


def fit_mesh(
    verts: Tensor,
    faces: Tensor,
    target_verts: Tensor | MeshLike | PointIndex,
    target_faces: Tensor | None = None,
    *,
    regularizer: str = "laplacian",
    direction: str = "both",
    stiffness: float = 1.0,
    steps: int = 30,
    align: bool = True,
    landmarks: tuple[Tensor, Tensor] | None = None,
    landmark_weight: float = 1.0,
    robust: str | None = "cauchy",
    scale: float | None = None,
    allow_intersections: bool = False,
    callback: Callable[[FitStep, Tensor], bool | None] | None = None,
    progress: bool = False,
) -> MeshFit:
    """Deform `verts` (V, 3), `faces` (F, 3) onto a mesh, or onto a cloud if `target_faces` is None.

    The target may also be a `Mesh`, a result that has `verts` and `faces`, or an index. Equal vertices move
    as one, and those that no face uses stay put. Lengths are in the target's units. A coordinate that is not
    finite raises `ValueError`. The result has no gradient, and the function raises under a `torch.func`
    transform.

    Args:
        regularizer: "laplacian" grows a plain shape, such as a sphere, into the target. "arap" bends a
            template and keeps its details.
        direction: "both"; "target_to_mesh" if the target is a partial scan; or "mesh_to_target" if the
            mesh covers only part of the target. One way, pairs that land on a border are dropped, so the two
            may overlap in part, and "laplacian" smooths the displacement instead.
        stiffness: multiplies the regulariser's final weight. Raise it for noisy targets.
        steps: the number over which that weight is lowered. Up to half as many again let the mesh settle.
        align: first lay the mesh over the target. A two-way "laplacian" fit stretches it to the target's
            centre and proportions. A two-way "arap" fit matches the centres, and the sizes if they differ by
            over 35%. Three or more landmarks turn it as well. Without any, an "arap" fit finds the rigid
            move with `register`, and takes a large turn only if it fits much better.
        landmarks: vertex indices (L,), and the positions (L, 3) where they belong.
        landmark_weight: of all landmarks together, against 1 for each direction of distance. The default
            holds them in place; lower it for rough ones.
        robust, scale: "huber", "cauchy", "welsch" or None, and the distance at which outliers begin by the
            last step. By default that follows the mean distance.
        allow_intersections: do not check for them. Otherwise a mesh that starts without any ends so.
        callback: gets each `FitStep` and the vertices (V, 3) after it. Those meshes may intersect
            themselves. Returning True stops the fit.
        progress: draw a bar on standard error.
    """
    check_shape("verts", verts, "V", 3, batched=False)
    check_shape("faces", faces, "F", 3, batched=False)
    target_verts, target_faces, length = unpacked("target_verts", target_verts, "target_faces", target_faces)
    check_shape("target_verts", target_verts, "N", 3, batched=False)
    if target_faces is not None:
        check_shape("target_faces", target_faces, "F", 3, batched=False)
    check_choice("regularizer", regularizer, "laplacian", "arap")
    check_choice("direction", direction, "both", "target_to_mesh", "mesh_to_target")
    check_choice("robust", robust, None, *PENALTIES)
    if robust is None and scale is not None:
        raise ValueError(f"scale={scale} needs a robust weight, but robust is None")
    check_positive(stiffness=stiffness, landmark_weight=landmark_weight, scale=scale)
    steps = check_count("steps", steps, 1)
    whole = direction == "both"
    verts, target_verts = as_floats(
        verts=verts, target_verts=target_verts[: length if length is None else int(length)]
    )
    recipe = BEND if regularizer == "arap" else GROW if whole else DISPLACE

    layout = "{l_bar}{bar}| {elapsed}{postfix}"
    with (
        solving("fit_mesh", verts.device),
        tqdm(desc="fit", total=100, bar_format=layout, disable=not progress) as bar,
    ):
        verts, cells = verts.detach(), checked_cells("faces", faces, 3, verts)
        cells = cells[cells[:, 0] >= 0]
        finite, own = mesh_frame("verts", verts, cells)
        start, cells, rows = _welded(finite, cells)
        marked, marks = _checked_landmarks(landmarks, verts, rows)
        # A mesh with loose pieces of its own needs those of the target.
        apart = math.inf if stray_faces(own.enter(start), cells, _GAPS["both"]).any() else _GAPS[direction]
        target = trimmed("target_verts", target_verts, target_faces, apart)
        frame = target.frame
        radius = target.frame.radius
        start = start.double()
        doubtful = False
        if align:
            start = place(start, own, frame, marked, marks, whole=whole, stretch=recipe is not BEND)
        start = frame.enter(start)
        if align and recipe is BEND and not len(marks):
            start, doubtful = turn(start, cells, target, direction)
        moves = (frame.enter(marks) - start[marked]).to(verts.dtype)
        start = start.to(verts.dtype)
        goal = Goal(target, direction, robust, scale and scale / radius, marked, moves, landmark_weight)

        gap = max(
            mean_gap(gaps(start, cells, target, direction, _FIRST_SAMPLES)), float(moves.norm(dim=1).sum())
        )
        levels = levels_of(start, cells, math.inf if gap < recipe.near else recipe.coarsest)
        last = stiffness * (recipe.last if target.mesh else recipe.last_on_cloud)
        stages = on_levels(recipe, levels, last, steps, gap)
        guard = Guard(levels[0], frame)
        guarded = not allow_intersections and guard.crossing(start) is None

        def finished(fitted: Tensor) -> Tensor:
            return frame.leave(fitted)[rows].where(rows[:, None] >= 0, verts)

        history: list[FitStep] = []
        faults: dict[Status, str | None] = {}
        for step in deform(goal, recipe, levels, stages, guarded):
            history.append(
                FitStep(len(history), step.stiffness, step.distance * radius, step.movement * radius)
            )
            bar.set_postfix_str(f"error {history[-1].error:.2e}", refresh=False)
            bar.update(max(int(100 * step.done) - bar.n, 0))
            if callback is not None and callback(
                history[-1], finished(finest(levels, step.level, step.verts))
            ):
                faults[Status.STOPPED] = "stopped by the callback"
                break

        fitted = finest(levels, step.level, step.verts)
        if guarded and not step.checked:
            fitted = start if (untangled := guard.untangle(fitted)) is None else untangled
        found = gaps(fitted, cells, target, direction, overlap=1 if whole else _LEAST_OVERLAP)
        error = mean_gap(found)
        diagonal = target.diagonal()
        if far := missed(found, diagonal, clutter=scale is not None):
            faults[Status.POOR_FIT] = far + "; for long limbs, use reconstruct" * (recipe is GROW)
        if recipe in (BEND, DISPLACE):
            faults[Status.DISTORTED] = distorted(fitted, levels[0])
        if doubtful:
            faults[Status.AMBIGUOUS] = (
                "the template was turned far, to a place that it fitted only roughly; try landmarks"
            )
        if step.movement >= AT_REST:
            faults[Status.STILL_MOVING] = "the mesh was still moving at the last step; try more steps"
        status = next((fault for fault in faults if faults[fault]), Status.CONVERGED)
        return MeshFit(
            finished(fitted), faces, error * radius, error / diagonal,
            folded_edges(fitted, cells), status is Status.CONVERGED, faults.get(status) or "converged",
            tuple(history), status,
        )  # fmt: skip


def _welded(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mesh without unused vertices or seams, and each old vertex's row in it, or -1."""
    used = faces.unique()
    first, merged = numbered(first_equal(verts[used]))
    kept = verts[used[first]]
    order = cell_by_cell(kept)
    rows = torch.full((len(verts),), -1, device=verts.device).index_put((used,), order.argsort()[merged])
    faces = rows[faces]
    return kept[order], faces[faces[:, 0].argsort(stable=True)], rows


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
