"""Distances from a scan that stays put to a mesh that moves."""

import theseus as th
from torch import Tensor

from geomtaichi.ops import DistanceJacobian
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.solve.targets.surface import Surface
from geomtaichi.theseus.pairs import DistanceCost, zeroed_padding
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, tensor_of


class ScanMeshCost(DistanceCost):
    """The distances (B, P) from `points` (B, P, 3) to the mesh with `faces` (F, 3), whose vertices move.

    `verts` is a th.Vector (B, 3 V) of x, y and z for each vertex, a tensor (V, 3) or (B, V, 3) to start one
    from, or a `MeshModel`.

    `point_normals` (B, P, 3) are the scan's. The other arguments are as for `RigidMeshCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        faces: Tensor,
        points: Aux,
        *,
        point_normals: Aux | None = None,
        max_angle: float | None = None,
        max_distance: float | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        mesh = as_verts("verts", verts)
        points = as_aux("points", points, mesh, "P", 3)
        if point_normals is not None:
            point_normals = as_aux("point_normals", point_normals, mesh, points.shape[1], 3)
        self._set_limits(max_distance, max_angle, point_normals is not None)
        super().__init__(
            {"verts": mesh}, {"points": points, "point_normals": point_normals}, (points.shape[1], 1),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip
        as_cells("faces", faces, 3, count_of(mesh, self._batch_size()))
        self._faces = faces

    def _blocks(self, linearize: bool) -> Blocks:
        verts, points = self._points("verts"), zeroed_padding(self.points.tensor, tensor_of(self.weights))
        pairs = self._pair(
            Surface(verts, self._cells("faces", self._faces, verts.shape[1])), points, linearize
        )
        blocks = distance_blocks(pairs.jacobian()) if linearize else Blocks(pairs.distance()[..., None])
        return self._without_bad_pairs(blocks, pairs, tensor_of(self.point_normals))


def distance_blocks(found: DistanceJacobian) -> Blocks:
    return Blocks(
        found.distance[..., None], (SparseJacobian.at_corners(found.corners, found.d_corners[:, :, None]),)
    )
