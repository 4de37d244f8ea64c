"""Solves with a mesh's graph Laplacian, alone or with further terms."""

from torch import Tensor

from geomtaichi.fitting.levels import Level
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Limits, Method
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.regularizers import difference_jacobian
from geomtaichi.solve.residuals import Blocks
from geomtaichi.solve.system import PlacedBlocks, System


class Smoother:
    """With coarse levels in its preconditioner if it is to be `stiff`, which means a small `mass`."""

    def __init__(self, level: Level, stiff: bool, tolerance: float) -> None:
        rest, edges = level.rest, level.rings.edges
        derivatives = difference_jacobian(edges[:, 0], edges[:, 1], rest.dtype)
        self.membrane = PlacedBlocks(Blocks(rest.new_zeros(1, len(edges), 3), (derivatives,)))
        self.patterns = Memo()
        self.system = System([self.membrane], len(rest), self.patterns)
        limits = Limits(tolerance, 500, entrywise=False)
        self.method = Method(levels_for(edges if stiff else edges[:0], len(rest), rest.dtype), limits, False)

    def differences(self, values: Tensor) -> Tensor:
        """(E, 3) along each edge, of `values` (V, 3)."""
        return self.system.times(values[None])[0].view(-1, 3)

    def divergence(self, flows: Tensor) -> Tensor:
        """The transpose of `differences`."""
        return self.system.transposed([flows.reshape(1, -1)])[0]

    def laplacian(self, values: Tensor) -> Tensor:
        """L `values` (V, 3)."""
        return self.divergence(self.differences(values))

    def solve(self, mass: Tensor, right: Tensor, *terms: Blocks) -> Tensor:
        """x (V, 3) with (L + mass + J^T J) x = right, for `mass` (V or 1, 1) and the Jacobians of `terms`."""
        system = (
            System([self.membrane, *map(PlacedBlocks, terms)], len(right), self.patterns)
            if terms
            else self.system
        )
        return system.solve(right[None], mass.expand_as(right)[None], self.method)[0]
