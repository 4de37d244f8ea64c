"""Reading and summing rows by index, with broadcast leading dimensions and -1 as padding.

Padding goes to a spare row of zeros. A padding face is thus a point with no area, and no NaN in an
unused row can leak into a value or a gradient.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.core.checks import batch_shape
from geomtaichi_kernels.evaluate.rows import LONG_SUM


def _aligned(values: Tensor, index: Tensor, spare: int) -> tuple[Tensor, Tensor]:
    batch = batch_shape(values=values.shape[:-2], index=index.shape[:-1])
    index = torch.where(index < 0, spare, index)[..., None]
    return values.expand(*batch, -1, -1), index.expand(*batch, -1, values.shape[-1])


def take_rows(values: Tensor, index: Tensor, shared: bool = False) -> Tensor:
    """Rows `index` (..., N) of `values` (..., M, C), as (..., N, C). Row -1 is zero.

    If a row may be `shared` by very many, its gradient is summed in float64.
    """
    if shared and values.dtype == torch.float32 and torch.is_grad_enabled() and index.shape[-1] > LONG_SUM:
        return take_rows(values.double(), index).float()
    values, index = _aligned(pad(values, (0, 0, 0, 1)), index, values.shape[-2])
    return values.gather(-2, index)


def take_corners(values: Tensor, cells: Tensor, shared: bool = False) -> Tensor:
    """The rows of `values` (..., M, C) at each corner of `cells` (..., N, K), as (..., N, K, C)."""
    return take_rows(values, cells.flatten(-2), shared).unflatten(-2, cells.shape[-2:])


def sum_corners(values: Tensor, cells: Tensor, size: int) -> Tensor:
    """The transpose of `take_corners`: add `values` (..., N, K or 1, C) into (..., size, C)."""
    values = values.expand(*values.shape[:-2], cells.shape[-1], -1).flatten(-3, -2)
    values, index = _aligned(values, cells.flatten(-2), size)
    sums = values.new_zeros(*values.shape[:-2], size + 1, values.shape[-1])
    return sums.scatter_add(-2, index, values)[..., :size, :]


def leading_rows(lengths: Tensor, size: int) -> Tensor:
    """A mask (..., size) of the first `lengths` (...) rows."""
    return torch.arange(size, device=lengths.device) < lengths[..., None]


def set_aside(values: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """`values` (..., N) with zeros for the `used` ones that are not finite, and a term (...) for the loss.

    The term is NaN if there were any, and so is their gradient unless that of the term is zero.
    """
    bad, big = used & ~values.isfinite(), torch.finfo(values.dtype).max
    flaw = torch.where(bad, values, 0).sum(-1, keepdim=True)
    # Backwards, these factors turn any gradient but zero into inf - inf.
    return torch.where(bad, 0, values), (flaw * big * big - flaw * big * big)[..., 0]


def spans(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Ranges of `sizes` numbers from `starts`, laid end to end: each number's range, and the number."""
    owner = torch.repeat_interleave(sizes)
    return owner, torch.arange(len(owner), device=owner.device) + (starts + sizes - sizes.cumsum(0))[owner]
