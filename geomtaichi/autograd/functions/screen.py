"""The z-buffer, and the terms on vertices (u z, v z, z) in a picture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.terms import TermOp
from geomtaichi.autograd.searches import constant
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import divide
from geomtaichi_kernels.raster import zbuffer
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.terms import screen as kernels


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], height: int, width: int) -> list[Tensor]:
    faces = tensors[1]
    return [
        empty(faces, *batch, height * width, zbuffer.HIT, dtype=torch.int32),
        empty(faces, *batch, height, width),
    ]


_draw = constant("draw_faces", _allocate, zbuffer.draw)


@graph_leaf
def draw_faces(points: Tensor, faces: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
    """Each pixel's hit (..., H W, 5) and its face (..., H, W)."""
    return _draw((height, width), points, faces)


def _fragment(corners: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """The weights of the corners at the centre of the cell's pixel, and the depth there."""
    depths = corners[..., 2]
    x, y = (corners[..., :2] - (cells[..., None, 3:].to(corners.dtype) + 0.5) * depths[..., None]).unbind(-1)
    areas = x.roll(-1, -1) * y.roll(1, -1) - y.roll(-1, -1) * x.roll(1, -1)
    shares = divide(areas[..., 1:], areas.sum(-1, keepdim=True))
    weights = torch.cat([1 - shares.sum(-1, keepdim=True), shares], -1)
    return torch.cat([weights, (weights * depths).sum(-1, keepdim=True)], -1)


def _contour(ends: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """Where an edge crosses the centre line of the cell's row, or if its last number is 1, of its column."""
    x, y, z = ends.unbind(-1)
    along, across = x.where(cells[..., 3:4] == 0, y), y.where(cells[..., 3:4] == 0, x)
    heights = across - (cells[..., 2:3].to(ends.dtype) + 0.5) * z
    share = divide(heights[..., :1], heights[..., :1] - heights[..., 1:])
    return divide(*(part[..., :1] + (part[..., 1:] - part[..., :1]) * share for part in (along, z)))


FRAGMENT = TermOp(kernels.FRAGMENT, _fragment)
CONTOUR = TermOp(kernels.CONTOUR, _contour)
