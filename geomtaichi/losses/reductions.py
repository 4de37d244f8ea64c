"""From one value per element to one per batch item, and from those to one number."""

from torch import Tensor

from geomtaichi.checks import check_choice


def mean_by(values: Tensor, counts: Tensor) -> Tensor:
    """The sum of `values` over the sum of `counts`, along the last axis; 0 if there is nothing to count."""
    total = counts.sum(-1)
    return values.sum(-1) / (total + (total == 0))


def reduce_batch(losses: Tensor, reduction: str) -> Tensor:
    check_choice("reduction", reduction, "mean", "sum", "none")
    if reduction == "none" or losses.ndim == 0:
        return losses
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()
