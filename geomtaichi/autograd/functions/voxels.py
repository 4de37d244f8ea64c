"""Which voxel each point is in, which has no derivative."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.batching import apply
from geomtaichi.autograd.searches import Constant, constant
from geomtaichi.core.tracing import graph_leaf, recording_graph


def _fill(backend: Any, batch: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
    (points, size), (voxel, lengths) = inputs, results
    if not voxel.numel():
        lengths.zero_()
        return
    # With the axes apart: torch is several times as fast along the last one.
    cells = points.mT.to(torch.float64, memory_format=torch.contiguous_format).div(size.double()).floor_()
    cells = cells.expand(*batch, -1, -1)
    real = (cells - cells).sum(-2, keepdim=True) == 0
    cells = cells.where(real, torch.inf)
    shifted = (cells - cells.amin(-1, keepdim=True)).where(real, 0)
    sides = shifted.amax(-1, keepdim=True) + 1
    if (sides.prod(-2) < 2**53).all():  # One integer can name a cell. The smaller it is, the sooner it sorts.
        (x, y, z), (width, depth, height) = shifted.unbind(-2), sides.unbind(-2)
        keys = [((x * depth + y) * height + z).where(real[..., 0, :], width * depth * height).long()]
    else:
        keys = list(cells.unbind(-2))
    order = keys[-1].argsort(dim=-1, stable=True)
    for key in keys[-2::-1]:
        order = order.gather(-1, key.gather(-1, order).argsort(dim=-1, stable=True))
    ranked = torch.stack([key.gather(-1, order) for key in keys])
    changes = torch.nn.functional.pad((ranked[..., 1:] != ranked[..., :-1]).any(0), (1, 0))
    voxel.scatter_(-1, order, changes.cumsum(-1)).masked_fill_(~real[..., 0, :], -1)
    lengths.copy_(voxel.amax(-1) + 1)


def _allocate(batch: tuple[int, ...], tensors: Any) -> list[Tensor]:
    points = tensors[0]
    return [points.new_empty(shape, dtype=torch.int64) for shape in ((*batch, points.shape[-2]), batch)]


_number = constant("number_voxels", _allocate, _fill)


@graph_leaf
def number_voxels(points: Tensor, size: Tensor) -> tuple[Tensor, ...]:
    """Points (..., N, 3) and a size (..., 1, 1) give each point's voxel (..., N), and their number (...)."""
    return _number((), points, size)


class _Largest(Constant):
    """The maximum over the batch, and over the axes of `vmap` too."""

    @staticmethod
    def vmap(info: Any, dims: Any, run: Any, lengths: Tensor) -> Any:  # type: ignore[override]
        return apply(_Largest, run, lengths), (None,)


def largest(values: Tensor) -> float:
    return float(apply(_Largest, lambda values: (values.amax(),), values)[0])


def rows_for(lengths: Tensor, most: int) -> int:
    """How many rows hold `lengths` (...). A recorded graph has to allow for the `most` that there can be."""
    fake = type(lengths) is not Tensor
    if torch.compiler.is_compiling() or recording_graph() or fake or not lengths.numel():
        return most
    return int(largest(lengths))
