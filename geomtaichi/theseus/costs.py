"""Distances from moving points to an index."""

import math
from collections.abc import Hashable
from typing import Any

import theseus as th
import torch
from torch import Tensor

from geomtaichi.index import MeshIndex
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.solve.surface import Surface
from geomtaichi.theseus.pairs import DistanceCost
from geomtaichi.theseus.target import Index, check_index, follow
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, tensor_of


class ToIndex(DistanceCost):
    """A row for each of P points, which the optimised variables move towards an index."""

    _caches = (*DistanceCost._caches, "_spare")
    _spare: Index | None  # The index in the dtype, and with the coordinates, of the last evaluation.
    normals: th.Variable | None = None

    def __init__(
        self,
        optimized: dict[str, Any],
        given: dict[str, th.Variable | None],
        shape: tuple[int, int],
        index: Index,
        target: Aux | None,
        **options: Any,
    ) -> None:
        self._index = index
        if target is not None:
            target = as_aux(
                "target", target, next(iter(optimized.values())), Surface.of(index).points.shape[-2], 3
            )
        super().__init__(optimized, {**given, "target": target}, shape, **options)

    def _surface(self, like: Tensor) -> Surface:
        coordinates = Surface.of(self._index).points if self.target is None else self.target.tensor
        self._spare = follow(self._index, self._spare, coordinates.to(like))
        return Surface.of(self._spare)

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
    `normals`, or follow the points if those are the vertices of `faces` (F, 3). The other arguments are as
    for `RigidMeshCost`.
    """

    _faces: Tensor | None = None

    def __init__(
        self,
        points: Verts | Tensor,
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
        free = as_verts("points", points)
        count = count_of(free)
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

    def _blocks(self, linearize: bool) -> Blocks:
        positions, normals = self._points("points"), tensor_of(self.normals)
        if self._faces is not None:
            normals = vertex_normals(positions.detach(), self._faces.to(positions.device))
        errors, derivatives = self._to_mesh(self._surface(positions), positions, normals, linearize)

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
