"""A linear solver for theseus whose time and memory are linear in the size of a mesh."""

import math
from functools import cached_property
from numbers import Real
from typing import Any

import theseus as th
import torch
from torch import Tensor

from geomtaichi.core.checks import check_count
from geomtaichi.solve.border import Bordered
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Levels, Limits, Method, check
from geomtaichi.solve.system import System
from geomtaichi.stored import stamped, upgraded
from geomtaichi.theseus import hooks
from geomtaichi.theseus.base import BlockCost
from geomtaichi.theseus.element import ElementCost
from geomtaichi.theseus.linearization import BlockLinearization
from geomtaichi_kernels.sparse.state import CONVERGED, SINGULAR

_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-12}


# Levenberg-Marquardt allows adaptive and ellipsoidal damping only to subclasses of theseus's own solvers.
class SparseSolver(th.CholeskyDenseSolver):
    """Conjugate gradients with a multilevel preconditioner, for the `linear_solver_cls` of an optimiser.

    The costs of this package give it their Jacobians in sparse form, and any other cost gives its dense one.
    Variables with only dense Jacobians are eliminated first, if they have at most 1,000 unknowns. More of
    them, as in a large graph of poses, get a sparse factorisation. A solve that fails raises
    `torch.linalg.LinAlgError`, which theseus reports as it does for its own solvers.

    Its options go in the optimiser's `linear_solver_kwargs`.

    Args:
        tolerance: a solve ends when its residual has shrunk by this factor, in energy and in its largest
            entry, and its estimated error is under 100 times this share of the step. By default 1e-4 in
            float32, which is 1%, and 1e-12 in float64. The solves of the backward pass use it too.
        max_iterations: a solve that needs more has failed.
        check_singular: whether a step without damping makes a second solve, which finds out if the system is
            singular. Otherwise such a system may give one of its many solutions.

    Attributes:
        iterations: how many each solve has taken since the optimiser began its last run. A sparse
            factorisation counts as one.
    """

    def __init__(
        self,
        objective: th.Objective,
        linearization_cls: type | None = None,
        linearization_kwargs: dict[str, Any] | None = None,
        *,
        tolerance: float | None = None,
        max_iterations: int = 2000,
        check_singular: bool = True,
    ) -> None:
        if linearization_cls not in (None, BlockLinearization):
            raise ValueError(f"SparseSolver brings its own linearization, but got {linearization_cls}")
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
            raise ValueError(f"tolerance must be a number between 0 and 1, got {tolerance!r}")
        self.objective, self.ordering = objective, (linearization_kwargs or {}).get("ordering")
        self.ordering = self.linearization.ordering
        self.tolerance, self.max_iterations = tolerance, check_count("max_iterations", max_iterations, 1)
        self.check_singular = check_singular
        self.iterations: list[int] = []
        self._adopt_objective()

    def _adopt_objective(self) -> None:
        """The mark by which the hooks know it."""
        options = {name: getattr(self, name) for name in ("tolerance", "max_iterations", "check_singular")}
        self.objective._sparse_solver = type(self), options

    @cached_property
    def linearization(self) -> BlockLinearization:
        """Made at first use, since a pickle that holds a circle may open us before the objective is whole."""
        self.objective._num_updates_variables = {}  # So that it asks its costs again, now for blocks.
        return BlockLinearization(self.objective, self.ordering)

    def __getstate__(self) -> dict[str, Any]:
        return stamped({key: value for key, value in self.__dict__.items() if key != "linearization"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(self, state))
        self._adopt_objective()

    def __repr__(self) -> str:
        return f"SparseSolver(unknowns={self.linearization.num_cols}, iterations={self.iterations})"

    def reset(self, **_: Any) -> None:
        self.iterations = []

    def solve(
        self,
        damping: float | Tensor | None = None,
        ellipsoidal_damping: bool = True,
        damping_eps: float = 1e-8,
        **_: Any,
    ) -> Tensor:
        linearization, system = self.linearization, self.linearization.system
        right, dtype = linearization.right, linearization.objective.dtype
        strength = torch.as_tensor(0 if damping is None else damping, dtype=dtype, device=right.device)
        diagonal = strength.view(-1, 1).expand(-1, linearization.num_cols)
        if damping is not None and ellipsoidal_damping:
            diagonal = linearization.diagonal_scaling(diagonal) + damping_eps
        # Unknowns that only fill up a node get an equation of their own.
        diagonal = linearization.to_nodes(diagonal, padding=1)
        damped = damping is not None and bool((diagonal > 0).all())
        limits = Limits(self.tolerance or _TOLERANCES[dtype], self.max_iterations, damped)
        levels = None if linearization.direct or not linearization.inner else self._levels(right)
        method = Method(levels, limits, iterations=self.iterations)
        if self.check_singular and not damped:
            _probe(system, diagonal, method)
        step = system.solve(right, diagonal, method, constant=linearization.constant_hessian)
        return linearization.from_nodes(step)

    def _levels(self, like: Tensor) -> Levels:
        linearization = self.linearization

        def build() -> Levels:
            costs = map(hooks.unwrapped, linearization.objective.cost_functions.values())
            parts, surfaces = [like.new_empty(0, 2, dtype=torch.int64)], set()
            # A user's elements may join far parts, which coarse levels must not mix. They serve only for a
            # variable whose surface no other cost knows.
            for cost in sorted(costs, key=lambda cost: isinstance(cost, ElementCost)):
                name = cost._mesh_variable() if isinstance(cost, BlockCost) else None
                if name is None or (isinstance(cost, ElementCost) and name in surfaces):
                    continue
                if (edges := cost._edges()) is not None:
                    parts.append(edges[(edges >= 0).all(1)] + linearization.first_node[name])
                    surfaces |= set() if isinstance(cost, ElementCost) else {name}
            return levels_for(torch.cat(parts), linearization.inner, like.dtype)

        return linearization.memo.get("levels", (like.dtype, like.device), build)


@torch.no_grad()
def _probe(system: System | Bordered, diagonal: Tensor, method: Method) -> None:
    """Raise if the system is singular.

    The right side of a step lies in the matrix's range, so that conjugate gradients converge regardless. A
    random one does not: about 1 / sqrt(unknowns) of it lies along each direction of the null space. A
    factorisation finds a solution regardless, but one that the matrix takes to nothing but rounding.
    """
    scales = (system.diagonal() + diagonal).sqrt()
    generator = torch.Generator(scales.device).manual_seed(0)
    noise = torch.randn(scales.shape[1:], generator=generator, dtype=scales.dtype, device=scales.device)
    limits = method.limits._replace(tolerance=1e-3 / math.sqrt(noise.numel()))
    x = system.solve(scales * noise, diagonal, method._replace(limits=limits), constant=True)
    energy = sum((y.square().sum(1) for y in system.times(x)), (diagonal * x.square()).sum((1, 2)))
    rounding = 100 * max(torch.finfo(diagonal.dtype).eps ** 2, torch.finfo(torch.float64).eps)
    regular = energy > rounding * (scales * x).square().sum((1, 2))
    check(torch.where(regular, CONVERGED, SINGULAR).tolist(), limits)
