"""In a kernel: which rows a task has, and which slot of each input they read."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import V3, inline, let, where
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.compiler import impl, ti


@inline
def worker(wide: bool, task: Any) -> Any:
    """Whose part of the scratch arrays a task uses: its CPU thread's, or on a GPU its own."""
    if wide:
        return let(impl.call_internal("linear_thread_idx"))
    return let(task)


@inline
def span(task: Any, rows: Any, size: Any) -> tuple[Any, Any, Any]:
    """The batch item of a task, and its first and last-plus-one rows."""
    parts = let((rows - 1) // size + 1)
    item = let(task // parts)
    begin = let((task - item * parts) * size)
    return item, begin, let(begin + where(rows - begin < size, rows - begin, size))


@ti.func
def look_up(table: Static, row: Int, column: Int, default: Int):
    """An entry of a table of integers that may have been left out."""
    result = default
    if table.shape[0] > 0:
        result = table[row, column]
    return result


@inline
def slot(table: Any, item: Any, column: int) -> Any:
    """The lookup in `slot_table`."""
    return look_up(table, item, column, item)


@ti.func
def optional(array: Static, slot: Int, row: Int, axis: Int, default: Value):
    """An element of an array that may have been left out."""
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
    """`tasks` for the items and rows of an array."""
    return array.shape[0] * ((array.shape[1] - 1) // size + 1)
