"""An autodiff cost whose work grows with the number of parameters, and not of residuals."""

from collections.abc import Callable, Sequence
from typing import Any

import theseus as th
import torch
from torch import Tensor
from torch.func import jacfwd, jacrev, vjp

from geomtaichi.core.checks import check_shape
from geomtaichi.stored import stamped, upgraded
from geomtaichi.theseus.base import BlockCost
from geomtaichi.theseus.model import holding, users_function
from geomtaichi.theseus.variables import as_aux, as_cost_weight


class ForwardAutoDiffCost(th.AutoDiffCostFunction):
    """th.AutoDiffCostFunction with `jacfwd` for `jacrev`: for few parameters and many residuals.

    `err_fn(optim_vars, aux_vars)` returns residuals (B, dim). It is called once for each linearisation,
    on the whole batch, whose items must not depend on each other. A tensor in `aux_vars` needs its batch
    axis. `cost_weight` is a th.CostWeight or a number.
    """

    _has_forward_mode = True

    def __init__(
        self,
        optim_vars: Sequence[th.Manifold],
        err_fn: Callable[..., Tensor],
        dim: int,
        *,
        aux_vars: Sequence[th.Variable | Tensor] = (),
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        if not optim_vars or not all(isinstance(variable, th.Manifold) for variable in optim_vars):
            raise TypeError("optim_vars must be one or more theseus manifolds, such as th.SE3 or th.Vector")
        like = optim_vars[0]
        aux = [as_aux("aux_vars", value, like, *getattr(value, "shape", ())[1:]) for value in aux_vars]
        super().__init__(optim_vars, err_fn, dim, as_cost_weight(cost_weight, like), aux, name)

    __repr__ = BlockCost.__repr__

    def __getstate__(self) -> dict[str, Any]:
        return stamped({key: value for key, value in self.__dict__.items() if key != "_has_forward_mode"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(self, state))

    def error(self) -> Tensor:
        with users_function(self.optim_var_at(0).tensor):
            return super().error()

    def jacobians(self) -> tuple[list[Tensor], Tensor]:
        variables = tuple(self.optim_vars)

        # Batch items are independent, so moving them all by the same step gives each its own Jacobian.
        def error_after(*steps: Tensor) -> Tensor:
            moved = tuple(holding(v, v.tensor + step) for v, step in zip(variables, steps))
            with users_function(moved[0].tensor):
                error = self._err_fn(optim_vars=moved, aux_vars=tuple(self.aux_vars))
            check_shape("the result of err_fn", error, "B", self.dim(), batched=False)
            return error

        zeros = [v.tensor.new_zeros(v.shape[1:]) for v in variables]
        try:
            jacobians, error = (_forward_mode if self._has_forward_mode else _reverse_twice)(
                error_after, zeros
            )
        except NotImplementedError:  # theseus's own Lie group methods have no forward-mode rule.
            jacobians, error = _reverse_twice(error_after, zeros)
            self._has_forward_mode = False
        batched = (holding(v, v.tensor.double().expand(len(error), *v.shape[1:])) for v in variables)
        return [
            v.project(jacobian.double(), is_sparse=True).to(jacobian.dtype)
            for v, jacobian in zip(batched, jacobians)
        ], error

    def _copy_impl(self, new_name: str | None = None) -> "ForwardAutoDiffCost":
        return ForwardAutoDiffCost(
            [variable.copy() for variable in self.optim_vars],
            self._err_fn,
            self.dim(),
            aux_vars=[variable.copy() for variable in self.aux_vars],
            cost_weight=self.weight.copy(),
            name=new_name,
        )


def _forward_mode(function: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
    return jacfwd(lambda *x: (function(*x),) * 2, tuple(range(len(inputs))), has_aux=True)(*inputs)


def _reverse_twice(function: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
    """The same columns without forward mode: a backward pass is linear, and its Jacobian is J^T."""
    value, pull_back = vjp(function, *inputs)[:2]
    transposed = jacrev(pull_back)(torch.zeros_like(value))
    return [jacobian.movedim((-2, -1), (0, 1)) for jacobian in transposed], value
