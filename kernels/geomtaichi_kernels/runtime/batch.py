"""Broadcasting without copies: kernels look up which slot of each input a batch item reads."""

from math import prod
from typing import Any

import taichi as ti
import torch
from einops import rearrange
from torch import Tensor

from geomtaichi_kernels.lanes import inline, let, where
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.launch import LIMIT, check_size


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """A buffer for a kernel, refused before it is allocated if Taichi could not index it."""
    check_size(shape)
    return like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=dtype)


def leading(rank: int, *tensors: Tensor | None) -> tuple[int, ...]:
    """The broadcast of the first `rank` axes, which are known to be compatible."""
    shape = (1,) * rank
    for tensor in tensors if rank else ():
        if tensor is not None:
            shape = tuple(n if m == 1 else m for m, n in zip(shape, tensor.shape))
    return shape


def compact(backend: Backend, rank: int, tensor: Any) -> Any:
    """The tensor (or None) made contiguous, with each expanded batch axis back at size one."""
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        for axis in range(rank):
            if tensor.stride(axis) == 0 and tensor.shape[axis] > 1:
                tensor = tensor.narrow(axis, 0, 1)
    if tensor.numel() > LIMIT:
        check_size(tensor.shape)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor._is_zerotensor() or (backend.cuda and not tensor.is_cuda):
        # A zero tangent has no memory. A host array is written back after a launch on the GPU.
        return torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)
    return tensor.contiguous()


def slot_table(batch: tuple[int, ...], *tensors: Tensor | None) -> Tensor | None:
    """(items, tensors): the slot that each item reads in each tensor. None if always its own."""
    if not batch:
        return None
    shapes = [batch if tensor is None else tensor.shape[: len(batch)] for tensor in tensors]
    if all(shape == batch for shape in shapes):
        return None
    check_size((*batch, len(tensors)))
    device = next(tensor.device for tensor in tensors if tensor is not None)
    columns = [torch.arange(prod(s), dtype=torch.int32, device=device).view(s).expand(batch) for s in shapes]
    return rearrange(torch.stack(columns, -1), "... tensor -> (...) tensor")


def grain(backend: Backend, items: int, rows: int, least: int) -> int:
    """Rows for one task: a few tasks for each CPU thread, or one row for each GPU thread."""
    if not backend.variant.wide:
        return 1
    parts = max(1, min(-(-2 * backend.threads // max(items, 1)), rows // least))
    return max(1, -(-rows // parts))


def tasks(items: int, rows: int, size: int) -> int:
    return items * -(-rows // size)


@inline
def span(task: Any, rows: Any, size: Any) -> tuple[Any, Any, Any]:
    """In a kernel: the batch item of a task, and its first and last-plus-one rows."""
    parts = let((rows - 1) // size + 1)
    item = let(task // parts)
    begin = let((task - item * parts) * size)
    return item, begin, let(begin + where(rows - begin < size, rows - begin, size))


@ti.func
def slot(table: Static, item: Int, column: Static):
    """In a kernel: the lookup in `slot_table`."""
    result = item
    if table.shape[0] > 0:
        result = table[item, column]
    return result


@inline
def slots_of(table: Any, item: Any, count: int) -> list[Any]:
    return [let(slot(table, item, column)) for column in range(count)]


@inline
def count_tasks(array: Any, size: Any) -> Any:
    """In a kernel: `tasks` for the items and rows of an array."""
    return array.shape[0] * ((array.shape[1] - 1) // size + 1)
