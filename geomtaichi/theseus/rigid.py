"""Distances from a scan that a pose moves to a mesh or a cloud, which another pose may move."""

from typing import Any, cast

import theseus as th
import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import DIRECTION
from geomtaichi.core.checks import MeshLike
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.vectors import cross, length
from geomtaichi.index import MeshIndex, PointIndex, as_mesh_index
from geomtaichi.solve.residuals import Blocks
from geomtaichi.solve.targets.surface import Surface
from geomtaichi.theseus.costs import ToIndex
from geomtaichi.theseus.pairs import zeroed_padding
from geomtaichi.theseus.variables import Aux, as_aux, as_pose, tensor_of

_FAR = 100  # An origin so many of the scan's radii away is no place to turn it about.
FLATNESS = 1e-3  # A surface's variance along its normal, against 1 within it, as in Segal et al.'s paper.


class _Rigid(ToIndex):
    """Residuals are measured in the target's own frame, so its tree stays as it is."""

    def __init__(
        self,
        pose: th.SE3,
        target_pose: th.SE3 | Aux | None,
        given: dict[str, th.Variable | None],
        size: int,
        index: MeshIndex | PointIndex,
        target: Aux | None,
        **options: Any,
    ) -> None:
        optimized = {"pose": pose}
        if target_pose is pose:
            raise ValueError("pose and target_pose are the same variable, so the scan could not move")
        if isinstance(target_pose, th.SE3):
            optimized["target_pose"] = target_pose
        elif target_pose is None:
            given["target_pose"] = None
        else:
            matrix = target_pose[..., :3, :] if isinstance(target_pose, Tensor) else target_pose
            given["target_pose"] = as_aux("target_pose", matrix, pose, 3, 4)
        count = given["points"].shape[1]  # type: ignore[union-attr]
        super().__init__(optimized, given, (count, size), index, target, **options)

    def _measure(self, surface: Surface, positions: Tensor, turn: Tensor, linearize: bool) -> Blocks:
        """The rows, and their derivatives (B, P, D, 3) in a shift of their point. A second part is in a turn
        of its normal. `turn` (B, 3, 3) has taken the scan to the target's frame."""
        raise NotImplementedError

    def _pivots(self) -> dict[str, Tensor]:
        """The scan's centre in the frame of each pose, or zero where that frame's origin is near enough."""
        points = self.points.tensor.detach().double()
        centre = points.nanmean(1).nan_to_num()
        reach = _FAR * (points - centre[:, None]).abs().nanmean((1, 2))[:, None]
        centres = {self.pose.name: centre}
        if "target_pose" in self._sources:
            ours, theirs = (pose.tensor.detach().double() for pose in (self.pose, self.target_pose))
            place = ours[..., :3] @ centre[..., None] + ours[..., 3:] - theirs[..., 3:]
            centres[self.target_pose.name] = (theirs[..., :3].mT @ place)[..., 0]
        return {name: at * (at.abs().amax(1, keepdim=True) > reach) for name, at in centres.items()}

    def _blocks(self, linearize: bool) -> Blocks:
        pose = self.pose.tensor.double()
        if self.target_pose is not None:
            back = self.target_pose.tensor.double()
            pose = back[..., :3].mT @ (pose - torch.nn.functional.pad(back[..., 3:], (3, 0)))
        turn, shift = pose[..., :3], pose[..., 3]
        scan = zeroed_padding(self.points.tensor, tensor_of(self.weights))
        arms = scan.double() @ turn.mT
        positions = (arms + shift[:, None]).to(scan.dtype)
        errors, derivatives = self._measure(self._surface(positions), positions, turn, linearize)
        if not linearize:
            return Blocks(errors)
        # The derivatives in a shift and a turn about the scan's origin, both along the target's axes.
        along, *turning = cast(tuple[Tensor, ...], derivatives)
        about = sum(turning, cross(arms.to(scan.dtype)[:, :, None], along))
        twists = torch.cat([along.expand_as(about), about], -1).flatten(1, 2).double()
        steps = _steps(turn, shift)[: len(self._sources)]
        return Blocks(
            errors, tuple((twists @ x).to(scan.dtype).unflatten(1, errors.shape[1:]) for x in steps)
        )


def _steps(turn: Tensor, shift: Tensor) -> list[Tensor]:
    """The twists (B, 6, 6) that a step of either pose gives the scan. theseus steps to pose * exp(step)."""
    zero, identity = (
        torch.zeros_like(turn),
        torch.eye(3, dtype=turn.dtype, device=turn.device).expand_as(turn),
    )
    lever = torch.linalg.cross(identity, shift[:, None])
    blocks = [[turn, zero], [zero, turn]], [[-identity, lever], [zero, -identity]]
    return [torch.cat([torch.cat(row, 2) for row in rows], 1) for rows in blocks]


def _turned(normals: Tensor, turn: Tensor) -> Tensor:
    return (normals.double() @ turn.mT).to(normals.dtype)


def _plane_to_plane(offset: Tensor, theirs: Tensor, ours: Tensor, linearize: bool) -> Blocks:
    """Generalised ICP (Segal, Haehnel and Thrun 2009): `offset` (B, P, 3) times C^(-1/2), where C sums the
    covariances of two discs with the unit normals `theirs` and `ours`.

    The sum and the difference v of those are axes of C, so its root is a multiple of I + sum of f(|v|^2) v
    v^T. Coordinates come first here, which torch is several times faster at.
    """
    offset, theirs, ours = (
        x.movedim(-1, 0).contiguous() for x in torch.broadcast_tensors(offset, theirs, ours)
    )
    axes, floor, k = torch.stack([ours + theirs, ours - theirs], 1), FLATNESS**0.5, (1 - FLATNESS) / 4
    root = (FLATNESS + k * axes.square().sum(0).flip(0)).sqrt()  # sqrt(1 - k |v|^2), without the cancellation
    gain, reach = floor * k / (root * (1 + root)), (axes * offset[:, None]).sum(0)
    pulls = gain * axes
    errors = (floor * offset + (pulls * reach).sum(1)).movedim(0, -1)
    if not linearize:
        return Blocks(errors)
    identity = torch.eye(3, dtype=offset.dtype, device=offset.device)[..., None, None]
    along = floor * identity + pulls[:, None, 0] * axes[:, 0] + pulls[:, None, 1] * axes[:, 1]
    # A turn w of `ours` moves both axes by w x ours, and their squared lengths by +-2 w . (ours x theirs).
    rate = k * (1 + 2 * root) / (root.square() * (1 + root)) * reach  # 2 f' / f
    swing, slide = torch.linalg.cross(ours, theirs, dim=0), torch.linalg.cross(ours, offset, dim=0)
    about = (
        (pulls[:, 0] * rate[0] - pulls[:, 1] * rate[1])[:, None] * swing
        + pulls.sum(1)[:, None] * slide
        - torch.linalg.cross(identity, ((gain * reach).sum(0) * ours)[None], dim=1)
    )
    return Blocks(errors, (along.movedim((0, 1), (2, 3)), about.movedim((0, 1), (2, 3))))


class RigidMeshCost(_Rigid):
    """The distances (B, P) to a mesh from `points` moved by `pose`.

    Args:
        pose: the th.SE3 to optimise, or a matrix (3 or 4, 4) to start a new one from.
        points: (B, P, 3).
        mesh_index: a `MeshIndex`, a `Mesh`, or a result that has `verts` and `faces`: one mesh, or a batch of
            B. The cost follows changes to it.
        point_normals: (B, P, 3). A pair whose normals differ by over `max_angle` degrees, by default 90, is
            dropped.
        max_distance: a pair that is further apart is dropped. Given this, a dropped pair has that distance as
            its constant residual, and otherwise zero.
        weights: (B, P). Each multiplies its point's residual, after the robust loss.
        robust: "huber", "cauchy" or "welsch", as in the losses.
        scale: a number or (B, 1), the distance at which outliers begin.
        target: (B, V, 3), vertices to use in place of the index's own, as a theseus variable.
        target_pose: what moves the mesh. A th.SE3 is optimised too; a matrix or a th.Variable stays put.
        cost_weight: a th.CostWeight, or a number that multiplies every residual.
        name: the cost's name in the objective.

    A tensor may stand in for a th.Variable, with or without the batch axis, and any B may be 1. The
    variables are kept as attributes named after the arguments.
    """

    def __init__(
        self,
        pose: th.SE3 | Tensor,
        points: Aux,
        mesh_index: MeshLike,
        *,
        point_normals: Aux | None = None,
        max_angle: float | None = None,
        max_distance: float | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        target_pose: th.SE3 | Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        index = as_mesh_index("mesh_index", mesh_index)
        pose = as_pose(pose)
        points = as_aux("points", points, pose, "P", 3)
        if point_normals is not None:
            point_normals = as_aux("point_normals", point_normals, pose, points.shape[1], 3)
        self._set_limits(max_distance, max_angle, point_normals is not None)
        super().__init__(
            pose, target_pose, {"points": points, "point_normals": point_normals}, 1, index, target,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _measure(self, surface: Surface, positions: Tensor, turn: Tensor, linearize: bool) -> Blocks:
        normals = None if self.point_normals is None else _turned(self.point_normals.tensor, turn)
        return self._to_mesh(surface, positions, normals, linearize)


class RigidCloudCost(_Rigid):
    """The offsets (B, 3 P) from their nearest neighbours in a cloud to `points` moved by `pose`.

    Normals may have any length and either sign. A pair with one that is not finite is dropped.

    Args:
        target_normals: (B, N, 3), of the cloud. The cost is then point to plane: it keeps only the part
            (B, P) of each offset that lies along the neighbour's normal.
        point_normals: (B, P, 3), of `points`. With `target_normals` too, the cost is plane to plane, or
            generalised ICP, and has three residuals (B, 3 P) for each point. Where two normals are parallel,
            an offset counts fully along them and by 0.03 across them. Where they are 30 degrees apart, it
            counts by 0.12 at most.
        target_weights: (B, N). Each multiplies the residual of every point that is paired with it.

    The other arguments are as for `RigidMeshCost`. Offsets are along the axes of the cloud's own frame.
    """

    _caches = (*_Rigid._caches, "_nearest")

    def __init__(
        self,
        pose: th.SE3 | Tensor,
        points: Aux,
        point_index: PointIndex,
        *,
        point_normals: Aux | None = None,
        target_normals: Aux | None = None,
        max_distance: float | None = None,
        weights: Aux | None = None,
        target_weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        target_pose: th.SE3 | Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(point_index, PointIndex):
            raise TypeError(f"point_index must be a geomtaichi.PointIndex, got {type(point_index).__name__}")
        pose = as_pose(pose)
        points = as_aux("points", points, pose, "P", 3)
        if point_normals is not None and target_normals is None:
            raise ValueError("point_normals needs target_normals too")
        count, given = Surface.of(point_index).points.shape[-2], {"points": points}
        for key, value, *shape in (
            ("target_normals", target_normals, count, 3),
            ("point_normals", point_normals, points.shape[1], 3),
            ("target_weights", target_weights, count),
        ):
            given[key] = None if value is None else as_aux(key, value, pose, *shape)
        self._set_limits(max_distance, None, False)
        size = 1 if target_normals is not None and point_normals is None else 3
        super().__init__(
            pose, target_pose, given, size, point_index, target,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _measure(self, surface: Surface, positions: Tensor, turn: Tensor, linearize: bool) -> Blocks:
        pairs = self._pair(surface, positions, linearize)
        offset = pairs.offset
        normals = [] if self.target_normals is None else [pairs.take(self.target_normals.tensor)]
        normals += [] if self.point_normals is None else [self.point_normals.tensor]
        dropped = torch.zeros_like(pairs.element, dtype=torch.bool)
        for place, values in enumerate(normals):
            dropped = dropped | ~values.isfinite().all(-1)
            normals[place] = values.where(values.isfinite(), 0)
        if self.target_normals is None:
            identity = torch.eye(3, dtype=offset.dtype, device=offset.device)
            blocks = Blocks(offset, (identity.expand(*offset.shape, 3),) * linearize)
        elif self.point_normals is None:
            theirs = DIRECTION.rows(None, normals[0])
            blocks = Blocks((offset * theirs).sum(-1, keepdim=True), (theirs[..., None, :],) * linearize)
        else:
            theirs, ours = (DIRECTION.rows(None, x) for x in (normals[0], _turned(normals[1], turn)))
            blocks = _plane_to_plane(offset, theirs, ours, linearize)
        self._nearest = pairs.element
        if self._max_distance is not None:
            dropped = dropped | (length(offset.detach()) > self._max_distance)
        return self._dropping(blocks, dropped) if normals or self._max_distance is not None else blocks

    def _row_weights(self) -> Tensor | None:
        own = super()._row_weights()
        if self.target_weights is None:
            return own
        theirs = take_rows(self.target_weights.tensor[..., None], self._nearest, shared=True)[..., 0]
        return theirs if own is None else own * theirs
