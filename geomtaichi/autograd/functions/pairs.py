"""The pairs of faces that meet. They have no derivative, and their number depends on the data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.searches import constant, open_ended
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.search.pairs import Crossings, SelfCrossings, list_pairs
from geomtaichi_kernels.search.probe import Inputs
from geomtaichi_kernels.tree.layout import Kept


def _allocate(batch: tuple[int, ...], tensors: Sequence[Any], most: int) -> list[Tensor]:
    return [open_ended(tensors[0], batch, 2, torch.int64, most)]


def _lister(name: str, probe: type[Crossings]) -> Callable[..., Tensor]:
    def fill(backend: Backend, batch: Any, inputs: list[Any], results: list[Tensor], most: int) -> None:
        kept = Kept(*inputs[4:]) if inputs[4:] else None
        results[0] = list_pairs(probe, backend, batch, Inputs(*inputs[:4]), kept, most)

    run = constant(name, _allocate, fill)

    @graph_leaf
    def find(
        verts_a: Tensor, faces_a: Tensor, verts_b: Tensor, faces_b: Tensor, kept: Sequence[Tensor], most: int
    ) -> Tensor:
        """Pairs (..., N, 2). `kept` is a tree over the second mesh, or empty."""
        return run((most,), verts_a, verts_b, faces_a, faces_b, *kept)[0]

    return find


find_crossings = _lister("find_crossings", Crossings)
find_self_crossings = _lister("find_self_crossings", SelfCrossings)
