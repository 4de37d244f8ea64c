"""Turn a user's arguments into what the Functions take."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from geomtaichi.core.checks import as_long, batch_shape, check_shape
from geomtaichi.core.value_checks import require


def optional_long(name: str, value: Tensor | None, like: Tensor) -> Tensor | None:
    """One integer for each batch item, or None."""
    if value is None:
        return None
    check_shape(name, value)
    return as_long(name, value, like.device)


def as_limit(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """A distance as a tensor with the axes of `like`, so that a new value does not compile again."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = require(value.detach(), value >= 0, f"{name} must be at least 0").to(like)
    elif not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number or None, got {type(value).__name__}")
    elif not value >= 0:
        raise ValueError(f"{name} must be at least 0, got {value}")
    return like.new_ones((1,) * like.ndim) * (value if isinstance(value, (Tensor, float)) else float(value))


def align(**tensors: Any) -> list[Any]:
    """Check that batch axes broadcast, and give each tensor equally many. None passes through.

    `lengths` and `start` are all batch axes; any other tensor has two more.
    """
    shapes = {
        name: tensor.shape if name in ("lengths", "start") else tensor.shape[:-2]
        for name, tensor in tensors.items()
        if tensor is not None
    }
    if not any(map(len, shapes.values())):
        return list(tensors.values())
    rank = len(batch_shape(**shapes))
    return [
        None if tensor is None else _lift(tensor, rank - len(shapes[name]))
        for name, tensor in tensors.items()
    ]


def align_kept(kept: Sequence[Tensor], targets: Tensor) -> list[Tensor]:
    """An index's tree, with as many batch axes as its targets have been given."""
    return [_lift(tensor, targets.ndim - kept[0].ndim) for tensor in kept]


def _lift(tensor: Tensor, axes: int) -> Tensor:
    return tensor[(None,) * axes] if axes > 0 else tensor
