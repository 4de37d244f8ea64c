"""Farthest point sampling, which has no derivative."""

import torch
from torch import Tensor

from geomtaichi.autograd.searches import constant
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.search import farthest

_choose = constant(
    "choose_farthest",
    lambda batch, tensors, k: [empty(tensors[0], *batch, k, dtype=torch.int64)],
    lambda backend, batch, inputs, results, k: farthest.search(backend, *inputs, *results),
)


@graph_leaf
def choose_farthest(points: Tensor, lengths: Tensor | None, start: Tensor | None, *, k: int) -> Tensor:
    """Points (..., N, D), lengths (...) and start (...) give indices (..., k)."""
    return _choose((k,), points, lengths, start)[0]
