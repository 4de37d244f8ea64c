"""A check on a tensor's values that also runs under vmap and torch.compile."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("geomtaichi::all_true", mutates_args=())
def _all_true(condition: Tensor, message: str) -> Tensor:
    if not condition.all():
        raise ValueError(message)
    return condition.new_ones(())


@_all_true.register_fake
def _(condition: Tensor, message: str) -> Tensor:
    return condition.new_empty(())


@_all_true.register_vmap
def _(info: Any, dims: Any, condition: Tensor, message: str) -> tuple[Tensor, None]:
    return _all_true(condition, message), None


def require(values: Tensor, condition: Tensor, message: str) -> Tensor:
    """`values`, if `condition` holds everywhere. Use the result: a compiler drops an unused check."""
    return values * _all_true(condition, message)
