"""The weights that turn a robust penalty into least squares."""

from collections.abc import Callable

import torch
from torch import Tensor

# The slopes of the penalties that the losses have under the same names.
WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "huber": lambda t: t.clamp(min=1).rsqrt(),
    "cauchy": lambda t: 1 / (1 + t),
    "welsch": lambda t: torch.exp(-t),
}


def robust_weight(name: str, ratio: Tensor) -> Tensor:
    """The weight of a distance that is `ratio` times the scale."""
    return WEIGHTS[name](ratio.square())
