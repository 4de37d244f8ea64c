"""Face and vertex normals."""

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_choice, check_shape
from geomtaichi.mesh.rows import sum_corners, take_corners
from geomtaichi.mesh.vectors import cross, length, power_of_two, unit
from geomtaichi.ranges import checked_cells


def checked_mesh(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    check_shape("verts", verts, "V", 3)
    (verts,) = as_floats(verts=verts)
    faces = checked_cells("faces", faces, 3, verts)
    batch_shape(verts=verts.shape[:-2], faces=faces.shape[:-2])
    return verts, faces


def area_vectors(corners: Tensor) -> Tensor:
    """Normals (..., F, 3) of triangles (..., F, 3, 3), each as long as its triangle's area."""
    a, b, c = corners.unbind(-2)
    return 0.5 * cross(b - a, c - a)


def unit_corners(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """Corners (..., F, 3, 3) in units (..., F, 1, 1) of each face's size, so that areas are in range."""
    corners = take_corners(verts, faces)
    flat = corners.detach().flatten(-2)
    # The second term keeps the corners of a collapsed face finite.
    size = (flat[..., 3:] - flat[..., :6]).abs().sum(-1) + flat[..., :3].abs().sum(-1) * 2.0**-100
    scale = power_of_two(size)[..., None, None]
    return corners / scale, scale


def corner_areas(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """Area vectors (..., F, 3, 3), once for each corner, in the units (..., V, 1) of that corner's vertex."""
    corners, scale = unit_corners(verts, faces)
    vertex_scale = power_of_two(sum_corners(scale, faces, verts.shape[-2]))
    ratio = scale / take_corners(vertex_scale, faces).maximum(scale)
    return area_vectors(corners)[..., None, :] * ratio.square(), vertex_scale


def corner_dots(corners: Tensor) -> Tensor:
    """The dot product (..., F, 3) of the two sides at each corner: 2 * area * cot(angle)."""
    return ((corners.roll(1, -2) - corners) * (corners.roll(-1, -2) - corners)).sum(-1)


def face_normals(verts: Tensor, faces: Tensor) -> Tensor:
    """Unit normals (..., F, 3) of the mesh `verts` (..., V, 3), `faces` (..., F, 3).

    They follow the right-hand rule. A collapsed or padding face has a zero normal.
    """
    return unit(area_vectors(unit_corners(*checked_mesh(verts, faces))[0]))


def vertex_normals(verts: Tensor, faces: Tensor, *, weighting: str = "area") -> Tensor:
    """Unit normals (..., V, 3) of the mesh `verts` (..., V, 3), `faces` (..., F, 3).

    Each is the mean normal of the faces at the vertex, weighted by their "area" or by their "angle"
    there, which does not depend on how flat parts are triangulated. An unused vertex has a zero normal.
    """
    check_choice("weighting", weighting, "area", "angle")
    verts, faces = checked_mesh(verts, faces)
    if weighting == "area":
        shares, _ = corner_areas(verts, faces)
    else:
        corners, _ = unit_corners(verts, faces)
        normals = area_vectors(corners)
        area = length(normals)[..., None]
        scale = torch.where(area == 0, 1, area).detach()
        angles = torch.atan2(2 * area / scale + (area == 0), corner_dots(corners) / scale)
        shares = angles[..., None] * unit(normals)[..., None, :]
    return unit(sum_corners(shares, faces, verts.shape[-2]))
