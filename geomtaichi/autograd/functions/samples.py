"""From uniform random numbers to places on a mesh. They have no derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.terms import in_plain_torch
from geomtaichi.autograd.searches import constant
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.surfaces import samples as kernels


def running_odds(odds: Tensor) -> Tensor:
    """The running sum of `odds` (..., F), in integers: CUDA's deterministic mode refuses one in floats."""
    return (odds * (2.0**62 / odds.sum(-1, keepdim=True))).nan_to_num(0).long().cumsum(-1)


def pick_faces(running: Tensor, uniform: Tensor) -> Tensor:
    """Map `uniform` (..., S) in [0, 1) to faces by their `running_odds`; -1 if there are none."""
    total = running[..., -1:]
    face = torch.searchsorted(running, (uniform * total).long().minimum(total - 1), right=True)
    return torch.where(total > 0, face, -1)


def pick_places(faces: Tensor, face: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The corners of each `face`, and uniform weights on them from `u` and `v` (..., S) in [0, 1)."""
    root = u.sqrt().where(face >= 0, torch.nan)
    return take_rows(faces + 1, face) - 1, torch.stack([1 - root, root * (1 - v), root * v], -1)


def _allocate(batch: tuple[int, ...], tensors: Sequence[Any], double: bool) -> list[Tensor]:
    faces, rows = tensors[0], (*batch, tensors[2].shape[-1])
    real = torch.float64 if double else torch.float32
    return [empty(faces, *rows), empty(faces, *rows, 3), empty(faces, *rows, 3, dtype=real)]


_draw = constant("draw_samples", _allocate, kernels.draw)


@graph_leaf
def draw(
    faces: Tensor, running: Tensor, pick: Tensor, u: Tensor, v: Tensor, double: bool
) -> tuple[Tensor, ...]:
    """`pick_faces` and `pick_places` in one launch."""
    if in_plain_torch(faces):
        face = pick_faces(running, pick)
        corners, weights = pick_places(faces, face, u, v)
        return face, corners, weights if double else weights.float()
    lifted = faces if faces.ndim > running.ndim else faces[(None,) * (running.ndim + 1 - faces.ndim)]
    return _draw((double,), lifted, running, pick, u, v)
