"""The mesh or cloud that a cost measures against."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.checks import batch_shape
from geomtaichi.index import MeshIndex, PointIndex

Index = MeshIndex | PointIndex


def coordinates_of(index: Index) -> Tensor:
    return index._coordinates  # The public attributes of a frozen index are copies.


def cells_of(index: Index) -> Any:
    """A mesh's faces, or a cloud's lengths if it has any."""
    return index._cells


def batch_of(index: Index) -> tuple[int, ...]:
    if isinstance(index, MeshIndex):
        return batch_shape(verts=coordinates_of(index).shape[:-2], faces=cells_of(index).shape[:-2])
    lengths = () if cells_of(index) is None else cells_of(index).shape
    return batch_shape(points=coordinates_of(index).shape[:-2], lengths=lengths)


def check_index(name: str, index: Any, kind: type[Index]) -> None:
    if not isinstance(index, kind):
        raise TypeError(f"{name} must be a geomtaichi.{kind.__name__}, got {type(index).__name__}")
    if len(batch_of(index)) > 1 or coordinates_of(index).shape[-1] != 3:
        raise ValueError(f"{name} must be three-dimensional, with at most one batch axis; got {index}")


def follow(source: Index, spare: Index | None, coordinates: Tensor) -> Index:
    """An index like `source` over `coordinates`, reusing an earlier result `spare` where it can.

    Querying `source` itself in another precision would build a tree on every call.
    """
    if coordinates is coordinates_of(source):
        return source
    if spare is None or spare is source or _layout(coordinates_of(spare)) != _layout(coordinates):
        if isinstance(source, MeshIndex):
            return MeshIndex(coordinates, source.faces.to(coordinates.device))
        lengths = None if source.lengths is None else source.lengths.to(coordinates.device)
        return PointIndex(coordinates, lengths=lengths)
    held = coordinates_of(spare)
    # Equal values are not enough when a gradient has to reach this very tensor.
    constant = not (held.requires_grad or coordinates.requires_grad)
    return (
        spare
        if held is coordinates or (constant and torch.equal(held, coordinates))
        else spare.refit(coordinates)
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_inference()
