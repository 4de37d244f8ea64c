"""Repeatable gradients on a GPU, where atomic additions come in any order."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty


def wanted(backend: Backend) -> bool:
    return not backend.variant.wide and torch.are_deterministic_algorithms_enabled()


def adjoint(
    run: Callable[[list[Any], Tensor], None],
    batch: tuple[int, ...],
    inputs: list[Any],
    gradient: Tensor,
    place: int,
    columns: slice | None,
) -> None:
    """Let every row write to a place of its own, and leave the sums to torch's deterministic ops.

    The gradient is that of `inputs[place]`, which `columns` of the hits, `inputs[0]`, may index.
    """
    total = empty(gradient, *batch, *gradient.shape[-2:])
    if columns is None:
        run(inputs, total)
    else:
        hits = inputs[0].expand(*batch, -1, -1).clone(memory_format=torch.contiguous_format)
        found = hits[..., columns]
        rows = rearrange(found.clamp(min=0).long(), "... p k -> ... (p k) 1").expand(
            *batch, -1, total.shape[-1]
        )
        private, gathered = (
            empty(gradient, *rows.shape),
            inputs[place].expand(*batch, -1, -1).gather(-2, rows),
        )
        own = torch.arange(rows.shape[-2], dtype=torch.int32, device=hits.device).view(found.shape[-2:])
        found.copy_(own.where(found >= 0, found))
        run([hits, *inputs[1:place], gathered, *inputs[place + 1 :]], private)
        total = torch.zeros_like(total, dtype=torch.float64).scatter_add_(-2, rows, private.double())
    gradient.copy_(total.sum_to_size(gradient.shape))
