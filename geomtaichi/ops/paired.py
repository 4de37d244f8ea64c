"""Distances between paired points."""

from torch import Tensor

from geomtaichi.autograd.functions.paired import paired_distance
from geomtaichi.core.checks import as_floats, batch_shape, check_shape


def point_distance(x: Tensor, y: Tensor, *, squared: bool = False) -> Tensor:
    """The Euclidean distance between each point of `x` (..., D) and its partner in `y` (..., D).

    All axes but the last broadcast, and give the result's shape. The gradient at distance zero is zero.
    """
    check_shape("x", x, "D")
    check_shape("y", y, x.shape[-1])
    x, y = as_floats(x=x, y=y)
    shape = batch_shape(x=x.shape[:-1], y=y.shape[:-1])
    rank, rows = max(len(shape), 1) + 1, shape[-1] if shape else 1
    x, y = (points[(None,) * (rank - points.ndim)] for points in (x, y))
    x, y = (points.expand(*points.shape[:-2], rows, -1) for points in (x, y))
    distance = paired_distance(x, y, squared=bool(squared))
    return distance if shape else distance[0]
