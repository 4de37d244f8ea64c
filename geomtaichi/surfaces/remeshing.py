"""Other triangles for a given mesh: even ones, or few."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BLEND
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.checks import check_count, check_shape
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.vectors import area_vectors, length
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi.surfaces.decimation import decimated
from geomtaichi.surfaces.editing import Edited, Original
from geomtaichi.surfaces.isotropic import FACE_AREA, Remeshing, check_faces, mean_sizes
from geomtaichi.surfaces.watch import Watch
from geomtaichi.surfaces.welding import proper, sewn
from geomtaichi_kernels.runtime.backend import Backend


class Remeshed(NamedTuple):
    """A new mesh, and where on the old one each of its vertices lies. `interpolate` carries values across.

    Attributes:
        verts: (W, 3), the new vertices.
        faces: (G, 3) int64, the new faces.
        face: (W,) int64, a row of the old faces.
        barycentric: (W, 3), the weights of that face's corners.
    """

    verts: Tensor
    faces: Tensor
    face: Tensor
    barycentric: Tensor


def _even(backend: Backend, old: Original, sizes: Tensor, steps: int, crease_angle: float) -> Edited:
    sizes = sizes[old.used]
    if not ((sizes > 0) & (sizes < inf)).all():
        raise ValueError("edge_length must be positive and finite")
    sizes = (sizes / old.unit).clamp(max=16)
    areas = length(area_vectors(old.points[old.faces])).double()
    check_faces(float((areas / mean_sizes(sizes[:, 0][old.faces].double()).square()).sum()) / FACE_AREA)
    mesh = Remeshing(backend, old, sizes, None if crease_angle == inf else crease_angle)
    return Watch(old, mesh).run(mesh, mesh.plan(steps))


def _edit(change: Callable[..., Edited], backend: Backend, verts: Tensor, faces: Tensor, *more: Any) -> Any:
    """The new faces; and for each new vertex the nearest old face, its weights, and the offset from there."""
    faces = sewn(verts, faces) if len(verts) else faces
    if not len(rows := proper(faces)):
        return [faces[:0], faces[:0, :1], verts[:0], verts[:0]]
    old = Original(verts, faces, rows)
    points, faces = change(backend, old, *more).mesh
    found = old.surface.closest_point(points := points.to(verts.dtype))
    return [faces, old.rows[found.face, None], found.barycentric, (points - found.point) * old.unit]


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], *_: Any) -> list[Tensor]:
    faces, face = (open_ended(tensors[0], batch, width, torch.int64) for width in (3, 1))
    return [faces, face, *(tensors[0].new_empty(*face.shape[:-1], 3) for _ in range(2))]


_remeshed = item_by_item("remesh", partial(_edit, _even), _allocate)
_decimated = item_by_item("decimate", partial(_edit, decimated), _allocate)


def _one_mesh(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    check_shape("verts", verts, "V", 3, batched=False)
    check_shape("faces", faces, "F", 3, batched=False)
    return checked_mesh(verts, faces)


def _placed(verts: Tensor, faces: Tensor, new_faces: Tensor, face: Tensor, barycentric: Tensor) -> Remeshed:
    corners = take_rows(faces + 1, face[:, 0]) - 1
    return Remeshed(BLEND.rows(corners, verts, barycentric), new_faces, face[:, 0], barycentric)


def remesh(
    verts: Tensor,
    faces: Tensor,
    edge_length: float | Tensor,
    *,
    steps: int = 5,
    crease_angle: float | None = None,
) -> Remeshed:
    """Nearly equilateral triangles on the surface of one mesh, `verts` (V, 3) and `faces` (F, 3).

    The topology stays, and so do borders and edges with more than two faces. No part of the old surface ends
    further than about an edge from the new one, and a mesh without self-intersections gets none. Seams are
    shut; unused vertices and collapsed or repeated faces are dropped. Faces must be wound consistently, as by
    `orient_faces`: an edge between two that disagree is kept as a crease. The result is repeatable. Its
    vertices move with the old faces that they lie on, so they are differentiable in `verts`.

    Args:
        edge_length: a number, or (V,) for a length that varies over the surface. One that would give more
            than 2^21 faces raises `ValueError`.
        steps: rounds of splits, collapses, flips and smoothing.
        crease_angle: keep the edges at which the surface turns by more than this many degrees.
    """
    verts, faces = _one_mesh(verts, faces)
    if isinstance(edge_length, Tensor):
        check_shape("edge_length", edge_length, *verts.shape[: min(edge_length.ndim, 1)], batched=False)
    elif not isinstance(edge_length, (int, float, Real)):
        raise TypeError(f"edge_length must be a number or a tensor, got {type(edge_length).__name__}")
    if crease_angle is not None and not 0 <= crease_angle <= 180:
        raise ValueError(f"crease_angle must lie in [0, 180] degrees, got {crease_angle}")
    sizes = (verts.new_ones(len(verts)) * edge_length).to(verts.dtype)[:, None]
    options = check_count("steps", steps, 1), inf if crease_angle is None else float(crease_angle)
    return _placed(verts, faces, *_remeshed(options, verts, faces, sizes)[:3])


def decimate(verts: Tensor, faces: Tensor, num_faces: int, *, allow_intersections: bool = False) -> Remeshed:
    """One mesh, `verts` (V, 3) and `faces` (F, 3), with `num_faces` or one fewer, by least quadric error.

    The topology, borders and orientation stay. Unless you `allow_intersections`, a mesh without
    self-intersections gets none. More faces remain if these need them. The mesh is cleaned as by `remesh`.
    New vertices lie where they fit best, a little off the old surface; `face` and `barycentric` name the
    nearest place on it. They move with that place, so they are differentiable in `verts`.
    """
    verts, faces = _one_mesh(verts, faces)
    *found, offsets = _decimated(
        (check_count("num_faces", num_faces, 1), bool(allow_intersections)), verts, faces
    )
    new = _placed(verts, faces, *found)
    return new._replace(verts=new.verts + offsets)
