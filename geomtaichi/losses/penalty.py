"""How the distances of one direction become a loss: robust penalty, trimming, weights, reduction."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from geomtaichi.core.checks import batch_shape, check_choice
from geomtaichi.core.gathers import set_aside
from geomtaichi.core.reductions import mean_by, weigh
from geomtaichi.core.robust import PENALTIES

# s^2 rho((d / s)^2) for d far above s, without the squares of d and d / s.
_TAILS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "huber": lambda d, s: s * d * 2 - s * s,
    "cauchy": lambda d, s: (d.log() - s.log()) * 2 * s * s,
    "welsch": lambda d, s: s * s,
}
_GAUSS_NODES = 0.5 - 12**-0.5, 0.5 + 12**-0.5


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

    @property
    def plain(self) -> bool:
        """Whether the loss is just the sum or the mean of the distances."""
        return self.robust is None and self.trim == 0 and self.point_reduction != "max"

    def reduce(
        self, distance: Callable[[bool], Tensor], real: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        """Reduce `distance(squared)` (..., P), of which only the `real` count, to (...)."""
        values = plain = distance(self.squared)
        if values.shape[-1] == 0:
            return values.sum(-1)
        if self.robust is not None and self.scale is not None:
            # A penalty can be in range where the square of the distance is not.
            plain = distance(False) if self.squared else values
            values = self._damped(self.robust, self.scale, values, plain)
        if real is None and weights is None and self.trim == 0 and self.point_reduction == "mean":
            return values.mean(-1)
        real = torch.ones_like(values, dtype=torch.bool) if real is None else real
        if weights is not None:
            batch_shape(**{"the weights": weights.shape[:-1], "the geometry": values.shape[:-1]})
        if self.trim > 0:
            real = real & ~self._trimmed(plain.detach(), real if weights is None else real & (weights != 0))
        values = torch.where(real, values, 0)
        if weights is None:
            return self._total(values, real)
        weights, flaw = set_aside(torch.where(real, weights, 0), real)
        return self._total(*weigh(values, weights)) + flaw

    def _total(self, values: Tensor, counts: Tensor) -> Tensor:
        if self.point_reduction == "mean":
            return mean_by(values, counts)
        return values.sum(-1) if self.point_reduction == "sum" else values.max(-1).values

    def _damped(self, robust: str, scale: float, values: Tensor, plain: Tensor) -> Tensor:
        """s^2 rho((d / s)^2) for any d and s, where d^2 is `values`, and s^2 is `scale` in the same units."""
        rho, info = PENALTIES[robust], torch.finfo(values.dtype)
        exact = values.new_ones((), dtype=torch.float64) * scale
        unit, s = (exact.square(), exact) if self.squared else (exact, exact.sqrt())
        unit, s = unit.to(values.dtype), s.clamp(info.tiny, info.max).to(values.dtype)
        # Values far below the scale pass through, as do NaN and inf: an empty target stays infinitely far.
        finite = (plain > 0) & (plain < math.inf)
        d = plain.where(finite, 1) if self.squared else plain.where(finite, 1).sqrt()
        damped, far = finite & (d > s * info.eps**2), d * info.eps > s
        least = info.tiny**0.5 / info.eps
        if least < scale < 1 / least:
            middle = unit * rho.value(values.where(damped & ~far, 0) / unit)
        else:
            # Autograd would multiply by s^2, which is out of range. So the value is a constant, plus the
            # derivative's integral over a step of length zero. Gauss-Legendre makes four derivatives exact.
            d_middle = d.where(damped & ~far, s)
            start, step = d_middle.detach(), d_middle - d_middle.detach()
            middle = rho.value((start / s).square()) * s * s
            for node in (start + share * step for share in _GAUSS_NODES):
                middle = middle + step * (node * rho.derivative((node / s).square()))
        return torch.where(damped, torch.where(far, _TAILS[robust](d.where(far, s), s), middle), values)

    def _trimmed(self, values: Tensor, counted: Tensor) -> Tensor:
        count = counted.sum(-1, keepdim=True)
        dropped = (count.double() * self.trim).round().minimum(count - 1)
        order = torch.where(counted, values, -1).argsort(dim=-1, descending=True, stable=True)
        # A NaN is bad input and not an outlier, so it stays in the loss.
        return (order.argsort(-1) < dropped) & ~values.isnan()

    def combine(self, terms: list[Tensor]) -> Tensor:
        """Join the directions."""
        if len(terms) == 1:
            return terms[0]
        return torch.maximum(*terms) if self.point_reduction == "max" else terms[0] + terms[1]
