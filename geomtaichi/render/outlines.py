"""Distances between a mesh's outline and a mask's, which pull from afar."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.screen import CONTOUR
from geomtaichi.autograd.searches import item_by_item
from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.reductions import reduce_batch
from geomtaichi.core.value_checks import require
from geomtaichi.core.vectors import divide
from geomtaichi.ops import knn, point_distance
from geomtaichi.ops.alignment import align
from geomtaichi.render.cameras import Camera
from geomtaichi.render.raster import on_screen
from geomtaichi.render.silhouettes import Coverage
from geomtaichi_kernels.runtime.batch import empty


class OutlinePairs(NamedTuple):
    """A point of the mask's outline with an edge of the mesh's. Padding has ends of -1 and no distance."""

    ends: Tensor  # (..., N, 2), the edge's vertices
    pixels: Tensor  # (..., N, 2, 2), where those lie in the picture
    depths: Tensor  # (..., N, 2, 1)
    share: Tensor  # (..., N, 1), how far along the edge the nearest place is
    nearest: Tensor  # (..., N, 2), that place
    target: Tensor  # (..., N, 2), the mask's point


def _mask_points(mask: Tensor, pairs: Tensor) -> Tensor:
    """Where `mask` (..., H, W) is one half, between the pixels `pairs` (..., N, 2)."""
    values = take_corners(mask.flatten(-2)[..., None], pairs)
    width = mask.shape[-1]
    start, end = (torch.stack([pairs % width, pairs // width], -1).to(mask.dtype) + 0.5).unbind(-2)
    points = start + (end - start) * divide(0.5 - values[..., 0, :], values[..., 1, :] - values[..., 0, :])
    return points.where(pairs[..., :1] >= 0, 0)


def _pair(_: Any, points: Tensor, faces: Tensor, outline: Tensor, mask: Tensor, most: int) -> list[Tensor]:
    """Up to `most` rows from the mesh to the mask, and as many back: two vertices, and two pixels."""
    known, inside = ~mask.isnan(), mask > 0.5
    numbers, sides = torch.arange(mask.numel(), device=mask.device).view_as(mask), []
    for axis, step in (0, mask.shape[1]), (1, 1):
        count = mask.shape[axis] - 1
        differs = inside.diff(dim=axis) & known.narrow(axis, 0, count) & known.narrow(axis, 1, count)
        first = numbers.narrow(axis, 0, count)[differs]
        sides.append(torch.stack([first, first + step], 1))
    theirs = torch.cat(sides)
    outline = outline[outline[:, 0] >= 0]
    outline = outline[known.flatten()[outline[:, 4:6]].all(1) & (points[outline[:, :2], 2] > 0).all(1)]
    places = CONTOUR.rows(outline[:, :4].contiguous(), points)
    ours = torch.cat([places, outline[:, 2:3] + 0.5], 1).to(mask.dtype)
    ours, ends = ours.where(outline[:, 3:4] == 0, ours.flip(1)), outline[:, :2]
    seen = len(ends) > 0
    if not seen:  # The mesh is out of sight, or fills the picture. Its vertices stand in.
        used = faces[faces >= 0].unique()
        used = used[points[used, 2] > 0]
        ours, ends = (points[used, :2] / points[used, 2:]).to(mask.dtype), used[:, None].expand(-1, 2)
    rows = faces.new_full((2, most, 4), -1)
    if len(ends) and len(theirs):
        targets = _mask_points(mask, theirs)
        there, back = (
            torch.arange(0, n, -(-n // most), device=mask.device) for n in (len(ends), len(theirs))
        )
        if seen:
            rows[0, : len(there)] = torch.cat([ends[there], theirs[knn(ours[there], targets).index[:, 0]]], 1)
        rows[1, : len(back)] = torch.cat([ends[knn(targets[back], ours).index[:, 0]], theirs[back]], 1)
    return [rows.flatten(0, 1)]


_paired = item_by_item(
    "outline_pairs", _pair, lambda batch, mesh, most: [empty(mesh[1], *batch, 2 * most, 4)]
)


def most_pairs(size: tuple[int, int]) -> int:
    """In each direction: enough for an outline as long as the picture's border."""
    return 2 * (size[0] + size[1])


def outline_pairs(points: Tensor, faces: Tensor, outline: Tensor, mask: Tensor) -> OutlinePairs:
    """For a mesh on the screen, with the outline of its `Coverage`."""
    (rows,) = _paired(
        (most_pairs((mask.shape[-2], mask.shape[-1])),),
        *align(verts=points, faces=faces, camera=outline, mask=mask),
    )
    corners, target = take_corners(points, rows[..., :2]), _mask_points(mask, rows[..., 2:])
    pixels = divide(corners[..., :2], corners[..., 2:])
    start, span = pixels[..., 0, :], pixels[..., 1, :] - pixels[..., 0, :]
    share = divide(((target - start) * span).sum(-1), span.square().sum(-1)).clamp(0, 1)[..., None]
    return OutlinePairs(rows[..., :2], pixels, corners[..., 2:], share, start + share * span, target)


def silhouette_loss(
    verts: Tensor, faces: Tensor, camera: Camera, mask: Tensor, *, reduction: str = "mean"
) -> Tensor:
    """How far the mesh's `silhouette` is from `mask` (..., H, W), with a gradient even with no overlap.

    The mask is boolean or lies in [0, 1], and NaN marks a pixel to ignore. The loss is the sum of:

    - the mean squared difference of the two images;
    - the mean distance from each outline to the other, less one pixel, over the picture's height plus its
      width. The picture's border is no outline, so a shape may leave the picture.

    `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    points, faces, _ = on_screen(verts, faces, camera)
    mask = checked_mask(mask, camera, points)
    coverage = Coverage.of(points, faces, camera.size)
    known = ~mask.isnan()
    errors = (coverage.image(points) - mask.where(known, 0)).square() * known
    pairs = outline_pairs(points, faces, coverage.outline, mask)
    gaps = (point_distance(pairs.nearest, pairs.target) - 1).relu().sum(-1)
    gaps = gaps / ((pairs.ends[..., 0] >= 0).sum(-1).clamp(min=1) * sum(camera.size))
    return reduce_batch(errors.sum((-2, -1)) / known.sum((-2, -1)).clamp(min=1) + gaps, reduction)


def checked_mask(mask: Tensor, camera: Camera, like: Tensor) -> Tensor:
    check_shape("mask", mask, *camera.size)
    mask = as_floats(verts=like, mask=mask.to(like.dtype))[1]
    return require(
        mask, ~((mask < 0) | (mask > 1)), "mask must lie in [0, 1]; divide an image of bytes by 255"
    )
