"""Distances from a scan that stays put to a mesh that moves."""

from collections.abc import Callable, Sequence
from typing import Any

import theseus as th
from torch import Tensor

from geomtaichi.ops import DistanceJacobian
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.solve.surface import Surface
from geomtaichi.theseus.model import MeshModel
from geomtaichi.theseus.pairs import DistanceCost, without_padding
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, tensor_of


class ScanMeshCost(DistanceCost):
    """The distances (B, P) from `points` (B, P, 3) to the mesh with `faces` (F, 3), whose vertices move.

    `verts` is a th.Vector (B, 3 V) of x, y and z for each vertex, a tensor (V, 3) or (B, V, 3) to start one
    from, or a `MeshModel`. Given a `model`, it is a list of variables, and the two mean `MeshModel(model,
    verts)`.

    `normals` (B, P, 3) are the scan's. The other arguments are as for `RigidMeshCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor | Sequence[th.Variable],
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
        mesh = as_verts("verts", verts if model is None else MeshModel(model, verts))  # type: ignore[arg-type]
        points = as_aux("points", points, mesh, "P", 3)
        normals = None if normals is None else as_aux("normals", normals, mesh, points.shape[1], 3)
        self._set_limits(max_distance, max_angle, normals is not None)
        super().__init__(
            {"verts": mesh}, {"points": points, "normals": normals}, (points.shape[1], 1),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip
        self._faces = as_cells("faces", faces, 3, count_of(mesh, self._batch_size()))

    def _blocks(self, linearize: bool) -> Blocks:
        verts, points = self._points("verts"), without_padding(self.points.tensor, tensor_of(self.weights))
        self._faces = self._faces.to(verts.device)
        pairs = self._pair(Surface(verts, self._faces), points, linearize)
        blocks = distance_blocks(pairs.jacobian()) if linearize else Blocks(pairs.distance()[..., None])
        return self._without_bad_pairs(blocks, pairs, tensor_of(self.normals))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        function, names = state.pop("_function", None), state.pop("_inputs", None)
        if function is not None:  # Format 2 held a model in these two parts.
            state.update(
                verts=MeshModel(function, [state[name] for name in names]), _sources={"verts": names}
            )
        super().__setstate__(state)


def distance_blocks(found: DistanceJacobian) -> Blocks:
    return Blocks(
        found.distance[..., None], (SparseJacobian.at_corners(found.corners, found.d_corners[:, :, None]),)
    )
