"""Random points on a surface."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.checks import check_count
from geomtaichi.mesh.normals import area_vectors, checked_mesh
from geomtaichi.mesh.rows import take_corners, take_rows
from geomtaichi.mesh.vectors import length


class SurfaceSamples(NamedTuple):
    """`points` (..., S, 3), the `face` (..., S) that each lies on, and its `barycentric` (..., S, 3)."""

    points: Tensor
    face: Tensor
    barycentric: Tensor


def face_odds(verts: Tensor, faces: Tensor) -> Tensor:
    """The relative chance (..., F) of each face: its area, or 1 in a mesh that has no area at all."""
    areas = length(area_vectors(take_corners(verts.detach(), faces)))
    return torch.where(areas.sum(-1, keepdim=True) == 0, faces[..., 0] >= 0, areas)


def place_on_faces(verts: Tensor, faces: Tensor, face: Tensor, u: Tensor, v: Tensor) -> SurfaceSamples:
    """Map `u` and `v` (..., S), uniform in [0, 1), to uniform points on the faces numbered `face`."""
    root = u.sqrt()
    barycentric = torch.stack([1 - root, root * (1 - v), root * v], -1).to(verts.dtype)
    a, b, c = take_corners(verts, take_rows(faces + 1, face) - 1).unbind(-2)
    # Offsets from a corner keep the points on the face far from the origin.
    points = a + (barycentric[..., 1:2] * (b - a) + barycentric[..., 2:] * (c - a))
    return SurfaceSamples(points, face, barycentric)


def sample_surface(
    verts: Tensor, faces: Tensor, count: int, *, generator: torch.Generator | None = None
) -> SurfaceSamples:
    """Draw `count` points, uniform by area, from the mesh `verts` (..., V, 3), `faces` (..., F, 3).

    The points are differentiable in `verts`: each moves with its face. The draw itself is a constant.
    A mesh with no area at all is sampled evenly over its faces. A batch item with only padding faces,
    or whose faces use a non-finite vertex, gives NaN and face -1.
    """
    count = check_count("count", count)
    verts, faces = checked_mesh(verts, faces)
    if faces.shape[-2] == 0:
        raise ValueError(f"faces must hold at least one face to sample, got shape {tuple(faces.shape)}")
    # In float32 a running sum would swallow small faces, and 24 random bits could not reach them.
    areas = face_odds(verts.double(), faces)
    running = areas.cumsum(-1)
    total = running[..., -1:]
    shape = (*areas.shape[:-1], count)
    pick, u, v = (
        torch.rand(shape, generator=generator, dtype=torch.float64, device=verts.device) for _ in range(3)
    )
    usable = total.isfinite() & (total > 0)
    face = torch.where(usable, torch.searchsorted(running, pick * total, right=True), -1)
    return place_on_faces(verts, faces, face, torch.where(usable, u, torch.nan), v)
