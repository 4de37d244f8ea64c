"""A sparse matrix stored by rows and by columns, so that both of its products gather and none scatters.

The R rows and then the N columns are the R + N *lines* of one compressed (CSR) table. A column stands for a
node's three unknowns. In a *general* matrix an entry holds three derivatives, and a row is one residual. In
an *isotropic* one an entry is a multiple of the identity, and a row is three residuals. Vectors are padded to
four lanes, so that an entry is one SIMD multiply-add.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi_kernels.dsl.lanes import Bundle, at, inline, is_vector, let, minimum, split, spread, vector
from geomtaichi_kernels.dsl.tasks import count_tasks, span
from geomtaichi_kernels.runtime.annotations import Int, Ints1, Ints2, Longs2, RealRows, Reals1, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain
from geomtaichi_kernels.runtime.compiler import impl, ti
from geomtaichi_kernels.runtime.launch import launch

WORTH_THREADS = 25_000  # With fewer entries, a pass ends about as soon as other threads have woken.


class Pattern(NamedTuple):
    """Where the E entries are, for each of S batch items. S is 1 if they all share one matrix."""

    starts: Tensor  # (S, R + N + 1) int32, each line's first place, counted over all items
    index: Tensor  # type: ignore[assignment]  # (S, 2 E) int32, the column or the row at each place
    source: Tensor  # (S, 2 E) int32, the entry at each place
    rows: int


class Matrix(NamedTuple):
    pattern: Pattern
    values: Tensor  # in the order of the places: (S, 2 E, 4) if general, (S, 2 E) if isotropic

    @property
    def arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.pattern.starts, self.pattern.index, self.values


@inline
class Lines(Bundle):
    """In a kernel: the `arrays` of a matrix with `nodes` columns."""

    def __init__(self, starts: Any, index: Any, values: Any, nodes: Any) -> None:
        self.starts, self.index, self.values = starts, index, values
        self.slots, self.width = let(starts.shape[0]), let(starts.shape[1])
        self.rows = let(self.width - 1 - nodes)

    @inline
    def start(self, line: Any) -> Any:
        """The first place of a line, both counted over all items."""
        if impl.current_cfg().check_out_of_bound:
            return let(at(self.starts, line // self.width, line % self.width))
        return let(at(self.starts, 0, line))  # This saves loading the shape.

    @inline
    def of(self, item: Any) -> Any:
        """A batch item's first line."""
        return let(minimum(item, self.slots - 1) * self.width)


@inline
def lanes_of(value: Any) -> Any:
    value = let(value)
    return value if is_vector(value) else spread(value, 4)


@inline
def total(value: Any) -> Any:
    x, y, z, _ = split(value)
    return let(x + y + z)


@ti.func
def gather(lines: Static, line: Int, x: Static, first: Int):
    """A line times the vector that begins at x[first], lane by lane."""
    result = spread(0.0, 4)
    for place in range(lines.start(line), lines.start(line + 1)):
        result += lanes_of(lines.values[place]) * x[first + lines.index[place]]
    return result


@ti.kernel
def sparse_sort(rows: Longs2, columns: Longs2, starts: Ints2, index: Ints2, source: Ints2, count: Int):
    """A stable counting sort. `starts` comes zeroed."""
    ti.loop_config(serialize=True)
    for slot in range(starts.shape[0]):
        lines = starts.shape[1] - 1
        row_slot, column_slot = minimum(slot, rows.shape[0] - 1), minimum(slot, columns.shape[0] - 1)
        for entry in range(rows.shape[1]):
            row, column = ti.i32(rows[row_slot, entry]), ti.i32(columns[column_slot, entry])
            if column >= 0 and column < lines - count:
                starts[slot, row] = starts[slot, row] + 1
                starts[slot, count + column] = starts[slot, count + column] + 1
        first = slot * source.shape[1]
        end = first
        for line in range(lines + 1):
            end += starts[slot, line]
            starts[slot, line] = end
        for place in range(end - first, source.shape[1]):
            source[slot, place] = 0
        for back in range(rows.shape[1]):
            entry = rows.shape[1] - 1 - back
            row, column = ti.i32(rows[row_slot, entry]), ti.i32(columns[column_slot, entry])
            if column >= 0 and column < lines - count:
                for line, other in ti.static(((row, column), (count + column, row))):
                    place = starts[slot, line] - 1
                    starts[slot, line] = place
                    index[slot, place - first], source[slot, place - first] = other, entry


@ti.kernel
def sparse_pack(
    general: Static,
    source: Ints2,
    values: Reals3,
    derivatives: RealRows,
    weights: Reals1,
    block: Int,
):
    for task in range(count_tasks(source, block)):
        item, begin, end = span(task, source.shape[1], block)
        slot, first = minimum(item, values.shape[0] - 1), item * source.shape[1]
        for place in range(begin, end):
            entry = source[item, place]
            if ti.static(general):
                x, y, z = [values[slot, entry, axis] for axis in ti.static(range(3))]
                derivatives[first + place] = vector([x, y, z, 0.0])
            else:
                weights[first + place] = values[slot, entry, 0]


@ti.kernel
def sparse_product(
    general: Static,
    starts: Ints2,
    index: Ints1,
    derivatives: RealRows,
    weights: Reals1,
    x: RealRows,
    result: Reals3,
    first_line: Int,
    block: Int,
):
    for task in range(count_tasks(result, block)):
        item, begin, end = span(task, result.shape[1], block)
        lines = Lines(starts, index, ti.static(derivatives if general else weights), 0)
        first = item * (starts.shape[1] - 1 - result.shape[1])
        line = lines.of(item) + first_line
        for row in range(begin, end):
            value = gather(lines, line + row, x, first)
            if result.shape[2] == 1:
                result[item, row, 0] = total(value)
            else:
                for axis in ti.static(range(3)):
                    result[item, row, axis] = value[axis]


def padded(x: Tensor) -> Tensor:
    """(..., 3) with a fourth lane of zeros, or (..., 1) in every lane, in a new and so aligned buffer."""
    if x.shape[-1] == 1:
        return empty(x, *x.shape[:-1], 4).copy_(x)
    return pad(x, (0, 1)).contiguous()


def _by_kind(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """A kernel's `derivatives` and `weights`, of which it uses one."""
    return (values, None) if values.ndim == 3 else (values.new_empty(0, 4), values)


def sort(backend: Backend, rows: Tensor, columns: Tensor, shape: tuple[int, int], slots: int) -> Pattern:
    """S `slots` of entries at `rows` and `columns` (S or 1, E). A column out of range is left out."""
    entries, lines = rows.shape[1], sum(shape)
    starts = empty(rows, slots, lines + 1, dtype=torch.int32)
    index, source = (empty(rows, slots, 2 * entries, dtype=torch.int32) for _ in range(2))
    if backend.variant.wide:
        launch(
            backend, sparse_sort, torch.float32, (), rows, columns, starts.zero_(), index, source, shape[0]
        )
        return Pattern(starts, index, source, shape[0])
    rows, columns = rows.expand(slots, -1), columns.expand(slots, -1)
    present = ((columns >= 0) & (columns < shape[1])).repeat(1, 2)
    keys, order = torch.cat([rows, shape[0] + columns], 1).where(present, lines).sort(stable=True)
    places = torch.searchsorted(keys, torch.arange(lines + 1, device=keys.device).repeat(slots, 1))
    starts.copy_(places + 2 * entries * torch.arange(slots, device=keys.device)[:, None])
    index.copy_(torch.cat([columns, rows], 1).gather(1, order))
    return Pattern(starts, index, source.copy_(order % max(entries, 1)), shape[0])


def pack(backend: Backend, pattern: Pattern, values: Tensor) -> Matrix:
    """The matrix whose entries are `values`: (S or 1, E, 3) if general, (S or 1, E, 1) if isotropic."""
    items, places = pattern.source.shape
    general = values.shape[-1] == 3
    packed = empty(values, items, places, *[4] * general)
    if places:
        arguments = pattern.source, values, *_by_kind(packed), grain(backend, items, places, 4096)
        launch(
            backend, sparse_pack, values.dtype, (general,), *arguments, serial=items * places < WORTH_THREADS
        )
    return Matrix(pattern, packed)


def product(backend: Backend, matrix: Matrix, x: Tensor, transposed: bool) -> Tensor:
    """The matrix times `x` (B, N, 3), as (B, R, 1) if general and (B, R, 3) if not; or the way back."""
    (starts, index, _, rows), general = matrix.pattern, matrix.values.ndim == 3
    count = starts.shape[1] - 1 - rows if transposed else rows
    result = empty(x, len(x), count, 1 if general and not transposed else 3)
    if result.numel():
        serial = len(x) * index.shape[1] // 2 < WORTH_THREADS
        plan = rows if transposed else 0, grain(backend, len(x), count, 1024)
        arguments = starts, index, *_by_kind(matrix.values), padded(x), result, *plan
        launch(backend, sparse_product, x.dtype, (general,), *arguments, serial=serial)
    return result
