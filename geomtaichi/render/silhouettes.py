"""Images whose outlines have gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.screen import CONTOUR, draw_faces
from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.gathers import sum_corners, take_corners
from geomtaichi.render.cameras import Camera
from geomtaichi.render.contours import crossings
from geomtaichi.render.raster import Fragments, on_screen


def _blended(image: Tensor, points: Tensor, found: Tensor) -> Tensor:
    """`image` (..., H, W, C). Where a contour is not midway between two pixels, they are mixed."""
    # Rows take the steep edges and columns the rest, so each piece of a contour counts once.
    hits, size = found[..., :6].where(found[..., 6:] > 0, -1), image.shape[-3:-1]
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
    return _blended(image, points, crossings(points, faces, fragments.depth.detach() / unit))


class Coverage(NamedTuple):
    empty: Tensor  # (..., H, W) bool
    outline: Tensor  # (..., N, 7), its `crossings`
    flaw: Tensor  # (..., 1, 1), NaN for a broken mesh and else zero

    @staticmethod
    def of(points: Tensor, faces: Tensor, size: tuple[int, int]) -> "Coverage":
        face, flaw = draw_faces(points, faces, *size)
        # A depth of zero hides all contours but the outline.
        return Coverage(face < 0, crossings(points, faces, flaw.where(face >= 0, torch.inf)), flaw)

    def image(self, points: Tensor) -> Tensor:
        covered = (~self.empty).to(points.dtype)[..., None]
        return _blended(covered, points, self.outline)[..., 0].clamp(0, 1) + self.flaw


def silhouette(verts: Tensor, faces: Tensor, camera: Camera) -> Tensor:
    """The share (..., H, W) of each pixel that the mesh `verts` (..., V, 3), `faces` (..., F, 3) covers.

    It is `antialias` of the covered pixels. Its sum is the area in pixels, and has the right gradient however
    small the faces are.
    """
    points, faces, _ = on_screen(verts, faces, camera)
    return Coverage.of(points, faces, camera.size).image(points)
