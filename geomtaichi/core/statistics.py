"""Even picks and quantiles that are repeatable on any device."""

import torch
from torch import Tensor

PICKS = 2048  # Enough to judge a distribution by.
_GOLDEN = (5**0.5 - 1) / 2


def spread_evenly(weights: Tensor, count: int) -> Tensor:
    """Indices (count,), each as frequent as its share of `weights` (N,). Nothing is random."""
    # In integers, because CUDA has no deterministic running sum of floats.
    running = (weights.double() / weights.max() * 2**31).ceil().long().cumsum(0)
    order = torch.arange(count, dtype=torch.float64, device=weights.device)
    # One pick in each equal share. A fixed stride could fall in step with the rows of a scanner.
    picks = (order + (0.5 + order * _GOLDEN) % 1) / count
    return torch.searchsorted(running, (picks * running[-1]).long(), right=True)


def quantile(values: Tensor, share: float) -> Tensor:
    """The value (...) that `share` of `values` (..., N) lie below, judged on an even sample of them."""
    if values.shape[-1] > 2 * PICKS:
        values = values[..., spread_evenly(values.new_ones(values.shape[-1]), PICKS)]
    # Not by median or kthvalue, which have no deterministic form on CUDA.
    return values.topk(int(share * (values.shape[-1] - 1)) + 1, largest=False, sorted=False).values.amax(-1)
