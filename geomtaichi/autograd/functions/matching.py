"""The best one-to-one matching of two clouds, which has no derivative."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.searches import constant
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.search import auction


def _allocate(batch: tuple[int, ...], tensors: Any, squared: bool) -> list[Tensor]:
    x = tensors[0]
    return [empty(x, *batch, x.shape[-2], dtype=torch.int64), empty(x, *batch, 1)]


def _fill(backend: Any, batch: Any, inputs: list[Tensor], results: list[Tensor], squared: bool) -> None:
    (*clouds, lengths, tolerance), (index, share) = inputs, results
    share.fill_(1)
    if index.numel():
        x, y = (cloud.expand(*batch, -1, -1).reshape(-1, *cloud.shape[-2:]) for cloud in clouds)
        found = auction.search(
            backend, x, y, lengths.expand(batch).reshape(-1), bool(squared), float(tolerance.min())
        )
        index.copy_(found[0].view_as(index))
        share.copy_(found[1].view_as(share))


_match = constant("find_matching", _allocate, _fill)


@graph_leaf
def find_matching(
    x: Tensor, y: Tensor, lengths: Tensor, tolerance: Tensor, *, squared: bool
) -> tuple[Tensor, ...]:
    """Clouds (..., N, D), lengths (...) and a tolerance (..., 1, 1) give indices (..., N) in `y`, and a share
    (..., 1) of their mean cost that no matching is below."""
    return _match((squared,), x, y, lengths, tolerance)
