"""Checks on the values of index tensors, which also run under vmap and torch.compile."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi._checks import as_long, check_shape


@torch.library.custom_op("geomtaichi::in_range", mutates_args=())
def _in_range(values: Tensor, name: str, top: int, padded: bool) -> Tensor:
    bad = (values < 0) | (values > top)
    if padded:
        bad &= (values != -1).any(-1, keepdim=True)
    if bad.any():
        where = tuple(bad.nonzero()[0].tolist())
        rule = ", or be a whole row of -1 for padding" if padded else ""
        raise ValueError(f"{name} must lie in [0, {top}]{rule}; got {int(values[where])} at {where}")
    return values.clone()


@_in_range.register_fake
def _(values: Tensor, name: str, top: int, padded: bool) -> Tensor:
    return torch.empty_like(values)


@_in_range.register_vmap
def _(info: Any, dims: tuple[int, ...], values: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return _in_range(values.movedim(dims[0], 0), *rest), 0


def checked_cells(name: str, cells: Tensor, corners: int, verts: Tensor) -> Tensor:
    """Faces or edges (..., F, corners) as int64, each row all valid indices into `verts` or all -1."""
    check_shape(name, cells, "F", corners)
    return _in_range(as_long(name, cells, verts.device), name, verts.shape[-2] - 1, True)


def checked_lengths(name: str, lengths: Tensor, points: Tensor) -> Tensor:
    """Cloud sizes (...) as int64, none above the number of rows in `points` (..., P, D)."""
    check_shape(name, lengths)
    return _in_range(as_long(name, lengths, points.device), name, points.shape[-2], False)
