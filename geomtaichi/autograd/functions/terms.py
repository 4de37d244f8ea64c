"""One family for all terms of a few corners: each is a kernel's local derivative, and its twin in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.core.gathers import set_aside, sum_corners, take_corners
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.geometry.hits import BROKEN, MISSING
from geomtaichi_kernels.runtime.backend import reaches
from geomtaichi_kernels.terms import kernels, term
from geomtaichi_kernels.terms.term import INPUTS, Into

_TWINS: list[Callable[..., Any]] = []


class TermOp:
    """A term for each row of `cells` (..., N, K), or without cells for each row of its inputs.

    `twin(*inputs, cells=, size=)` gets each input's own rows (..., N, C), or those at the cell's corners
    (..., N, K, C), all finite. It returns rows (..., N, C), a row for each target (..., N, K or 1, C), or
    for a total the values (..., N) and how much each counts.
    """

    def __init__(self, kernel: term.Term, twin: Callable[..., Any]) -> None:
        self.number = len(_TWINS)
        kernels.TERMS.append(kernel)
        _TWINS.append(twin)

    def rows(self, cells: Tensor | None, *inputs: Tensor | None) -> Tensor:
        """(..., N, C)."""
        return _evaluate(self.number, 0, cells, None, *inputs)[0]

    def pixels(self, image: Tensor, faces: Tensor, *inputs: Tensor | None) -> Tensor:
        """(..., H, W, C), for an `image` (..., H, W) of rows of `faces`."""
        return _evaluate(self.number, 0, image, faces, *inputs)[0].unflatten(-2, image.shape[-2:])

    def sums(self, cells: Tensor, targets: Tensor, size: int, *inputs: Tensor | None) -> Tensor:
        """(..., size, C), in which each cell has added to the rows that its `targets` (..., N, K) name."""
        return _evaluate(self.number, size, cells, targets, *inputs)[0]

    def total(
        self, cells: Tensor | None, *inputs: Tensor | None, mean: bool = False, size: int = 0
    ) -> Tensor:
        """(...). The mean of nothing is zero."""
        total, count = _evaluate(self.number, size, cells, None, *inputs)
        return total / count.detach() if mean else total


def plain_and_squared(pair: list[term.Term], twin: Callable[..., Any]) -> list[TermOp]:
    """Two terms, to be indexed by `squared`, which is their twin's first argument."""
    return [TermOp(pair[squared], partial(twin, squared)) for squared in (False, True)]


def in_plain_torch(tensor: Tensor) -> bool:
    """Whether a twin has to stand in: on a device that kernels cannot reach, or under `torch.jit.trace`."""
    return not reaches(tensor) or torch.jit.is_tracing()


@graph_leaf
def _evaluate(number: int, size: int, cells: Any, targets: Any, *inputs: Any) -> tuple[Tensor, ...]:
    tensors = [*inputs, *[None] * (INPUTS - len(inputs)), cells, targets]
    ranks = {tensor.ndim for tensor in tensors if tensor is not None}
    if len(ranks) > 1:
        tensors = [
            t if t is None or t.ndim == max(ranks) else t[(None,) * (max(ranks) - t.ndim)] for t in tensors
        ]
    return formula(*tensors, number, size) if in_plain_torch(inputs[0]) else FAMILY((number, size), *tensors)


def formula(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, cells, targets, number, size = arguments
    kind = kernels.TERMS[number]
    cells = kernels.pixel_cells(cells, targets) if kind.pixels else cells
    code = torch.zeros_like(inputs[0][..., :1], dtype=torch.int64) if cells is None else cells[..., :1]
    real, rows, flaw = code >= 0, [], inputs[0].new_zeros(())
    for values, read in zip(inputs, kind.reads):
        if values is not None:
            if read.columns:
                values = take_corners(values, cells[..., read.columns].long(), kind.crowded).flatten(-2)
            values, own_flaw = set_aside(values.where(real, 0), real)
            flaw = flaw + own_flaw[..., None]
            values = values.unflatten(-1, (-1, read.width)) if read.columns else values
        rows.append(values)
    values = _TWINS[number](*rows, cells=cells, size=size)
    if kind.into is Into.CORNERS:
        return (sum_corners(values + flaw[..., None], targets, size),)
    missing = torch.tensor(kind.missing, device=code.device)
    absent = torch.where(code == BROKEN, torch.nan, torch.where(code == MISSING, missing, 0.0))
    if kind.into is Into.ROWS:
        return ((values + flaw).where(real, absent),)
    total = (values[0][..., None] + flaw).where(real, absent).sum((-2, -1))
    counts = torch.where(real[..., 0], values[1], absent[..., 0] != 0).sum(-1)
    return total, counts.to(total.dtype).clamp(min=1).expand_as(total)


def _outputs(tensors: Any, number: int, size: int) -> list[tuple[int, ...]]:
    kind = kernels.TERMS[number]
    if kind.into is Into.TOTAL:
        return [(), ()]
    return [
        (
            size if kind.into is Into.CORNERS else kernels.count_rows(kind, tensors),
            kind.width,
        )
    ]


FAMILY = Family("terms", kernels, formula, _outputs, [None] * (INPUTS + 2))
