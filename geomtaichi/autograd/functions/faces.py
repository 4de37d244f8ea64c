"""A point against a face: the distance, the nearest point and its barycentric weights."""

import torch
from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.autograd.searches import search_with
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import cross, length, unit
from geomtaichi_kernels.evaluate import faces as kernels
from geomtaichi_kernels.geometry import hits as flags
from geomtaichi_kernels.search.faces import NearestFace, NearestToFace
from geomtaichi_kernels.search.signs import SignedNearestFace

find_face = search_with("find_face", NearestFace)
find_signed_face = search_with("find_signed_face", SignedNearestFace)
find_from_face = search_with("find_from_face", NearestToFace)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _polar(vector: Tensor) -> tuple[Tensor, Tensor]:
    return length(vector)[..., None], unit(vector)


def formula(hits: Tensor, points: Tensor, verts: Tensor, squared: bool, full: bool) -> tuple[Tensor, ...]:
    corners = take_corners(verts, hits[..., :3].long(), shared=True)
    return project(hits[..., 3:], points.where(hits[..., :1] >= 0, 0), corners, squared, full)


def project(code: Tensor, points: Tensor, corners: Tensor, squared: bool, full: bool) -> tuple[Tensor, ...]:
    """Projects onto the nearest vertex, edge or plane again. Freezing the barycentric weights instead
    would give the right gradient and a wrong Hessian."""
    inside, on_vertex = code & flags.DIMENSION == 2, code & flags.DIMENSION == 0
    a, b, c = corners.unbind(-2)
    from_first, side = points - a, c - a

    base, along = _polar(b - a)
    reach = _dot(side, along)
    rough = side - along * reach
    rise = rough - along * _dot(rough, along)
    height, up = _polar(rise.where(2 * _polar(rise)[0] > _polar(rough)[0], 0))
    normal = cross(along, up) * torch.where(code & flags.REVERSED > 0, -1, 1)

    x, y = _dot(from_first, along).where(~on_vertex, 0), _dot(from_first, up).where(inside, 0)
    above = _dot(from_first, normal)
    offset = torch.where(inside, normal * above, from_first - along * x)
    if squared:
        distance = _dot(offset, offset)
    else:
        gap = _polar(offset)[0]
        noise = torch.maximum((b - a).abs(), side.abs()).amax(-1, keepdim=True) * (
            4 * torch.finfo(points.dtype).eps
        )
        on_face = inside | ((gap <= noise) & (height > 0))
        distance = torch.where(on_face, torch.where(above < 0, -above, above), gap)
        distance = torch.where(code & flags.NEGATIVE > 0, -distance, distance)
        distance = torch.where(code & flags.ALONG_NORMAL > 0, above, distance)
        distance = torch.where(code & flags.AGAINST_NORMAL > 0, -above, distance)
    if not full:
        return (distance[..., 0],)

    third = y / height.where(inside & (height > 0), 1)
    second = (x - reach * third) / base.where(~on_vertex & (base > 0), 1)
    corner = torch.arange(3, device=code.device)
    is_first, is_second = (corner == (code >> shift) & 3 for shift in (flags.FIRST_SHIFT, flags.SECOND_SHIFT))
    weights = torch.where(is_first, 1 - second - third, torch.where(is_second, second, third))
    return distance[..., 0], a + along * x + up * y, weights


def _outputs(inputs: list[Tensor], squared: bool, full: bool) -> list[tuple[int, ...]]:
    count = inputs[0].shape[-2]
    return [(count,), (count, 3), (count, 3)] if full else [(count,)]


FAMILY = Family("faces", kernels, formula, _outputs, [None, slice(3)])


@graph_leaf
def face_values(
    hits: Tensor, points: Tensor, verts: Tensor, *, squared: bool = False, full: bool = False
) -> tuple[Tensor, ...]:
    """Hits (..., P, 4), points (..., P, 3) and verts (..., V, 3) give the distance (..., P) and, if
    `full`, the nearest points and their barycentric weights (..., P, 3)."""
    return FAMILY((squared, full), hits, points, verts)


@graph_leaf
def distance_gradient(hits: Tensor, points: Tensor, verts: Tensor) -> Tensor:
    """The gradient (..., P, 3) of each distance in its own point. `points` has the hits' batch shape."""
    wanted, squared, full = 1, False, False
    return FAMILY.pull((wanted, squared, full), hits, points, verts, points.new_ones(points.shape[:-1]))[0]
