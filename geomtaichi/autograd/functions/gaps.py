"""A face against a face: the searches, and the gap between the features that they find."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.family import Family
from geomtaichi.autograd.searches import constant, search_with
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.vectors import divide, length, unit
from geomtaichi_kernels.evaluate import gaps as kernels
from geomtaichi_kernels.geometry.features import CORNERS
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.search import gaps as searches
from geomtaichi_kernels.search.probe import Inputs
from geomtaichi_kernels.tree.layout import Kept

find_near_face = search_with("find_near_face", searches.NearFace)
find_facing_face = search_with("find_facing_face", searches.FacingFace)


def _one_pair(batch: tuple[int, ...], tensors: Sequence[Any]) -> list[Tensor]:
    like = tensors[0]
    return [empty(like, *batch, 1, 2, dtype=torch.int64), empty(like, *batch, 1, dtype=torch.bool)]


def _fill_pair(backend: Backend, batch: Any, inputs: list[Any], results: list[Tensor]) -> None:
    searches.find_closest(backend, Inputs(*inputs[:4]), Kept(*inputs[4:]) if inputs[4:] else None, *results)


def _corner_rows(batch: tuple[int, ...], tensors: Sequence[Any], ends: bool) -> list[Tensor]:
    return [empty(tensors[0], *batch, tensors[0].shape[-2], CORNERS) for _ in range(2 if ends else 1)]


_closest = constant("find_closest_pair", _one_pair, _fill_pair)
_features = constant("find_features", _corner_rows, searches.find_features)


@graph_leaf
def find_closest_pair(meshes: Sequence[Tensor], kept: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The closest faces (..., 1, 2), or MISSING or BROKEN, and whether they meet (..., 1)."""
    verts_a, faces_a, verts_b, faces_b = meshes
    return _closest((), verts_a, verts_b, faces_a, faces_b, *kept)


@graph_leaf
def find_features(pairs: Tensor, meshes: Sequence[Tensor], *, ends: bool = False) -> tuple[Tensor, ...]:
    """For pairs of faces (..., N, 2), the vertices (..., N, 5) of their nearest features, or of those at
    both `ends` of their crossing. The second mesh's are numbered after the first's, and -1 is none."""
    return _features((ends,), pairs, *meshes)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def formula(corners: Tensor) -> tuple[Tensor, ...]:
    p0, p1, p2, q0, q1 = corners.unflatten(-1, (CORNERS, 3)).unbind(-2)
    directions = p1 - p0, p2 - p0, q0 - q1
    axes: list[Tensor] = []
    for rest in directions:
        for axis in axes * 2:
            rest = rest - axis * _dot(rest, axis)
        axes.append(unit(rest))
    gap, steps = p0 - q0, []
    for direction, axis in zip(directions[::-1], axes[::-1]):
        steps.append(direction * divide(_dot(gap, axis), _dot(direction, axis)))
        gap = gap - steps[-1]
    pierces = (axes[1] != 0).any(-1, keepdim=True) & (axes[2] != 0).any(-1, keepdim=True)
    return length(gap.masked_fill(pierces, 0)), p0 - steps[1] - steps[2], q0 + steps[0]


def _outputs(inputs: list[Tensor]) -> list[tuple[int, ...]]:
    count = inputs[0].shape[-2]
    return [(count,), (count, 3), (count, 3)]


FAMILY = Family("gaps", kernels, formula, _outputs, [None])


@graph_leaf
def gap_values(corners: Tensor) -> tuple[Tensor, ...]:
    """Corners (..., N, 5, 3) give the distance (..., N), and the nearest points (..., N, 3) of the first
    three and of the last two."""
    return FAMILY((), corners.flatten(-2))


@graph_leaf
def gap_gradient(corners: Tensor, of_distance: Tensor | None, of_second: Tensor | None) -> Tensor:
    """Each row's gradient (..., N, 5, 3), for cotangents of the distance and of the second point."""
    wanted = 1
    (gradient,) = FAMILY.pull((wanted,), corners.flatten(-2), of_distance, None, of_second)
    return gradient.unflatten(-1, (CORNERS, 3))
