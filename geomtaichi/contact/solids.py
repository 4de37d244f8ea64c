"""Which meshes have an inside, and which pairs of faces pass through each other where others only touch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomtaichi.core.gathers import sum_corners, take_corners, take_rows
from geomtaichi.core.vectors import area_vectors, cross, divide, unit

_SOLID = 0.25  # The openness up to which a mesh has an inside.


def enclosure(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """How open a mesh is (...), and whether it is wound outwards.

    By the divergence theorem, the integral of x n^T over a closed surface is its volume times the identity.
    The openness is the distance from that, over the volume. It grows with the holes' size, and is above 1 for
    a tube of any length and for a sheet. Seams do not count.
    """
    corners = take_corners(verts.detach(), faces).double()
    corners = divide(corners, corners.abs().sum((-3, -2, -1), keepdim=True))
    areas, middles = area_vectors(corners), corners.mean(-2)
    sizes = areas.norm(dim=-1, keepdim=True)
    center = divide((sizes * middles).sum(-2, keepdim=True), sizes.sum(-2, keepdim=True))
    moment = (middles - center).mT @ areas
    volume = moment.diagonal(dim1=-2, dim2=-1).mean(-1)
    excess = moment - volume[..., None, None] * torch.eye(3, device=verts.device)
    return (excess.norm(dim=(-2, -1)) / volume.abs()).nan_to_num(torch.inf), volume > 0


def is_solid(verts: Tensor, faces: Tensor) -> Tensor:
    """(...): whether a mesh is closed but for small holes, and no room, whose walls face inwards."""
    openness, outward = enclosure(verts, faces)
    return (openness < _SOLID) & outward


def rounding(corners: Tensor) -> Tensor:
    """(...): the distance within which `corners` (..., K, 3) count as lying on a face."""
    return 8 * torch.finfo(corners.dtype).eps * corners.detach().abs().amax((-2, -1))


def pass_through(meshes: Sequence[Tensor], pairs: Tensor, sheets: Tensor) -> Tensor:
    """Which `pairs` (..., N, 2) of faces that meet each reach both sides of the other's plane.

    Where the meshes are `sheets` (...), a crossing may run exactly along their edges, and nothing else would
    see it. There a face also reaches the sides that its neighbours do.
    """
    cells = [take_rows(faces, face) for faces, face in zip(meshes[1::2], pairs.unbind(-1))]
    corners = [take_corners(verts.detach(), own) for verts, own in zip(meshes[::2], cells)]
    slack, result = rounding(torch.cat(corners, -2))[..., None], pairs[..., 0] >= 0
    for verts, own, ours, theirs in zip(meshes[::2], cells, corners, corners[::-1]):
        normal = unit(cross(*unit(theirs[..., 1:, :] - theirs[..., :1, :]).unbind(-2)))
        heights = ((ours - theirs[..., :1, :]) * normal[..., None, :]).sum(-1)
        sides = torch.stack([(heights > slack).any(-1), (heights < -slack).any(-1)], -1)
        level = own.masked_fill((heights.abs() > slack) | (pairs[..., :1] < 0), -1)
        around = take_corners(sum_corners(sides[..., None, :].long(), level, verts.shape[-2]), level).sum(-2)
        result = result & (sides | ((around > 0) & sheets[..., None, None])).all(-1)
    return result
