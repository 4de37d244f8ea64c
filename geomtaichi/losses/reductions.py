"""From one value per element to one per batch item, and from those to one number.

Autograd multiplies the zero gradient of a term that is left out by that term's values, and 0 * NaN is NaN.
So no factor here is differentiated while the other is not finite.
"""

import torch
from torch import Tensor

from geomtaichi.checks import check_choice


def set_aside(values: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """`values` (..., N) with zeros for the `used` ones that are not finite, and a term (...) for the loss.

    The term is NaN if there were any, and so is their gradient unless that of the term is zero.
    """
    bad, big = used & ~values.isfinite(), torch.finfo(values.dtype).max
    flaw = torch.where(bad, values, 0).sum(-1, keepdim=True)
    # Backwards, these factors turn any gradient but zero into inf - inf.
    return torch.where(bad, 0, values), (flaw * big * big - flaw * big * big)[..., 0]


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
