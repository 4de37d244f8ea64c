"""Distances from moving points to a mesh or a cloud that stays put."""

import math
from collections.abc import Hashable
from typing import Any

import theseus as th
import torch
from torch import Tensor

from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.rows import take_rows
from geomtaichi.theseus.base import Aux
from geomtaichi.theseus.pairs import DistanceCost, without_padding
from geomtaichi.theseus.target import Index, batch_of, cells_of, check_index, coordinates_of, follow
from geomtaichi.theseus.variables import as_aux, as_cells, as_free_points, as_pose, points_of, tensor_of
from geomtaichi.vectors import cross, length, unit


class _ToIndex(DistanceCost):
    """A row for each of P points, which one optimised variable moves towards an index."""

    _caches = (*DistanceCost._caches, "_spare")
    _spare: Index | None  # The index in the dtype, and with the coordinates, of the last evaluation.
    normals: th.Variable | None = None

    def __init__(
        self,
        optimized: dict[str, th.Manifold],
        given: dict[str, th.Variable | None],
        shape: tuple[int, int],
        index: Index,
        target: Aux | None,
        **options: Any,
    ) -> None:
        self._index = index
        if target is not None:
            target = as_aux("target", target, *optimized.values(), coordinates_of(index).shape[-2], 3)
        super().__init__(optimized, {**given, "target": target}, shape, **options)

    def _positions(self) -> Tensor:
        """Where the points are now: (B, P, 3)."""
        raise NotImplementedError

    def _measure(self, index: Any, positions: Tensor, linearize: bool) -> Blocks:
        """The rows from one search. Their slopes (B, P, D, 3) are in each point's own position."""
        raise NotImplementedError

    def _chain(self, gradients: Tensor) -> Slopes | Tensor:
        """From those slopes to the ones in the variable."""
        raise NotImplementedError

    def _blocks(self, linearize: bool) -> Blocks:
        positions = self._positions()
        coordinates = coordinates_of(self._index) if self.target is None else self.target.tensor
        index = self._spare = follow(self._index, self._spare, coordinates.to(positions))
        errors, slopes = self._measure(index, positions, linearize)
        return Blocks(errors, tuple(self._chain(part) for part in slopes if isinstance(part, Tensor)))

    def _batch_size(self) -> int:
        size, targets = super()._batch_size(), math.prod(batch_of(self._index))
        if self.target is None and targets not in (1, size):
            raise ValueError(
                f"the index holds a batch of {targets}, so {self._optim_vars_attr_names[0]} must have that "
                f"batch size; got {size}"
            )
        return size

    def _stacks_with(self) -> Hashable | None:
        alone = self.target is not None or math.prod(batch_of(self._index)) != 1
        return None if alone else (id(self._index), self._max_distance, self._max_angle)

    def _start_afresh(self) -> None:
        self._spare = None
        super()._start_afresh()


class _ToMesh(_ToIndex):
    def _normals(self, positions: Tensor) -> Tensor | None:
        """Of the points where they are now, if known."""
        return tensor_of(self.normals)

    def _measure(self, index: MeshIndex, positions: Tensor, linearize: bool) -> Blocks:
        inputs = positions, coordinates_of(index), cells_of(index)
        found = self._search(lambda: index.jacobian(positions), inputs, linearize)
        blocks = Blocks(found.distance[..., None], (found.d_points[..., None, :],) * linearize)
        return self._without_bad_pairs(blocks, found, coordinates_of(index), self._normals(positions))


class _Rigid(_ToIndex):
    def _scan(self) -> Tensor:
        return without_padding(self.points.tensor, tensor_of(self.weights))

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
        normals: (B, P, 3), of the points. A pair whose normals differ by over `max_angle` degrees, by default
            90, is dropped.
        max_distance: a pair that is further apart is dropped. Given this, a dropped pair has that distance as
            its constant residual, and otherwise zero.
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
        normals: Aux | None = None,
        max_angle: float | None = None,
        max_distance: float | None = None,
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
        if normals is not None:
            normals = as_aux("normals", normals, pose, points.shape[1], 3)
        self._set_limits(max_distance, max_angle, normals is not None)
        super().__init__(
            {"pose": pose}, {"points": points, "normals": normals}, (points.shape[1], 1), mesh_index, target,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _normals(self, positions: Tensor) -> Tensor | None:
        return None if self.normals is None else self.normals.tensor @ self.pose.tensor[..., :3].mT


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
        max_distance: float | None = None,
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
        if normals is not None:
            normals = as_aux("normals", normals, pose, point_index.points.shape[-2], 3)
        self._set_limits(max_distance, None, False)
        shape = points.shape[1], 3 if normals is None else 1
        super().__init__(
            {"pose": pose}, {"points": points, "normals": normals}, shape, point_index, target,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _measure(self, index: PointIndex, positions: Tensor, linearize: bool) -> Blocks:
        nearest = index.knn(positions.detach()).index
        offset = (positions - take_rows(coordinates_of(index), nearest[..., 0], shared=True)).where(
            nearest >= 0, math.nan
        )
        if self.normals is None:
            errors = offset
            gradients = torch.eye(3, dtype=offset.dtype, device=offset.device).expand(*offset.shape, 3)
        else:
            normals = unit(take_rows(self.normals.tensor, nearest[..., 0], shared=True))
            errors, gradients = (offset * normals).sum(-1, keepdim=True), normals[..., None, :]
        blocks = Blocks(errors, (gradients,) * linearize)
        if self._max_distance is None:
            return blocks
        return self._dropping(blocks, length(offset) > self._max_distance)


class PointMeshCost(_ToMesh):
    """The distances (B, P) from free points, such as a mesh's vertices, to a mesh.

    `points` is the variable to optimise: a th.Point3, a th.Vector (B, 3 P) of x, y and z for each point,
    or a tensor (P, 3) or (B, P, 3) to start such a vector from. With `SparseSolver` memory is linear in P; a
    dense solver makes a Jacobian (B, P, 3 P). The points' normals, for `max_angle`, are fixed `normals`, or
    follow the points if those are the vertices of `faces` (F, 3). The other arguments are as for
    `RigidMeshCost`.
    """

    _faces: Tensor | None = None

    def __init__(
        self,
        points: th.Vector | Tensor,
        mesh_index: MeshIndex,
        *,
        faces: Tensor | None = None,
        normals: Aux | None = None,
        max_angle: float | None = None,
        max_distance: float | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        check_index("mesh_index", mesh_index, MeshIndex)
        free = as_free_points("points", points)
        count = free.dof() // 3
        if faces is not None and normals is not None:
            raise ValueError("faces and normals both give the points' normals; pass only one")
        if faces is not None:
            self._faces = as_cells("faces", faces, 3, count)
        if normals is not None:
            normals = as_aux("normals", normals, free, count, 3)
        self._set_limits(max_distance, max_angle, faces is not None or normals is not None)
        super().__init__(
            {"points": free}, {"normals": normals}, (count, 1), mesh_index, target,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _positions(self) -> Tensor:
        return points_of(self.points)

    def _normals(self, positions: Tensor) -> Tensor | None:
        if self._faces is None:
            return super()._normals(positions)
        return vertex_normals(positions.detach(), self._faces.to(positions.device))

    def _chain(self, gradients: Tensor) -> Slopes:
        def own() -> tuple[Tensor, Tensor]:
            rows = torch.arange(self._count, device=gradients.device)
            return rows, rows[None]

        return Slopes(*self._memo.get("own", (gradients.device,), own), gradients)

    def _stacks_with(self) -> Hashable | None:
        return super()._stacks_with() if self._count == 1 and self._faces is None else None
