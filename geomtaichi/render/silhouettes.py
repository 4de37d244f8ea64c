"""Images whose outlines have gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.functions.screen import CONTOUR, draw_faces
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.gathers import sum_corners, take_corners
from geomtaichi.ops.alignment import align
from geomtaichi.render.cameras import Camera
from geomtaichi.render.contours import crossings
from geomtaichi.render.raster import Fragments, on_screen
from geomtaichi_kernels.geometry.hits import BROKEN


def _find(_: Any, points: Tensor, faces: Tensor, depth: Tensor) -> list[Tensor]:
    """Rows take the steep edges and columns the rest, so each piece of a contour counts once."""
    found = crossings(points, faces, depth)
    return [torch.cat([found.ends, torch.stack(found[1:5], 1)], 1)[found.steep]]


_steep = item_by_item("contours", _find, lambda batch, mesh: [open_ended(mesh[1], batch, 6, torch.int64)])


def _blended(image: Tensor, points: Tensor, faces: Tensor, depth: Tensor) -> Tensor:
    """`image` (..., H, W, C). Where a contour is not midway between two pixels, they are mixed."""
    (hits,) = _steep((), *align(verts=points, faces=faces, fragments=depth))
    hits, size = pad(hits, (0, 0, 0, 2), value=-1), depth.shape[-2:]  # So that a compiler knows of some rows.
    axis, inner, outer = hits[..., 3:].split(1, -1)
    middle = torch.where(axis == 0, inner.maximum(outer) % size[1], inner.maximum(outer) // size[1])
    excess = (CONTOUR.rows(hits[..., :4].contiguous(), points) - middle) * (outer - inner).sign()
    pixels = image.flatten(-3, -2)
    near, far = take_corners(pixels, hits[..., 4:]).unbind(-2)
    changes = (excess * (near - far))[..., None, :]
    return (pixels + sum_corners(changes, outer.where(excess > 0, inner), pixels.shape[-2])).unflatten(
        -2, size
    )


def antialias(image: Tensor, verts: Tensor, faces: Tensor, camera: Camera, fragments: Fragments) -> Tensor:
    """`image` (..., H, W, C), shaded from the mesh's `fragments`, blended across its visible contours.

    A contour is where the surface folds away or ends, in front of the background or of another surface. Each
    pixel beside one takes the share of its neighbour that the contour gives it, so the result is
    differentiable in where the contour lies (Laine et al., 2020). Lines in which two surfaces cross are not
    blended, and a part that covers no pixel's centre is not seen.
    """
    points, faces, unit = on_screen(verts, faces, camera)
    check_shape("image", image, *camera.size, "C")
    check_shape("fragments.depth", fragments.depth, *camera.size)
    image, points = as_floats(image=image, verts=points)
    return _blended(image, points, faces, fragments.depth.detach() / unit)


def coverage(points: Tensor, faces: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """A depth (..., H, W) that hides all but the outline, and NaN or zero (..., 1, 1) for a broken mesh."""
    hits, face = draw_faces(points, faces, *size)
    flaw = points.new_zeros(()).where(hits[..., :1, :1] != BROKEN, torch.nan)
    return flaw.where(face >= 0, torch.inf), flaw


def covered(points: Tensor, faces: Tensor, depth: Tensor, flaw: Tensor) -> Tensor:
    image = (depth == 0).to(points.dtype)[..., None]
    return _blended(image, points, faces, depth)[..., 0].clamp(0, 1) + flaw


def silhouette(verts: Tensor, faces: Tensor, camera: Camera) -> Tensor:
    """The share (..., H, W) of each pixel that the mesh `verts` (..., V, 3), `faces` (..., F, 3) covers.

    It is `antialias` of the covered pixels. Its sum is the area in pixels, and has the right gradient however
    small the faces are.
    """
    points, faces, _ = on_screen(verts, faces, camera)
    return covered(points, faces, *coverage(points, faces, camera.size))
