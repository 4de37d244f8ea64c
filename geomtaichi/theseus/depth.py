"""Depths measured along rays that stay put, against a mesh that moves."""

import theseus as th
from torch import Tensor

from geomtaichi.core.checks import check_shape
from geomtaichi.core.gathers import take_corners, take_rows
from geomtaichi.core.vectors import area_vectors, divide, unit
from geomtaichi.ops import DistanceJacobian, raycast
from geomtaichi.solve.residuals import Blocks
from geomtaichi.theseus.pairs import zeroed_padding
from geomtaichi.theseus.scan import ScanMeshCost, distance_blocks
from geomtaichi.theseus.variables import Aux, Verts, as_aux, tensor_of


class DepthCost(ScanMeshCost):
    """How much further (B, P) each ray travels to the mesh than its measured depth in `depths` (B, P).

    `origins` and `directions` are (B, P, 3), and a tensor (3,) serves all rays. Depths are Euclidean, as
    from `raycast`; one that is not finite is no measurement, and has no error.

    A ray that misses, or is off by more than `max_distance`, pulls on nothing and has the error
    `max_distance`, or zero without one. Silhouettes give no gradient, so start near the answer. `verts` and
    the other arguments are as for `ScanMeshCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        faces: Tensor,
        origins: Aux,
        directions: Aux,
        depths: Aux,
        *,
        max_distance: float | None = None,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        measured = depths.tensor if isinstance(depths, th.Variable) else depths
        check_shape("depths", measured, "P")
        count = measured.shape[-1]
        origins, directions = _for_each("origins", origins, count), _for_each("directions", directions, count)
        super().__init__(
            verts, faces, origins, max_distance=max_distance,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip
        self.directions = as_aux("directions", directions, self.points, count, 3)
        self.depths = as_aux("depths", depths, self.points, count)
        self.register_aux_vars(["directions", "depths"])
        self._batch_size()

    @property
    def origins(self) -> th.Variable:
        return self.points

    def _measured(self) -> Tensor:
        finite = self.depths.tensor.isfinite()
        return finite if self.weights is None else finite & (self.weights.tensor != 0)

    def _blocks(self, linearize: bool) -> Blocks:
        verts, origins = self._points("verts"), zeroed_padding(self.points.tensor, tensor_of(self.weights))
        faces = self._cells("faces", self._faces, verts.shape[1])
        arguments = origins, self.directions.tensor, self.depths.tensor, self._measured(), verts, faces
        found = self._search(lambda: _depth_errors(*arguments), arguments, linearize)
        blocks = distance_blocks(found) if linearize else Blocks(found.distance[..., None])
        off = found.distance.abs()
        return self._dropping(blocks, off.isinf() if self._max_distance is None else off > self._max_distance)


def _for_each(name: str, vectors: Aux, count: int) -> Aux:
    if isinstance(vectors, Tensor) and vectors.ndim == 1:
        vectors = vectors.expand(count, -1)
    check_shape(name, vectors.tensor if isinstance(vectors, th.Variable) else vectors, count, 3)
    return vectors


def _depth_errors(
    origins: Tensor, directions: Tensor, depths: Tensor, measured: Tensor, verts: Tensor, faces: Tensor
) -> DistanceJacobian:
    """Moving a face by d along its normal n lengthens a ray along u by d / n . u."""
    hit = raycast(origins, directions, verts, faces)
    used = (measured & (hit.face >= 0))[..., None]
    corners = take_rows(faces, hit.face).where(used, -1)
    normals = unit(area_vectors(take_corners(verts, corners, shared=True)))
    derivatives = divide(normals, (normals * unit(directions.where(used, 0))).sum(-1, keepdim=True))
    d_corners = hit.barycentric.where(used, 0)[..., None] * derivatives[..., None, :]
    errors, count = (hit.distance - depths).where(measured, 0), corners.new_full((), verts.shape[1])
    return DistanceJacobian(errors, -derivatives, d_corners, corners, count)
