"""Broadcasting without copies: kernels look up which slot of each input a batch item reads."""

from functools import lru_cache
from math import prod
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from geomtaichi_kernels.lanes import V3, inline, let, where
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import impl, ti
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


@inline
def worker(wide: bool, task: Any) -> Any:
    """In a kernel: whose part of the scratch arrays a task uses: its CPU thread's, or on a GPU its own."""
    if wide:
        return let(0 if _serial() else impl.call_internal("linear_thread_idx"))
    return let(task)


def _serial() -> bool:
    config = impl.current_cfg()
    return config.cpu_max_num_threads == 1 and config.arch != ti.cuda


@inline
def task_count(count: Any) -> Any:
    """In a kernel: the range of an outermost loop, which a serial launch runs on the calling thread."""
    if _serial():
        ti.loop_config(serialize=True)
    return count


@inline
def span(task: Any, rows: Any, size: Any) -> tuple[Any, Any, Any]:
    """In a kernel: the batch item of a task, and its first and last-plus-one rows."""
    parts = let((rows - 1) // size + 1)
    item = let(task // parts)
    begin = let((task - item * parts) * size)
    return item, begin, let(begin + where(rows - begin < size, rows - begin, size))


@ti.func
def look_up(table: Static, row: Int, column: Int, default: Int):
    """In a kernel: an entry of a table of integers that may have been left out."""
    result = default
    if table.shape[0] > 0:
        result = table[row, column]
    return result


@inline
def slot(table: Any, item: Any, column: int) -> Any:
    """In a kernel: the lookup in `slot_table`."""
    return look_up(table, item, column, item)


@ti.func
def optional(array: Static, slot: Int, row: Int, axis: Int, default: Value):
    """In a kernel: an element of an array that may have been left out."""
    value = default
    if array.shape[0] > 0:
        value = array[slot, row, axis]
    return value


@inline
def optional3(array: Any, slot: Any, row: Any) -> V3:
    return V3(*(optional(array, slot, row, axis, 0.0) for axis in range(3)))


@inline
def slots_of(table: Any, item: Any, count: int) -> list[Any]:
    return [let(slot(table, item, column)) for column in range(count)]


@inline
def count_tasks(array: Any, size: Any) -> Any:
    """In a kernel: `tasks` for the items and rows of an array."""
    return task_count(array.shape[0] * ((array.shape[1] - 1) // size + 1))
