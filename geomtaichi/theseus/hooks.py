"""All that is patched in theseus: the places that it has no setting for.

The patches keep a mesh's Jacobian sparse in an objective that has a `SparseSolver`, let costs share a
`MeshModel`'s evaluation, keep our Jacobians out of pickles, and let a far pose turn about its scan.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import theseus as th
import torch
from theseus import theseus_layer
from theseus.core.vectorizer import _CostFunctionWrapper

from geomtaichi.solve.regularizers import identity_jacobian
from geomtaichi.solve.residuals import Blocks
from geomtaichi.theseus.base import BlockCost, BlockJacobians, for_theseus, from_theseus
from geomtaichi.theseus.model import sharing_models

SMALL = 1000  # Up to so many unknowns may have dense columns.
_theseus_dlm_objective = theseus_layer._instantiate_dlm_bwd_objective
_theseus_retracted = th.NonlinearLeastSquares._compute_retracted_tensors_and_error
_theseus_update = th.Objective.update_vectorization_if_needed


def unwrapped(cost: th.CostFunction) -> th.CostFunction:
    return cost.cost_function if isinstance(cost, th.RobustCostFunction) else cost


def _update_vectorization(objective: th.Objective) -> None:
    """A vectorised objective asks for Jacobians on its own, whenever it is updated."""
    with sparse_jacobians(objective) if hasattr(objective, "_sparse_solver") else nullcontext():
        _theseus_update(objective)


def _retracted(optimizer: Any, delta: torch.Tensor, *more: Any, **options: Any) -> Any:
    if convert := getattr(optimizer.linear_solver.linearization, "for_variables", None):
        delta = convert(delta)
    return _theseus_retracted(optimizer, delta, *more, **options)


def _without_blocks(state: dict[str, Any]) -> dict[str, Any]:
    """The state of theseus's wrapper round a cost, without our Jacobians in its cache."""
    ours = isinstance(state["_cached_jacobians"], BlockJacobians)
    return state | {"_cached_jacobians": None, "_cached_error": None} if ours else state


def _dlm_objective(objective: th.Objective) -> tuple[th.Objective, Any]:
    """The "dlm" backward mode steps on a copy of the objective, and would do so with a dense solver."""
    copied, optimizer = _theseus_dlm_objective(objective)
    if not hasattr(objective, "_sparse_solver"):
        return copied, optimizer
    solver, options = objective._sparse_solver
    return copied, th.GaussNewton(copied, solver, linear_solver_kwargs=options, max_iterations=1)


@contextmanager
def sparse_jacobians(objective: th.Objective) -> Iterator[None]:
    """For this long, the objective's costs hand over blocks in place of dense Jacobians, where they can."""
    settings = [setting for cost in objective.cost_functions.values() for setting in _settings(cost)]
    for cost, name, value in settings:
        setattr(cost, name, value)
    try:
        yield
    finally:
        for cost, name, _ in settings:
            vars(cost).pop(name, None)


def _settings(cost: Any) -> Iterator[tuple[Any, str, Any]]:
    inner, method = unwrapped(cost), "weighted_jacobians_error"
    if isinstance(inner, BlockCost) and inner._stacks_with() is None:
        yield inner, "_lazy", True
        if getattr(type(cost), method) is th.RobustCostFunction.weighted_jacobians_error:
            yield cost, method, partial(_robust_weighted, cost)
    mesh = isinstance(cost, theseus_layer._DLMPerturbation) and isinstance(cost.var, th.Vector)
    if mesh and cost.var.dof() % 3 == 0 and cost.var.dof() > SMALL:
        yield cost, method, partial(_perturbation_blocks, cost)


def _robust_weighted(cost: th.RobustCostFunction) -> tuple[Any, torch.Tensor]:
    jacobians, error = cost.cost_function.weighted_jacobians_error()
    blocks = from_theseus(jacobians, error)
    squares = error.square().reshape(-1, 1) if cost.flatten_dims else error.square().sum(1, keepdim=True)
    factors = (cost._linearize(squares) + cost._EPS).sqrt()
    factors = factors.view_as(blocks.errors) if cost.flatten_dims else factors[..., None]
    return for_theseus(blocks.scaled(factors), cost.cost_function._sizes())


def _perturbation_blocks(cost: Any) -> tuple[Any, torch.Tensor]:
    errors = cost.weighted_error().unflatten(1, (-1, 3))
    derivatives = identity_jacobian(torch.arange(errors.shape[1], device=errors.device)[None], errors.dtype)
    size = math.sqrt(2) * cost.weight.weight_error(cost.epsilon.tensor)[..., None, None]
    return for_theseus(
        Blocks(errors, (derivatives._replace(values=size * derivatives.values),)), [cost.var.dof()]
    )


theseus_layer._instantiate_dlm_bwd_objective = _dlm_objective
th.Objective.update_vectorization_if_needed = sharing_models()(wraps(_theseus_update)(_update_vectorization))
th.NonlinearLeastSquares._compute_retracted_tensors_and_error = _retracted
th.Objective.error = sharing_models()(th.Objective.error)
th.optimizer.Linearization.linearize = sharing_models()(th.optimizer.Linearization.linearize)
_wrapper: Any = _CostFunctionWrapper
_wrapper.__getstate__ = lambda wrapper: _without_blocks(wrapper.__dict__)
_wrapper.__setstate__ = lambda wrapper, state: wrapper.__dict__.update(_without_blocks(state))
