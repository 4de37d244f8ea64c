"""Rasterising, and what shaders ask of the extension.

Most layers of most pixels are empty, so values are computed only at the places that have a face.
"""

from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from geomtaichi.autograd.functions.screen import BLURRED, draw_faces
from geomtaichi.compat.pytorch3d.packed import padded_rows, soup_faces
from geomtaichi.core.checks import check_count, check_result, check_shape
from geomtaichi.mesh.sampling import interpolate
from geomtaichi.ops.faces import long_faces


def _filled(pix_to_face: Tensor) -> Tensor:
    """The flat places that have a face, in layers (N, H, W, K) that are filled from the front."""
    layers = pix_to_face.flatten(0, 2)
    pixels = (layers[:, 0] >= 0).nonzero()[:, 0]
    rows, layer = (layers.index_select(0, pixels) >= 0).nonzero().unbind(1)
    return pixels[rows] * layers.shape[1] + layer


def _in_pixels(face_verts: Tensor, height: int, width: int) -> Tensor:
    """From corners (F, 3, 3) in which x points left, y up, and the shorter side spans [-1, 1], to (3 F,
    3)."""
    points, half = face_verts.flatten(0, 1).double(), min(height, width) / 2
    return points * points.new_tensor([-half, -half, 1]) + points.new_tensor([width / 2, height / 2, 0])


def _values(
    face_verts: Tensor, face: Tensor, places: Tensor, shape: Any, *options: bool
) -> tuple[Tensor, ...]:
    """The depths, weights and signed squared distances of `face` at flat `places` of an array of this
    `shape`."""
    _, height, width, layers = shape
    pixels = torch.stack([places // layers % width, places // (layers * width) % height], 1)
    values = BLURRED[options].rows(
        torch.cat([soup_faces(face), pixels], 1), _in_pixels(face_verts, height, width)
    )
    parts = values[:, 3], values[:, :3], values[:, 4] * (2 / min(height, width)) ** 2
    return tuple(part.to(face_verts.dtype) for part in parts)


def _one_of_each_pair(face: Tensor, twin: Tensor, pixel: Tensor, distance: Tensor) -> Tensor:
    """A clipped face may have become two. Which entries (M,) are the nearer of those at their pixel."""
    group = torch.stack([pixel, face.where(twin < 0, face.minimum(twin))], 1).unique(
        dim=0, return_inverse=True
    )[1]
    rank = distance.abs().argsort(stable=True).argsort()
    return rank == rank.scatter_reduce(0, group, rank, "amin", include_self=False)[group]


def rasterize_meshes(
    face_verts: Tensor, first_idxs: Tensor, num_faces: Tensor, twins: Tensor, image_size: tuple[int, int],
    blur_radius: float, faces_per_pixel: int, bin_size: int, max_faces_per_bin: int,
    perspective_correct: bool, clip_barycentric_coords: bool, cull_backfaces: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Faces, depths, weights and distances (N, H, W, K). It needs no bins."""
    check_shape("face_verts", face_verts, "F", 3, 3, batched=False)
    if not blur_radius >= 0:
        raise ValueError(f"blur_radius must be at least 0, got {blur_radius}")
    (height, width), options = image_size, (bool(perspective_correct), bool(clip_barycentric_coords))
    shape = len(first_idxs), height, width, check_count("faces_per_pixel", faces_per_pixel, 1)
    check_result((*shape, 3))
    points = _in_pixels(face_verts, height, width)
    a, b, c = points.view(-1, 3, 3).unbind(1)
    hidden = (points[:, 2] <= 0).view(-1, 3).any(1)
    if cull_backfaces:
        hidden |= torch.linalg.cross(b - a, c - a)[:, 2] > 0
    rows = padded_rows("mesh_to_face_first_idx", first_idxs, len(face_verts), face_verts.device)
    faces = long_faces(points, soup_faces(rows.masked_fill(hidden[rows], -1)))
    seen = torch.cat([points[:, :2] * points[:, 2:], points[:, 2:]], 1)
    clipped, margin = bool((twins >= 0).any()), sqrt(blur_radius) * min(height, width) / 2
    found, flaw = draw_faces(
        seen[None], faces, height, width, faces_per_pixel * (1 + clipped), margin, *options
    )
    found = found.view(*shape[:3], faces_per_pixel * (1 + clipped))
    places = _filled(found)
    face = found.view(-1)[places] + first_idxs[places // found.shape[1:].numel()]
    values = _values(face_verts, face, places, found.shape, *options)
    if clipped:
        pixel = places // found.shape[3]
        kept = _one_of_each_pair(face, twins[face], pixel, values[2]).nonzero()[:, 0]
        layer = torch.arange(len(kept), device=kept.device) - torch.searchsorted(pixel[kept], pixel[kept])
        kept, layer = kept[layer < faces_per_pixel], layer[layer < faces_per_pixel]
        places, face, values = (
            pixel[kept] * faces_per_pixel + layer,
            face[kept],
            tuple(x[kept] for x in values),
        )
        found = found.new_full(shape, -1)
    results = [found, *(x.new_full((*shape, *x.shape[1:]), -1) for x in values)]
    for result, part in zip(results, (face, *values)):
        result.flatten(0, 3).index_copy_(0, places, part)
        if result is not found:
            result[flaw[:, 0, 0].isnan()] = torch.nan
    return tuple(results)


def rasterize_meshes_backward(
    face_verts: Tensor,
    pix_to_face: Tensor,
    grad_zbuf: Tensor,
    grad_bary: Tensor,
    grad_dists: Tensor,
    *options: bool,
) -> Tensor:
    places = _filled(pix_to_face)
    face, options = pix_to_face.flatten()[places], tuple(map(bool, options))
    pull = vjp(lambda x: _values(x, face, places, pix_to_face.shape, *options), face_verts)[1]
    return pull(tuple(x.flatten(0, 3).index_select(0, places) for x in (grad_zbuf, grad_bary, grad_dists)))[0]


def interp_face_attrs_forward(pix_to_face: Tensor, barycentric: Tensor, face_attrs: Tensor) -> Tensor:
    faces = soup_faces(torch.arange(len(face_attrs), device=face_attrs.device))
    return interpolate(face_attrs.flatten(0, 1), faces, pix_to_face.clamp(min=-1), barycentric)


def interp_face_attrs_backward(
    pix_to_face: Tensor, barycentric: Tensor, face_attrs: Tensor, grad: Tensor
) -> Any:
    return vjp(lambda *x: interp_face_attrs_forward(pix_to_face, *x), barycentric, face_attrs)[1](grad)


def _covering(dists: Tensor, pix_to_face: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The flat places that have a face, and the chance that it covers its pixel."""
    places = (pix_to_face.flatten() >= 0).nonzero()[:, 0]
    return places, (dists.flatten()[places] / -sigma).sigmoid()


def sigmoid_alpha_blend(dists: Tensor, pix_to_face: Tensor, sigma: float) -> Tensor:
    places, chances = _covering(dists, pix_to_face, sigma)
    logs = dists.new_zeros(dists.shape[:3].numel()).index_add_(
        0, places // dists.shape[3], (-chances).log1p()
    )
    return -logs.expm1().view(dists.shape[:3])


def sigmoid_alpha_blend_backward(
    grad_alphas: Tensor, alphas: Tensor, dists: Tensor, pix_to_face: Tensor, sigma: float
) -> Tensor:
    places, chances = _covering(dists, pix_to_face, sigma)
    slopes = (grad_alphas * (alphas - 1) / sigma).flatten()[places // dists.shape[3]] * chances
    return dists.new_zeros(dists.numel()).index_copy_(0, places, slopes).view(dists.shape)
