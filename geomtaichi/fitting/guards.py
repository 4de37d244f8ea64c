"""Checks that the solvers share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from geomtaichi.internals import transforms_active


@contextmanager
def solving(name: str, device: torch.device) -> Iterator[None]:
    """Run without a graph and in full precision."""
    if transforms_active():  # They would take the missing graph for a zero.
        raise RuntimeError(
            f"{name} cannot run under a torch.func transform; "
            "to differentiate through a solver, use the costs in geomtaichi.theseus"
        )
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def finite_rows(name: str, points: Tensor, used: Tensor) -> Tensor:
    """`points` (..., N, 3) with zeros in the rows not `used` (..., N), if all others are finite."""
    points = torch.where(used[..., None], points.detach(), 0)
    if not points.isfinite().all():
        where = tuple((~points.isfinite()).nonzero()[0].tolist())
        raise ValueError(f"{name} must be finite, got {float(points[where])} at {where}")
    return points


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")
