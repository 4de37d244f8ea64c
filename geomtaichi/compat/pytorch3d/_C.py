"""The one function of pytorch3d's native module that people call directly."""

import torch
from torch import Tensor

from geomtaichi.compat.pytorch3d.loss.packed import unpack
from geomtaichi.ops import closest_point


def point_face_dist_forward(
    points: Tensor,
    points_first_idx: Tensor,
    tris: Tensor,
    tris_first_idx: Tensor,
    max_points: int,
    min_triangle_area: float = 5e-3,
) -> tuple[Tensor, Tensor]:
    """The squared distance (P,) from each point to its nearest face, and that face's row (P,) of `tris`.

    Like pytorch3d's it records no gradient. A point whose batch item has no faces gets 0 and -1.
    """
    batch = unpack(3, points.detach(), points_first_idx, tris.detach(), tris_first_idx)
    found = closest_point(batch.points, batch.verts, batch.cells)
    dists = torch.where(batch.paired, found.distance.square(), 0)
    face = torch.where(found.face < 0, -1, found.face + tris_first_idx[:, None])
    return batch.pack_points(dists), batch.pack_points(face)
