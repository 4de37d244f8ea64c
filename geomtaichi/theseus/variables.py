"""Turn a user's arguments into theseus variables, which have one batch axis and one common dtype."""

import math
from numbers import Real
from typing import TypeAlias

import theseus as th
import torch
from torch import Tensor

from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.theseus.model import MeshModel

Aux: TypeAlias = th.Variable | Tensor
Verts: TypeAlias = th.Vector | MeshModel


def _batched(name: str, value: Tensor, *axes: int | str) -> Tensor:
    check_shape(name, value, *axes)
    value = value[None] if value.ndim == len(axes) else value
    check_shape(name, value, "B", *axes, batched=False)
    return value


def as_pose(pose: th.SE3 | Tensor) -> th.SE3:
    if isinstance(pose, th.SE3):
        return pose
    if not isinstance(pose, Tensor):
        raise TypeError(f"pose must be a th.SE3 or a torch.Tensor, got {type(pose).__name__}")
    matrix = _batched("pose", pose, 4 if pose.shape[-2:-1] == (4,) else 3, 4)
    return th.SE3(tensor=as_floats(pose=matrix)[0][:, :3])


def as_verts(name: str, points: Verts | Tensor) -> Verts:
    if isinstance(points, MeshModel):
        return points
    if isinstance(points, Tensor):
        return th.Vector(tensor=as_floats(**{name: _batched(name, points, "P", 3)})[0].flatten(1))
    if not isinstance(points, th.Vector):
        raise TypeError(
            f"{name} must be a th.Point3, th.Vector, torch.Tensor or MeshModel, got {type(points).__name__}"
        )
    if points.dof() % 3:
        raise ValueError(f"{name} must hold x, y and z for each point, got {points.dof()} numbers")
    return points


def count_of(verts: Verts, batch: int = 1) -> int:
    return verts._count(batch) if isinstance(verts, MeshModel) else verts.dof() // 3


def first_of(optimized: th.Variable | MeshModel) -> th.Variable:
    """The variable whose dtype and device the others must have."""
    return optimized._optimized()[0] if isinstance(optimized, MeshModel) else optimized


def as_cells(name: str, cells: Tensor, size: int | str, count: int) -> Tensor:
    """An int64 copy of `cells` (N, size), which name some of `count` vertices. Rows of -1 are padding."""
    check_shape(name, cells, "N", size, batched=False)
    return checked_cells(name, cells, cells.shape[1], cells.new_empty(count, 0))


def tensor_of(variable: th.Variable | None) -> Tensor | None:
    return None if variable is None else variable.tensor


def as_aux(name: str, value: Aux, like: th.Variable | MeshModel, *axes: int | str) -> th.Variable:
    """A variable (B, *axes) in the dtype and on the device of `like`. A tensor may lack the batch axis."""
    like = first_of(like)
    if isinstance(value, th.Variable):
        check_shape(name, value.tensor, "B", *axes, batched=False)
    else:
        check_shape(name, value, *axes)
        # A converted copy of a parameter would silently miss every step of its optimiser.
        if not (value.is_leaf and value.requires_grad):
            value = value.to(like.tensor)
        value = th.Variable(_batched(name, value, *axes))
    if (value.dtype, value.device) != (like.dtype, like.device):
        raise ValueError(
            f"{name} is {value.dtype} on {value.device}, expected {like.dtype} on {like.device} as for the "
            "optimisation variable; a th.Variable or a learnable tensor is not converted"
        )
    return value


def as_scale(scale: th.Variable | Tensor | float, like: th.Variable) -> th.Variable:
    if isinstance(scale, Real):
        scale = torch.tensor(scale, dtype=like.dtype)
    if isinstance(scale, Tensor) and scale.ndim < 2:
        scale = as_aux("scale", scale, like).tensor[:, None]
    variable = as_aux("scale", scale, like, 1)
    if not ((variable.tensor > 0) & (variable.tensor < math.inf)).all():
        raise ValueError(f"scale must be positive and finite, got {variable.tensor.flatten().tolist()}")
    return variable


def as_cost_weight(weight: th.CostWeight | float | None, like: th.Variable) -> th.CostWeight:
    """Unlike theseus's own default, which is float32, a number follows `like`."""
    if isinstance(weight, th.CostWeight):
        return weight
    if weight is not None and not isinstance(weight, Real):
        raise TypeError(f"cost_weight must be a th.CostWeight or a number, got {type(weight).__name__}")
    return th.ScaleCostWeight(like.tensor.new_full((1, 1), 1 if weight is None else weight))
