"""Rays against a mesh."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.rays import find_any_face, find_first_face, ray_values
from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.value_checks import require
from geomtaichi.ops.alignment import align, align_kept, as_limit
from geomtaichi.ops.faces import long_faces
from geomtaichi_kernels.geometry.hits import MISSING


class RayHit(NamedTuple):
    """From `raycast`. Where a ray misses: distance inf, face -1, and NaN for the rest.

    Attributes:
        point: (..., P, 3), where each ray meets the mesh.
        distance: (..., P), Euclidean, from the origin.
        face: (..., P) int64, the row of `faces` that it meets.
        barycentric: (..., P, 3), the weights of that face's corners in `point`.
    """

    point: Tensor
    distance: Tensor
    face: Tensor
    barycentric: Tensor


def raycast(
    origins: Tensor,
    directions: Tensor,
    verts: Tensor,
    faces: Tensor,
    *,
    min_distance: float | Tensor = 0,
    max_distance: float | Tensor | None = None,
) -> RayHit:
    """The first face that each ray meets, from either side, between the two distances (inclusive).

    `origins` and `directions` are (..., P, 3); either may be one (3,) or (..., 1, 3) for all rays.
    Directions have any length. `verts` is (..., V, 3) and `faces` (F, 3) or (..., F, 3), and leading
    dimensions broadcast. Either limit may be a tensor (..., P) with a value for each ray; a ray whose limit
    is NaN misses. No ray slips between faces that share an edge or a vertex.

    The point, the distance and the weights are differentiable in origins, directions and vertices with
    the face held fixed, so silhouettes give no gradient. A zero or non-finite direction gives NaN in
    its own row.
    """
    return cast_rays(origins, directions, verts, faces, min_distance, max_distance)


def cast_rays(
    origins: Tensor,
    directions: Tensor,
    verts: Tensor,
    faces: Tensor,
    min_distance: float | Tensor,
    max_distance: float | Tensor | None,
    kept: Sequence[Tensor] = (),
) -> RayHit:
    check_shape("origins", origins, 3)
    check_shape("directions", directions, 3)
    faces = long_faces(verts, faces)
    origins, directions, verts = as_floats(origins=origins, directions=directions, verts=verts)
    furthest = inf if max_distance is None else max_distance
    origins, directions, nearest, furthest, verts, faces = align(
        origins=torch.atleast_2d(origins), directions=torch.atleast_2d(directions),
        min_distance=_limits("min_distance", min_distance, verts, inf),
        max_distance=_limits("max_distance", furthest, verts, -1), verts=verts, faces=faces,
    )  # fmt: skip
    count = _ray_count(origins=origins, directions=directions, min_distance=nearest, max_distance=furthest)
    origins, directions = (x.expand(*x.shape[:-2], count, 3).contiguous() for x in (origins, directions))
    hits, face = find_first_face(
        origins,
        verts,
        target_faces=faces,
        directions=directions,
        limits=torch.cat(torch.broadcast_tensors(nearest, furthest), -1),
        kept=align_kept(kept, verts),
    )
    distance, point, barycentric = ray_values(hits, origins, directions, verts)
    return RayHit(point, distance, face, barycentric)


def _limits(name: str, value: float | Tensor, like: Tensor, for_nan: float) -> Tensor:
    """(..., P or 1, 1)."""
    if not isinstance(value, Tensor) or value.ndim == 0:
        return as_limit(name, value, like.new_empty(0, 0))
    value = require(value.detach(), ~(value < 0), f"{name} must be at least 0").to(like)
    return value.masked_fill(value.isnan(), for_nan)[..., None]


def _ray_count(**tensors: Tensor) -> int:
    counts = {name: x.shape[-2] for name, x in tensors.items() if x.shape[-2] != 1}
    count = next(iter(counts.values()), 1)
    if any(other != count for other in counts.values()):
        got = " and ".join(map(str, counts.values()))
        raise ValueError(f"{' and '.join(counts)} must have equally many rows, or one; got {got}")
    return count


def visible(points: Tensor, eye: Tensor, verts: Tensor, faces: Tensor) -> Tensor:
    """Whether no face lies between each of `points` (..., P, 3) and `eye` (..., 3): bool (..., P).

    A face does not hide a point that is on it, to within eight roundings of its coordinates, so points of the
    surface and its vertices can be passed as they are. A point that is not finite is not visible.
    """
    return seen_from(points, eye, verts, faces)


def seen_from(
    points: Tensor, eye: Tensor, verts: Tensor, faces: Tensor, kept: Sequence[Tensor] = ()
) -> Tensor:
    check_shape("points", points, "P", 3)
    check_shape("eye", eye, 3)
    faces = long_faces(verts, faces)
    points, eye, verts = as_floats(points=points, eye=eye, verts=verts)
    points, eye, verts, faces = align(points=points, eye=eye[..., None, :], verts=verts, faces=faces)
    hits, _ = find_any_face(points, verts, target_faces=faces, directions=eye, kept=align_kept(kept, verts))
    return hits[..., 0] == MISSING
