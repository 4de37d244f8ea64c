"""The edges of a mesh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.searches import constant
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.surfaces import edges as kernels

MAX_VERTS = 2**31  # So that an edge's two ends fit in one int64 key.


def by_sorting(faces: Tensor) -> tuple[Tensor, Tensor]:
    a, b = faces.roll(-1, -1).flatten(-2), faces.roll(1, -1).flatten(-2)
    none = MAX_VERTS**2
    keys, order = torch.where(a == b, none, a.minimum(b) * MAX_VERTS + a.maximum(b)).sort()
    rank = (keys != pad(keys, (1, 0), value=-1)[..., :-1]).cumsum(-1) - 1
    face_edges = order.scatter(-1, order, torch.where(keys != none, rank, -1)).reshape(faces.shape)
    keys = torch.full_like(keys, none).scatter(-1, rank, keys)
    ends = torch.stack([keys // MAX_VERTS, keys % MAX_VERTS], -1)
    return ends.masked_fill((keys == none)[..., None], -1), face_edges


def _allocate(batch: tuple[int, ...], tensors: Sequence[Any]) -> list[Tensor]:
    faces, count = tensors[0], tensors[0].shape[-2]
    return [empty(faces, *batch, 3 * count, 2), empty(faces, *batch, count, 3)]


def _fill(backend: Backend, batch: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
    faces = inputs[0] if inputs[0].shape == results[1].shape else inputs[0].expand_as(results[1]).contiguous()
    vertices = int(faces.max()) + 1 if faces.numel() else MAX_VERTS
    if backend.variant.wide and vertices <= 4 * results[0].shape[-2]:  # Counting needs a bucket for each.
        kernels.find(backend, faces, vertices, *results)
    else:
        results[:] = by_sorting(faces)


_by_counting = constant("find_edges", _allocate, _fill)


@graph_leaf
def find_edges(faces: Tensor) -> tuple[Tensor, ...]:
    """The sorted edges (..., 3 F, 2) of checked `faces`, padded with -1, and the one opposite each corner."""
    # A GPU sorts faster than it counts.
    counting = faces.is_cpu and not torch.jit.is_tracing()
    return _by_counting((), faces) if counting else by_sorting(faces)
