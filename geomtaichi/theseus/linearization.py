"""An objective's Jacobian as residual blocks."""

from itertools import accumulate
from typing import Any

import theseus as th
import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.core.vectors import cross, matmul
from geomtaichi.solve.border import Bordered
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.residuals import Blocks, joined
from geomtaichi.solve.system import PlacedBlocks, System
from geomtaichi.theseus import hooks
from geomtaichi.theseus.base import BlockCost, from_theseus

_FEW = 30  # With so few unknowns in the mean variable, an objective is a graph of poses or points.


class BlockLinearization(th.optimizer.Linearization):
    """The unknowns are taken in threes, as nodes. Each variable is padded to a whole number of those.

    Variables that have only dense Jacobians come last, if they are few enough to be a border.

    A pose turns about the origin of its frame. On map coordinates a small turn there is a huge shift, which
    damping forbids and rounding swamps. The unknowns of such a pose are a shift and a turn about its scan.
    """

    system: System | Bordered
    direct: bool  # whether the system suits a sparse factorisation

    def __init__(self, objective: th.Objective, ordering: Any = None, **_: Any) -> None:
        super().__init__(objective, ordering)
        self.memo = Memo()
        self.pivots: dict[str, Tensor] = {}

    def _linearize_jacobian_impl(self, constant: bool = False) -> None:
        self.__dict__.update(system=None, terms=None)  # So that two Jacobians are not in memory at once.
        costs = self.objective._get_jacobians_iter()
        with hooks.sparse_jacobians(self.objective):
            found = [
                (from_theseus(*cost.weighted_jacobians_error()), [v.name for v in cost.optim_vars])
                for cost in costs
            ]
        self._find_pivots()
        found = [(self._about_pivots(blocks, names), names) for blocks, names in found]
        sparse = {
            name
            for blocks, names in found
            for part, name in zip(blocks.derivatives, names)
            if not isinstance(part, Tensor)
        }
        self._arrange(sparse)
        self.terms = [
            PlacedBlocks(blocks, [self.first_node[name] for name in names]) for blocks, names in found
        ]
        if self.inner < self.nodes:
            self.system = Bordered(self.terms, self.inner, self.nodes, self.memo, constant)
        else:
            self.system = System(self.terms, self.nodes, self.memo)
        self.right = -self.system.gradient().expand(self.objective.batch_size, -1, -1)
        self.constant_hessian = constant

    def _find_pivots(self) -> None:
        costs = map(hooks.unwrapped, self.objective.cost_functions.values())
        pivots = {
            name: at for cost in costs if isinstance(cost, BlockCost) for name, at in cost._pivots().items()
        }
        if pivots and not torch.cat([*pivots.values()]).any():
            pivots = {}
        self.pivots = {name: at.to(self.objective.dtype) for name, at in pivots.items()}

    def _about_pivots(self, blocks: Blocks, names: list[str]) -> Blocks:
        parts: list[Any] = [*blocks.derivatives]
        for place, name in enumerate(names):
            if name in self.pivots:
                along, about = parts[place].split(3, -1)
                parts[place] = torch.cat(
                    torch.broadcast_tensors(along, about + cross(along, self.pivots[name][:, None, None])), -1
                )
        return blocks._replace(derivatives=tuple(parts))

    def for_variables(self, step: Tensor) -> Tensor:
        """From a step in this linearization's unknowns to one that the variables can take."""
        if not self.pivots:
            return step
        parts = [*step.split(self.var_dims, 1)]
        for place, variable in enumerate(self.ordering):
            if variable.name in self.pivots:
                shift, turn = parts[place].split(3, 1)
                parts[place] = torch.cat([shift + cross(self.pivots[variable.name], turn), turn], 1)
        return torch.cat(parts, 1)

    def _arrange(self, sparse: set[str]) -> None:
        sizes = {variable.name: size for variable, size in zip(self.ordering, self.var_dims)}
        many = sum(size for name, size in sizes.items() if name not in sparse) > hooks.SMALL
        self.direct = many and self.num_cols <= _FEW * len(sizes)
        order = list(sizes) if many else sorted(sizes, key=lambda name: name not in sparse)
        firsts = list(accumulate((-(-sizes[name] // 3) for name in order), initial=0))
        self.first_node, self.nodes = dict(zip(order, firsts)), firsts[-1]
        self.inner = self.nodes if many else firsts[len(sparse)]
        spans = [(3 * self.first_node[name], size) for name, size in sizes.items()]
        device = self.objective.device
        self._places = self.memo.get(
            "places",
            (spans, device),
            lambda: torch.cat([torch.arange(a, a + n, device=device) for a, n in spans]),
        )

    def _linearize_hessian_impl(self, _detach_hessian: bool = False) -> None:
        self._linearize_jacobian_impl(_detach_hessian)

    def _ata_impl(self) -> Tensor:
        """The solver does not call this: for a mesh the whole matrix would be vast."""
        names = (variable.name for variable in self.ordering)
        columns = dict(zip(map(self.first_node.get, names), zip(self.var_start_cols, self.var_dims)))
        rows = []
        for blocks, firsts in self.terms:
            places = [columns[first] for first in firsts]
            parts = zip(places, blocks.dense([size for _, size in places]))
            rows.append(
                sum(pad(part, (start, self.num_cols - start - size)) for (start, size), part in parts)
            )
        jacobian = joined(rows)  # type: ignore[arg-type]
        return matmul(jacobian.mT, jacobian)

    def hessian_approx(self) -> Tensor:
        return self.AtA

    def _atb_impl(self) -> Tensor:
        return self.from_nodes(self.right)[..., None]

    def Av(self, v: Tensor) -> Tensor:
        return joined(self.system.times(self.to_nodes(v))).to(v.dtype)

    def diagonal_scaling(self, v: Tensor) -> Tensor:
        return v * self.from_nodes(self.system.diagonal())

    def to_nodes(self, v: Tensor, padding: float = 0) -> Tensor:
        """(B, N, 3) from theseus's (B, all unknowns)."""
        padded = v.new_full((len(v), 3 * self.nodes), padding)
        return padded.index_copy(1, self._places, v).unflatten(1, (-1, 3))

    def from_nodes(self, x: Tensor) -> Tensor:
        return x.flatten(1).index_select(1, self._places).to(self.objective.dtype)
