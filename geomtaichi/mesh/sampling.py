"""Points on a surface, and the values there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.functions.mesh_terms import BLEND, ROOT_AREA, WEIGHTED
from geomtaichi.autograd.functions.samples import draw, pick_places, running_odds
from geomtaichi.core.checks import as_floats, batch_shape, check_count, check_result, check_shape
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.statistics import spread_evenly
from geomtaichi.core.value_checks import checked_cells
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


def sample_evenly(verts: Tensor, faces: Tensor, count: int) -> SurfaceSamples:
    """Like `sample_surface`, but repeatable, and each face gets its share to within about one point."""
    check_result((count, 3))
    generator = torch.Generator(verts.device).manual_seed(0)
    u, v = torch.rand(2, count, generator=generator, dtype=torch.float64, device=verts.device)
    return place_on_faces(verts, faces, spread_evenly(face_odds(verts, faces), count), u, v)


def interpolate(values: Tensor, faces: Tensor, face: Tensor, barycentric: Tensor) -> Tensor:
    """The vertices' `values` (..., V, C) at places on the mesh `faces` (..., F, 3), as (..., P, C).

    A place is a row `face` (..., P) of `faces` with the weights `barycentric` (..., P, 3) of its corners, as
    samples, closest points, ray hits and remeshings give them. Where `face` is -1 the result is zero. P may
    be several axes, such as an image's: all those after the batch axes of `values` and `faces`. The result is
    differentiable in the values and the weights.
    """
    check_shape("values", values, "V", "C")
    check_shape("face", face, "P")
    check_shape("barycentric", barycentric, *face.shape, 3, batched=False)
    values, barycentric = as_floats(values=values, barycentric=barycentric)
    faces = checked_cells("faces", faces, 3, values)
    first = min(max(values.ndim, faces.ndim) - 2, face.ndim - 1)
    rows = checked_cells("face", face.flatten(first)[..., None], 1, faces)[..., 0]
    corners = take_rows(faces + 1, rows) - 1
    # The kernel takes three channels, so further ones become a batch axis.
    channels = values.shape[-1]
    triples = pad(values, (0, -channels % 3)).unflatten(-1, (-1, 3)).transpose(-2, -3)
    mixed = WEIGHTED.rows(corners.unsqueeze(-3), triples, barycentric.flatten(first, -2).unsqueeze(-3))
    return mixed.transpose(-2, -3).flatten(-2)[..., :channels].unflatten(-2, face.shape[first:])
