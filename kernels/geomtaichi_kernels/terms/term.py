"""What a term is, and how a task reads, evaluates and writes its rows.

A term's `local(cell, *inputs)` gives one row's value, and a function `pull` from the cotangent of that
value to the gradient in each input. The tangent is made from `pull` too, so the two cannot disagree.
"""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, NamedTuple

from geomtaichi_kernels.dsl.lanes import (
    NAN,
    V3,
    Bundle,
    at,
    cells,
    finite,
    flat,
    inline,
    is_vector,
    lane,
    let,
    magnitude,
    maximum,
    minimum,
    put,
    spread,
    where,
)
from geomtaichi_kernels.evaluate.rows import matters
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.signature import TYPES

INPUTS = 4


class Read(NamedTuple):
    """An input (..., M, width). A term reads the rows that these `columns` of its cell name, or its own."""

    width: int
    columns: slice | None = None


class Into(Enum):
    ROWS = 0  # A row of the result for each cell.
    CORNERS = 1  # A row for each of the cell's targets, added to that row of the result.
    TOTAL = 2  # A value and a count, each summed over all cells.


class Term:
    """A row of width one is a scalar, of three a V3, and of any other width a list.

    Args:
        width: of the result's rows.
        missing: the value of a cell that starts with MISSING, or one for each column. With BROKEN it is NaN.
        crowded: whether very many cells may name one row, whose gradient is then summed in float64.
        wide: whether the arithmetic is long enough to pay for gathering rows into SIMD lanes.
        pixels: whether it is given an image (..., H, W) of rows of the targets (..., F, 3). Each pixel's cell
            is then that row, and the pixel's column and row.
    """

    def __init__(
        self,
        local: Callable[..., Any],
        reads: list[Read],
        into: Into,
        width: int = 1,
        missing: Any = 0.0,
        crowded: bool = False,
        wide: bool = False,
        pixels: bool = False,
    ) -> None:
        self.local, self.reads, self.into, self.width = local, reads, into, width
        self.missing, self.crowded, self.wide, self.pixels = missing, crowded, wide, pixels


class Plan(NamedTuple):
    """What is known when compiling."""

    term: Term
    lanes: int
    atomic: bool
    spill: bool  # Each corner adds to a row of its own, for the caller to sum.
    broadcast: bool  # There is a table of slots.
    columns: int  # of the cells
    targets: int
    dtypes: tuple[Any, ...]  # of the inputs, cells, targets and the kernel's other arrays; None if absent


def _flat(value: Any) -> list[Any]:
    return [x for part in value for x in _flat(part)] if isinstance(value, list | tuple | V3) else [value]


def _rows(values: list[Any], width: int) -> list[Any]:
    rows = [values[i : i + width] for i in range(0, len(values), width)]
    return [row[0] if width == 1 else V3(*row) if width == 3 else row for row in rows]


def _row(view: Any, row: Any, width: int) -> list[Any]:
    """A view is an array, and the slot of it that the task's item reads."""
    return cells(view[0], view[1], row, width)


def _sum(values: Iterable[Any]) -> Any:
    first, *rest = values
    return let(sum(rest, first))


@inline
class Task(Bundle):
    """Rows `row` to `end` of one item. `count` of them at a time are held side by side in lanes."""

    def __init__(self, plan: Plan, task: Any, rows: Any, block: Any, table: Any, arrays: list[Any]) -> None:
        parts = maximum((rows - 1) // block + 1, 1)
        self.plan, self.term, self.item = plan, plan.term, let(task // parts)
        self.row, self.count = let((task - self.item * parts) * block), let(0)
        self.end = let(self.row + minimum(rows - self.row, block))
        views = [
            dtype and (array, let(at(table, self.item, i)) if plan.broadcast else self.item)
            for i, (array, dtype) in enumerate(zip(arrays, plan.dtypes))
        ]
        self.inputs, (self.cells, self.targets, *self.more) = views[:INPUTS], views[INPUTS:]
        self.rows, *self.cell = self._lanes(1 + plan.columns, 0)
        self.values = self._lanes_for(self.inputs)
        self.size = plan.term.width * max(plan.targets, 1)

    def _lanes(self, count: int, zero: Any = 0.0) -> list[Any]:
        return [spread(zero, self.plan.lanes) if self.plan.lanes > 1 else let(zero) for _ in range(count)]

    def _lanes_for(self, views: list[Any]) -> list[Any]:
        return [
            view and self._lanes(read.width * len(self._named(read, [0] * self.plan.columns, 0)))
            for view, read in zip(views, self.term.reads)
        ]

    def _named(self, read: Read, cell: list[Any], row: Any) -> list[Any]:
        return [row] if read.columns is None else cell[read.columns]

    def _hold(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            put(lane(variable, self.count) if self.plan.lanes > 1 else variable, value)

    def _gather(self, held: list[Any], views: list[Any], cell: list[Any]) -> None:
        for variables, view, read in zip(held, views, self.term.reads):
            if view:
                rows = self._named(read, cell, self.row)
                self._hold(variables, [x for row in rows for x in _row(view, row, read.width)])

    def _whole(self, cell: list[Any]) -> list[Any]:
        if not self.term.pixels:
            return cell
        width = self.cells[0].shape[2]
        row = let(ti.cast(ti.cast(self.row, ti.u32) // ti.cast(width, ti.u32), ti.i32))
        return [*self._indices(self.targets, cell[0], 3), let(self.row - row * width), row]

    def _take(self, cell: list[Any]) -> None:
        self._hold([self.rows, *self.cell], [self.row, *cell[: self.plan.columns]])
        self._gather(self.values, self.inputs, cell)
        put(self.count, self.count + 1)

    def _pick(self, values: list[Any], i: Any) -> list[Any]:
        return [let(lane(x, i)) if is_vector(x) else x for x in values]

    def _indices(self, view: Any, row: Any, columns: int) -> list[Any]:
        return [let(ti.cast(x, ti.i32)) for x in _row(view, row, columns)]

    def _add(self, view: Any, dtype: Any, row: Any, named: list[Any], values: list[Any]) -> None:
        """Add `values` to the rows that a cell has `named`."""
        width = len(values) // len(named)
        for k, index in enumerate(named):
            places = _row(view, row * len(named) + k if self.plan.spill else index, width)
            terms = [ti.cast(x, dtype) for x in values[k * width : (k + 1) * width]]
            if self.plan.atomic:
                let([ti.atomic_add(place, x) for place, x in zip(places, terms)])
            else:
                for place, total in zip(places, [let(place + x) for place, x in zip(places, terms)]):
                    put(place, total)

    @inline
    def read_cell(self) -> list[Any]:
        if self.term.pixels:
            image, slot = self.cells
            return [let(ti.cast(flat(image, slot * image.shape[1] * image.shape[2] + self.row), ti.i32))]
        return self._indices(self.cells, self.row, self.plan.columns) if self.cells else [let(0)]

    @inline
    def evaluate(self) -> None:
        inputs = [
            values and _rows(values, read.width)[0 if read.columns is None else slice(None)]
            for values, read in zip(self.values, self.term.reads)
        ]
        # Zero, or NaN if an input is not finite. Comparisons in the term would lose that.
        self.flaw = _sum(x - x for values in self.values for x in values or ())
        self.value, self._pull = self.term.local(self.cell, *inputs)

    def _gradients(self, cotangent: list[Any], views: list[Any]) -> list[Any]:
        rows = _rows(cotangent, self.term.width)
        pulled = self._pull(rows if self.term.into is Into.CORNERS else rows[0])
        return [view and [let(x + self.flaw) for x in _flat(pulled[i])] for i, view in enumerate(views)]


@inline
class Forward(Task):
    """Gives the term's values or, if there are tangents of the inputs, their tangents."""

    def __init__(self, result: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.result, self.tangents = (result, self.item), self._lanes_for(self.more)
        self.pushing, self.results = any(self.more), self._lanes(self.size + 1)  # The last is the count.
        self.total, self.counted = (let(ti.cast(0.0, ti.f64)) for _ in range(2))

    @inline
    def take(self, cell: list[Any]) -> None:
        cell = self._whole(cell)
        self._gather(self.tangents, self.more, cell)
        self._take(cell)

    @inline
    def miss(self, code: Any) -> None:
        missing = self.term.missing
        if self.term.into is not Into.CORNERS:
            each = missing if isinstance(missing, tuple) else [missing] * self.size
            values = [
                where(code == BROKEN, NAN, where(code == MISSING, 0.0 if self.pushing else x, 0.0))
                for x in each
            ]
            counts = where(code >= BROKEN, float(missing != 0 and not self.pushing), 0.0)
            self._write(self.row, [*values, counts])

    @inline
    def keep_values(self) -> None:
        values = _flat(self.value)
        counts = [where(finite(self.flaw), x, 1.0) for x in values[self.size :]]
        self.results = [let(x + self.flaw) for x in values[: self.size]] + counts

    @inline
    def push(self, place: Any) -> None:
        """The tangent of one value is its gradient times the inputs' tangents."""
        chosen = [let(place == i) for i in range(self.size)]
        zero = self._lanes(1)[0]
        gradients = self._gradients([let(zero + where(on, 1.0, 0.0)) for on in chosen], self.more)
        change = _sum(g * d for pair in zip(gradients, self.tangents) if pair[0] for g, d in zip(*pair))
        for on, result in zip(chosen, self.results):
            put(result, where(on, change, result))

    @inline
    def emit(self, i: Any) -> None:
        self._write(self._pick([self.rows], i)[0], self._pick(self.results, i))

    def _write(self, row: Any, values: list[Any]) -> None:
        if self.term.into is Into.TOTAL:
            put(self.total, self.total + ti.cast(values[0], ti.f64))
            put(self.counted, self.counted + ti.cast(values[1], ti.f64))
        elif self.term.into is Into.ROWS:
            for place, value in zip(_row(self.result, row, self.size), values):
                put(place, value)
        else:  # In place of a target of -1, zero is added to the first row.
            targets, width = self._indices(self.targets, row, self.plan.targets), self.term.width
            values = [where(targets[i // width] >= 0, x, 0.0) for i, x in enumerate(values[: self.size])]
            self._add(self.result, float, row, [maximum(k, 0) for k in targets], values)


@inline
class Backward(Task):
    """Adds to the gradients. It skips rows whose cotangent is zero, so that a NaN stays in its own item."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.of_rows, self.of_total, *self.sinks = self.more
        self.cotangent = self._lanes(self.size)

    @inline
    def read_cotangent(self) -> list[Any]:
        if self.term.into is Into.TOTAL:
            return [let(at(*self.of_total))]
        if self.term.into is Into.ROWS:
            return let(_row(self.of_rows, self.row, self.size))
        targets = self._indices(self.targets, self.row, self.plan.targets)
        return [
            where(k >= 0, x, 0.0) for k in targets for x in _row(self.of_rows, maximum(k, 0), self.term.width)
        ]

    @inline
    def wants(self, cotangent: list[Any]) -> Any:
        return matters(_sum(map(magnitude, cotangent)))

    @inline
    def take(self, cell: list[Any], cotangent: list[Any]) -> None:
        self._hold(self.cotangent, cotangent)
        self._take(self._whole(cell))

    @inline
    def spoil(self) -> None:
        """A search found this row's own input not finite."""
        self._add_all(self.row, [], [[NAN] * read.width * (read.columns is None) for read in self.term.reads])

    @inline
    def pull(self) -> None:
        self.gradients = self._gradients(self.cotangent, self.sinks)

    @inline
    def emit(self, i: Any) -> None:
        row, *cell = self._pick([self.rows, *self.cell], i)
        self._add_all(row, cell, [values and self._pick(values, i) for values in self.gradients])

    def _add_all(self, row: Any, cell: list[Any], gradients: list[Any]) -> None:
        for sink, dtype, read, values in zip(
            self.sinks, self.plan.dtypes[-INPUTS:], self.term.reads, gradients
        ):
            if sink and values:
                self._add(sink, TYPES[dtype], row, self._named(read, cell, row), values)
