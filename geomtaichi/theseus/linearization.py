"""An objective's Jacobian as residual blocks."""

from itertools import accumulate
from typing import Any

import theseus as th
import torch
from torch import Tensor

from geomtaichi.blocks.memo import Memo
from geomtaichi.blocks.residuals import Slopes
from geomtaichi.blocks.system import System, Term
from geomtaichi.theseus.base import from_theseus

SMALL = 1000  # With no more unknowns than this, and no sparse cost, a dense matrix serves better.


class BlockLinearization(th.optimizer.Linearization):
    """The unknowns are taken in threes, as nodes. Each variable is padded to a whole number of those."""

    def __init__(self, objective: th.Objective, ordering: Any = None, **_: Any) -> None:
        super().__init__(objective, ordering)
        firsts = list(accumulate((-(-size // 3) for size in self.var_dims), initial=0))
        self.first_node = {variable.name: first for variable, first in zip(self.ordering, firsts)}
        self.nodes, self.memo = firsts[-1], Memo()
        self.system: System | None = None  # None where the problem is small and dense.

    def _linearize_jacobian_impl(self) -> None:
        self.system, self.terms = None, []
        for cost in self.objective._get_jacobians_iter():
            blocks = from_theseus(*cost.weighted_jacobians_error())
            self.terms.append(Term(blocks, [self.first_node[variable.name] for variable in cost.optim_vars]))
        sparse = any(isinstance(part, Slopes) for term in self.terms for part in term.blocks.slopes)
        if sparse or self.num_cols > SMALL:
            self.system = System(self.terms, self.nodes, self.memo)
            self.right = -self.system.gradient().expand(self.objective.batch_size, -1, -1)
        else:
            self.A, self.b = self._dense()

    def _linearize_hessian_impl(self, _detach_hessian: bool = False) -> None:
        self._linearize_jacobian_impl()
        self.constant_hessian = _detach_hessian
        if self.system is None:
            self._hessian = (self.A.mT @ self.A).detach() if _detach_hessian else self.A.mT @ self.A

    def _dense(self) -> tuple[Tensor, Tensor]:
        batch, rows = self.objective.batch_size, 0
        columns = dict(zip(self.first_node.values(), zip(self.var_start_cols, self.var_dims)))
        # Column by column in memory, as a model's columns come.
        jacobian = self.terms[0].blocks.errors.new_zeros(batch, self.num_cols, self.num_rows)
        for blocks, firsts in self.terms:
            places, count = [columns[first] for first in firsts], blocks.errors[0].numel()
            for (start, size), part in zip(places, blocks.dense([size for _, size in places])):
                jacobian[:, start : start + size, rows : rows + count] = part.mT
            rows += count
        errors = [term.blocks.errors.flatten(1).expand(batch, -1) for term in self.terms]
        return jacobian.mT, -torch.cat(errors, 1)

    def _ata_impl(self) -> Tensor:
        """The solver does not call this for a sparse problem, whose whole matrix would be vast."""
        if self.system is None:
            return self._hessian
        jacobian = self._dense()[0]
        return jacobian.mT @ jacobian

    def hessian_approx(self) -> Tensor:
        return self.AtA

    def _atb_impl(self) -> Tensor:
        if self.system is None:
            return self.A.mT @ self.b[..., None]
        return self.from_nodes(self.right)[..., None]

    def Av(self, v: Tensor) -> Tensor:
        return (self.A @ v[..., None])[..., 0] if self.system is None else self.system.times(self.to_nodes(v))

    def diagonal_scaling(self, v: Tensor) -> Tensor:
        if self.system is None:
            return v * self._hessian.diagonal(dim1=1, dim2=2)
        return v * self.from_nodes(self.system.diagonal())

    def _places(self, device: torch.device) -> Tensor:
        def places() -> Tensor:
            sizes = zip(self.first_node.values(), self.var_dims)
            return torch.cat(
                [torch.arange(3 * first, 3 * first + size, device=device) for first, size in sizes]
            )

        return self.memo.get("places", (device,), places)

    def to_nodes(self, v: Tensor, padding: float = 0) -> Tensor:
        """(B, N, 3) from theseus's (B, all unknowns)."""
        if self.num_cols < 3 * self.nodes:
            v = v.new_full((len(v), 3 * self.nodes), padding).index_copy(1, self._places(v.device), v)
        return v.unflatten(1, (-1, 3))

    def from_nodes(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return x.index_select(1, self._places(x.device)) if self.num_cols < 3 * self.nodes else x
