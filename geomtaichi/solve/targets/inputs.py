"""Checks that the solvers share."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.core.checks import check_shape, has_mesh
from geomtaichi.core.value_checks import checked_cells, checked_lengths
from geomtaichi.index import PointIndex, parts_of


def finite_rows(name: str, points: Tensor, used: Tensor | None = None) -> Tensor:
    """`points` (..., N, 3) with zeros in the rows not `used` (..., N), if all others are finite."""
    points = points.detach() if used is None else torch.where(used[..., None], points.detach(), 0)
    if not points.isfinite().all():
        where = tuple((~points.isfinite()).nonzero()[0].tolist())
        raise ValueError(f"{name} must be finite, got {float(points[where])} at {where}")
    return points


def unpacked(
    name: str, target: Any, faces_name: str, faces: Tensor | None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The checked vertices, faces and lengths of a `target` that may be an index or a `MeshLike`."""
    if has_mesh(target) or isinstance(target, PointIndex):
        if faces is not None or lengths is not None:
            raise ValueError(f"a {type(target).__name__} has its own faces or lengths: give {name} alone")
        target, faces, lengths = parts_of(target)
    if faces is not None and lengths is not None:
        raise ValueError("target_lengths is for clouds; pad the faces of a mesh with rows of -1")
    check_shape(name, target, "V", 3)
    faces = None if faces is None else checked_cells(faces_name, faces, 3, target)
    return target, faces, None if lengths is None else checked_lengths("target_lengths", lengths, target)
