"""How good a fitted mesh is, and whether to trust it."""

import torch
from torch import Tensor

from geomtaichi.core.gathers import sum_corners
from geomtaichi.core.statistics import quantile
from geomtaichi.fitting import tuning
from geomtaichi.fitting.job import Job
from geomtaichi.fitting.levels import Level
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.mesh.normals import face_normals
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.mesh.topology import topology_of
from geomtaichi.solve.targets.shape import UnitShape
from geomtaichi.solve.targets.surface import Surface
from geomtaichi.status import Status


def judge(job: Job, verts: Tensor, movement: float, stopped: bool) -> tuple[float, Status, str]:
    """The mean gap, the first test that the fit fails, and that in words."""
    goal, level = job.goal, job.levels[0]
    whole, clutter = goal.direction == "both", goal.scale is not None
    found = gaps(
        verts, level.faces, goal.target, goal.direction, overlap=1 if whole else tuning.LEAST_OVERLAP
    )
    far = missed(found, goal.target.diagonal(), clutter) or (
        whole and web(verts, level.faces, goal.target, found)
    )
    piece = f"a separate piece, {job.left_out:.0%} of the target, is not fitted; remove it, or give scale"
    faults = [
        (Status.STOPPED, stopped and "stopped by the callback"),
        (Status.POOR_FIT, far and far + job.recipe.advice),
        (Status.POOR_FIT, job.left_out > tuning.DEBRIS and not clutter and piece),
        (Status.DISTORTED, job.recipe.keeps_shape and distorted(verts, level)),
        (Status.AMBIGUOUS, job.doubt and f"{job.doubt}; try landmarks"),
        (
            Status.STILL_MOVING,
            movement >= tuning.AT_REST and "the mesh was still moving at the last step; try more steps",
        ),
    ]
    status, message = next((fault for fault in faults if fault[1]), (Status.CONVERGED, "converged"))
    return mean_gap(found), status, str(message)


def gaps(
    verts: Tensor, faces: Tensor, target: UnitShape, direction: str, count: int = 10_000, overlap: float = 1
) -> dict[str, Tensor]:
    """Distances to the other surface from even samples of the "mesh" and of the "target".

    Those that land on a border are left out, if more than the share `overlap` then remains.
    """
    found = {}
    if direction != "target_to_mesh":
        match = target.match(sample_evenly(verts, faces, count).points)
        found["mesh"] = _within_borders(match.distance, match.beyond, overlap)
    if direction != "mesh_to_target":
        mesh = Surface(verts, faces)
        pairs = mesh.pair(target.sample(count)[0])
        found["target"] = pairs.closest.distance
        if overlap < 1:  # Finding the border takes the mesh's whole topology.
            found["target"] = _within_borders(found["target"], pairs.on(mesh.border), overlap)
    return found


def _within_borders(gap: Tensor, beyond: Tensor, overlap: float) -> Tensor:
    return gap[~beyond] if (~beyond).float().mean() > overlap else gap


def mean_gap(found: dict[str, Tensor]) -> float:
    return sum(float(gap.mean()) for gap in found.values()) / len(found)


def missed(found: dict[str, Tensor], diagonal: float, clutter: bool) -> str | None:
    """What is wrong with these `gaps`, if anything. With `clutter`, half of the target may be far."""
    for name, gap in found.items():
        limits = [
            (tuning.FAR * diagonal, tuning.MOST_FAR),
            (
                max(tuning.APART * diagonal, tuning.OUTLYING * float(quantile(gap, 0.5))),
                tuning.MOST_APART[name],
            ),
        ]
        for limit, most in (
            [(tuning.FAR * diagonal, tuning.MOST_CLUTTER)] if clutter and name == "target" else limits
        ):
            if (share := float((gap > limit).float().mean())) > most:
                return (
                    f"{share:.0%} of the {name} is still far from the other surface; "
                    "the two may differ in pose or topology, one may be partial, or the mesh too coarse"
                )
    return None


def web(verts: Tensor, faces: Tensor, target: UnitShape, found: dict[str, Tensor]) -> str | None:
    """Whether some of the mesh stands off the target's surface. A lid over a hole lies beside it instead."""
    match = target.match(sample_evenly(verts, faces, len(found["mesh"])).points)
    limit = max(tuning.APART * target.diagonal(), tuning.OUTLYING * float(quantile(match.distance, 0.5)))
    share = float(((match.distance > limit) & ~match.beyond).float().mean())
    return (
        f"{share:.1%} of the mesh stands off the target, as a web between limbs does"
        if share > tuning.MOST_WEB
        else None
    )


def _lengths(verts: Tensor, level: Level) -> tuple[Tensor, Tensor]:
    """The edges' lengths now, and at rest but for a change of size."""
    now, rest = (edge_vectors(points, level.rings.edges).norm(dim=1) for points in (verts, level.rest))
    return now, rest * quantile((now / rest)[rest > 0], 0.5)


def strain(verts: Tensor, level: Level) -> float:
    now, rest = _lengths(verts, level)
    return float((now - rest).norm() / rest.norm())


def distorted(verts: Tensor, level: Level) -> str | None:
    """A soft template fits any surface. Only its strain shows that its parts went to the wrong places."""
    now, rest = _lengths(verts, level)
    share = float((rest * (now.maximum(rest) > tuning.STRAIN * now.minimum(rest))).sum() / rest.sum())
    if share <= tuning.MOST_STRAINED:
        return None
    return (
        f"{share:.0%} of the template is badly stretched or squeezed, so parts of it may have gone to the "
        "wrong places; try landmarks"
    )


def folded_edges(verts: Tensor, faces: Tensor) -> int:
    """The number of edges whose two faces meet at under 30 degrees, whichever way they are wound."""
    topology = topology_of(faces, len(verts))
    along = (faces.roll(1, -1) - faces.roll(-1, -1)).sign()[..., None] * face_normals(verts, faces)[:, None]
    counted = torch.cat([along, torch.ones_like(along[..., :1])], -1)
    sums = sum_corners(counted, topology.face_edges, len(topology.edges))
    return int(((sums[:, 3] == 2) & (sums[:, :3].square().sum(-1) > tuning.FOLD)).sum())
