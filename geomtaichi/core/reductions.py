"""From one value per element to one per batch item, and from those to one number.

Autograd multiplies the zero gradient of a term that is left out by that term's values, and 0 * NaN is NaN.
So no factor here is differentiated while the other is not finite.
"""

import torch
from torch import Tensor

from geomtaichi.core.checks import check_choice


def weigh(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`values * weights`, which is 0 at weight zero whatever the value, and the weights, broadcast."""
    finite = values.isfinite()
    weights = torch.where(finite, weights, weights.detach())
    return torch.where(finite | (weights != 0), values, 0) * weights, weights


def mean_by(values: Tensor, counts: Tensor) -> Tensor:
    """The sum of `values` over the sum of `counts`, along the last axis; 0 if there is nothing to count."""
    summed, total = values.sum(-1), counts.sum(-1)
    return summed / (torch.where(summed.isfinite(), total, total.detach()) + (total == 0))


def reduce_batch(losses: Tensor, reduction: str) -> Tensor:
    check_choice("reduction", reduction, "mean", "sum", "none")
    if reduction == "none" or losses.ndim == 0:
        return losses
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()
