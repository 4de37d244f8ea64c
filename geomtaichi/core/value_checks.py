"""Checks on the values in tensors, which also run under vmap and torch.compile."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.core.checks import as_long, check_shape
from geomtaichi.core.tracing import TAGS, plain_eager


def _check(values: Tensor, name: str, top: int, padded: bool) -> Tensor:
    least, most = torch.stack(values.aminmax()).tolist() if values.numel() else (0, top)
    if least >= 0 and most <= top:
        return values.clone()
    bad = (values < 0) | (values > top)
    if padded:
        bad &= (values != -1).any(-1, keepdim=True)
    if bad.any():
        where = tuple(bad.nonzero()[0].tolist())
        rule = ", or be a whole row of -1 for padding" if padded else ""
        raise ValueError(f"{name} must lie in [0, {top}]{rule}; got {int(values[where])} at {where}")
    return values.clone()


def _check_mapped(info: Any, dims: tuple[int, ...], values: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return _in_range(values.movedim(dims[0], 0), *rest), 0


def _all_true(condition: Tensor, message: str) -> Tensor:
    if not condition.all():
        raise ValueError(message)
    return condition.new_ones(())


def _define(name: str, arguments: str, run: Any, fake: Any, mapped: Any) -> Any:
    # Not torch.library.custom_op, whose first call spends over a second importing Dynamo.
    _LIBRARY.define(f"{name}({arguments}) -> Tensor", tags=TAGS)  # A check waits for the device.
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"geomtaichi::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"geomtaichi::{name}", mapped, lib=_LIBRARY)
    return getattr(torch.ops.geomtaichi, name).default


_LIBRARY = torch.library.Library("geomtaichi", "FRAGMENT")
_in_range = _define(
    "in_range",
    "Tensor values, str name, SymInt top, bool padded",
    _check,
    lambda values, *_: torch.empty_like(values),
    _check_mapped,
)
_holds: Any = _define(
    "holds",
    "Tensor condition, str message",
    _all_true,
    lambda condition, _: condition.new_empty(()),
    lambda info, dims, condition, message: (_holds(condition, message), None),
)


def require(values: Tensor, condition: Tensor, message: str) -> Tensor:
    """`values`, if `condition` holds everywhere. Use the result: a compiler drops an unused check."""
    return values * _holds(condition, message)


def checked_cells(name: str, cells: Tensor, corners: int, verts: Tensor) -> Tensor:
    """Faces or edges (..., F, corners) as int64, each row all valid indices into `verts` or all -1."""
    check_shape(name, cells, "F", corners)
    check = _check if plain_eager(cells) else _in_range  # The dispatcher costs as much as the check.
    return check(as_long(name, cells, verts.device), name, verts.shape[-2] - 1, True)


def checked_lengths(name: str, lengths: Tensor, points: Tensor) -> Tensor:
    """Cloud sizes (...) as int64, none above the number of rows in `points` (..., P, D)."""
    check_shape(name, lengths)
    return _in_range(as_long(name, lengths, points.device), name, points.shape[-2], False)
