"""Split every face in four."""

from collections.abc import Sequence
from math import pi
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BLEND
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.checks import check_choice
from geomtaichi.core.gathers import sum_corners, take_corners
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.laplacian import ring_sums
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi.mesh.primitives import split_in_four
from geomtaichi.mesh.topology import topology_of
from geomtaichi_kernels.runtime.batch import empty


def _find(_: Any, faces: Tensor, count: int) -> list[Tensor]:
    topology = topology_of(faces, count)
    return [topology.edges, topology.face_edges]


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], _: int) -> list[Tensor]:
    return [open_ended(tensors[0], batch, 2, torch.int64), empty(tensors[0], *tensors[0].shape)]


_edges = item_by_item("compact_edges", _find, _allocate)


def subdivide(verts: Tensor, faces: Tensor, *, method: str = "midpoint") -> Mesh:
    """The mesh `verts` (..., V, 3), `faces` (..., F, 3), with each face split in four.

    The old vertices come first, and then one for each row of `mesh_edges(faces)`. Face i becomes faces
    4 i to 4 i + 3. "midpoint" keeps the shape. "loop" smooths it (Loop, 1987); a border, or an edge with more
    than two faces, is smoothed as a curve of its own, so `weld` any seams first.
    """
    check_choice("method", method, "midpoint", "loop")
    verts, faces = checked_mesh(verts, faces)
    count = verts.shape[-2]
    edges, face_edges = _edges((count,), faces)
    real = edges[..., :1] >= 0
    halves = (torch.arange(3, device=verts.device) < 2).to(verts.dtype) / 2 * real
    middles = BLEND.rows(torch.cat([edges, edges[..., 1:]], -1), verts, halves).where(real, 0)
    verts = verts.expand(*middles.shape[:-2], -1, -1)
    finer = torch.cat([verts, middles], -2)
    # A side whose ends are one vertex is no edge, and that vertex is its middle.
    opposite = torch.where(face_edges >= 0, face_edges + count, faces.roll(1, -1))
    if method == "loop":
        proper = (face_edges >= 0).all(-1, keepdim=True).to(verts.dtype)
        wings = sum_corners(proper[..., None], face_edges, edges.shape[-2])
        weights = take_corners((wings == 2).to(verts.dtype) / 8, face_edges) * proper[..., None]
        pulls = ring_sums(finer, torch.stack([opposite, faces], -1).flatten(-3, -2), weights.flatten(-3, -2))
        finer = torch.cat([_relaxed(verts, edges, wings), middles + pulls[..., count:, :3]], -2)
    return Mesh(finer, split_in_four(faces, opposite.roll(1, -1)))


def _relaxed(verts: Tensor, edges: Tensor, wings: Tensor) -> Tensor:
    """Loop's rule for the old vertices. `wings` (..., E, 1) counts each edge's faces."""
    inner, rim = (
        ring_sums(verts, edges, mask.to(verts.dtype)) for mask in (wings == 2, (wings != 2) & (wings > 0))
    )
    valence, curves = inner[..., 3:].detach().clamp(min=1), rim[..., 3:].detach()
    share = (5 / 8 - (3 / 8 + (2 * pi / valence).cos() / 4).square()) / valence
    return verts + inner[..., :3] * share * (curves == 0) + rim[..., :3] * (curves == 2) / 8
