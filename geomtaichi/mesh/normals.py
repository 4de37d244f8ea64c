"""Face and vertex normals."""

from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import ANGLE_SHARES, AREA_SHARES, DIRECTION, FACE_NORMAL, SIZE
from geomtaichi.core.checks import as_floats, batch_shape, check_choice, check_shape
from geomtaichi.core.value_checks import checked_cells


def checked_mesh(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    check_shape("verts", verts, "V", 3)
    (verts,) = as_floats(verts=verts)
    faces = checked_cells("faces", faces, 3, verts)
    batch_shape(verts=verts.shape[:-2], faces=faces.shape[:-2])
    return verts, faces


def face_normals(verts: Tensor, faces: Tensor) -> Tensor:
    """Unit normals (..., F, 3) of the mesh `verts` (..., V, 3), `faces` (..., F, 3).

    They follow the right-hand rule. A collapsed or padding face has a zero normal.
    """
    verts, faces = checked_mesh(verts, faces)
    return FACE_NORMAL.rows(faces, verts)


def vertex_normals(verts: Tensor, faces: Tensor, *, weighting: str = "area") -> Tensor:
    """Unit normals (..., V, 3) of the mesh `verts` (..., V, 3), `faces` (..., F, 3).

    Each is the mean normal of the faces at the vertex, weighted by their "area" or by their "angle"
    there, which does not depend on how flat parts are triangulated. An unused vertex has a zero normal.
    """
    check_choice("weighting", weighting, "area", "angle")
    verts, faces = checked_mesh(verts, faces)
    onto = faces, faces, verts.shape[-2]
    if weighting == "angle":
        return DIRECTION.rows(None, ANGLE_SHARES.sums(*onto, verts))
    return DIRECTION.rows(None, AREA_SHARES.sums(*onto, verts, SIZE.sums(*onto, verts.detach())))
