"""Takes a mesh out of another, or out of itself: from a state that is free, in steps that never cross."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.checks import MeshLike, as_floats, check_positive, check_shape
from geomtaichi.core.reprs import brief
from geomtaichi.core.solving import solving
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.fitting.levels import levels_of, welded
from geomtaichi.fitting.regrowth import regrown
from geomtaichi.fitting.scene import Scene
from geomtaichi.ops.alignment import as_limit
from geomtaichi.solve.targets.frame import mesh_frame
from geomtaichi.solve.targets.inputs import finite_rows, unpacked
from geomtaichi.status import Status


class Untangled(NamedTuple):
    """What `untangle` made.

    Attributes:
        verts: (V, 3). If it found no way out, they are as given.
        faces: (F, 3), as given.
        converged: whether the mesh is free: nothing crosses, neither mesh is inside the other, and the margin
            is kept.
        status: `Status.CONVERGED`, or `Status.COLLIDING`.
    """

    verts: Tensor
    faces: Tensor
    converged: bool
    status: Status

    @property
    def message(self) -> str:
        """The `status` in words."""
        return "converged" if self.converged else "it found no way to free the mesh and keep the margin"

    def __repr__(self) -> str:
        return brief(self)


def untangle(
    verts: Tensor,
    faces: Tensor,
    other_verts: Tensor | MeshLike | None = None,
    other_faces: Tensor | None = None,
    *,
    margin: float = 0,
) -> Untangled:
    """Move the mesh `verts` (V, 3), `faces` (F, 3) out of another that stays put, or else out of itself.

    It keeps its shape as rigidly as it can. A sheet, such as a garment, also stays where it is worn, and a
    solid moves aside as a whole. Solids and the `margin` are as for `collision_loss` and
    `self_collision_loss`. Against another mesh it gains no self-intersections, but may keep those that it
    has. Equal vertices move as one. The result has no gradient.
    """
    check_shape("verts", verts, "V", 3, batched=False)
    check_shape("faces", faces, "F", 3, batched=False)
    if other_verts is None and other_faces is None:
        other_verts, other_faces = verts[:0], faces[:0]
    other_verts, other_faces, _ = unpacked("other_verts", other_verts, "other_faces", other_faces)
    check_shape("other_verts", other_verts, "V", 3, batched=False)
    check_shape("other_faces", other_faces, "F", 3, batched=False)
    assert other_faces is not None
    other_verts = as_floats(verts=verts, other_verts=other_verts)[1]
    (verts,) = as_floats(verts=verts.detach())
    margin = float(as_limit("margin", margin, verts.new_zeros((), dtype=torch.float64)))
    check_positive(margin=margin or None)
    with solving("untangle", verts.device):
        cells = checked_cells("faces", faces, 3, verts)
        cells, other_faces = cells[cells[:, 0] >= 0], other_faces[other_faces[:, 0] >= 0]
        frame = mesh_frame("verts", verts, cells)[1]
        ours, cells, rows = welded(verts, cells)
        used = other_faces.flatten().bincount(minlength=len(other_verts)) > 0
        theirs, other_faces, _ = welded(finite_rows("other_verts", other_verts, used), other_faces)
        rest = frame.enter(torch.cat([ours.double(), theirs.double()]))
        (level,) = levels_of(rest, torch.cat([cells, other_faces + len(ours)]), inf)

        def leave(points: Tensor) -> Tensor:
            own, others = frame.leave(points).split([len(ours), len(theirs)])
            return torch.cat([own.to(ours.dtype).double(), others.to(theirs.dtype).double()])

        scene = Scene(level, len(ours), len(cells), leave, margin)
        if scene.is_free(rest):
            return Untangled(verts.clone(), faces, True, Status.CONVERGED)
        if (freed := regrown(scene, margin / frame.radius)) is None:
            return Untangled(verts.clone(), faces, False, Status.COLLIDING)
        moved = leave(freed)[rows].to(verts.dtype)
        return Untangled(moved.where(rows[:, None] >= 0, verts), faces, True, Status.CONVERGED)
