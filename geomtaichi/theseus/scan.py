"""Distances from a scan that stays put to a mesh that moves."""

from collections.abc import Callable, Sequence
from typing import Any

import theseus as th
import torch
from torch import Tensor

from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.blocks.sparse import Sparse
from geomtaichi.checks import check_shape
from geomtaichi.ops import point_face_jacobian
from geomtaichi.theseus.base import Aux
from geomtaichi.theseus.model import Model
from geomtaichi.theseus.pairs import DistanceCost, without_padding
from geomtaichi.theseus.variables import as_aux, as_cells, as_free_points, points_of, tensor_of


class ScanMeshCost(DistanceCost):
    """The distances (B, P) from `points` (B, P, 3) to the mesh with `faces` (F, 3), whose vertices move.

    `verts` is a th.Vector (B, 3 V) of x, y and z for each vertex, or a tensor (V, 3) or (B, V, 3) to start
    one from. Given a `model`, it is a list of variables instead, and the vertices (B, V, 3) are
    `model(*their tensors)`. Those that are manifolds, such as th.Vector, th.SO3 and th.SE3, are optimised.
    The Jacobian has a dense column for each of their degrees of freedom, so keep those to some hundreds. The
    model's batch items must not depend on each other.

    `normals` (B, P, 3) are the scan's. The other arguments are as for `RigidMeshCost`.
    """

    _caches = (*DistanceCost._caches, "_model")

    def __init__(
        self,
        verts: th.Vector | Tensor | Sequence[th.Variable],
        faces: Tensor,
        points: Aux,
        *,
        model: Callable[..., Tensor] | None = None,
        normals: Aux | None = None,
        max_angle: float | None = None,
        max_distance: float | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        if model is None:
            variables = {"verts": as_free_points("verts", verts)}
        else:
            variables = {f"variable_{place}": variable for place, variable in enumerate(_checked(verts))}
        self._function, self._inputs = model, list(variables)
        optimized = {key: value for key, value in variables.items() if isinstance(value, th.Manifold)}
        given = {key: value for key, value in variables.items() if key not in optimized}
        like = next(iter(optimized.values()))
        given["points"] = points = as_aux("points", points, like, "P", 3)
        given["normals"] = None if normals is None else as_aux("normals", normals, like, points.shape[1], 3)
        self._set_limits(max_distance, max_angle, normals is not None)
        super().__init__(
            optimized, given, (points.shape[1], 1),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip
        with torch.no_grad():
            start = self._vertices(False)[0]
        check_shape("the result of model", start, "B", "V", 3, batched=False)
        self._faces = as_cells("faces", faces, 3, start.shape[1])

    def _vertices(self, linearize: bool) -> tuple[Tensor, Any]:
        """(B, V, 3); and to linearise a model, their derivatives (n, B, V, 3)."""
        if self._model is None:
            return points_of(self.verts), None
        variables = [getattr(self, key) for key in self._inputs]
        if linearize:
            return self._model.columns(variables, self._batch_size())
        return self._model.value(variables, self._batch_size()), None

    def _blocks(self, linearize: bool) -> Blocks:
        verts, columns = self._vertices(linearize)
        points = without_padding(self.points.tensor, tensor_of(self.weights))
        self._faces = self._faces.to(verts.device)
        found = self._search(
            lambda: point_face_jacobian(points, verts, self._faces), (points, verts), linearize
        )
        slopes = (Slopes.at_corners(found.corners, found.d_corners[:, :, None]),) if linearize else ()
        blocks = Blocks(found.distance[..., None], slopes)
        blocks = self._without_bad_pairs(blocks, found, verts, tensor_of(self.normals))
        if columns is None:
            return blocks
        rows, corners, values = blocks.slopes[0]
        local = Sparse.of(
            rows[None, None], corners[None], values[None, :, :, 0], (self._count, verts.shape[1])
        )
        return Blocks(blocks.errors, local.times(columns).movedim(0, -1).split(self._sizes(), -1))

    def _start_afresh(self) -> None:
        self._model = None if self._function is None else Model(self._function)
        super()._start_afresh()


def _checked(variables: Any) -> Sequence[th.Variable]:
    variables = [variables] if isinstance(variables, th.Variable) else variables
    if not isinstance(variables, Sequence) or not all(isinstance(v, th.Variable) for v in variables):
        raise TypeError("with a model, verts must be the list of theseus variables that the model takes")
    if not any(isinstance(variable, th.Manifold) for variable in variables):
        raise TypeError(
            "one of a model's variables must be a manifold to optimise, such as th.Vector or th.SE3"
        )
    return variables
