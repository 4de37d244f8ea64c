"""From files to tensors."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geomtaichi.io.formats import format_of
from geomtaichi.io.precision import rounding_error
from geomtaichi.shapes import Mesh, check_dtype

# Rounding by more than this share of the bounding box's diagonal starts to change the shape.
_HARMLESS = 1e-5


def load_mesh(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Mesh:
    """Read an OBJ, PLY, STL, OFF or GLB file as `Mesh(verts (V, 3), faces (F, 3))`.

    Vertices keep their number and order, except that an STL's equal corners are welded. Polygons are
    triangulated and scene transforms applied. With `dtype=None` the result is float32, or float64 where
    float32 would blur the shape, as it does far from the origin. A damaged file raises ValueError.
    """
    verts, faces = load_geometry(path, dtype=dtype, device=device)
    if faces is None:
        raise ValueError(f"{path}: it has no faces, so it is truncated, or a cloud to read with load_points")
    return Mesh(verts, faces)


def load_points(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Read an XYZ or CSV cloud, or the vertices of any file that `load_mesh` knows, as (P, 3).

    `dtype` is chosen as in `load_mesh`.
    """
    return load_geometry(path, dtype=dtype, device=device)[0]


def load_geometry(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The vertices and faces of whatever the file holds. A cloud's faces are None."""
    if dtype is not None:
        check_dtype(dtype)
    verts, faces = _read(path)
    error = rounding_error(verts, dtype or torch.float32)
    if error > _HARMLESS * np.linalg.norm(np.ptp(verts, axis=0)) and len(verts) > 1:
        if dtype is not None:
            warnings.warn(
                f"{path}: {dtype} moves coordinates by up to {error:.2g}; use dtype=torch.float64",
                stacklevel=3,
            )
        dtype = dtype or torch.float64
    points = torch.as_tensor(verts, dtype=dtype or torch.float32, device=device)
    return points, torch.as_tensor(faces, device=device) if len(faces) else None


def _read(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    read = format_of(path).read
    data = Path(path).expanduser().read_bytes()
    try:
        if not data.strip():
            raise ValueError("the file is empty")
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, not the data; run git lfs pull")
        verts, faces = read(data)
        if len(verts) == 0:
            raise ValueError("it has no vertices")
        if not np.isfinite(verts).all():
            row = np.isfinite(verts).all(1).argmin()
            raise ValueError(f"point {row + 1} of {len(verts)} is not finite: {verts[row].tolist()}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
    return verts, faces
