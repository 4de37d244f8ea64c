"""Even triangles on the surface of a given mesh."""

from collections.abc import Sequence
from math import inf
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BLEND
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.checks import check_count, check_shape
from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.vectors import area_vectors, length, power_of_two
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi.mesh.topology import topology_of
from geomtaichi.surfaces.isotropic import FACE_AREA, Remeshing, check_faces
from geomtaichi_kernels.runtime.backend import Backend


class Remeshed(NamedTuple):
    """A new mesh, and where on the old one each of its vertices lies.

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


def _proper(faces: Tensor) -> Tensor:
    """The rows that are neither padding, collapsed nor repeated."""
    low, high = faces.aminmax(dim=1)
    middle = faces.sum(1) - low - high
    first = numbered(first_equal(torch.stack([low, middle, high], 1)))[0]
    return (first & (low < middle) & (middle < high)).nonzero()[:, 0]


def _sewn(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """The faces with their seams shut, and the proper rows among them.

    Only vertices on a border are merged: a closed surface that touches itself keeps its topology.
    """
    topology = topology_of(faces[_proper(faces)], len(verts))
    rim = topology.edges[topology.face_edges.flatten().bincount() == 1].unique()
    merged = torch.arange(len(verts), device=verts.device).index_copy(0, rim, rim[first_equal(verts[rim])])
    return merged[faces], _proper(merged[faces])


def _remesh(
    backend: Backend, verts: Tensor, faces: Tensor, sizes: Tensor, steps: int, crease_angle: float
) -> list[Tensor]:
    faces, rows = _sewn(verts, faces) if len(verts) else (faces, faces[:0, 0])
    if not len(rows):
        return [faces[:0], faces[:0, :1], verts[:0]]
    used = faces[rows].flatten().bincount(minlength=len(verts)) > 0
    faces, verts, sizes = (used.cumsum(0) - 1)[faces[rows]], verts[used], sizes[used]
    if not verts.isfinite().all():
        raise ValueError("verts must be finite wherever a face uses them")
    if not ((sizes > 0) & (sizes < inf)).all():
        raise ValueError("edge_length must be positive and finite")
    low, high = verts.aminmax(dim=0)
    unit = power_of_two((high / 2 - low / 2).max())
    points = torch.cat([(verts - (low / 2 + high / 2)) / unit, (sizes / unit).clamp(max=16)], 1)
    corners = points[faces].double()
    check_faces(
        float((length(area_vectors(corners[..., :3])) / corners[..., 3].mean(1).square()).sum()) / FACE_AREA
    )

    mesh = Remeshing(backend, points, faces, None if crease_angle == inf else crease_angle)
    mesh.even_out()
    for step in range(steps):
        if step:
            mesh.split()
        mesh.collapse()
        mesh.flip_and_relax(2)
        mesh.project()
    found = mesh.surface.closest_point(mesh.points[:, :3])
    return [mesh.faces[..., 0].long(), rows[found.face, None], found.barycentric]


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], *_: Any) -> list[Tensor]:
    faces, face = (open_ended(tensors[0], batch, width, torch.int64) for width in (3, 1))
    return [faces, face, tensors[0].new_empty(*face.shape[:-1], 3)]


_remeshed = item_by_item("remesh", _remesh, _allocate)


def remesh(
    verts: Tensor,
    faces: Tensor,
    edge_length: float | Tensor,
    *,
    steps: int = 5,
    crease_angle: float | None = None,
) -> Remeshed:
    """Nearly equilateral triangles on the surface of one mesh, `verts` (V, 3) and `faces` (F, 3).

    The topology stays, and so do borders and edges with more than two faces. Seams are shut; unused vertices
    and collapsed or repeated faces are dropped. Faces must be wound consistently, as by `orient_faces`: an
    edge between two that disagree is kept as a crease. The result is repeatable. Its vertices move with the
    old faces that they lie on, so they are differentiable in `verts`.

    Args:
        edge_length: a number, or (V,) for a length that varies over the surface. One that would give more
            than 2^24 faces raises `ValueError`.
        steps: rounds of splits, collapses, flips and smoothing.
        crease_angle: keep the edges at which the surface turns by more than this many degrees.
    """
    check_shape("verts", verts, "V", 3, batched=False)
    check_shape("faces", faces, "F", 3, batched=False)
    verts, faces = checked_mesh(verts, faces)
    if isinstance(edge_length, Tensor):
        check_shape("edge_length", edge_length, *verts.shape[: min(edge_length.ndim, 1)], batched=False)
    elif not isinstance(edge_length, (int, float, Real)):
        raise TypeError(f"edge_length must be a number or a tensor, got {type(edge_length).__name__}")
    if crease_angle is not None and not 0 <= crease_angle <= 180:
        raise ValueError(f"crease_angle must lie in [0, 180] degrees, got {crease_angle}")
    sizes = (verts.new_ones(len(verts)) * edge_length).to(verts.dtype)[:, None]
    options = check_count("steps", steps, 1), inf if crease_angle is None else float(crease_angle)
    new_faces, face, barycentric = _remeshed(options, verts, faces, sizes)
    corners = take_rows(faces + 1, face[:, 0]) - 1
    return Remeshed(BLEND.rows(corners, verts, barycentric), new_faces, face[:, 0], barycentric)
