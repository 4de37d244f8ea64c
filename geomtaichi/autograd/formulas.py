"""Each family in plain torch, at fixed hits. These run only for second and higher derivatives.

They project onto the nearest vertex, edge or plane again. Freezing the barycentric weights instead
would give the right gradient and a wrong Hessian.
"""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from geomtaichi.mesh.rows import take_corners
from geomtaichi.mesh.vectors import cross, length, unit
from geomtaichi_kernels import hits as flags


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _polar(vector: Tensor) -> tuple[Tensor, Tensor]:
    return length(vector)[..., None], unit(vector)


def _distance(offset: Tensor, squared: int, norm: int = 2) -> Tensor:
    if norm == 1:
        return offset.abs().sum(-1) ** (2 if squared else 1)
    return (_dot(offset, offset) if squared else _polar(offset)[0])[..., 0]


def paired(options: Sequence[int], x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    offset = x - y
    return (_distance(offset.where(offset.isfinite().all(-1, keepdim=True), 0), *options),)


def neighbors(options: Sequence[int], hits: Tensor, queries: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    offset = rearrange(queries, "... p d -> ... p 1 d") - take_corners(points, hits.long())
    return (_distance(offset.where(hits[..., None] >= 0, 0), *options),)


def faces(options: Sequence[int], hits: Tensor, points: Tensor, verts: Tensor) -> tuple[Tensor, ...]:
    squared, full = options
    code, found = hits[..., 3:], hits[..., :1] >= 0
    inside, on_vertex = code & flags.DIMENSION == 2, code & flags.DIMENSION == 0
    a, b, c = take_corners(verts, hits[..., :3].long()).unbind(-2)
    from_first, side = points.where(found, 0) - a, c - a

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
            4 * torch.finfo(verts.dtype).eps
        )
        on_face = inside | ((gap <= noise) & (height > 0))
        distance = torch.where(on_face, torch.where(above < 0, -above, above), gap)
        distance = torch.where(code & flags.NEGATIVE > 0, -distance, distance)
    if not full:
        return (distance[..., 0],)

    third = y / height.where(inside & (height > 0), 1)
    second = (x - reach * third) / base.where(~on_vertex & (base > 0), 1)
    corner = torch.arange(3, device=code.device)
    is_first, is_second = (corner == (code >> shift) & 3 for shift in (flags.FIRST_SHIFT, flags.SECOND_SHIFT))
    weights = torch.where(is_first, 1 - second - third, torch.where(is_second, second, third))
    return distance[..., 0], a + along * x + up * y, weights
