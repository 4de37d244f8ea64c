"""From tensors to files."""

import os

from torch import Tensor

from geomtaichi.checks import as_floats, check_shape
from geomtaichi.io.atomic import write_atomically
from geomtaichi.io.formats import format_of
from geomtaichi.io.polygons import NO_FACES
from geomtaichi.ranges import checked_cells


def save_mesh(path: str | os.PathLike[str], verts: Tensor, faces: Tensor | None = None) -> None:
    """Write `verts` (V, 3) and `faces` (F, 3) in the format that the extension names.

    A mesh can be OBJ, PLY, STL, OFF or GLB. Without `faces` it is a cloud, which can also be XYZ or CSV, but
    not STL. Face rows of -1 are left out. Coordinates read back exactly, except float64 in a GLB, which
    warns. A save that fails leaves an existing file as it was.
    """
    write = format_of(path, "cloud" if faces is None else "mesh").write
    check_shape("verts", verts, "V", 3, batched=False)
    (verts,) = as_floats(verts=verts.detach().cpu())
    if len(verts) == 0:
        raise ValueError("verts is empty, so there is nothing to save")
    if not verts.isfinite().all():
        raise ValueError(
            f"verts must be finite, but row {int(verts.isfinite().all(1).byte().argmin())} is not"
        )
    triangles = NO_FACES
    if faces is not None:
        check_shape("faces", faces, "F", 3, batched=False)
        faces = checked_cells("faces", faces.cpu(), 3, verts)
        triangles = faces[faces[:, 0] >= 0].numpy()
        if len(triangles) == 0:
            raise ValueError("faces holds no face; pass faces=None to save a cloud")
    write_atomically(path, write(verts.double().numpy(), triangles))
