"""Random points on a surface."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.checks import check_count
from geomtaichi.mesh.normals import area_vectors, checked_mesh, unit_corners
from geomtaichi.mesh.rows import take_corners, take_rows
from geomtaichi.mesh.vectors import length


class SurfaceSamples(NamedTuple):
    """`points` (..., S, 3), the `face` (..., S) that each lies on, and its `barycentric` (..., S, 3)."""

    points: Tensor
    face: Tensor
    barycentric: Tensor


def face_odds(verts: Tensor, faces: Tensor) -> Tensor:
    """The relative chance (..., F) of each face: by area, or equal in a mesh that has no area at all."""
    corners, scale = unit_corners(verts.detach(), faces)
    areas = length(area_vectors(corners)) * (scale / scale.amax(-3, keepdim=True))[..., 0, 0].square()
    return torch.where(areas.sum(-1, keepdim=True) == 0, faces[..., 0] >= 0, areas)


def pick_faces(odds: Tensor, uniform: Tensor) -> Tensor:
    """Map `uniform` (..., S) in [0, 1) to faces with the chances `odds` (..., F); -1 if there are none."""
    # The running sum is in integers, because CUDA's deterministic mode refuses one in floats.
    running = (odds / odds.sum(-1, keepdim=True) * 2.0**62).nan_to_num(0).long().cumsum(-1)
    total = running[..., -1:]
    face = torch.searchsorted(running, (uniform * total).long().minimum(total - 1), right=True)
    return torch.where(total > 0, face, -1)


def place_on_faces(verts: Tensor, faces: Tensor, face: Tensor, u: Tensor, v: Tensor) -> SurfaceSamples:
    """Map `u` and `v` (..., S), uniform in [0, 1), to uniform points on the faces numbered `face`."""
    root = u.sqrt()
    barycentric = torch.stack([1 - root, root * (1 - v), root * v], -1).to(verts.dtype)
    a, b, c = take_corners(verts, take_rows(faces + 1, face) - 1, shared=True).unbind(-2)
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
    # In float32, 24 random bits could not reach every face of a large mesh.
    odds = face_odds(verts.double(), faces)
    options: dict[str, Any] = {"dtype": odds.dtype, "device": odds.device}
    if generator is not None:  # Even None here makes torch.compile fix the sizes.
        options["generator"] = generator
    pick, u, v = (torch.rand(*odds.shape[:-1], count, **options) for _ in range(3))
    face = pick_faces(odds, pick)
    return place_on_faces(verts, faces, face, torch.where(face < 0, torch.nan, u), v)
