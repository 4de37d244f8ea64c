"""From tensors to files."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.io.atomic import write_atomically
from geomtaichi.io.attributes import in_words, move_corners_to_vertices
from geomtaichi.io.formats import format_of
from geomtaichi.io.geometry import NO_FACES, Geometry


def save_mesh(path: str | os.PathLike[str], verts: Tensor, faces: Tensor | None = None) -> None:
    """Write `verts` (V, 3) and `faces` (F, 3) in the format that the extension names.

    A mesh can be OBJ, PLY, STL, OFF, GLB or glTF. Without `faces` it is a cloud, which can be any format that
    `load_points` reads but STL. Face rows of -1 are left out. Coordinates read back exactly, except float64
    in glTF, which warns, and in LAS and LAZ, which round to 3e-9 of the cloud's size. A save that fails
    leaves an existing file as it was.
    """
    format_of(path, "cloud" if faces is None else "mesh")
    check_shape("verts", verts, "V", 3, batched=False)
    (verts,) = as_floats(verts=verts.detach().cpu())
    if len(verts) == 0:
        raise ValueError("verts is empty, so there is nothing to save")
    triangles = NO_FACES
    if faces is not None:
        check_shape("faces", faces, "F", 3, batched=False)
        faces = checked_cells("faces", faces.cpu(), 3, verts)
        triangles = faces[faces[:, 0] >= 0].numpy()
        if len(triangles) == 0:
            raise ValueError("faces holds no face; pass faces=None to save a cloud")
    save_geometry(path, Geometry(verts.numpy(), triangles))


def save_geometry(path: str | os.PathLike[str], geometry: Geometry, *, over_source: bool = False) -> None:
    """Write all that the format can hold, and warn of the rest. Over its source, write all or nothing."""
    write = format_of(path, "mesh" if len(geometry.faces) else "cloud").write
    if not (finite := np.isfinite(geometry.verts).all(1)).all():
        raise ValueError(f"verts must be finite, but row {finite.argmin()} is not")
    left = replace(
        geometry,
        verts=geometry.verts.astype(np.float64),
        attributes=dict(geometry.attributes),
        corners=dict(geometry.corners),
    )
    if Path(path).suffix.lower() != ".obj":
        move_corners_to_vertices(left)
    with np.errstate(all="ignore"):
        data = write(left)
    lost = [*left.attributes, *(names[0] for names in left.corners), *left.unread]
    lost += [keyword for _, line in left.statements if (keyword := line.split()[0]) != "s"]
    if over_source and (gone := in_words([*lost, *sorted(left.simplified)])):
        raise ValueError(
            f"{path} is the source, and would lose its {', '.join(gone)}; save under another name"
        )
    write_atomically(path, data)
    if lost:
        warnings.warn(f"{path} is saved without the source's {', '.join(in_words(lost))}", stacklevel=3)
