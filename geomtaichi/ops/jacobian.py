"""The Jacobian of the point-to-mesh distance, as one small block for each point."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.faces import distance_gradient
from geomtaichi.core.checks import check_choice
from geomtaichi.core.gathers import take_rows
from geomtaichi.ops.faces import FaceHits, find_faces


class DistanceJacobian(NamedTuple):
    """The named tuple from `point_face_jacobian`.

    Attributes:
        distance: (..., P), from each point to the mesh.
        d_points: (..., P, 3), the gradient of each distance in its own point.
        d_corners: (..., P, 3, 3), its gradient in each corner of the nearest face.
        corners: (..., P, 3) int64, those corners' vertex indices, or -1 without a face.
        num_verts: () int64, the number V of the mesh's vertices.
    """

    distance: Tensor
    d_points: Tensor
    d_corners: Tensor
    corners: Tensor
    num_verts: Tensor

    def sparse(self, wrt: str = "verts", *, num_verts: int | None = None) -> Tensor:
        """The whole Jacobian as a coalesced COO tensor, with columns x, y, z for each point or vertex.

        Its shape is (..., P, 3 P) for `wrt="points"` and (..., P, 3 V) for `wrt="verts"`. A larger
        `num_verts` adds empty columns.
        """
        check_choice("wrt", wrt, "points", "verts")
        rows = self.distance.shape
        if wrt == "points":
            count = rows[-1]
            owners = torch.arange(rows[-1], device=self.corners.device)[:, None].expand(*rows, 1)
            values = self.d_points[..., None, :]
        else:
            count = int(self.num_verts.max()) if num_verts is None else num_verts
            owners, values = self.corners, self.d_corners
        if count < 0:
            raise ValueError("this result does not know its number of vertices; pass num_verts")
        present = (owners >= 0)[..., None].expand_as(values)
        *row, owner, axis = present.nonzero(as_tuple=True)
        indices = torch.stack([*row, 3 * owners[(*row, owner)] + axis])
        return torch.sparse_coo_tensor(
            indices, values[present], (*rows, 3 * count), device=values.device, check_invariants=True
        ).coalesce()


def point_face_jacobian(
    points: Tensor, verts: Tensor, faces: Tensor, *, signed: bool = False
) -> DistanceJacobian:
    """The distance from each point to the mesh, and its derivatives in that point and its face's corners.

    These are the non-zero parts of what `jacrev` gives, from one search and in memory proportional
    to P. They can be differentiated in turn. Shapes are as for `closest_point`.
    """
    return jacobian_at(find_faces(points, verts, faces, signed))


def jacobian_at(found: FaceHits) -> DistanceJacobian:
    closest = found.closest_point()
    distance, has_face = closest.distance, found.face[..., None] >= 0
    d_points = distance_gradient(found.hits, found.points.expand(*distance.shape, 3), found.verts)
    d_corners = closest.barycentric.where(has_face, 0)[..., None] * -d_points[..., None, :]
    corners = take_rows(found.faces, found.face).where(has_face, -1)
    count = torch.full((), found.verts.shape[-2], dtype=torch.int64, device=corners.device)
    return DistanceJacobian(distance, d_points, d_corners, corners, count)
