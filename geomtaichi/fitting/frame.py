"""Where a shape is and how large, so that the solvers can work in a frame without units."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.rows import take_rows

_PICKS = 2048
_GOLDEN = (5**0.5 - 1) / 2


def spread_evenly(weights: Tensor, count: int) -> Tensor:
    """Indices (..., count), each as frequent as its share of `weights` (..., N). Nothing is random."""
    # In integers, because CUDA has no deterministic running sum of floats.
    running = (weights.double() / weights.amax(-1, keepdim=True) * 2**31).ceil().long().cumsum(-1)
    order = torch.arange(count, dtype=torch.float64, device=weights.device)
    # One pick in each equal share. A fixed stride could fall in step with the rows of a scanner.
    picks = (order + (0.5 + order * _GOLDEN) % 1) / count
    return torch.searchsorted(running, (picks * running[..., -1:]).long(), right=True)


def scrambled(count: int, device: torch.device) -> Tensor:
    """Numbers (count,) from 0 to 1 that look random, and are the same at every call."""
    key = torch.arange(1, count + 1, device=device) * 6364136223846793005
    return ((((key ^ (key >> 32)) * 6364136223846793005) >> 24 & 2**40 - 1) + 0.5).double() / 2**40


def quantile(values: Tensor, share: float) -> Tensor:
    """The value (...) that `share` of `values` (..., N) lie below, judged on an even sample of them."""
    if values.shape[-1] > 2 * _PICKS:
        values = values[..., spread_evenly(values.new_ones(values.shape[-1]), _PICKS)]
    # By sorting, because CUDA has no deterministic median or kthvalue.
    return values.sort(-1).values[..., int(share * (values.shape[-1] - 1))]


class Frame(NamedTuple):
    """A `center` (..., 1, 3) and the `covariance` (..., 3, 3) about it, in float64."""

    center: Tensor
    covariance: Tensor

    @property
    def radius(self) -> Tensor:
        """(..., 1, 1): the root mean square distance from the centre."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).sum(-1).sqrt()[..., None, None]

    def enter(self, points: Tensor) -> Tensor:
        return ((points.double() - self.center) / self.radius).to(points.dtype)

    def leave(self, points: Tensor) -> Tensor:
        return (points.double() * self.radius + self.center).to(points.dtype)


def frame_of(name: str, points: Tensor, weights: Tensor) -> Frame:
    """The frame of `points` (..., N, 3) with `weights` (..., N). Points far from the rest are ignored."""
    if points.shape[-2] == 0 or not (weights > 0).any(-1).all():
        raise ValueError(f"{name} is empty: there is nothing to fit")
    points = take_rows(points, spread_evenly(weights, _PICKS)).double()
    reach = (points - quantile(points.mT, 0.5)[..., None, :]).norm(dim=-1, keepdim=True)
    share = (reach <= 3 * quantile(reach.mT, 0.75)[..., None]).double()
    share /= share.sum(-2, keepdim=True)
    center = (share * points).sum(-2, keepdim=True)
    if (reach * share == 0).all(-2).any():
        raise ValueError(f"{name} has no extent: all or most of it lies at one point")
    return Frame(center, (share * (points - center)).mT @ (points - center))
