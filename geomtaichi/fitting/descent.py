"""The Gauss-Newton steps of a non-rigid fit, from coarse to fine and from stiff to supple."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.data_term import DataTerm, Expansion, Goal
from geomtaichi.fitting.levels import Level, refine
from geomtaichi.fitting.linear import block_diagonal, conjugate_gradients
from geomtaichi.fitting.regularizers import USUAL_SIZE, Quadratic, Regularizer
from geomtaichi.fitting.surface import MeshSurface
from geomtaichi.mesh.normals import area_vectors
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import divide

AT_REST = 1e-3  # The mean move across the surface, in target radii, under which a fit has settled.


class Iterate(NamedTuple):
    level: int
    verts: Tensor  # of that level, after the step
    stiffness: float
    distance: float  # before the step
    movement: float
    done: float  # the share of the planned work


def descend(
    goal: Goal, levels: list[Level], kind: type[Regularizer], stiffness: float, steps: int
) -> Iterator[Iterate]:
    tuning, coarsest = kind.tuning, len(levels) - 1
    counts = [steps if index == coarsest else (steps + 1) // 2 for index in range(len(levels))]
    work, planned = 0, sum(count * len(level.rest) for count, level in zip(counts, levels))
    last = stiffness * (tuning.last if isinstance(goal.target, MeshSurface) else tuning.last_on_cloud)
    verts = levels[-1].rest
    for index in reversed(range(len(levels))):
        level, count = levels[index], counts[index]
        first = tuning.first * (len(level.rest) / USUAL_SIZE) ** tuning.power
        if index < coarsest:
            # Ten times as stiff as the coarser level ended, which irons out the marks of its faces.
            verts, first = refine(levels, index, verts), 10 * last * 4**tuning.power
        first = max(min(first, 4 * tuning.first), last)
        data, regularizer = DataTerm(goal, level, verts), kind(level)
        # The whole mesh gets further steps at the last stiffness, if it needs them to settle.
        for step in range(count + (count // 2 if index == 0 else 0)):
            progress = min((step + 1) / count, 1)
            weight = first * (last / first) ** progress
            face_normals = area_vectors(verts[level.faces])
            normals = sum_corners(face_normals[:, None], level.faces, len(verts))
            expansion = data.expand(verts, face_normals, normals, progress, tuning.tangential**progress)
            move = _solve(
                expansion, regularizer.expand(verts, normals, expansion.slack, weight), tuning.damping
            )
            verts = verts + move
            movement = float(divide((move * normals).sum(-1).abs().sum(), normals.norm(dim=-1).sum()))
            work = min(work + len(verts), planned)
            yield Iterate(index, verts, weight, expansion.distance, movement, work / planned)
            if progress == 1 and movement < AT_REST:
                break


def _solve(expansion: Expansion, shape: Quadratic, damping: float) -> Tensor:
    """The pairs change after every step, so a rough solution serves as well as an exact one."""
    identity = torch.eye(3, dtype=expansion.blocks.dtype, device=expansion.blocks.device)
    blocks = expansion.blocks + damping * identity
    own = block_diagonal(blocks)
    jacobi = block_diagonal(torch.linalg.inv(blocks + shape.diagonal[..., None] * identity))
    right = -(expansion.gradient + shape.gradient)
    return conjugate_gradients(
        lambda x: shape.product(x).add_(own(x)), jacobi, right, tolerance=0.03, most=80
    )
