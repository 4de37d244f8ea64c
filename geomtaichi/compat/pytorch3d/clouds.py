"""The points of a batch of clouds, whether ours or pytorch3d's."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.gathers import leading_rows


def padded_cloud(name: str, clouds: Any) -> tuple[Tensor, Tensor | None]:
    """The padded points of our `Pointclouds` or pytorch3d's, and their lengths unless all are equal."""
    if not hasattr(clouds, "points_padded"):
        raise TypeError(f"{name} must be a Pointclouds, got {type(clouds).__name__}")
    even = getattr(clouds, "equisized", False)
    return clouds.points_padded(), None if even else clouds.num_points_per_cloud()


def real_points(name: str, clouds: Any) -> tuple[Tensor, Tensor]:
    """Points (N, P, D) with zeros for padding, and which are real (N, P)."""
    points, lengths = (clouds, None) if isinstance(clouds, Tensor) else padded_cloud(name, clouds)
    check_shape(name, points, "N", "P", "D", batched=False)
    (points,) = as_floats(**{name: points})
    if lengths is None:
        return points, torch.ones(points.shape[:2], dtype=torch.bool, device=points.device)
    real = leading_rows(lengths, points.shape[1])
    return points.where(real[..., None], 0), real
