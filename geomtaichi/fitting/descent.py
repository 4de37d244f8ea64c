"""The Gauss-Newton steps of a non-rigid fit, from coarse to fine and with a falling stiffness."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.blocks.hierarchy import levels_for
from geomtaichi.blocks.memo import Memo
from geomtaichi.blocks.residuals import Blocks
from geomtaichi.blocks.solve import Limits, Method
from geomtaichi.blocks.system import System, Term
from geomtaichi.fitting.data_term import DataTerm, Expansion, Goal
from geomtaichi.fitting.levels import Level, refine
from geomtaichi.fitting.regularizers import USUAL_SIZE, Regularizer
from geomtaichi.fitting.surface import MeshSurface
from geomtaichi.mesh.normals import area_vectors
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import divide

AT_REST = 1e-3  # The mean move across the surface, in target radii, under which a fit has settled.
# The pairs change after every step, so a rough solution serves as well as an exact one.
_LIMITS = Limits(tolerance=0.03, iterations=80, look_every=40)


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
            # Ten times as stiff as the coarser level ended, which smooths away its facets.
            verts, first = refine(levels, index, verts), 10 * last * 4**tuning.power
        first = max(min(first, 4 * tuning.first), last)
        data, regularizer = DataTerm(goal, level, verts), kind(level)
        patterns = Memo()
        # The fit's own levels make the large moves, so the preconditioner needs no coarse ones.
        method = Method(levels_for(level.rings.edges[:0], len(verts), verts.dtype), _LIMITS, checked=False)
        # The whole mesh gets further steps at the last stiffness, if it needs them to settle.
        for step in range(count + (count // 2 if index == 0 else 0)):
            progress = min((step + 1) / count, 1)
            weight = first * (last / first) ** progress
            face_normals = area_vectors(verts.index_select(0, level.faces.flatten()).view(-1, 3, 3))
            normals = sum_corners(face_normals[:, None], level.faces, len(verts))
            expansion = data.expand(verts, face_normals, normals, progress, tuning.tangential**progress)
            shape = regularizer.blocks(verts, normals, expansion.outlying, weight)
            move = _solve(expansion, shape, tuning.damping, patterns, method)
            verts = verts + move
            moved = divide((move * normals).sum(-1).abs().sum(), normals.norm(dim=-1).sum())
            distance, movement = torch.stack([expansion.distance, moved]).tolist()  # One wait for a GPU.
            work = min(work + len(verts), planned)
            yield Iterate(index, verts, weight, distance, movement, work / planned)
            if progress == 1 and movement < AT_REST:
                break


def _solve(data: Expansion, shape: list[Blocks], damping: float, patterns: Memo, method: Method) -> Tensor:
    system = System([Term(blocks) for blocks in shape], len(data.gradient), patterns)
    diagonal = data.hessian[None].clone()
    diagonal[..., :3] += damping
    return system.solve(-(system.gradient() + data.gradient), diagonal, method)[0]
