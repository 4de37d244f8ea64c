"""Gradient descent on a mesh, for any loss."""

from collections.abc import Callable
from functools import cached_property
from math import hypot, inf
from typing import Any

import torch
from torch import Tensor

from geomtaichi import stored
from geomtaichi.core.checks import as_floats, check_count, check_positive, check_shape
from geomtaichi.core.gathers import sum_corners
from geomtaichi.core.solving import solving
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.core.vectors import area_vectors, length, power_of_two
from geomtaichi.fitting import tuning
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.levels import levels_of, welded
from geomtaichi.fitting.schedules import between
from geomtaichi.fitting.smoothing import Smoother
from geomtaichi.mesh.sampling import interpolate
from geomtaichi.solve.targets.frame import mesh_frame
from geomtaichi.surfaces.isotropic import FACE_AREA, check_faces
from geomtaichi.surfaces.remeshing import remesh


class MeshOptimizer(torch.optim.Optimizer):
    """A torch optimiser for one mesh, `verts` (V, 3) and `faces` (F, 3). The loss needs no regulariser.

    Compute the loss from the attributes `verts` and `faces` at every step, as a remeshing replaces them.
    Steps are smooth (Nicolet, Jacobson and Jakob, 2021), and go from coarse to fine (Palfinger, 2022). They
    do not depend on the unit of length or the scale of the loss. Equal vertices move as one.

    Args:
        steps: how many are planned. Any further ones are as short as the last.
        edge_length: remesh as it goes: coarsely after the first step, and with edges of this length in the
            end. Until then, parts that the loss pulls apart also shrink. By default the faces stay.
        lr: about the longest move in a step, in lengths of the details that it then works on; by default 1.
            That length falls from a sixth of the mesh's radius to that of its final edges.
        stiffness: the square of how many such lengths a pull spreads over; by default 2.
        allow_intersections: do not check for them. Otherwise it gets none but near those that it starts with.

    Attributes:
        verts: (V, 3), a leaf that requires grad. It starts as a copy.
        faces: (F, 3).
        remeshed: whether the last step replaced them. `carry` takes vertex values across.
    """

    def __init__(
        self,
        verts: Tensor,
        faces: Tensor,
        *,
        steps: int,
        edge_length: float | None = None,
        lr: float | None = None,
        stiffness: float | None = None,
        allow_intersections: bool = False,
    ) -> None:
        check_shape("verts", verts, "V", 3, batched=False)
        check_shape("faces", faces, "F", 3, batched=False)
        check_positive(edge_length=edge_length, lr=lr, stiffness=stiffness)
        (verts,) = as_floats(verts=verts.detach())
        faces = checked_cells("faces", faces, 3, verts)
        real = faces[faces[:, 0] >= 0]
        radius = mesh_frame("verts", verts, real)[1].radius
        if edge_length:
            check_faces(float(length(area_vectors(verts[real].double())).sum() / edge_length**2) / FACE_AREA)
        settings = {
            "lr": float(lr or tuning.RATE),
            "stiffness": float(stiffness or tuning.STIFFNESS),
            "steps": check_count("steps", steps, 1),
            "edge_length": edge_length and float(edge_length),
            "allow_intersections": bool(allow_intersections),
            "radius": radius,
        }
        zeros = torch.zeros_like(verts)
        super().__init__([verts.clone().requires_grad_()], settings)
        self._progress.update(
            step=0, faces=faces, rest=verts.clone(), first=zeros, drag=zeros, second=0.0, age=0
        )

    @property
    def _settings(self) -> dict[str, Any]:
        return self.param_groups[0]

    @property
    def _progress(self) -> dict[str, Any]:
        """Not under the parameter's key, where torch would turn the faces into floats when it loads them."""
        return self.state["mesh"]  # type: ignore[index]

    @property
    def verts(self) -> Tensor:
        return self._settings["params"][0]

    @property
    def faces(self) -> Tensor:
        return self._progress["faces"]

    @property
    def remeshed(self) -> bool:
        return "old_faces" in self._progress

    def carry(self, values: Tensor) -> Tensor:
        """`values` (V, C) on the vertices before the last step, as values on the present ones."""
        if not self.remeshed:
            return values
        return interpolate(values, *(self._progress[name] for name in ("old_faces", "face", "barycentric")))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move the mesh against its gradient. One that is not finite raises, and changes nothing."""
        with torch.enable_grad():
            loss = closure and closure()
        if (gradient := self.verts.grad) is None:
            raise RuntimeError(
                "optimizer.verts has no gradient: compute the loss from it at every step, then call backward"
            )
        if not gradient.isfinite().all():
            raise ValueError("the gradient of the loss is not finite; the mesh is as it was")
        progress, steps = self._progress, self._settings["steps"]
        with solving("MeshOptimizer.step", gradient.device):
            self._move(gradient)
            progress.pop("old_faces", None)
            period = max(steps // tuning.REMESHINGS, 1)
            due = progress["step"] % period == 0 and progress["step"] < steps - period // 2
            if due and self._settings["edge_length"]:
                self._remesh()
        progress["step"] += 1
        return loss

    @cached_property
    def _mesh(self) -> "_Welded":
        return _Welded(self._progress["rest"], self.faces, self.verts.detach(), self._settings)

    def _sizes(self) -> tuple[float, float]:
        """That of the details which this step works on, and the longest move."""
        settings = self._settings
        finest = settings["edge_length"] or self._mesh.edge
        done = self._progress["step"] / settings["steps"]
        size = between(
            (max(finest, tuning.COARSEST * settings["radius"]), finest), min(done / tuning.REFINED, 1)
        )
        settled = min(max(done - tuning.REFINED, 0) / (1 - tuning.REFINED), 1)
        return size, settings["lr"] * size * between((1, tuning.LAST_RATE), settled)

    def _move(self, gradient: Tensor) -> None:
        """Adam's step in the coordinates (I + s L) x, with one second moment: that of the largest entry."""
        progress, mesh, (size, rate) = self._progress, self._mesh, self._sizes()
        edges = 1 if self._settings["edge_length"] else size / mesh.edge
        mass = gradient.new_full((1, 1), 1 / (self._settings["stiffness"] * edges**2))
        unit = power_of_two(gradient.abs().max())
        verts = self.verts.index_select(0, mesh.members)
        pulls = sum_corners((gradient / unit)[:, None], mesh.rows[:, None], len(verts))
        if self._settings["edge_length"] and progress["step"] < tuning.REFINED * self._settings["steps"]:
            pulls = pulls + mesh.tension(verts, pulls)
        smooth = mesh.smoother.solve(mass, mass * pulls)
        top = float(smooth.abs().max()) * float(unit)
        progress["age"] += 1
        share = max(1 / progress["age"], tuning.FORGETTING)
        progress["second"] = hypot(progress["second"] * (1 - share) ** 0.5, top * share**0.5)  # Its root.
        first = progress["first"].index_select(0, mesh.members)
        first = first.lerp(smooth * (top and float(unit) / progress["second"]), 1 - tuning.MOMENTUM)
        verts = verts - rate * mesh.smoother.solve(mass, mass * first)
        if mesh.guard:
            mesh.guard.drag = drag = progress["drag"].index_select(0, mesh.members)
            # Folds jam against each other, and smoothing undoes them.
            if self._settings["edge_length"] and drag.max() > tuning.TOUCHED:
                verts = verts.lerp(mesh.guard.around(verts), tuning.UNJAMMING * drag)
            verts, first = mesh.guard.check(verts, first, True)
            progress["drag"] = mesh.guard.drag[mesh.rows]
        progress["first"] = first[mesh.rows]
        self.verts.copy_(verts[mesh.rows].where(mesh.rows[:, None] >= 0, self.verts))

    def _remesh(self) -> None:
        new = remesh(self.verts.detach(), self.faces, self._sizes()[0], steps=tuning.REMESH_STEPS)
        progress = self._progress
        progress.update(old_faces=self.faces, face=new.face, barycentric=new.barycentric)
        progress.update(faces=new.faces, rest=new.verts, age=0)
        progress.update({name: self.carry(progress[name]) for name in ("first", "drag")})
        self._replace(new.verts)

    def _replace(self, verts: Tensor) -> None:
        self._settings["params"] = [verts.clone().requires_grad_()]
        vars(self).pop("_mesh", None)

    def state_dict(self) -> dict[str, Any]:
        """It holds the mesh too."""
        state = {"mesh": {**self._progress, "verts": self.verts.detach().clone()}}
        return stored.stamped(super().state_dict() | {"state": state})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, device = stored.upgraded(self, state_dict), self.verts.device
        mesh = {
            name: x.to(device) if isinstance(x, Tensor) else x for name, x in state["state"]["mesh"].items()
        }
        verts = mesh.pop("verts")
        super().load_state_dict(state | {"state": {"mesh": mesh}})
        self._replace(verts)

    def __getstate__(self) -> dict[str, Any]:
        return stored.stamped(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.upgraded(self, state))


class _Welded:
    """What follows from the faces, for the mesh without seams or unused vertices. It has one of each set of
    equal vertices, its `members`, and `rows` says which stands for each vertex."""

    def __init__(self, rest: Tensor, faces: Tensor, verts: Tensor, settings: dict[str, Any]) -> None:
        rest, faces, self.rows = welded(rest, faces[faces[:, 0] >= 0])
        (level,) = levels_of(rest, faces, inf)
        used = (self.rows >= 0).nonzero()[:, 0]
        self.members = used.new_zeros(len(rest)).scatter_reduce_(0, self.rows[used], used, "amax")
        self.ends = level.rings.edges.T.contiguous()
        self.edge = float(level.spacing().mean())
        self.smoother = Smoother(level, not settings["edge_length"], tuning.SMOOTHING_TOLERANCE)
        self.guard = None if settings["allow_intersections"] else Guard(level, radius=settings["radius"])
        if self.guard:
            self.guard.safe = verts[self.members]

    def tension(self, verts: Tensor, gradient: Tensor) -> Tensor:
        """What the `gradient` (V, 3) lacks if the loss is a sum over points on an even mesh.

        Such a loss stands for the integral of a cost over the surface, but does not see that shrinking a
        costly part lowers it. So a web between two legs would stay. The gradient along the edges is that
        cost's slope, from which a solve recovers where it is high. There the surface pulls together.
        """
        smoother = self.smoother
        spans = smoother.differences(verts) / self.edge
        rises = (self._at_ends(gradient) * spans).sum(-1, keepdim=True)
        mass = verts.new_full((1, 1), tuning.COST_REACH**-2)
        cost = smoother.solve(mass, smoother.divergence(rises.expand_as(spans)))[:, :1]
        cost = (cost - cost.abs().mean()).relu()  # Noise would otherwise pinch thin limbs.
        return smoother.divergence(self._at_ends(tuning.TENSION * cost) * spans)

    def _at_ends(self, values: Tensor) -> Tensor:
        """The sum (E, C) of `values` (V, C) at both ends of each edge."""
        return values.index_select(0, self.ends[0]) + values.index_select(0, self.ends[1])
