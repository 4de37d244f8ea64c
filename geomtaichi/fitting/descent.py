"""The Gauss-Newton steps of a non-rigid fit, from coarse to fine and with a falling stiffness."""

import math
from collections.abc import Generator, Iterable, Iterator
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
from geomtaichi.fitting.growth import SEED_SIZE, survey
from geomtaichi.fitting.levels import Level, finest, refine
from geomtaichi.fitting.regularizers import USUAL_SIZE, Regularizer, Rigid, Smooth, Stage
from geomtaichi.fitting.surface import CloudSurface
from geomtaichi.rows import sum_corners
from geomtaichi.vectors import area_vectors, divide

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


class _Run(NamedTuple):
    """One stage on one level."""

    goal: Goal
    kind: type[Regularizer]
    stage: Stage
    level: Level
    number: int  # of the level
    length: int  # the planned steps
    stiffness: tuple[float, float]  # at its start and end
    done: tuple[float, float]  # the same for the share of the fit's work
    finishing: bool

    def steps(self, verts: Tensor, barrier: Barrier | None, growing: bool = False) -> Iterator[Iterate]:
        """From `verts`, which are clear if there is a `barrier`."""
        kind, stage, level, count = self.kind, self.stage, self.level, self.length
        data = DataTerm(self.goal, level, verts, kind.tuning.samples, growing)
        regularizer = kind(level, self.finishing, isinstance(self.goal.target, CloudSurface))
        guard = _Guard(barrier, verts) if barrier else None
        method, patterns, move, clock, pace = _method(level, kind), Memo(), torch.zeros_like(verts), 0.0, 1.0
        # The last stage gets further steps at the last stiffness, if it needs them to settle.
        while clock < count + self.finishing * (count // 2):
            clock = min(clock + pace, count) if clock < count else clock + 1
            progress = min(clock / count, 1)
            weight, friction = _between(*self.stiffness, progress), _between(*stage.friction, progress)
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
            moved = divide((move * normals).sum(-1).abs().sum(), normals.norm(dim=-1).sum())
            distance, movement = torch.stack([expansion.distance, moved]).tolist()  # One wait for a GPU.
            done = (1 - progress) * self.done[0] + progress * self.done[1]
            clear = bool(guard and self.number == 0 and not guard.waited)
            yield Iterate(self.number, verts, weight, distance, movement, done, clear)
            if progress == 1 and movement < AT_REST:
                break
            if kind is Rigid:
                pace = 0.5 if movement > _MOVING else 8 if movement < _STILL else 1


def _runs(
    goal: Goal, levels: list[Level], kind: type[Regularizer], stiffness: float, steps: int, rough: bool
) -> Iterator[_Run]:
    tuning, plan = kind.tuning, _plan(levels, kind, rough)
    counts = [math.ceil(stage.steps * steps) for _, stage in plan]
    work = [count * len(levels[index].rest) for count, (index, _) in zip(counts, plan)]
    final = stiffness * (tuning.last_on_cloud if isinstance(goal.target, CloudSurface) else tuning.last)
    for place, ((index, stage), count) in enumerate(zip(plan, counts)):
        level, done = levels[index], (sum(work[:place]) / sum(work), sum(work[: place + 1]) / sum(work))
        first = stage.first * final or tuning.first * (len(level.rest) / USUAL_SIZE) ** tuning.power
        last = final if stage.last == 1 else max(final, stage.last * tuning.last)
        first = max(min(first, 4 * tuning.first), last)
        yield _Run(goal, kind, stage, level, index, count, (first, last), done, place == len(plan) - 1)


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
    runs = list(_runs(goal, levels, kind, stiffness, steps, rough))
    verts = runs[0].level.rest
    earlier: Iterable[Tensor] = ()
    if rough:
        first = runs.pop(0)
        guarding = barrier.on(first.level) if barrier and (again or kind is Smooth) else None
        path = yield from _rough_path(first, guarding)
        # The rough stage's meshes are the smoother the earlier they are.
        verts, earlier = path[-1], (finest(levels, first.number, old) for old in path[-6::-10])
    for run in runs:
        if len(verts) < len(run.level.rest):
            verts = refine(levels, run.number, verts)
        if barrier and run.finishing:
            verts = barrier.untangle(verts, earlier)
            if rough and verts is run.level.rest and not again:
                yield from descend(goal, levels[:1], kind, stiffness, steps, barrier, rough, again=True)
                return
        for iterate in run.steps(verts, barrier if run.finishing else None):
            yield iterate
        verts = iterate.verts


def _rough_path(run: _Run, barrier: Barrier | None) -> Generator[Iterate, None, list[Tensor]]:
    """The steps of the rough stage, and then its meshes. A plain shape that ends with webs gets a second
    try, in which it grows, and the closer of the two is kept."""

    def attempt(verts: Tensor, growing: bool) -> Generator[Iterate, None, list[Tensor]]:
        path = []
        for iterate in run.steps(verts, barrier, growing):
            path.append(iterate.verts)
            yield iterate
        return path

    wrapped = yield from attempt(run.level.rest, False)
    if run.kind is not Smooth:
        return wrapped
    webbed, distance = survey(wrapped[-1], run.level.faces, run.goal.target)
    seed = SEED_SIZE * run.level.rest
    if not webbed or (barrier and barrier.crossing(seed) is not None):  # Rounding can make it cross.
        return wrapped
    grown = yield from attempt(seed, True)
    return grown if survey(grown[-1], run.level.faces, run.goal.target)[1] < distance else wrapped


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
