"""Random points on a surface."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BLEND, ROOT_AREA
from geomtaichi.autograd.functions.samples import draw, pick_places, running_odds
from geomtaichi.core.checks import batch_shape, check_count, check_result
from geomtaichi.mesh.normals import checked_mesh


class SurfaceSamples(NamedTuple):
    """`points` (..., S, 3), the `face` (..., S) that each lies on, and its `barycentric` (..., S, 3)."""

    points: Tensor
    face: Tensor
    barycentric: Tensor


def face_odds(verts: Tensor, faces: Tensor) -> Tensor:
    """The relative chance (..., F) of each face: by area, or equal in a mesh that has no area at all."""
    roots = ROOT_AREA.rows(faces, verts.detach()).squeeze(-1)
    return (roots / roots.amax(-1, keepdim=True)).square()


def place_on_faces(verts: Tensor, faces: Tensor, face: Tensor, u: Tensor, v: Tensor) -> SurfaceSamples:
    """Map `u` and `v` (..., S), uniform in [0, 1), to uniform points on the faces numbered `face`."""
    corners, barycentric = pick_places(faces, face, u, v)
    barycentric = barycentric.to(verts.dtype)
    return SurfaceSamples(BLEND.rows(corners, verts, barycentric), face, barycentric)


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
    check_result((*batch_shape(verts=verts.shape[:-2], faces=faces.shape[:-2]), count, 3))
    # In float32, 24 random bits could not reach every face of a large mesh.
    odds = face_odds(verts.double(), faces)
    options: dict[str, Any] = {"dtype": odds.dtype, "device": odds.device}
    if generator is not None:  # Even None here makes torch.compile fix the sizes.
        options["generator"] = generator
    pick, u, v = (torch.rand(*odds.shape[:-1], count, **options) for _ in range(3))
    face, corners, barycentric = draw(faces, running_odds(odds), pick, u, v, verts.dtype == torch.float64)
    return SurfaceSamples(BLEND.rows(corners, verts, barycentric), face, barycentric)
