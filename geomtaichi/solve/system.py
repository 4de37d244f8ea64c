"""The linear least-squares problem that some residual blocks make together."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.batching import apply
from geomtaichi.solve.linear import Method, Settings, Solve
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.residuals import Blocks, Factored, SparseJacobian, joined
from geomtaichi.solve.sparse import Linked, Sparse

_MOST_TERMS = 6  # The preconditioner takes this many of each kind one by one, and the rest together.


class PlacedBlocks(NamedTuple):
    blocks: Blocks
    firsts: Sequence[int] = (0,)  # the first node of each of its variables

    @property
    def size(self) -> int:
        return self.blocks.errors.shape[1:].numel()

    @property
    def isotropic(self) -> bool:
        return all(isinstance(part, SparseJacobian) and part.isotropic for part in self.blocks.derivatives)


class System:
    """|J x + errors|^2 over x (B, N, 3), three unknowns for each of N `nodes`.

    `patterns` keeps, from one system to the next, the order of entries that have not moved.
    """

    def __init__(self, terms: Sequence[PlacedBlocks], nodes: int, patterns: Memo) -> None:
        like = terms[0].blocks.errors
        self.batch = max(len(term.blocks.errors) for term in terms)
        self.terms, self.nodes = terms, nodes
        self._kinds = [term.isotropic for term in terms]
        self.matrices: list[Linked] = []
        self._spans: list[tuple[int, ...]] = []
        for isotropic, width in (False, 1), (True, 3):
            chosen = self._chosen(terms, isotropic)
            starts = list(accumulate((term.size // width for term in chosen), initial=0))
            self.matrices.append(_matrix(chosen, starts, nodes, isotropic, like, patterns))
            cuts = [*starts[:-1][:_MOST_TERMS], starts[-1]]
            self._spans += [(int(not isotropic), *pair) for pair in pairwise(cuts)]

    def _chosen(self, values: Sequence[Any], isotropic: bool) -> list[Any]:
        return [value for value, kind in zip(values, self._kinds) if kind == isotropic]

    def times(self, x: Tensor) -> list[Tensor]:
        """J x, as (B, R D) for each term."""
        parts = [
            iter(matrix.times(x).flatten(1).split([term.size for term in self._chosen(self.terms, kind)], 1))
            for matrix, kind in zip(self.matrices, (False, True))
        ]
        return [next(parts[kind]) for kind in self._kinds]

    def transposed(self, ys: Sequence[Tensor]) -> Tensor:
        """J^T y, (B, N, 3), for y as `times` gives it."""
        parts = [
            matrix.times(joined(chosen).unflatten(1, (-1, 3 if kind else 1)), True)
            for matrix, kind in zip(self.matrices, (False, True))
            if (chosen := self._chosen(ys, kind))
        ]
        return sum(parts[1:], parts[0])

    def gradient(self) -> Tensor:
        """J^T errors, (B, N, 3). It is NaN if any error is not finite, even in a row without entries."""
        errors = [term.blocks.errors.flatten(1) for term in self.terms]
        whole = joined(errors).detach()
        flaw = (whole - whole).sum(1)[:, None, None]
        return (self.transposed(errors) + flaw).expand(self.batch, self.nodes, 3)

    def diagonal(self) -> Tensor:
        """That of J^T J, (B, N, 3), if no row has two entries for one node."""
        result = self.matrices[0].squares() + self.matrices[1].squares()
        for blocks, firsts in self.terms:
            for part, first in zip(blocks.derivatives, firsts):
                if isinstance(part, Factored):
                    result = result + pad(part.added_diagonal(self.nodes - first), (0, 0, first, 0))
        return result

    def solve(
        self,
        right: Tensor,
        diagonal: Tensor,
        method: Method,
        *,
        constant: bool = False,
        coupling: Tensor | None = None,
    ) -> Tensor:
        """x with (J^T J + diagonal - coupling^T coupling) x = right, both (B, N, 3).

        If `constant`, only `right` gets a gradient. `diagonal` is (B, N, 3), or (B, N, 6) for a symmetric
        block at each node: xx, yy, zz, xy, yz and zx. `coupling` is (B, n, 3 N).
        """
        diagonal = pad(diagonal, (0, 3)) if diagonal.shape[-1] == 3 else diagonal
        coupling = right.new_empty(1, 0, 3 * self.nodes) if coupling is None else coupling
        (general, links), (isotropic, _) = self.matrices
        settings = Settings((general.layout, isotropic.layout), links, self._spans, method)
        tensors = [*general[1:], *isotropic[1:], diagonal, coupling]
        tensors = [x.detach() if constant and x.requires_grad else x for x in tensors]
        return apply(Solve, settings, *tensors, right)[0]


def _matrix(
    terms: Sequence[PlacedBlocks],
    starts: list[int],
    nodes: int,
    isotropic: bool,
    like: Tensor,
    patterns: Memo,
) -> Linked:
    """The terms' rows one above another. A general row of D errors becomes D rows."""
    places: list[tuple[Any, ...]] = []
    values, inners, links = [], [], 0

    def add(derivatives: SparseJacobian, start: int, first: int) -> None:
        derivatives = derivatives if isotropic else derivatives.general()
        places.append((derivatives.rows, derivatives.columns, derivatives.values.shape[2], start, first))
        values.append(derivatives.values.flatten(1, 2))

    for term, start in zip(terms, starts):
        for part, first in zip(term.blocks.derivatives, term.firsts):
            if isinstance(part, Factored):
                add(part.own, start, first)
                add(SparseJacobian(*_link_places(part, start, patterns), part.outer), start, nodes + links)
                inners.append((part.inner, starts[-1] + 3 * links, first))
                links += part.links
            else:
                add(
                    part if isinstance(part, SparseJacobian) else SparseJacobian.from_dense(part),
                    start,
                    first,
                )
    for inner in inners:  # The preconditioner expects each column's entries in the order of their rows.
        add(*inner)

    def join() -> tuple[Tensor, Tensor]:
        pairs = [_placed(*place) for place in places] or [(like.new_empty(1, 0, dtype=torch.int64),) * 2]
        return joined([rows for rows, _ in pairs]), joined([columns for _, columns in pairs])

    rows, columns = patterns.get(("joined", isotropic), [like.device, *(x for p in places for x in p)], join)
    entries = joined(values or [like.new_empty(1, 0, 1 if isotropic else 3)])
    return Linked(Sparse.of(rows, columns, entries, (starts[-1] + 3 * links, nodes + links), patterns), links)


def _link_places(part: Factored, start: int, patterns: Memo) -> tuple[Tensor, Tensor]:
    link = part.link
    return patterns.get(
        ("links", start), (link,), lambda: (torch.arange(len(link), device=link.device), link[None])
    )


def _placed(rows: Tensor, columns: Tensor, size: int, start: int, first: int) -> tuple[Tensor, Tensor]:
    if first:
        columns = columns.where(columns < 0, columns + first)
    if size > 1:
        rows = (size * rows[:, None] + torch.arange(size, device=rows.device)).flatten()
        columns = columns[..., None].expand(-1, -1, size).flatten(1)
    return (rows + start if start else rows)[None], columns
