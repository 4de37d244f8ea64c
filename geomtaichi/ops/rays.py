"""Rays against a mesh."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, check_shape
from geomtaichi.families.rays import find_any_face, find_first_face, ray_values
from geomtaichi.ops.alignment import align, align_kept, as_limit
from geomtaichi.ops.faces import long_faces
from geomtaichi_kernels.hits import MISSING


class RayHit(NamedTuple):
    """Where a ray misses: distance inf, face -1, and NaN for the rest."""

    point: Tensor  # (..., P, 3)
    distance: Tensor  # (..., P), Euclidean, from the origin
    face: Tensor  # (..., P) int64
    barycentric: Tensor  # (..., P, 3), the weights of that face's corners in `point`


def raycast(
    origins: Tensor,
    directions: Tensor,
    verts: Tensor,
    faces: Tensor,
    *,
    min_distance: float = 0,
    max_distance: float | None = None,
) -> RayHit:
    """The first face that each ray meets, from either side, between the two distances (inclusive).

    `origins` and `directions` are (..., P, 3); either may be one (3,) or (..., 1, 3) for all rays.
    Directions have any length. `verts` is (..., V, 3) and `faces` (F, 3) or (..., F, 3), and leading
    dimensions broadcast. No ray slips between faces that share an edge or a vertex.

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
    min_distance: float,
    max_distance: float | None,
    kept: Sequence[Tensor] = (),
) -> RayHit:
    check_shape("origins", origins, 3)
    check_shape("directions", directions, 3)
    faces = long_faces(verts, faces)
    origins, directions, verts = as_floats(origins=origins, directions=directions, verts=verts)
    origins, directions = _equally_many(*(x[None] if x.ndim == 1 else x for x in (origins, directions)))
    origins, directions, verts, faces = align(
        origins=origins, directions=directions, verts=verts, faces=faces
    )
    nearest = as_limit("min_distance", min_distance, verts)
    furthest = as_limit("max_distance", inf if max_distance is None else max_distance, verts)
    hits, face = find_first_face(
        origins,
        verts,
        target_faces=faces,
        directions=directions,
        limits=torch.cat([nearest, furthest], -1),
        kept=align_kept(kept, verts),
    )
    distance, point, barycentric = ray_values(hits, origins, directions, verts)
    return RayHit(point, distance, face, barycentric)


def _equally_many(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    starts, ways = origins.shape[-2], directions.shape[-2]
    if starts == ways:
        return origins, directions
    if starts == 1:
        return origins.expand(*origins.shape[:-2], ways, 3).contiguous(), directions
    if ways == 1:
        return origins, directions.expand(*directions.shape[:-2], starts, 3).contiguous()
    raise ValueError(f"origins and directions must have equally many rows, or one; got {starts} and {ways}")


def visible(points: Tensor, eye: Tensor, verts: Tensor, faces: Tensor) -> Tensor:
    """Whether no face lies between each of `points` (..., P, 3) and `eye` (..., 3): bool (..., P).

    A face does not hide a point that is on it, to rounding, so points of the surface and its vertices
    can be passed as they are. A point that is not finite is not visible.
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
