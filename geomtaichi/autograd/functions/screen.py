"""The z-buffer, and the terms on vertices (u z, v z, z) in a picture."""

from collections.abc import Sequence
from functools import partial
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


def _allocate(
    batch: tuple[int, ...], tensors: Sequence[Tensor], height: int, width: int, layers: int, *_: Any
) -> list[Tensor]:
    return [empty(tensors[1], *batch, height, width * layers), empty(tensors[1], *batch, dtype=torch.int32)]


_draw = constant("draw_faces", _allocate, zbuffer.draw)


@graph_leaf
def draw_faces(
    points: Tensor,
    faces: Tensor,
    height: int,
    width: int,
    layers: int = 1,
    margin: float = 0.0,
    *options: bool,
) -> tuple[Tensor, Tensor]:
    """Each pixel's nearest faces (..., H, W `layers`), and (..., 1, 1) zero, or NaN for a broken mesh.

    With the `options` of a term in `BLURRED`, a face counts within `margin` pixels of it.
    """
    face, broken = _draw((height, width, layers, margin, *options), points, faces)
    return face, torch.zeros_like(broken, dtype=points.dtype).masked_fill(broken != 0, torch.nan)[
        ..., None, None
    ]


def _areas(x: Tensor, y: Tensor) -> Tensor:
    return x.roll(-1, -1) * y.roll(1, -1) - y.roll(-1, -1) * x.roll(1, -1)


def _fragment(corners: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """The weights of the corners at the centre of the cell's pixel, and the depth there."""
    depths = corners[..., 2]
    x, y = (corners[..., :2] - (cells[..., None, 3:].to(corners.dtype) + 0.5) * depths[..., None]).unbind(-1)
    areas = _areas(x, y)
    shares = divide(areas[..., 1:], areas.sum(-1, keepdim=True))
    weights = torch.cat([1 - shares.sum(-1, keepdim=True), shares], -1)
    return torch.cat([weights, (weights * depths).sum(-1, keepdim=True)], -1)


def _blurred(perspective: bool, clipped: bool, corners: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """The same for corners (u, v, z), and the squared distance to their border, which is negative inside."""
    depths, flat = corners[..., 2], corners[..., :2] - (cells[..., None, 3:].to(corners.dtype) + 0.5)
    areas = _areas(*flat.unbind(-1))
    areas = areas * areas.detach().sum(-1, keepdim=True).sign()
    parts = (areas.relu() if clipped else areas) / (depths if perspective else 1)
    weights, sides = divide(parts, parts.sum(-1, keepdim=True).abs()), flat.roll(1, -2) - flat
    along = divide(-(flat * sides).sum(-1), sides.square().sum(-1)).clamp(0, 1)
    squared = (flat + along[..., None] * sides).square().sum(-1).min(-1, keepdim=True).values
    signed = squared.where((areas < 0).any(-1, keepdim=True), -squared)
    return torch.cat([weights, (weights * depths).sum(-1, keepdim=True), signed], -1)


def _contour(ends: Tensor, cells: Tensor, **_: Any) -> Tensor:
    """Where an edge crosses the centre line of the cell's row, or if its last number is 1, of its column."""
    x, y, z = ends.unbind(-1)
    along, across = x.where(cells[..., 3:4] == 0, y), y.where(cells[..., 3:4] == 0, x)
    heights = across - (cells[..., 2:3].to(ends.dtype) + 0.5) * z
    share = divide(heights[..., :1], heights[..., :1] - heights[..., 1:])
    return divide(*(part[..., :1] + (part[..., 1:] - part[..., :1]) * share for part in (along, z)))


FRAGMENT = TermOp(kernels.FRAGMENT, _fragment)
BLURRED = {
    options: TermOp(term, partial(_blurred, options[0], options[1]))
    for options, term in kernels.BLURRED.items()
}
CONTOUR = TermOp(kernels.CONTOUR, _contour)
