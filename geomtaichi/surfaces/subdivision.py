"""Split every face in four."""

from collections.abc import Sequence
from math import pi
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BLEND
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.checks import check_choice
from geomtaichi.core.gathers import sum_corners, take_corners, take_rows
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.laplacian import ring_sums
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi.mesh.primitives import split_in_four
from geomtaichi.mesh.topology import topology_of
from geomtaichi.ops.alignment import align
from geomtaichi.surfaces.welding import seams, with_means
from geomtaichi_kernels.runtime.batch import empty

MOST_FACES = 1 << 25  # Of a result. Each needs about 100 bytes on the way.


def _find(_: Any, faces: Tensor, count: int) -> list[Tensor]:
    if 4 * len(faces) > MOST_FACES:
        raise ValueError(f"subdividing would give {4 * len(faces):,} faces, and the limit is {MOST_FACES:,}")
    topology = topology_of(faces, count)
    return [topology.edges, topology.face_edges]


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], _: int) -> list[Tensor]:
    return [open_ended(tensors[0], batch, 2, torch.int64), empty(tensors[0], *tensors[0].shape)]


_edges = item_by_item("compact_edges", _find, _allocate)


_seams = item_by_item(
    "seams",
    lambda _, verts, faces: [seams(verts, faces)[:, None]],
    lambda batch, mesh: [empty(mesh[1], *batch, mesh[0].shape[-2], 1)],
)


def subdivide(verts: Tensor, faces: Tensor, *, method: str = "midpoint") -> Mesh:
    """The mesh `verts` (..., V, 3), `faces` (..., F, 3), with each face split in four.

    The old vertices come first, and then one for each row of `mesh_edges(faces)`. Face i becomes faces
    4 i to 4 i + 3. "midpoint" keeps the shape. "loop" smooths it (Loop, 1987); a border, or an edge with more
    than two faces, is smoothed as a curve of its own. A seam, where border vertices have equal positions, is
    no border: both its sides move alike. A result of over 2^25 faces is refused.
    """
    check_choice("method", method, "midpoint", "loop")
    verts, faces = checked_mesh(verts, faces)
    edges, _, opposite = _split(faces, verts.shape[-2])
    finer = _with_middles(verts, edges) if method == "midpoint" else _sewn_loop(verts, faces, edges, opposite)
    return Mesh(finer, split_in_four(faces, opposite.roll(1, -1)))


def _split(faces: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The edges, those of each face, and the new vertex opposite each corner."""
    edges, face_edges = _edges((count,), faces)
    # A side whose ends are one vertex is no edge, and that vertex is its middle.
    return edges, face_edges, torch.where(face_edges >= 0, face_edges + count, faces.roll(1, -1))


def _with_middles(verts: Tensor, edges: Tensor) -> Tensor:
    real = edges[..., :1] >= 0
    halves = (torch.arange(3, device=verts.device) < 2).to(verts.dtype) / 2 * real
    middles = BLEND.rows(torch.cat([edges, edges[..., 1:]], -1), verts, halves).where(real, 0)
    return torch.cat([verts.expand(*middles.shape[:-2], -1, -1), middles], -2)


def _sewn_loop(verts: Tensor, faces: Tensor, edges: Tensor, opposite: Tensor) -> Tensor:
    """The new vertices, each taken from the same corner of the mesh whose seams are shut."""
    (first,) = _seams((), *align(verts=verts, faces=faces))
    count = verts.shape[-2]
    own = torch.arange(count, device=verts.device)[:, None].expand_as(first)
    verts = with_means(verts, torch.cat([first, own], -1).where(first != own, -1))
    smooth, shut = _loop(verts, take_corners(first + 1, faces)[..., 0] - 1)
    # Every face at an edge names the same middle, so their sum over their number is that.
    named = torch.stack([shut + 1, torch.ones_like(shut)], -1)
    sums = sum_corners(named, (opposite - count).clamp(min=-1), edges.shape[-2])
    return take_rows(smooth, torch.cat([first[..., 0], sums[..., 0] // sums[..., 1].clamp(min=1) - 1], -1))


def _loop(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """The new vertices, and the one opposite each corner."""
    count = verts.shape[-2]
    edges, face_edges, opposite = _split(faces, count)
    finer = _with_middles(verts, edges)
    proper = (face_edges >= 0).all(-1, keepdim=True).to(verts.dtype)
    wings = sum_corners(proper[..., None], face_edges, edges.shape[-2])
    weights = take_corners((wings == 2).to(verts.dtype) / 8, face_edges) * proper[..., None]
    pulls = ring_sums(finer, torch.stack([opposite, faces], -1).flatten(-3, -2), weights.flatten(-3, -2))
    return torch.cat([_relaxed(verts, edges, wings), (finer + pulls[..., :3])[..., count:, :]], -2), opposite


def _relaxed(verts: Tensor, edges: Tensor, wings: Tensor) -> Tensor:
    """Loop's rule for the old vertices. `wings` (..., E, 1) counts each edge's faces."""
    inner, rim = (
        ring_sums(verts, edges, mask.to(verts.dtype)) for mask in (wings == 2, (wings != 2) & (wings > 0))
    )
    valence, curves = inner[..., 3:].detach().clamp(min=1), rim[..., 3:].detach()
    share = (5 / 8 - (3 / 8 + (2 * pi / valence).cos() / 4).square()) / valence
    return verts + inner[..., :3] * share * (curves == 0) + rim[..., :3] * (curves == 2) / 8
