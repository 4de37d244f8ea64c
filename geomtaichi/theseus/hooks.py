"""Two places where theseus would make a mesh's Jacobian dense whatever the solver is, and has no setting.

Both change only objectives that have a `SparseSolver`, and neither changes a result.
"""

import math
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import theseus as th
import torch
from theseus import theseus_layer

from geomtaichi.blocks.regularizers import own_slopes
from geomtaichi.blocks.residuals import Blocks
from geomtaichi.theseus.base import BlockCost, for_theseus, from_theseus
from geomtaichi.theseus.linearization import SMALL

_solvers: WeakKeyDictionary[th.Objective, tuple[type, dict[str, Any]]] = WeakKeyDictionary()
_theseus_dlm_objective = theseus_layer._instantiate_dlm_bwd_objective


def unwrapped(cost: th.CostFunction) -> th.CostFunction:
    return cost.cost_function if isinstance(cost, th.RobustCostFunction) else cost


def keep_sparse(objective: th.Objective) -> None:
    """Have our costs hand over their blocks. th.RobustCostFunction scales the Jacobians of the cost inside
    it; have it scale the blocks instead."""
    for cost in objective.cost_functions.values():
        inner = unwrapped(cost)
        if isinstance(inner, BlockCost) and inner._stacks_with() is None:
            inner._lazy = True
            if type(cost).weighted_jacobians_error is th.RobustCostFunction.weighted_jacobians_error:
                cost.weighted_jacobians_error = partial(_robust_blocks, cost)


def _robust_blocks(cost: th.RobustCostFunction) -> tuple[Any, torch.Tensor]:
    jacobians, error = cost.cost_function.weighted_jacobians_error()
    blocks = from_theseus(jacobians, error)
    squares = error.square().reshape(-1, 1) if cost.flatten_dims else error.square().sum(1, keepdim=True)
    factors = (cost._linearize(squares) + cost._EPS).sqrt()
    factors = factors.view_as(blocks.errors) if cost.flatten_dims else factors[..., None]
    return for_theseus(blocks.scaled(factors), cost.cost_function._sizes())


def solve_dlm_with(objective: th.Objective, solver: type, **options: Any) -> None:
    """The "dlm" backward mode takes a step on a copy of the objective, always with the dense solver, and adds
    a cost whose Jacobian is a dense identity. Have it use `solver`, and blocks."""
    _solvers[objective] = solver, options
    theseus_layer._instantiate_dlm_bwd_objective = _dlm_objective


def _dlm_objective(objective: th.Objective) -> tuple[th.Objective, Any]:
    copied, optimizer = _theseus_dlm_objective(objective)
    if objective not in _solvers:
        return copied, optimizer
    for cost in copied.cost_functions.values():
        variable = cost.var if isinstance(cost, theseus_layer._DLMPerturbation) else None
        if isinstance(variable, th.Vector) and variable.dof() % 3 == 0 and variable.dof() > SMALL:
            cost.weighted_jacobians_error = partial(_perturbation_blocks, cost)
    solver, options = _solvers[objective]
    return copied, th.GaussNewton(copied, solver, linear_solver_kwargs=options, max_iterations=1)


def _perturbation_blocks(cost: Any) -> tuple[Any, torch.Tensor]:
    errors = cost.weighted_error().unflatten(1, (-1, 3))
    slopes = own_slopes(torch.arange(errors.shape[1], device=errors.device)[None], errors.dtype)
    size = math.sqrt(2) * cost.weight.weight_error(cost.epsilon.tensor)[..., None, None]
    return for_theseus(Blocks(errors, (slopes._replace(values=size * slopes.values),)), [cost.var.dof()])
