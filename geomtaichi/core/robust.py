"""The robust penalties, for the losses, the solvers and the theseus costs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Robust(NamedTuple):
    """Functions of t = (distance / scale)^2. The value starts as t, and grows more slowly past t = 1."""

    value: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]


PENALTIES = {
    "huber": Robust(
        lambda t: torch.where(t <= 1, t, 2 * t.clamp(min=1).sqrt() - 1), lambda t: t.clamp(min=1).rsqrt()
    ),
    "cauchy": Robust(torch.log1p, lambda t: 1 / (1 + t)),
    "welsch": Robust(lambda t: -torch.expm1(-t), lambda t: torch.exp(-t)),
}


def robust_weight(name: str, ratio: Tensor) -> Tensor:
    """The least-squares weight of a distance that is `ratio` times the scale."""
    return PENALTIES[name].derivative(ratio.square())
