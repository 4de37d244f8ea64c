"""The distance between two surfaces."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.gaps import find_closest_pair, find_features, gap_values
from geomtaichi.core.gathers import take_corners
from geomtaichi.ops.alignment import align_kept
from geomtaichi.ops.crossings import two_meshes
from geomtaichi_kernels.geometry.hits import BROKEN


class MeshDistance(NamedTuple):
    """From `mesh_distance`. If a mesh has no faces: distance inf, faces -1, and NaN for the points.

    Attributes:
        distance: (...), the least distance between the surfaces.
        point_a: (..., 3), where it is reached on the first mesh.
        point_b: (..., 3), and on the second.
        face_a: (...) int64, the face of `point_a`.
        face_b: (...) int64, the face of `point_b`. If the meshes cross, the two are the first pair of
            `intersections`.
    """

    distance: Tensor
    point_a: Tensor
    point_b: Tensor
    face_a: Tensor
    face_b: Tensor


def corners_in(verts_a: Tensor, verts_b: Tensor, vertices: Tensor) -> Tensor:
    """The positions (..., N, K, 3) of `vertices` (..., N, K), numbered through both meshes in turn."""
    count = verts_a.shape[-2]
    first = take_corners(verts_a, vertices.masked_fill(vertices >= count, -1))
    return first + take_corners(verts_b, (vertices - count).clamp(min=-1))


def spoil(broken: Tensor, *verts: Tensor) -> Tensor:
    """A term (...) that is zero unless `broken`. Then it is NaN, as is its gradient unless it is left out."""
    total = torch.stack([part.where(broken[..., None, None], 0).sum((-2, -1)) for part in verts]).sum(0)
    big = torch.finfo(verts[0].dtype).max
    return total * big * big - total * big * big


def distance_between(meshes: Sequence[Tensor], kept: Sequence[Tensor] = ()) -> MeshDistance:
    meshes = verts_a, _, verts_b, _ = two_meshes(*meshes)
    pair, meets = find_closest_pair(meshes, align_kept(kept, verts_b))
    (vertices,) = find_features(pair, meshes)
    distance, first, second = gap_values(corners_in(verts_a, verts_b, vertices))
    face_a, face_b = pair[..., 0, :].unbind(-1)
    flaw, missing = spoil(face_a == BROKEN, verts_a, verts_b), face_a < 0
    distance = distance.masked_fill(meets, 0)[..., 0].masked_fill(missing, torch.inf) + flaw
    swapped = vertices[..., :1] >= verts_a.shape[-2]
    points = (x.where(swapped, y)[..., 0, :] for x, y in ((second, first), (first, second)))
    point_a, point_b = (point.masked_fill(missing[..., None], torch.nan) for point in points)
    return MeshDistance(distance, point_a, point_b, face_a.clamp(min=-1), face_b.clamp(min=-1))


def mesh_distance(verts_a: Tensor, faces_a: Tensor, verts_b: Tensor, faces_b: Tensor) -> MeshDistance:
    """The least distance (...) between two surfaces, and the points and faces at which it is reached.

    Vertices are (..., V, 3) and faces (F, 3) or (..., F, 3). Edge against edge is included. If the surfaces
    cross or touch, the distance and its gradient are zero, and the points lie on both. A mesh wholly inside
    the other has a positive distance. The distance and the points are differentiable.
    """
    return distance_between((verts_a, faces_a, verts_b, faces_b))
