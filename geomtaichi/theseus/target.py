"""The index that a cost measures against."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.solve.surface import Surface

Index = MeshIndex | PointIndex


def check_index(name: str, index: Any, kind: type[Index]) -> None:
    if not isinstance(index, kind):
        raise TypeError(f"{name} must be a geomtaichi.{kind.__name__}, got {type(index).__name__}")
    if len(Surface.of(index).batch) > 1 or Surface.of(index).points.shape[-1] != 3:
        raise ValueError(f"{name} must be three-dimensional, with at most one batch axis; got {index}")


def follow(source: Index, spare: Index | None, coordinates: Tensor) -> Index:
    """An index like `source` over `coordinates`, reusing an earlier result `spare` where it can.

    Querying `source` itself in another precision would build a tree on every call.
    """
    if coordinates is Surface.of(source).points:
        return source
    if spare is None or spare is source or _layout(Surface.of(spare).points) != _layout(coordinates):
        if isinstance(source, MeshIndex):
            return MeshIndex(coordinates, source.faces.to(coordinates.device))
        lengths = None if source.lengths is None else source.lengths.to(coordinates.device)
        return PointIndex(coordinates, lengths=lengths)
    held = Surface.of(spare).points
    # Equal values are not enough when a gradient has to reach this very tensor.
    constant = not (held.requires_grad or coordinates.requires_grad)
    return (
        spare
        if held is coordinates or (constant and torch.equal(held, coordinates))
        else spare.refit(coordinates)
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_inference()
