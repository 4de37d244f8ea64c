"""How much of their volume two solids share."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.searches import item_by_item
from geomtaichi.core.checks import MeshLike, check_count, check_result
from geomtaichi.core.vectors import length
from geomtaichi.index import MeshIndex, parts_of
from geomtaichi.ops.crossings import two_meshes
from geomtaichi_kernels.runtime.batch import empty

_OUTSIDE = 0.1  # A cell with no face in it and a smaller winding number at its centre holds no inside.
_MOST_HALVINGS = 64


def _cells(meshes: list[MeshIndex], low: Tensor, side: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The corners (C, 3) and sides (3,) of equal cells that cover the solids, from halving their box."""
    corners = low[None]
    for _ in range(_MOST_HALVINGS):
        if not 0 < 8 * len(corners) <= most:
            break
        halved = side > side.max() / 2
        side = side.where(~halved, side / 2)
        steps = torch.cartesian_prod(*(torch.arange(1 + x, device=low.device) for x in halved.tolist()))
        corners = (corners[:, None] + steps * side).flatten(0, 1)
        centers = corners + side / 2
        near = [
            (mesh.distance(centers) <= length(side) / 2)
            | (mesh.winding_number(centers, tolerance=_OUTSIDE / 2).abs() > _OUTSIDE)
            for mesh in meshes
        ]
        corners = corners[near[0] | near[1]]
    return corners, side


def _share(_: Any, draws: Tensor, *parts: Tensor) -> list[Tensor]:
    used = torch.cat([verts[faces[faces >= 0]] for verts, faces in (parts[:2], parts[2:])])
    unknown = [torch.full_like(draws[:1, :1], torch.nan)]
    if not len(used) or not used.isfinite().all():
        return unknown
    meshes = [MeshIndex(*mesh, frozen=True) for mesh in (parts[:2], parts[2:])]
    low, high = used.aminmax(dim=0)
    corners, side = _cells(meshes, low, high - low, len(draws) // 4)
    if not len(corners):
        return unknown
    strata = torch.arange(len(draws), device=draws.device) + draws[:, 3].double()
    cell = (strata * (len(corners) / len(draws))).long().clamp(max=len(corners) - 1)
    first, second = (mesh.contains(corners[cell] + draws[:, :3] * side) for mesh in meshes)
    return [((first & second).sum().to(draws.dtype) / (first | second).sum()).view(1, 1)]


_shared = item_by_item("volume_iou", _share, lambda batch, tensors: [empty(tensors[0], *batch, 1, 1)])


def volume_iou(
    verts_a: Tensor | MeshLike,
    faces_a: Tensor | MeshLike,
    verts_b: Tensor | None = None,
    faces_b: Tensor | None = None,
    *,
    samples: int = 100_000,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The volume inside both meshes over that inside either (...), by `contains` at `samples` random
    points. They are drawn only in and near the solids, however little of their box those fill. It is NaN if
    no point is inside either, and has no derivative.

    Call it with two meshes, as for `compare`, or with their vertices (..., V, 3) and faces (F, 3) or
    (..., F, 3).
    """
    given = [x for x in (verts_a, faces_a, verts_b, faces_b) if x is not None]
    parts = [part for x in given for part in parts_of(x)[:2] if part is not None]
    if len(parts) != 4:
        raise TypeError("volume_iou takes two meshes, or the vertices and faces of each")
    meshes = two_meshes(*parts)
    like, count = meshes[0], check_count("samples", samples, 1)
    check_result((count, 4))
    draws = torch.rand(count, 4, generator=generator, dtype=like.dtype, device=like.device)
    return _shared((), draws[(None,) * (like.ndim - 2)], *meshes)[0][..., 0, 0]
