"""Broadcasting without copies: kernels look up which slot of each input a batch item reads."""

from functools import lru_cache
from math import prod

import torch
from einops import rearrange
from torch import Tensor

from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.launch import LIMIT, check_size


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """A buffer for a kernel, refused before it is allocated if Taichi could not index it."""
    if prod(shape) > LIMIT:
        check_size(shape)
    return like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=dtype)


def leading(rank: int, *tensors: Tensor | None) -> tuple[int, ...]:
    """The broadcast of the first `rank` axes, which are known to be compatible."""
    shape = (1,) * rank
    for tensor in tensors if rank else ():
        if tensor is not None:
            shape = tuple(n if m == 1 else m for m, n in zip(shape, tensor.shape))
    return shape


def slot_table(batch: tuple[int, ...], *tensors: Tensor | None) -> Tensor | None:
    """(items, tensors): the slot that each item reads in each tensor. None if always its own."""
    if not batch:
        return None
    shapes = [batch if tensor is None else tensor.shape[: len(batch)] for tensor in tensors]
    if all(shape == batch for shape in shapes):
        return None
    check_size((*batch, len(tensors)))
    device = next(tensor.device for tensor in tensors if tensor is not None)
    return (_small_table if prod(batch) <= 4096 else _table)(batch, device, *shapes)


def _table(batch: tuple[int, ...], device: torch.device, *shapes: tuple[int, ...]) -> Tensor:
    made = {
        s: torch.arange(prod(s), dtype=torch.int32, device=device).view(s).expand(batch) for s in {*shapes}
    }
    return rearrange(torch.stack([made[shape] for shape in shapes], -1), "... tensor -> (...) tensor")


_small_table = lru_cache(maxsize=64)(_table)


def grain(backend: Backend, items: int, rows: int, least: int) -> int:
    """Rows for one task: a few tasks for each CPU thread, or one row for each GPU thread."""
    if not backend.variant.wide:
        return 1
    parts = max(1, min(-(-2 * backend.threads // max(items, 1)), rows // least))
    return max(1, -(-rows // parts))


def tasks(items: int, rows: int, size: int) -> int:
    return items * -(-rows // size)
