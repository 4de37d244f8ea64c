"""How the distances of one direction become a loss: robust penalty, trimming, weights, reduction."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from geomtaichi.checks import check_choice
from geomtaichi.losses.reductions import mean_by
from geomtaichi.robust import PENALTIES


@dataclass(unsafe_hash=True)  # Not frozen, which the compiler of torch 2.6 cannot trace.
class Penalty:
    squared: bool
    robust: str | None
    scale: float | None
    trim: float
    point_reduction: str

    def __post_init__(self) -> None:
        check_choice("robust", self.robust, None, *PENALTIES)
        check_choice("point_reduction", self.point_reduction, "mean", "sum", "max")
        if (self.robust is None) != (self.scale is None):
            raise ValueError(
                "robust and scale (the distance at which outliers begin) must be given together; "
                f"got robust={self.robust!r}, scale={self.scale}"
            )
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, got {self.scale}")
        if not 0 <= self.trim < 1:
            raise ValueError(f"trim must lie in [0, 1), got {self.trim}")

    def reduce(self, values: Tensor, real: Tensor | None, weights: Tensor | None) -> Tensor:
        """Reduce distances (..., P), squared if `self.squared`, of which only the `real` count, to (...)."""
        if values.shape[-1] == 0:
            return values.sum(-1)
        if self.trim:
            real = self._untrimmed(values.detach(), real)
        if real is not None:
            values = torch.where(real, values, 0)
            weights = real if weights is None else torch.where(real, weights, 0)
        if self.robust is not None and self.scale is not None:
            unit = self.scale**2 if self.squared else self.scale
            # An empty target stays infinitely far, even under a bounded penalty.
            values = torch.where(values.isinf(), values, unit * PENALTIES[self.robust].value(values / unit))
        if weights is None:
            if self.point_reduction == "mean":
                return values.mean(-1)
        else:
            values, weights = torch.broadcast_tensors(values * weights, weights)
            if self.point_reduction == "mean":
                return mean_by(values, weights)
        return values.sum(-1) if self.point_reduction == "sum" else values.max(-1).values

    def _untrimmed(self, values: Tensor, real: Tensor | None) -> Tensor:
        if real is None:
            real = torch.ones_like(values, dtype=torch.bool)
        count = real.sum(-1, keepdim=True)
        dropped = (count.double() * self.trim).round().minimum(count - 1)
        order = torch.where(real, values, -1).argsort(dim=-1, descending=True, stable=True)
        # A NaN is bad input and not an outlier, so it stays in the loss.
        return real & ((order.argsort(-1) >= dropped) | values.isnan())

    def combine(self, terms: list[Tensor]) -> Tensor:
        """Join the directions."""
        if len(terms) == 1:
            return terms[0]
        return torch.maximum(*terms) if self.point_reduction == "max" else terms[0] + terms[1]
