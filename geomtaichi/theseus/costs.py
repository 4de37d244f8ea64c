"""Costs with analytic Jacobians."""

import math

import theseus as th
import torch
from einops import rearrange
from torch import Tensor

from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.rows import take_rows
from geomtaichi.mesh.vectors import cross, unit
from geomtaichi.theseus.base import Aux, DistanceCost
from geomtaichi.theseus.target import check_index
from geomtaichi.theseus.variables import as_aux, as_free_points, as_pose


class _ToMesh(DistanceCost):
    def _measure(self, index: MeshIndex, positions: Tensor, linearize: bool) -> tuple[Tensor, Tensor | None]:
        if not linearize:
            return index.distance(positions)[..., None], None
        blocks = index.jacobian(positions)
        return blocks.distance[..., None], blocks.d_points[..., None, :]


class _Rigid(DistanceCost):
    def _scan(self) -> Tensor:
        points = self.points.tensor
        if self.weights is None:
            return points
        # Padding may hold anything, and zero times NaN is NaN.
        return points.where(points.isfinite() | (self.weights.tensor[..., None] != 0), 0)

    def _positions(self) -> Tensor:
        pose = self.pose.tensor
        return self._scan() @ pose[..., :3].mT + pose[:, None, :, 3]

    def _chain(self, gradients: Tensor) -> Tensor:
        # theseus steps to pose * exp(v, w), which moves a point p by R (v + w x p).
        local = (gradients.flatten(1, 2) @ self.pose.tensor[..., :3]).view_as(gradients)
        return torch.cat([local, cross(self._scan()[:, :, None], local)], -1)


class RigidMeshCost(_Rigid, _ToMesh):
    """The distances (B, P) to a mesh from `points` moved by `pose`.

    Args:
        pose: the th.SE3 to optimise, or a matrix (3 or 4, 4) to start a new one from.
        points: (B, P, 3).
        mesh_index: one mesh, or a batch of B. The cost follows changes to it.
        weights: (B, P). Each multiplies its point's residual, after the robust loss.
        robust: "huber", "cauchy" or "welsch", as in the losses.
        scale: a number or (B, 1), the distance at which outliers begin.
        target: (B, V, 3), vertices to use in place of the index's own, as a theseus variable.
        cost_weight: a th.CostWeight, or a number that multiplies every residual.

    A tensor may stand in for a th.Variable, with or without the batch axis, and any B may be 1. The
    variables are kept as attributes named after the arguments.
    """

    def __init__(
        self,
        pose: th.SE3 | Tensor,
        points: Aux,
        mesh_index: MeshIndex,
        *,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        check_index("mesh_index", mesh_index, MeshIndex)
        pose = as_pose(pose)
        points = as_aux("points", points, pose, "P", 3)
        moving = {"pose": pose, "points": points}
        super().__init__(
            moving, points.shape[1], mesh_index, weights, robust, scale, target, cost_weight, name
        )


class RigidCloudCost(_Rigid):
    """The offsets (B, 3 P) from their nearest neighbours in a cloud to `points` moved by `pose`.

    Given `normals` (B, N, 3) for the cloud, of any length and either sign, the cost is point-to-plane:
    it keeps only the part (B, P) of each offset that lies along the neighbour's normal. The other
    arguments are as for `RigidMeshCost`.
    """

    def __init__(
        self,
        pose: th.SE3 | Tensor,
        points: Aux,
        point_index: PointIndex,
        *,
        normals: Aux | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        check_index("point_index", point_index, PointIndex)
        pose = as_pose(pose)
        points = as_aux("points", points, pose, "P", 3)
        if normals is None:
            self._rows = 3
        else:
            normals = as_aux("normals", normals, pose, point_index.points.shape[-2], 3)
        moving = {"pose": pose, "points": points, "normals": normals}
        super().__init__(
            moving, points.shape[1], point_index, weights, robust, scale, target, cost_weight, name
        )

    def _measure(self, index: PointIndex, positions: Tensor, linearize: bool) -> tuple[Tensor, Tensor | None]:
        nearest = index.knn(positions.detach()).index
        offset = (positions - take_rows(index.points, nearest[..., 0])).where(nearest >= 0, math.nan)
        if self.normals is None:
            residual = offset
            gradients = torch.eye(3, dtype=offset.dtype, device=offset.device).expand(*offset.shape, 3)
        else:
            normals = unit(take_rows(self.normals.tensor, nearest[..., 0]))
            residual, gradients = (offset * normals).sum(-1, keepdim=True), normals[..., None, :]
        return residual, gradients if linearize else None


class PointMeshCost(_ToMesh):
    """The distances (B, P) from free points to a mesh.

    `points` is the variable to optimise: a th.Point3, a th.Vector (B, 3 P) of x, y and z for each point,
    or a tensor (P, 3) or (B, P, 3) to start such a vector from. theseus takes only dense Jacobians, here
    (B, P, 3 P), so points that no other cost ties together belong on the batch axis of one th.Point3.
    The other arguments are as for `RigidMeshCost`.
    """

    def __init__(
        self,
        points: th.Vector | Tensor,
        mesh_index: MeshIndex,
        *,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        check_index("mesh_index", mesh_index, MeshIndex)
        free = as_free_points(points)
        super().__init__(
            {"points": free}, free.dof() // 3, mesh_index, weights, robust, scale, target, cost_weight, name
        )

    def _positions(self) -> Tensor:
        return self.points.tensor.unflatten(1, (self._count, 3))

    def _chain(self, gradients: Tensor) -> Tensor:
        blocks = torch.diag_embed(rearrange(gradients, "b p r c -> b r c p"), dim1=1, dim2=3)
        return blocks.flatten(3)
