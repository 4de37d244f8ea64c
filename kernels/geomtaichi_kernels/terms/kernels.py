"""The kernels of every term, and their launches.

A sum into rows is taken by one task for each item on the CPU, so its order is fixed. On a GPU each cell has
a thread, which adds atomically, or spills into rows of its own where the sum must be repeatable.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi_kernels.evaluate import repeatable
from geomtaichi_kernels.evaluate.rows import LEAST, LONG_SUM, SMALL
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.annotations import Given3, Int, Ints2, Longs3, Reals1, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.runtime.replay import clear
from geomtaichi_kernels.terms.term import INPUTS, Backward, Forward, Into, Plan, Term

TERMS: list[Term] = []  # An operator's options are numbers, so a term goes by its place here.
GPU_BLOCK = 16  # The rows of a total that one GPU thread adds.


@ti.kernel
def terms_forward(
    plan: Static,
    a: Reals3, b: Reals3, c: Reals3, d: Reals3, cells: Given3, targets: Longs3,
    da: Reals3, db: Reals3, dc: Reals3, dd: Reals3,
    result: Reals3, totals: Reals1, counts: Reals1,
    slots: Ints2, tasks: Int, rows: Int, block: Int,
):  # fmt: skip
    for i in range(tasks):
        task = Forward(result, plan, i, rows, block, slots, [a, b, c, d, cells, targets, da, db, dc, dd])
        while task.row < task.end:
            task.count = 0
            while task.row < task.end and task.count < plan.lanes:
                cell = task.read_cell()
                if cell[0] >= 0:
                    task.take(cell)
                else:
                    task.miss(cell[0])
                task.row = task.row + 1
            task.evaluate()
            if ti.static(task.pushing):
                for place in range(task.size):
                    task.push(place)
            else:
                task.keep_values()
            for place in range(task.count):
                task.emit(place)
        if ti.static(plan.term.into == Into.TOTAL):
            totals[i] = float(task.total)
            counts[i] = float(task.counted)
            if ti.static(not task.pushing):
                if rows <= block and task.counted == 0.0:
                    counts[i] = 1.0


@ti.kernel
def terms_adjoint(
    plan: Static,
    a: Reals3, b: Reals3, c: Reals3, d: Reals3, cells: Given3, targets: Longs3,
    of_rows: Reals3, of_total: Reals1,
    to_a: Given3, to_b: Given3, to_c: Given3, to_d: Given3,
    slots: Ints2, tasks: Int, rows: Int, block: Int,
):  # fmt: skip
    for i in range(tasks):
        task = Backward(
            plan,
            i,
            rows,
            block,
            slots,
            [a, b, c, d, cells, targets, of_rows, of_total, to_a, to_b, to_c, to_d],
        )
        while task.row < task.end:
            task.count = 0
            while task.row < task.end and task.count < plan.lanes:
                cell, cotangent = task.read_cell(), task.read_cotangent()
                if task.wants(cotangent):
                    if cell[0] >= 0:
                        task.take(cell, cotangent)
                    elif cell[0] == BROKEN:
                        task.spoil()
                task.row = task.row + 1
            task.evaluate()
            task.pull()
            for place in range(task.count):
                task.emit(place)


def forward(
    backend: Backend, batch: Any, inputs: list[Any], results: list[Tensor], number: int, _: int
) -> None:
    """Inputs a to d, cells and targets, and for the tangent theirs. A total's count is at least one."""
    term, targets = TERMS[number], inputs[INPUTS + 1]
    rows = count_rows(term, inputs)
    arrays = [*inputs, *[None] * INPUTS][: 2 * INPUTS + 2]
    if term.into is Into.ROWS:
        block = grain(backend, prod(batch), rows, LEAST)
        _launch(backend, terms_forward, term, batch, arrays, [results[0], None, None], block)
    elif term.into is Into.CORNERS:
        spill = repeatable.wanted(backend)
        sums = clear(backend, _spilled(results[0], batch, rows * targets.shape[-1]) if spill else results[0])
        _launch(backend, terms_forward, term, batch, arrays, [sums, None, None], _whole(backend, rows), spill)
        if spill:
            results[0].copy_(_summed(sums, targets, results[0].shape[-2]))
    else:
        block = SMALL if backend.variant.wide else GPU_BLOCK
        parts = results if rows <= block else [empty(results[0], *batch, -(-rows // block)) for _ in results]
        _launch(backend, terms_forward, term, batch, arrays, [None, *parts], block)
        if rows > block:
            torch.sum(parts[0], -1, out=results[0])
            torch.sum(parts[1], -1, out=results[1]).clamp_(min=int(len(inputs) == INPUTS + 2))


tangent = forward


def adjoints(
    backend: Backend, batch: Any, inputs: list[Any], gradients: list[Any], number: int, _: int
) -> bool:
    """Inputs as for `forward`, and the cotangent. Fills all gradients that are not None in one pass."""
    term, cells, cotangent = TERMS[number], inputs[INPUTS], inputs[INPUTS + 2]
    rows, spill, shared = count_rows(term, inputs), repeatable.wanted(backend), False
    if spill and term.pixels:
        cells = pixel_cells(cells, inputs[INPUTS + 1])
    sinks: list[Any] = [None] * INPUTS
    for i, (gradient, read) in enumerate(zip(gradients, term.reads)):
        if gradient is None:
            continue
        repeats = prod(batch) // max(prod(gradient.shape[:-2]), 1)
        sink, shared = gradient, shared or repeats > 1
        if spill:
            sink = _spilled(
                gradient, batch, rows * (cells[..., read.columns].shape[-1] if read.columns else 1)
            )
        elif (
            gradient.dtype != torch.float64
            and repeats * ((term.crowded and read.columns and rows) or 1) > LONG_SUM
        ):
            sink = empty(gradient, *gradient.shape, dtype=torch.float64)
        sinks[i] = clear(backend, sink)
    if cotangent is not None and cotangent.numel():
        cotangents = [None, cotangent] if term.into is Into.TOTAL else [cotangent, None]
        arrays = [*inputs[: INPUTS + 2], *cotangents, *sinks]
        block = grain(backend, prod(batch), rows, LEAST) if cells is None else _whole(backend, rows)
        _launch(backend, terms_adjoint, term, batch, arrays, [], block, spill, shared)
    for gradient, sink, read in zip(gradients, sinks, term.reads):
        if sink is not gradient:
            if spill and read.columns:
                sink = _summed(sink, cells[..., read.columns], gradient.shape[-2])
            gradient.copy_(sink.sum_to_size(gradient.shape))
    return True


def count_rows(term: Term, inputs: Sequence[Any]) -> int:
    shape = inputs[0 if inputs[INPUTS] is None else INPUTS].shape
    return shape[-2] * shape[-1] if term.pixels else shape[-2]


def pixel_cells(image: Tensor, faces: Tensor) -> Tensor:
    """The cells (..., H W, 5) that a term of `pixels` stands for."""
    place, width = (
        torch.arange(image.shape[-2] * image.shape[-1], device=image.device)[:, None],
        image.shape[-1],
    )
    faces = pad(faces, (0, 0, 1, 0), value=MISSING).expand(*image.shape[:-2], -1, 3)
    corners = faces.gather(-2, image.flatten(-2)[..., None].expand(*image.shape[:-2], -1, 3) + 1)
    return torch.cat(
        [corners, torch.cat([place % width, place // width], 1).expand(*corners.shape[:-1], 2)], -1
    )


def _whole(backend: Backend, rows: int) -> int:
    return max(rows, 1) if backend.variant.wide else 1


def _spilled(like: Tensor, batch: Any, rows: int) -> Tensor:
    return empty(like, *batch, rows, like.shape[-1])


def _summed(spilled: Tensor, named: Tensor, size: int) -> Tensor:
    """torch's scatter is repeatable where it is asked to be."""
    rows = named.flatten(-2).clamp(min=0).long()[..., None].expand_as(spilled)
    sums = spilled.new_zeros(*spilled.shape[:-2], size + 1, spilled.shape[-1], dtype=torch.float64)
    return sums.scatter_add_(-2, rows, spilled.double())[..., :size, :]


def _launch(
    backend: Backend, kernel: Any, term: Term, batch: Any, arrays: Sequence[Any], results: list[Any],
    block: int, spill: bool = False, shared: bool = False,
) -> None:  # fmt: skip
    """Items that add to a `shared` gradient take turns."""
    real, rows, wide, slots = (
        arrays[0].dtype,
        count_rows(term, arrays),
        backend.variant.wide,
        slot_table(batch, *arrays),
    )
    columns, targets = (0 if index is None else index.shape[-1] for index in arrays[INPUTS : INPUTS + 2])
    plan = Plan(
        term,
        backend.variant.lanes(real) if wide and term.wide else 1,
        not wide and not spill,
        spill,
        slots is not None,
        *((5, 0) if term.pixels else (columns, targets)),
        tuple([None if array is None else array.dtype for array in arrays]),
    )
    tasks = prod(batch) * max(-(-rows // block), 1)
    serial = (wide and shared) or tasks == 1 or prod(batch) * rows <= SMALL
    launch(backend, kernel, real, (plan,), *arrays, *results, slots, tasks, rows, block, serial=serial)
