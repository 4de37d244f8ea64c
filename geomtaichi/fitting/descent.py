"""The Gauss-Newton steps of a non-rigid fit, from coarse to fine and with a falling stiffness."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.blocks.hierarchy import levels_for
from geomtaichi.blocks.memo import Memo
from geomtaichi.blocks.residuals import Blocks
from geomtaichi.blocks.solve import Limits, Method
from geomtaichi.blocks.system import System, Term
from geomtaichi.fitting.barrier import Barrier
from geomtaichi.fitting.data_term import DataTerm, Expansion, Goal
from geomtaichi.fitting.levels import Level, finest, refine
from geomtaichi.fitting.regularizers import USUAL_SIZE, Regularizer, Rigid, Smooth, Stage
from geomtaichi.fitting.surface import CloudSurface
from geomtaichi.mesh.normals import area_vectors
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import divide

AT_REST = 1e-3  # The mean move across the surface, in target radii, under which a fit has settled.
# The pairs change after every step, so a rough solution serves as well as an exact one.
_LIMITS = Limits(tolerance=0.03, iterations=80, look_every=40)
# The stiffness falls half as fast while a template moves by more than the first of these in a step, and
# eight times as fast once it moves by less than the second.
_MOVING, _STILL = 0.01, 1e-6
_DRAG = 0.5  # The damping of a vertex that has just been held.
_PATIENCE = 4  # The most steps between two looks for crossings.


class Iterate(NamedTuple):
    level: int
    verts: Tensor  # of that level, after the step
    stiffness: float
    distance: float  # before the step
    movement: float
    done: float  # the share of the planned work
    clear: bool  # whether the barrier has passed it


class _Guard:
    """Looks for crossings after a step, less often while it finds none."""

    def __init__(self, barrier: Barrier, clear: Tensor) -> None:
        self.barrier, self.clear, self.waited, self.patience = barrier, clear, 0, 1
        self.drag = torch.zeros_like(clear)  # Held vertices are damped, so that the others allow for them.

    def check(self, verts: Tensor, move: Tensor, now: bool) -> tuple[Tensor, Tensor]:
        self.waited += 1
        if self.waited < self.patience and not now:
            return verts, move
        self.clear, held = self.barrier.advance(self.clear, verts)
        self.patience = min(self.patience + 1, _PATIENCE) if self.clear is verts else 1
        self.drag, self.waited = self.drag / 2 + _DRAG * held, 0
        return self.clear, move * (1 - held)


def _plan(levels: list[Level], kind: type[Regularizer], rough: bool) -> list[tuple[int, Stage]]:
    first, later = kind.tuning.rough, kind.tuning.fine
    if not rough:
        return [(0, later)]
    if len(levels) == 1:  # Both stages then run on the whole mesh, where steps cost more.
        first, later = first._replace(steps=0.8 * first.steps), later._replace(steps=0.75 * later.steps)
    return [(len(levels) - 1, first), *((index, later) for index in reversed(range(max(len(levels) - 1, 1))))]


def descend(
    goal: Goal,
    levels: list[Level],
    kind: type[Regularizer],
    stiffness: float,
    steps: int,
    barrier: Barrier | None,
    rough: bool,
    again: bool = False,
) -> Iterator[Iterate]:
    """Without `rough` there are no large moves to make.

    The `barrier` guards the last stage, and a plain shape's rough one, where the two sides of a web would
    pass through each other. If a rough stage leaves a tangle, the fit runs `again`, guarded throughout.
    """
    tuning, plan = kind.tuning, _plan(levels, kind, rough)
    counts = [math.ceil(stage.steps * steps) for _, stage in plan]
    work = [count * len(levels[index].rest) for count, (index, _) in zip(counts, plan)]
    cloud = isinstance(goal.target, CloudSurface)
    final = stiffness * (tuning.last_on_cloud if cloud else tuning.last)
    verts = levels[plan[0][0]].rest
    path: list[Tensor] = []  # The rough stage's meshes, which are the smoother the earlier they are.
    for place, ((index, stage), count) in enumerate(zip(plan, counts)):
        level, finishing, guard = levels[index], place == len(plan) - 1, None
        first = stage.first * final or tuning.first * (len(level.rest) / USUAL_SIZE) ** tuning.power
        last = final if stage.last == 1 else max(final, stage.last * tuning.last)
        first = max(min(first, 4 * tuning.first), last)
        if len(verts) < len(level.rest):
            verts = refine(levels, index, verts)
        if barrier and finishing:
            verts = barrier.untangle(verts, (finest(levels, plan[0][0], old) for old in path[-6::-10]))
            if rough and verts is level.rest and not again:
                yield from descend(goal, levels[:1], kind, stiffness, steps, barrier, rough, again=True)
                return
            guard = _Guard(barrier, verts)
        elif barrier and place == 0 and (again or kind is Smooth):
            guard = _Guard(barrier.on(level), verts)
        data, regularizer = DataTerm(goal, level, verts, tuning.samples), kind(level, finishing, cloud)
        method, patterns, move, clock, pace = _method(level, kind), Memo(), torch.zeros_like(verts), 0.0, 1.0
        # The last stage gets further steps at the last stiffness, if it needs them to settle.
        while clock < count + finishing * (count // 2):
            clock = min(clock + pace, count) if clock < count else clock + 1
            progress = min(clock / count, 1)
            weight, friction = _between(first, last, progress), _between(*stage.friction, progress)
            # Nesterov's (1983) momentum, which fades towards the end. Sliding is slow without it.
            before, verts = verts, verts + stage.momentum * min(5 * (1 - progress), 1) * move
            face_normals = area_vectors(verts.index_select(0, level.faces.flatten()).view(-1, 3, 3))
            normals = sum_corners(face_normals[:, None], level.faces, len(verts))
            expansion = data.expand(verts, face_normals, normals, progress, friction)
            shape = regularizer.blocks(verts, normals, expansion.outlying, weight)
            damping = stage.damping + (guard.drag if guard else 0)
            verts = verts + _solve(expansion, shape, damping, patterns, method)
            move = verts - before
            if guard:
                verts, move = guard.check(verts, move, progress == 1)
            if place == 0 and not finishing:
                path.append(verts)
            moved = divide((move * normals).sum(-1).abs().sum(), normals.norm(dim=-1).sum())
            distance, movement = torch.stack([expansion.distance, moved]).tolist()  # One wait for a GPU.
            done = (sum(work[:place]) + progress * work[place]) / sum(work)
            yield Iterate(
                index,
                verts,
                weight,
                distance,
                movement,
                done,
                bool(guard and index == 0 and not guard.waited),
            )
            if progress == 1 and movement < AT_REST:
                break
            if kind is Rigid:
                pace = 0.5 if movement > _MOVING else 8 if movement < _STILL else 1


def _method(level: Level, kind: type[Regularizer]) -> Method:
    """Only a template, which must slide as a whole, gains from coarse levels in the preconditioner."""
    edges, limits = level.rings.edges[:0], _LIMITS
    if kind is Rigid:
        edges, limits = level.rings.edges, _LIMITS._replace(iterations=30)
    return Method(levels_for(edges, len(level.rest), level.rest.dtype), limits, checked=False)


def _between(first: float, last: float, progress: float) -> float:
    return first * (last / first) ** progress


def _solve(
    data: Expansion, shape: list[Blocks], damping: Tensor | float, patterns: Memo, method: Method
) -> Tensor:
    system = System([Term(blocks) for blocks in shape], len(data.gradient), patterns)
    diagonal = data.hessian[None].clone()
    diagonal[..., :3] += damping
    return system.solve(-(system.gradient() + data.gradient), diagonal, method)[0]
