"""Residual blocks: R rows of D errors, and their derivatives in the few vertices that each row touches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.core.gathers import sum_corners
from geomtaichi.core.robust import PENALTIES
from geomtaichi.core.vectors import matmul


class SparseJacobian(NamedTuple):
    """The non-zero derivatives of R rows in a variable that holds x, y and z for each vertex.

    Entry e is the derivative of row `rows[e]` in vertex `columns[:, e]`, or padding if that is -1. Entries
    at the same place add up. Any B may be 1. A solver sorts the entries again only if `rows` or `columns`
    is another tensor than last time, so never write to them.
    """

    rows: Tensor  # (E,) int64
    columns: Tensor  # (B, E) int64
    values: Tensor  # (B, E, D, 3); or (B, E, 1, 1) for multiples of the identity, where D is 3

    @staticmethod
    def at_corners(corners: Tensor, derivatives: Tensor) -> "SparseJacobian":
        """For rows that each touch K vertices: `corners` (B, R, K) and `derivatives` (B, R, D, K, 3)."""
        rows = torch.arange(corners.shape[1], device=corners.device)[:, None].expand(corners.shape[1:])
        return SparseJacobian(rows.flatten(), corners.flatten(1), derivatives.transpose(2, 3).flatten(1, 2))

    @staticmethod
    def from_dense(jacobian: Tensor) -> "SparseJacobian":
        """From (B, R, D, n), whose columns are taken in threes."""
        derivatives = pad(jacobian, (0, -jacobian.shape[-1] % 3)).unflatten(-1, (-1, 3))
        corners = torch.arange(derivatives.shape[3], device=derivatives.device).expand(
            1, derivatives.shape[1], -1
        )
        return SparseJacobian.at_corners(corners, derivatives)

    @property
    def isotropic(self) -> bool:
        return self.values.shape[-1] == 1

    def general(self) -> "SparseJacobian":
        if not self.isotropic:
            return self
        return self._replace(
            values=self.values * torch.eye(3, dtype=self.values.dtype, device=self.rows.device)
        )

    def dense(self, rows: int, vertices: int) -> Tensor:
        """The whole Jacobian (B, R, D, 3 V)."""
        values = self.general().values.where(self.columns[..., None, None] >= 0, 0)
        batch, _, size, _ = values.shape
        lines = self.rows[:, None] * size + torch.arange(size, device=values.device)
        places = (lines * vertices + self.columns.clamp(min=0)[..., None]).flatten(1)
        whole = values.new_zeros(batch, rows * size * vertices, 3)
        whole = whole.scatter_add(1, places[..., None].expand(batch, -1, 3), values.flatten(1, 2))
        return whole.view(batch, rows, size, 3 * vertices)


class Factored(NamedTuple):
    """The derivatives of R rows that also depend on one of L links, each a 3-vector made from many vertices.

    Multiplied out, a link of k rows and k vertices would take k^2 entries.
    """

    own: SparseJacobian  # with the links held fixed
    link: Tensor  # (R,) int64, each row's
    outer: Tensor  # (B, R, D, 3), the rows' derivatives in their links
    inner: SparseJacobian  # the links' derivatives
    links: int
    twins: Tensor  # (E,) int64: for each entry of `own`, the entry of `inner` with its link and its vertex

    def dense(self, rows: int, vertices: int) -> Tensor:
        inner = self.inner.dense(self.links, vertices).index_select(1, self.link)
        return self.own.dense(rows, vertices) + matmul(self.outer, inner)

    def added_diagonal(self, vertices: int) -> Tensor:
        """What the links add to the diagonal (B, V, 3) of J^T J."""
        own, inner, outer = self.own.general(), self.inner, self.outer
        through = matmul(outer.index_select(1, own.rows), inner.values.index_select(1, self.twins))
        grams = sum_corners(matmul(outer.mT, outer).flatten(2)[:, :, None], self.link[:, None], self.links)
        squares = inner.values * matmul(grams.unflatten(2, (3, 3)).index_select(1, inner.rows), inner.values)
        return sum_corners(
            2 * (own.values * through).sum(2, keepdim=True), own.columns[..., None], vertices
        ) + sum_corners(squares.sum(2, keepdim=True), inner.columns[..., None], vertices)


# The derivatives in one variable. Dense ones are (B, R, D, n).
Part: TypeAlias = SparseJacobian | Factored | Tensor


class Blocks(NamedTuple):
    errors: Tensor  # (B, R, D)
    derivatives: tuple[Part, ...] = ()  # for each variable; or none

    def scaled(self, factors: Tensor) -> "Blocks":
        """Errors and derivatives times `factors` (B, R, D), of which any axis may be 1."""
        return Blocks(self.errors * factors, tuple(_scaled(part, factors) for part in self.derivatives))

    def robust(self, penalty: str, scale: Tensor) -> "Blocks":
        """Rows of squared length scale^2 rho(|row|^2 / scale^2) for `scale` (B, 1), with exact
        derivatives."""
        relative = self.errors / scale[..., None]
        # Below the rounding unit rho(t) / t is one, and at zero it would be NaN.
        t = relative.square().sum(-1, keepdim=True).clamp(min=torch.finfo(relative.dtype).eps)
        factor = (PENALTIES[penalty].value(t) / t).sqrt()
        if not self.derivatives:
            return Blocks(self.errors * factor)
        # Across the row the derivative is `factor`, and along it `along`.
        along, size = PENALTIES[penalty].derivative(t) / factor, relative.shape[-1]
        if size == 1:
            return Blocks(self.errors * factor, self.scaled(along).derivatives)
        identity = torch.eye(size, dtype=t.dtype, device=t.device)
        chain = (
            factor[..., None] * identity
            + ((along - factor) * relative / t)[..., None] * relative[..., None, :]
        )
        return Blocks(self.errors * factor, tuple(_chained(part, chain) for part in self.derivatives))

    def dense(self, sizes: list[int]) -> list[Tensor]:
        """Each variable's Jacobian (B, R D, n), given their `sizes` n."""
        batch, rows, _ = self.errors.shape
        parts = (
            p if isinstance(p, Tensor) else p.dense(rows, n // 3) for p, n in zip(self.derivatives, sizes)
        )
        return [part.flatten(1, 2).expand(batch, -1, -1) for part in parts]


def added(a: Any, b: Any) -> Part:
    """The sum of two parts, each dense or `SparseJacobian`."""
    if isinstance(a, Tensor):
        return a + (b if isinstance(b, Tensor) else b.dense(a.shape[1], a.shape[-1] // 3))
    if isinstance(b, Tensor):
        return added(b, a)
    a, b = a.general(), b.general()
    return SparseJacobian(
        torch.cat([a.rows, b.rows]), joined([a.columns, b.columns]), joined([a.values, b.values])
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Along the second axis, with the first broadcast."""
    if len(parts) == 1:
        return parts[0]
    batch = max(map(len, parts))
    return torch.cat([p if len(p) == batch else p.expand(batch, *p.shape[1:]) for p in parts], 1)


def _scaled(part: Part, factors: Tensor) -> Any:
    if isinstance(part, Tensor):
        return part * factors[..., None]
    if isinstance(part, Factored):
        return part._replace(own=_scaled(part.own, factors), outer=_scaled(part.outer, factors))
    if factors.shape[1] > 1:
        factors = factors.index_select(1, part.rows)
    if factors.shape[2] > 1:
        part = part.general()
    return part._replace(values=part.values * factors[..., None])


def _chained(part: Part, chain: Tensor) -> Any:
    """Each row's derivatives, multiplied from the left by its matrix in `chain` (B, R, D, D)."""
    if isinstance(part, Tensor):
        return matmul(chain, part)
    if isinstance(part, Factored):
        return part._replace(own=_chained(part.own, chain), outer=_chained(part.outer, chain))
    chain = chain.index_select(1, part.rows)
    return part._replace(values=chain * part.values if part.isotropic else matmul(chain, part.values))
