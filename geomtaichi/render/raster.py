"""Which face each pixel sees, and where."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.functions.screen import FRAGMENT, draw_faces
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.core.vectors import power_of_two
from geomtaichi.ops.alignment import align
from geomtaichi.ops.faces import long_faces
from geomtaichi.render.cameras import Camera, homogeneous


class Fragments(NamedTuple):
    """From `rasterize`. Where a pixel is empty: face -1, NaN for the weights, and depth inf.

    Attributes:
        face: (..., H, W) int64, the row of `faces` at each pixel's centre.
        barycentric: (..., H, W, 3), the weights of its corners there, correct in perspective.
        depth: (..., H, W), along the camera's z axis.
    """

    face: Tensor
    barycentric: Tensor
    depth: Tensor


def on_screen(verts: Tensor, faces: Tensor, camera: Camera) -> tuple[Tensor, Tensor, Tensor]:
    """The vertices as `homogeneous` gives them but in a unit (..., 1, 1) near their depth, the checked faces,
    and that unit."""
    faces = checked_cells("faces", long_faces(verts, faces), 3, verts)
    points, faces = align(verts=homogeneous(camera, verts), faces=faces)
    depths = pad(points[..., 2:].detach().nan_to_num(0, 0, 0).abs(), (0, 0, 0, 1))
    unit = power_of_two(depths.amax(-2, keepdim=True))
    return points / unit, faces, unit


def rasterize(verts: Tensor, faces: Tensor, camera: Camera) -> Fragments:
    """The nearest face of the mesh `verts` (..., V, 3), `faces` (..., F, 3) at the centre of each pixel.

    Both sides of a face are drawn, and whatever part of it lies ahead of the camera. No pixel slips between
    faces that share an edge. Of faces whose depths agree to eight digits, the first wins. The weights and the
    depth are differentiable in the vertices and the camera with the faces held fixed; `antialias` gives
    outlines a gradient. `interpolate` reads vertex values at the fragments.
    """
    points, faces, unit = on_screen(verts, faces, camera)
    face, flaw = draw_faces(points, faces, *camera.size)
    values = FRAGMENT.pixels(face, faces, points)
    return Fragments(face, values[..., :3], values[..., 3] * (unit + flaw))
