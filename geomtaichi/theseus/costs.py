"""Distances from moving points to an index."""

import math
from collections.abc import Hashable
from typing import Any

import theseus as th
import torch
from torch import Tensor

from geomtaichi.core import torch_internals
from geomtaichi.core.checks import MeshLike
from geomtaichi.core.modules import identical
from geomtaichi.index import MeshIndex, PointIndex, as_mesh_index
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.solve.targets.surface import Surface
from geomtaichi.theseus.pairs import DistanceCost
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, tensor_of


class ToIndex(DistanceCost):
    """A row for each of P points, which the optimised variables move towards an index."""

    _caches = (*DistanceCost._caches, "_spare")
    _spare: tuple[Tensor, tuple[Tensor, ...]] | None  # A copy of the last `target`, and its tree.

    def __init__(
        self,
        optimized: dict[str, Any],
        given: dict[str, th.Variable | None],
        shape: tuple[int, int],
        index: MeshIndex | PointIndex,
        target: Aux | None,
        **options: Any,
    ) -> None:
        self._index = index
        if len(Surface.of(index).batch) > 1 or Surface.of(index).points.shape[-1] != 3:
            raise ValueError(f"the index must be three-dimensional, with at most one batch axis; got {index}")
        if target is not None:
            target = as_aux(
                "target", target, next(iter(optimized.values())), Surface.of(index).points.shape[-2], 3
            )
        super().__init__(optimized, {**given, "target": target}, shape, **options)

    def _surface(self, like: Tensor) -> Surface:
        """The target in the dtype and on the device of `like`. A search checks the tree against it."""
        own = Surface.of(self._index)
        points = (own.points if self.target is None else self.target.tensor).to(like)
        faces, lengths = (None if x is None else x.to(like.device) for x in (own.faces, own.lengths))
        if self.target is None:
            return Surface(points, faces, lengths, own.tree)
        if torch_internals.maybe_transformed():  # A tree made there cannot be read afterwards.
            return Surface(points, faces, lengths)
        if self._spare is None or not identical(self._spare[0], points):
            old = self._spare[1] if self._spare and self._spare[0].shape == points.shape else ()
            tree = self._index._tree(points.detach(), lengths if faces is None else faces, old)
            self._spare = points.detach().clone(), tree
        return Surface(points, faces, lengths, self._spare[1])

    def _to_mesh(
        self, surface: Surface, positions: Tensor, normals: Tensor | None, linearize: bool
    ) -> Blocks:
        """The distances, and their derivatives (B, P, 1, 3) in each point's own position."""
        pairs = self._pair(surface, positions, linearize)
        derivatives = (pairs.direction()[..., None, :],) if linearize else ()
        return self._without_bad_pairs(Blocks(pairs.distance()[..., None], derivatives), pairs, normals)

    def _batch_size(self) -> int:
        size, targets = super()._batch_size(), math.prod(Surface.of(self._index).batch)
        if self.target is None and targets not in (1, size):
            raise ValueError(
                f"the index holds a batch of {targets}, so {self._optim_vars_attr_names[0]} must have that "
                f"batch size; got {size}"
            )
        return size

    def _stacks_with(self) -> Hashable | None:
        alone = self.target is not None or math.prod(Surface.of(self._index).batch) != 1
        return None if alone else (id(self._index), self._max_distance, self._max_angle)

    def _start_afresh(self) -> None:
        self._spare = None
        super()._start_afresh()


class PointMeshCost(ToIndex):
    """The distances (B, P) from free points, such as a mesh's vertices, to a mesh.

    `points` is the variable to optimise: a th.Point3, a th.Vector (B, 3 P) of x, y and z for each point,
    a tensor (P, 3) or (B, P, 3) to start such a vector from, or a `MeshModel`. With `SparseSolver` memory is
    linear in P; a dense solver makes a Jacobian (B, P, 3 P). The points' normals, for `max_angle`, are fixed
    `point_normals`, or follow the points if those are the vertices of `faces` (F, 3). The other arguments
    are as for `RigidMeshCost`.
    """

    def __init__(
        self,
        points: Verts | Tensor,
        mesh_index: MeshLike,
        *,
        faces: Tensor | None = None,
        point_normals: Aux | None = None,
        max_angle: float | None = None,
        max_distance: float | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        target: Aux | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        index = as_mesh_index("mesh_index", mesh_index)
        free = as_verts("points", points)
        count = count_of(free)
        if faces is not None and point_normals is not None:
            raise ValueError("faces and point_normals both give the points' normals; pass only one")
        if faces is not None:
            as_cells("faces", faces, 3, count)
        self._faces = faces
        if point_normals is not None:
            point_normals = as_aux("point_normals", point_normals, free, count, 3)
        self._set_limits(max_distance, max_angle, faces is not None or point_normals is not None)
        super().__init__(
            {"points": free}, {"point_normals": point_normals}, (count, 1), index, target,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _blocks(self, linearize: bool) -> Blocks:
        positions, point_normals = self._points("points"), tensor_of(self.point_normals)
        if self._faces is not None:
            point_normals = vertex_normals(positions.detach(), self._cells("faces", self._faces, self._count))
        errors, derivatives = self._to_mesh(self._surface(positions), positions, point_normals, linearize)

        def own() -> tuple[Tensor, Tensor]:
            rows = torch.arange(self._count, device=positions.device)
            return rows, rows[None]

        places = self._memo.get("own", (positions.device,), own)
        return Blocks(
            errors, tuple(SparseJacobian(*places, part) for part in derivatives if isinstance(part, Tensor))
        )

    def _stacks_with(self) -> Hashable | None:
        single = self._count == 1 and self._faces is None and isinstance(self.points, th.Vector)
        return super()._stacks_with() if single else None
