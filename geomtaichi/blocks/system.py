"""The linear least-squares problem that some residual blocks make together."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.batching import apply
from geomtaichi.blocks.memo import Memo
from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.blocks.solve import Method, Settings, Solve
from geomtaichi.blocks.sparse import Sparse

_MOST_TERMS = 6  # The preconditioner takes this many of each kind one by one, and the rest together.


class Term(NamedTuple):
    blocks: Blocks
    firsts: Sequence[int] = (0,)  # the first node of each of its variables

    @property
    def isotropic(self) -> bool:
        return all(isinstance(part, Slopes) and part.isotropic for part in self.blocks.slopes)


class System:
    """|J x + errors|^2 over x (B, N, 3), three unknowns for each of N `nodes`.

    `patterns` keeps, from one system to the next, the order of entries that have not moved.
    """

    def __init__(self, terms: Sequence[Term], nodes: int, patterns: Memo) -> None:
        like = terms[0].blocks.errors
        self.batch = max(len(term.blocks.errors) for term in terms)
        self._order = [(term.isotropic, term.blocks.errors[0].numel()) for term in terms]
        self.matrices: list[Sparse] = []
        self.errors: list[Tensor] = []
        self._spans: list[tuple[int, ...]] = []
        for isotropic, width in (False, 1), (True, 3):
            chosen = [term for term, (kind, _) in zip(terms, self._order) if kind == isotropic]
            errors = [term.blocks.errors.flatten(1).unflatten(1, (-1, width)) for term in chosen]
            starts = list(accumulate((error.shape[1] for error in errors), initial=0))
            self.errors.append(_joined(errors or [like.new_empty(1, 0, width)]))
            self.matrices.append(_matrix(chosen, starts, nodes, isotropic, like, patterns))
            cuts = [*starts[:-1][:_MOST_TERMS], starts[-1]]
            self._spans += [(int(not isotropic), *pair) for pair in pairwise(cuts)]

    def gradient(self) -> Tensor:
        """J^T errors, (B, N, 3). It is NaN if any error is not finite, even in a row without entries."""
        parts = [m.times(e, True) for m, e in zip(self.matrices, self.errors) if e.shape[1]]
        parts += [(e - e).detach().sum((1, 2), keepdim=True) for e in self.errors]
        return sum(parts[1:], parts[0]).expand(self.batch, self.matrices[0].layout.shape[1], 3)

    def times(self, x: Tensor) -> Tensor:
        """J x, (B, all errors), in the order of the terms."""
        sizes = ([size for kind, size in self._order if kind == isotropic] for isotropic in (False, True))
        parts = [iter(m.times(x).flatten(1).split(some, 1)) for m, some in zip(self.matrices, sizes)]
        return _joined([next(parts[kind]) for kind, _ in self._order])

    def diagonal(self) -> Tensor:
        """That of J^T J, (B, N, 3), if no row has two entries for one node."""
        general, isotropic = (
            matrix.with_values(matrix.values.square()).times(torch.ones_like(errors), True)
            for matrix, errors in zip(self.matrices, self.errors)
        )
        return general + isotropic

    def solve(self, right: Tensor, diagonal: Tensor, method: Method, *, constant: bool = False) -> Tensor:
        """x with (J^T J + diagonal) x = right, both (B, N, 3).

        If `constant`, only `right` gets a gradient. `diagonal` is (B, N, 3), or (B, N, 6) for a symmetric
        block at each node: xx, yy, zz, xy, yz and zx.
        """
        diagonal = pad(diagonal, (0, 3)) if diagonal.shape[-1] == 3 else diagonal
        general, isotropic = self.matrices
        settings = Settings((general.layout, isotropic.layout), self._spans, method)
        values = [matrix.values.detach() if constant else matrix.values for matrix in self.matrices]
        entries = general.rows, general.columns, values[0], isotropic.rows, isotropic.columns, values[1]
        return apply(Solve, settings, *entries, diagonal.detach() if constant else diagonal, right)[0]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Along the second axis, with the first broadcast."""
    if len(parts) == 1:
        return parts[0]
    batch = max(map(len, parts))
    return torch.cat([p if len(p) == batch else p.expand(batch, *p.shape[1:]) for p in parts], 1)


def _matrix(
    terms: Sequence[Term], starts: list[int], nodes: int, isotropic: bool, like: Tensor, patterns: Memo
) -> Sparse:
    """The terms' rows one above another. A general row of D errors becomes D rows."""
    places, values = [], []
    for term, start in zip(terms, starts):
        for part, first in zip(term.blocks.slopes, term.firsts):
            slopes = part if isinstance(part, Slopes) else Slopes.from_dense(part)
            slopes = slopes if isotropic else slopes.general()
            places.append((slopes.rows, slopes.columns, slopes.values.shape[2], start, first))
            values.append(slopes.values.flatten(1, 2))

    def join() -> tuple[Tensor, Tensor]:
        pairs = [_placed(*place) for place in places] or [(like.new_empty(1, 0, dtype=torch.int64),) * 2]
        return _joined([rows for rows, _ in pairs]), _joined([columns for _, columns in pairs])

    rows, columns = patterns.get(("joined", isotropic), [like.device, *(x for p in places for x in p)], join)
    joined = _joined(values or [like.new_empty(1, 0, 1 if isotropic else 3)])
    return Sparse.of(rows, columns, joined, (starts[-1], nodes), patterns)


def _placed(rows: Tensor, columns: Tensor, size: int, start: int, first: int) -> tuple[Tensor, Tensor]:
    if first:
        columns = columns.where(columns < 0, columns + first)
    if size > 1:
        rows = (size * rows[:, None] + torch.arange(size, device=rows.device)).flatten()
        columns = columns[..., None].expand(-1, -1, size).flatten(1)
    return (rows + start if start else rows)[None], columns
