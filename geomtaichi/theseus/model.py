"""A function of theseus variables, and its derivative along each of their degrees of freedom."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import theseus as th
import torch
from theseus.geometry.lie_group_check import no_lie_group_check
from torch import Tensor
from torch.func import jvp, vjp, vmap


def holding(variable: th.Variable, tensor: Tensor) -> th.Variable:
    """A variable of the same kind, without theseus's checks."""
    other = copy.copy(variable)
    other.tensor = tensor
    return other


def tangent_basis(variable: th.Manifold) -> Tensor:
    """(dof, B, ...): how the variable's tensor changes with each number of a step."""
    tensor = variable.tensor
    group: Any = type(variable)
    if group in (th.SO3, th.SE3):  # theseus's own way is many times slower.
        return tensor[..., :3] @ _generators(group, tensor.dtype, tensor.device)
    return _projected(variable)


def _projected(variable: th.Manifold) -> Tensor:
    batch, *shape = variable.shape
    identity = torch.eye(math.prod(shape), dtype=variable.dtype, device=variable.device).view(-1, *shape)
    basis = variable.project(identity.expand(batch, *identity.shape), is_sparse=True)
    return basis.permute(2, 0, 1).unflatten(2, shape)


@cache
def _generators(group: type, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _projected(group(dtype=dtype)).to(device).contiguous()


class Model:
    """`function(*tensors)`, whose batch items do not depend on each other."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self._forward_mode = function, True

    def _call(self, tensors: Iterable[Tensor], batch: int) -> Tensor:
        with no_lie_group_check(silent=True):
            return self.function(*(t if len(t) == batch else t.expand(batch, *t.shape[1:]) for t in tensors))

    def value(self, variables: Sequence[th.Variable], batch: int) -> Tensor:
        return self._call((variable.tensor for variable in variables), batch)

    def columns(self, variables: Sequence[th.Variable], batch: int) -> tuple[Tensor, Tensor]:
        """The value (B, ...), and its derivatives (n, B, ...) along the manifolds' n degrees of freedom."""
        moving = {place: v for place, v in enumerate(variables) if isinstance(v, th.Manifold)}
        tangents, first, total = [], 0, sum(variable.dof() for variable in moving.values())
        for basis in map(tangent_basis, moving.values()):
            before, first = first, first + len(basis)
            tangents.append(
                torch.nn.functional.pad(basis, (0, 0) * (basis.ndim - 1) + (before, total - first))
            )

        def of_moving(*tensors: Tensor) -> Tensor:
            moved = dict(zip(moving, tensors))
            return self._call((moved.get(place, v.tensor) for place, v in enumerate(variables)), batch)

        primals = tuple(variable.tensor.contiguous() for variable in moving.values())
        if self._forward_mode:
            try:
                values, columns = vmap(lambda *t: jvp(of_moving, primals, t))(*tangents)[:2]
                return values[0], columns
            except NotImplementedError:  # theseus's own Lie group methods have no forward-mode rule.
                self._forward_mode = False
        # A backward pass is linear, and the backward pass of that is a forward one.
        value, pull_back = vjp(of_moving, *primals)[:2]
        push_forward = vjp(pull_back, torch.zeros_like(value))[1]
        return value, vmap(push_forward)(tuple(tangents))[0]
