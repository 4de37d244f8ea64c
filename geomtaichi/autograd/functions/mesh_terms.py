"""The terms on a mesh's edges, faces and vertices."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.terms import TermOp, plain_and_squared
from geomtaichi.core.vectors import area_vectors, divide, length, power_of_two, unit
from geomtaichi_kernels.terms import mesh as kernels


def span(ends: Tensor) -> Tensor:
    return ends[..., 1, :] - ends[..., 0, :]


def norm(vectors: Tensor, squared: bool) -> Tensor:
    return vectors.square().sum(-1) if squared else length(vectors)


def _in_units(corners: Tensor) -> tuple[Tensor, Tensor]:
    """Corners (..., F, 3, 3) in units (..., F, 1, 1) of each face's size, so that areas are in range."""
    flat = corners.detach().flatten(-2)
    # The second term keeps the corners of a collapsed face finite.
    size = (flat[..., 3:] - flat[..., :6]).abs().sum(-1) + flat[..., :3].abs().sum(-1) * 2.0**-100
    scale = power_of_two(size)[..., None, None]
    return corners / scale, scale


def _corner_angles(corners: Tensor) -> tuple[Tensor, Tensor]:
    """Multiples of the cosine (..., F, 3) and the sine (..., F, 1) of each corner's angle."""
    corners, _ = _in_units(corners)
    dots = ((corners.roll(1, -2) - corners) * (corners.roll(-1, -2) - corners)).sum(-1)
    area = length(area_vectors(corners))[..., None]
    # Derivatives of their quotient hold powers of the area, which for a sliver would be out of range.
    scale = torch.where(area == 0, 1, area).detach()
    return dots / scale, 2 * area / scale


def _edge_error(ends: Tensor, target: Tensor | None, **_: Any) -> Any:
    """(length - target)^2."""
    return norm(span(ends), True) if target is None else (length(span(ends)) - target[..., 0]).square(), 1


def _cotangents(corners: Tensor, **_: Any) -> Tensor:
    """For the edge opposite each corner."""
    return divide(*_corner_angles(corners))[..., None]


def _ring_sums(ends: Tensor, weight: Tensor | None, **_: Any) -> Tensor:
    """For each end, the weighted vector to the other, and the weight."""
    pulls = torch.nn.functional.pad(ends.flip(-2) - ends, (0, 1), value=1)
    return pulls if weight is None else pulls * weight[..., None]


def _ring_offset(squared: bool, sums: Tensor, **_: Any) -> Any:
    """The distance from a vertex to the mean of its neighbours, if it has any."""
    return norm(divide(sums[..., :3], sums[..., 3:]), squared), sums[..., 3] != 0


def _face_normal(corners: Tensor, **_: Any) -> Tensor:
    return unit(area_vectors(_in_units(corners)[0]))


def _wings(corners: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """For each edge of a face: its normal, and whether it has one.

    The normal is turned by the direction in which the face runs along the edge, so that those of flat
    neighbours cancel.
    """
    normals, signs = _face_normal(corners)[..., None, :], (cells.roll(1, -1) - cells.roll(-1, -1)).sign()
    turned = signs[..., None] * normals
    return torch.cat([turned, (normals != 0).any(-1, keepdim=True).expand_as(turned[..., :1])], -1)


def _bend(sums: Tensor, **_: Any) -> Any:
    """The sum of 1 + m.n over an edge's pairs of normals follows from their sum, however many there are."""
    wings = sums[..., 3].detach()
    pairs = wings * (wings - 1) / 2
    return (norm(sums[..., :3], True) + (2 * pairs - wings)) / 2 * (pairs > 0), pairs


def extent(corners: Tensor, **_: Any) -> Tensor:
    """Summed at a vertex, this is a constant unit in which products of lengths round it are in range."""
    return (corners - corners[..., :1, :]).detach().abs().amax((-2, -1), keepdim=True)


def _area_shares(corners: Tensor, sizes: Tensor, **_: Any) -> Tensor:
    """The area vector, in the unit of each corner's vertex."""
    corners, scale = _in_units(corners)
    return area_vectors(corners)[..., None, :] * divide(scale, sizes).clamp(max=16).square()


def _angle_shares(corners: Tensor, **_: Any) -> Tensor:
    cosines, sine = _corner_angles(corners)
    return torch.atan2(sine + (sine == 0), cosines)[..., None] * _face_normal(corners)[..., None, :]


def _root_area(corners: Tensor, **_: Any) -> Tensor:
    """The root of twice the area, which is in range where the area is not. It is never quite zero."""
    corners, scale = _in_units(corners)
    roots = (2 * length(area_vectors(corners))).sqrt()[..., None] * scale[..., 0]
    return roots.clamp(min=torch.finfo(roots.dtype).tiny)


def _blend(corners: Tensor, weights: Tensor, **_: Any) -> Tensor:
    a, b, c = corners.unbind(-2)
    return a + (weights[..., 1:2] * (b - a) + weights[..., 2:] * (c - a))


def _splat(place: Tensor, values: Tensor, **_: Any) -> Tensor:
    """Share `values` out trilinearly among the eight corners of a cell, from a `place` in the unit cube."""
    x, y, z = torch.stack([1 - place, place], -1).unbind(-2)
    weights = x[..., :, None, None] * y[..., None, :, None] * z[..., None, None, :]
    return weights.flatten(-3)[..., None] * values[..., None, :]


def _crossing(values: Tensor, offsets: Tensor | None, frame: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """Where the field meets the level on a grid's edge. A frame is the level, origin and spacing."""
    level, origin, spacing = frame[..., 0, :].split([1, 3, 3], -1)
    share = divide(level - values[..., 0, :], span(values))
    miss = (share.round() - share).detach()
    share = share + miss * (miss.abs() < kernels.ON_NODE * torch.finfo(share.dtype).eps)
    along = cells[..., 6:] == torch.arange(3, device=cells.device)
    point = origin + (cells[..., 3:6] + along * share) * spacing
    return point if offsets is None else point + offsets[..., 0, :] + span(offsets) * share


EDGE_ERROR = TermOp(kernels.EDGE_ERROR, _edge_error)
COTANGENTS = TermOp(kernels.COTANGENTS, _cotangents)
RING_SUMS = TermOp(kernels.RING_SUMS, _ring_sums)
RING_OFFSET = plain_and_squared(kernels.RING_OFFSET, _ring_offset)
FACE_NORMAL = TermOp(kernels.FACE_NORMAL, _face_normal)
WINGS = TermOp(kernels.WINGS, _wings)
BEND = TermOp(kernels.BEND, _bend)
SIZE = TermOp(kernels.SIZE, extent)
AREA_SHARES = TermOp(kernels.AREA_SHARES, _area_shares)
ANGLE_SHARES = TermOp(kernels.ANGLE_SHARES, _angle_shares)
DIRECTION = TermOp(kernels.DIRECTION, lambda vectors, **_: unit(vectors))
ROOT_AREA = TermOp(kernels.ROOT_AREA, _root_area)
BLEND = TermOp(kernels.BLEND, _blend)
WEIGHTED = TermOp(kernels.WEIGHTED, lambda corners, weights, **_: (corners * weights[..., None]).sum(-2))
SPLAT = TermOp(kernels.SPLAT, _splat)
CROSSING = TermOp(kernels.CROSSING, _crossing)
