"""From files to tensors."""

import os
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geomtaichi.core.checks import check_choice
from geomtaichi.io.columns import checked_columns
from geomtaichi.io.formats import format_of
from geomtaichi.io.geometry import Columns, Geometry, Request
from geomtaichi.io.precision import blur
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.primitives import check_dtype


def load_mesh(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    nonfinite: str = "drop",
) -> Mesh:
    """Read an OBJ, PLY, STL, OFF, GLB or glTF file as `Mesh(verts (V, 3), faces (F, 3))`.

    Vertices keep their number and order, except that an STL's equal corners are welded. Polygons are
    triangulated and scene transforms applied. A damaged file raises ValueError.

    Args:
        dtype: by default float32, or float64 where float32 would blur the shape, as in a georeferenced scan.
        nonfinite: for vertices with NaN or inf: "drop" them with a warning, "keep" them, or "raise".
            One that a face uses cannot be dropped, and raises.
    """
    verts, faces, _ = load_geometry(path, dtype=dtype, device=device, nonfinite=nonfinite)
    if faces is None:
        raise ValueError(f"{path}: it has no faces, so it is truncated, or a cloud to read with load_points")
    return Mesh(verts, faces)


def load_points(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    columns: Columns | None = None,
    nonfinite: str = "drop",
) -> Tensor:
    """Read a table of text, an NPY, PCD, LAS or LAZ cloud, or the vertices of any mesh file, as (P, 3).

    Args:
        dtype: as in `load_mesh`.
        columns: those of a table or an NPY array that hold x, y and z: three names, or numbers from 0.
        nonfinite: for points with NaN or inf, as depth cameras write where they see nothing: "drop" them
            with a warning, "keep" them, or "raise".
    """
    return load_geometry(path, dtype=dtype, device=device, columns=columns, nonfinite=nonfinite)[0]


def load_geometry(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    columns: Columns | None = None,
    nonfinite: str = "drop",
    everything: bool = False,
    lacking: list[str] | None = None,
) -> tuple[Tensor, Tensor | None, Geometry]:
    """The vertices and faces of whatever the file holds, and its contents. A cloud's faces are None."""
    if dtype is not None:
        check_dtype(dtype)
    check_choice("nonfinite", nonfinite, "drop", "keep", "raise")
    request = Request(
        Path(path).expanduser(), None if columns is None else checked_columns(columns), everything, lacking
    )
    kind = format_of(path)
    try:
        if columns is not None and not kind.has_columns:
            raise ValueError("columns can be chosen only in tables and NPY arrays")
        with np.errstate(all="ignore"):  # Damaged numbers overflow. The checks below report them.
            geometry = kind.read(_contents(request.path), request)
            finite = _settle_nonfinite(geometry, nonfinite, request)
            moved = blur(finite, dtype or torch.float32)
    except ValueError as error:
        raise ValueError(f"{path}: {'; '.join([*(lacking or ()), str(error)])}") from None
    if moved and dtype is not None:
        request.warn(f"{dtype} moves coordinates by up to {moved:.2g}; use dtype=torch.float64")
    geometry.simplified = request.simplified | {"parts that were warned of" for _ in request.warnings}
    for message in request.warnings:
        warnings.warn(f"{path}: {message}", stacklevel=3)
    dtype = dtype or (torch.float64 if moved else torch.float32)
    verts = torch.as_tensor(np.require(geometry.verts, None, ["C", "W"]), dtype=dtype, device=device)
    faces = torch.as_tensor(np.require(geometry.faces, None, ["C", "W"]), device=device)
    return verts, faces if len(faces) else None, geometry


def _contents(path: Path) -> bytes:
    data = path.read_bytes()
    if not re.search(rb"\S", data):
        raise ValueError("the file is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the data; run git lfs pull")
    return data


def _settle_nonfinite(geometry: Geometry, nonfinite: str, request: Request) -> np.ndarray:
    """Drop, keep or refuse the points that are not finite, and return the others."""
    verts, count = geometry.verts, len(geometry.verts)
    if count == 0:
        raise ValueError("it has no vertices")
    if np.isfinite(verts).all():
        return verts
    finite = np.isfinite(verts).all(1)
    if nonfinite == "keep":
        return verts[finite]
    refused = np.flatnonzero(~finite)
    if nonfinite == "drop" and finite.any():
        refused = geometry.faces[~finite[geometry.faces]]
    if len(refused):
        raise ValueError(f"point {refused[0] + 1} of {count} is not finite: {verts[refused[0]].tolist()}")
    request.warn(f"dropped {count - finite.sum()} of its {count} points, which are NaN or infinite")
    geometry.verts, geometry.faces = verts[finite], (finite.cumsum() - 1)[geometry.faces]
    geometry.attributes = {name: values[finite] for name, values in geometry.attributes.items()}
    geometry.typed = {name: cells[finite] for name, cells in geometry.typed.items()}
    return geometry.verts
