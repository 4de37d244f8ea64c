"""A system whose last unknowns are few and have dense columns, as a pose and a model's parameters do.

They are eliminated by a Cholesky factorisation, and conjugate gradients solves the Schur complement for the
rest. That subtracts nearly equal numbers where both can make the same move, so all of it is in float64.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from geomtaichi.core.torch_internals import tree_map
from geomtaichi.solve.linear import Method, check
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.residuals import Blocks
from geomtaichi.solve.system import PlacedBlocks, System
from geomtaichi_kernels.sparse.state import CONVERGED, NOT_FINITE, SINGULAR

_CHUNK = 2**21  # Entries of a dense Jacobian that are held in float64 at once.


class _Dense(NamedTuple):
    """One term's part of the border."""

    places: Tensor  # (n,) int64, among the border's unknowns
    columns: Tensor  # (B, n, R D)
    errors: Tensor  # (B, R D)

    def chunks(self) -> zip:
        size = _CHUNK // max(len(self.places), 1)
        return zip(map(Tensor.double, self.columns.split(size, 2)), self.errors.double().split(size, 1))


class Bordered:
    """As a `System` of `nodes` nodes, of which the first `inner` are sparse. If `constant`, the matrix of a
    solve gets no gradient."""

    def __init__(
        self, terms: Sequence[PlacedBlocks], inner: int, nodes: int, patterns: Memo, constant: bool
    ) -> None:
        self.batch = max(len(term.blocks.errors) for term in terms)
        self.inner, self.size, self.constant = inner, 3 * (nodes - inner), constant
        self.dense = [self._dense(term, patterns) for term in terms]
        self.like = terms[0].blocks.errors
        sparse = {place: self._sparse(term) for place, term in enumerate(terms) if min(term.firsts) < inner}
        self.sparse, self.system = (
            list(sparse),
            System([*sparse.values()], inner, patterns) if inner else None,
        )

    def _dense(self, term: PlacedBlocks, patterns: Memo) -> _Dense:
        errors = term.blocks.errors.flatten(1).expand(self.batch, -1)
        parts: list[Any] = [
            pair for pair in zip(term.blocks.derivatives, term.firsts) if pair[1] >= self.inner
        ]
        spans = tuple((3 * (first - self.inner), part.shape[-1]) for part, first in parts)
        places = patterns.get(
            ("border", spans),
            (errors.device,),
            lambda: errors.new_tensor([a + i for a, n in spans for i in range(n)], dtype=torch.int64),
        )
        columns = [part.flatten(1, 2).mT.expand(self.batch, -1, -1) for part, _ in parts] or [
            errors[:, None][:, :0]
        ]
        return _Dense(places, torch.cat(columns, 1) if len(columns) > 1 else columns[0], errors)

    def _sparse(self, term: PlacedBlocks) -> PlacedBlocks:
        parts, firsts = zip(
            *(pair for pair in zip(term.blocks.derivatives, term.firsts) if pair[1] < self.inner)
        )
        return PlacedBlocks(tree_map(_doubled, Blocks(term.blocks.errors, parts)), firsts)

    def _summed(self, places: Sequence[Tensor], values: Sequence[Tensor], size: int) -> Tensor:
        whole = torch.cat([*values], 1)
        return whole.new_zeros(self.batch, size).index_add(1, torch.cat([*places]), whole)

    def _joined(self, inner: Tensor | None, border: Tensor) -> Tensor:
        border = border.unflatten(1, (-1, 3))
        return border if inner is None else torch.cat([inner.expand(self.batch, -1, -1), border], 1)

    @cached_property
    def _gram(self) -> Tensor:
        """The border's own block (B, n, n) of J^T J."""
        places = [(self.size * part.places[:, None] + part.places).flatten() for part in self.dense]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.constant):
            blocks: list[Any] = [sum(j @ j.mT for j, _ in part.chunks()) for part in self.dense]
            flat = self._summed(places, [block.flatten(1) for block in blocks], self.size**2)
            return flat.view(self.batch, self.size, self.size)

    def _coupling(self, lower: Tensor) -> Tensor:
        """`lower`^-1 times the block (B, n, 3 N) of J^T J between the border and the rest."""
        assert self.system
        parts = [self.dense[place] for place in self.sparse]
        columns = [dict(zip(part.places.tolist(), part.columns.unbind(1))) for part in parts]
        zeros = [torch.zeros_like(part.errors) for part in parts]
        rows = (
            self.system.transposed(
                [own.get(place, zero).double() for own, zero in zip(columns, zeros)]
            ).flatten(1)
            for place in range(self.size)
        )
        if torch.is_grad_enabled():
            return solve_triangular(lower, torch.stack([*rows], 1), upper=False)
        # This is the largest array of a step, so make no second one.
        result = lower.new_empty(self.batch, self.size, 3 * self.inner)
        for place, row in enumerate(rows):
            result[:, place] = row
        for piece in result.split(_CHUNK // self.size, 2):
            piece.copy_(solve_triangular(lower, piece, upper=False))
        return result

    def times(self, x: Tensor) -> list[Tensor]:
        inner, border = x[:, : self.inner].double(), x[:, self.inner :].double().flatten(1)
        results = [
            torch.cat([border[:, None, part.places] @ j for j, _ in part.chunks()], 2)[:, 0]
            for part in self.dense
        ]
        for place, more in zip(self.sparse, self.system.times(inner) if self.system else ()):
            results[place] = results[place] + more
        return results

    def gradient(self) -> Tensor:
        parts: list[Any] = [sum(j @ e[..., None] for j, e in part.chunks()) for part in self.dense]
        border = self._summed([part.places for part in self.dense], [x[..., 0] for x in parts], self.size)
        return self._joined(self.system.gradient() if self.system else None, border)

    def diagonal(self) -> Tensor:
        return self._joined(
            self.system.diagonal() if self.system else None, self._gram.diagonal(dim1=1, dim2=2)
        )

    def solve(self, right: Tensor, diagonal: Tensor, method: Method, *, constant: bool) -> Tensor:
        inner, right, diagonal = self.inner, right.double(), diagonal.double()
        own = diagonal[:, inner:].flatten(1).diag_embed()
        matrix = self._gram + (own.detach() if constant else own)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        finite = (matrix.sum((1, 2)) + right.sum((1, 2))).isfinite()
        check(
            torch.where(finite, torch.where(failed > 0, SINGULAR, CONVERGED), NOT_FINITE).tolist(),
            method.limits,
        )
        x, rest = None, solve_triangular(lower, right[:, inner:].flatten(1)[..., None], upper=False)
        if self.system:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not constant):
                coupling = self._coupling(lower)
            reduced = right[:, :inner] - (rest.mT @ coupling).view(self.batch, inner, 3)
            x = self.system.solve(reduced, diagonal[:, :inner], method, constant=constant, coupling=coupling)
            rest = rest - coupling @ x.flatten(1)[..., None]
        return self._joined(x, solve_triangular(lower.mT, rest, upper=True)[..., 0])


def _doubled(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x
