"""Non-rigid fitting of a mesh to a mesh or a cloud."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from geomtaichi.core.checks import (
    MeshLike,
    as_floats,
    check_choice,
    check_count,
    check_positive,
    check_shape,
)
from geomtaichi.core.reprs import brief
from geomtaichi.core.robust import PENALTIES
from geomtaichi.core.solving import solving
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.fitting.descent import deform
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.job import Job, Options
from geomtaichi.fitting.levels import finest
from geomtaichi.fitting.preparing import prepare
from geomtaichi.fitting.quality import folded_edges, judge
from geomtaichi.fitting.schedules import RECIPES
from geomtaichi.index import PointIndex
from geomtaichi.ops import self_intersections
from geomtaichi.solve.targets.inputs import unpacked
from geomtaichi.status import Status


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


Callback = Callable[[FitStep, Tensor], bool | None]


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
    callback: Callback | None = None,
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
            move with `register`, and of the ways round that fit, takes that with the least strain.
        landmarks: vertex indices (L,), and the positions (L, 3) where they belong.
        landmark_weight: of all landmarks together, against 1 for each direction of distance. The default
            holds them in place; lower it for rough ones.
        robust, scale: "huber", "cauchy", "welsch" or None, and the distance at which outliers begin by the
            last step. By default that follows the mean distance.
        allow_intersections: do not check for them. Otherwise it gets none but near those that it starts with.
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
    options = Options(
        RECIPES[regularizer, direction == "both"], direction, stiffness, check_count("steps", steps, 1),
        align, landmarks, landmark_weight, robust, scale,
    )  # fmt: skip
    target_verts = target_verts[: length if length is None else int(length)]
    verts, target_verts = as_floats(verts=verts.detach(), target_verts=target_verts)
    with solving("fit_mesh", verts.device):
        cells = checked_cells("faces", faces, 3, verts)
        job = prepare(verts, cells[cells[:, 0] >= 0], target_verts, target_faces, options)
        fitted, history, stopped = _run(job, verts, not allow_intersections, callback, progress)
        radius = job.goal.target.frame.radius
        error, status, message = judge(job, fitted, history[-1].movement / radius, stopped)
        return MeshFit(
            _given_back(job, fitted, verts), faces, error * radius, error / job.goal.target.diagonal(),
            folded_edges(fitted, job.levels[0].faces), status is Status.CONVERGED, message, history, status,
        )  # fmt: skip


def _given_back(job: Job, fitted: Tensor, verts: Tensor) -> Tensor:
    """In the user's units and order. Those of `verts` that no face uses stay."""
    return job.goal.target.frame.leave(fitted)[job.rows].where(job.rows[:, None] >= 0, verts)


def _run(
    job: Job, verts: Tensor, guarded: bool, callback: Callback | None, progress: bool
) -> tuple[Tensor, tuple[FitStep, ...], bool]:
    """The fitted vertices, the steps, and whether the callback stopped them."""
    frame = job.goal.target.frame
    history: list[FitStep] = []
    stopped = False
    with tqdm(
        desc="fit", total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}", disable=not progress
    ) as bar:
        for step in deform(job, guarded):
            lengths = step.distance * frame.radius, step.movement * frame.radius
            history.append(FitStep(len(history), step.stiffness, *lengths))
            bar.set_postfix_str(f"error {history[-1].error:.2e}", refresh=False)
            bar.update(max(int(100 * step.done) - bar.n, 0))
            if callback and callback(
                history[-1], _given_back(job, finest(job.levels, step.level, step.verts), verts)
            ):
                stopped = True
                break
    fitted = finest(job.levels, step.level, step.verts)
    if guarded and not step.checked:
        ironed = Guard(job.levels[0], frame.leave).iron(fitted)
        fitted = job.levels[0].rest if ironed is None else ironed
    return fitted, tuple(history), stopped
