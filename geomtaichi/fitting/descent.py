"""The stages of a non-rigid fit, and the steps within each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.vectors import divide
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.levels import Level, levels_of, refine
from geomtaichi.fitting.pairs import BothWays, DataTerm, Expansion, Goal
from geomtaichi.fitting.schedules import Recipe, Stage, between
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Limits, Method
from geomtaichi.solve.loop import iterate
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.system import System, Term
from geomtaichi.surfaces.remeshing import remesh

AT_REST = 1e-3  # The mean move across the surface, in target radii, under which a fit has settled.
_STILL = 1e-6  # After a smaller one, the stiffness falls faster: a template that fits already ends soon.


class Iterate(NamedTuple):
    verts: Tensor  # after the step
    faces: Tensor
    level: int
    stiffness: float
    distance: float  # before the step
    movement: float
    done: float  # the share of the planned steps
    checked: bool  # whether it is known not to cross itself


def descend(
    goal: Goal, recipe: Recipe, levels: list[Level], stages: list[Stage], guarded: bool
) -> Iterator[Iterate]:
    level, planned = levels[stages[0].level], sum(stage.steps for stage in stages)
    verts, done = level.rest, 0.0
    for stage in stages:
        if stage.edge:
            (level,) = levels_of(*remesh(verts, level.faces, stage.edge, steps=1)[:2], recipe.coarsest)
            verts = level.rest
        elif level is not levels[stage.level]:
            level, verts = levels[stage.level], refine(levels, stage.level, verts)
        last = stage is stages[-1]
        guard = Guard(level, goal.target.frame, whole=last) if guarded and (last or stage.guarded) else None
        if guard and last:
            # If that fails, fixed faces start again from rest. New ones go on, and the verdict says so.
            untangled = guard.untangle(verts)
            guard = None if untangled is None and stage.edge else guard
            verts = level.rest if untangled is None else untangled
        stepper = _Vertices(goal, recipe, stage, level, verts, guard, last)
        for step in iterate(stepper, stepper.steps):
            yield step._replace(done=(done + step.done * stage.steps) / planned)
        verts, done = stepper.verts, done + stage.steps


class _Vertices:
    """The steps of one stage, by the sparse solver."""

    def __init__(
        self, goal: Goal, recipe: Recipe, stage: Stage, level: Level, verts: Tensor, guard: Guard | None,
        last: bool,
    ) -> None:  # fmt: skip
        self.stage, self.faces, self.verts, self.guard, self.last = stage, level.faces, verts, guard, last
        self.data = DataTerm(goal, level, verts, recipe.samples)
        self.regularizer = recipe.regularizer(level, last, not goal.target.mesh)
        # The pairs change after every step, so a rough solution serves as well as an exact one. Only a
        # template, which must slide as a whole, gains from coarse levels in the preconditioner.
        slides, edges = self.regularizer.slides, level.rings.edges
        limits = Limits(tolerance=0.03, iterations=30 if slides else 80, entrywise=False, check_every=40)
        hierarchy = levels_for(edges if slides else edges[:0], len(verts), verts.dtype)
        self.method, self.patterns = Method(hierarchy, limits, checked=False), Memo()
        # The last stage gets further steps at the last stiffness, if it needs them to settle.
        self.steps = int(stage.steps + last * (stage.steps // 2))
        self.velocity, self.clock, self.finished = torch.zeros_like(verts), 1.0, False

    @property
    def progress(self) -> float:
        return min((self.clock - 1) / (self.stage.steps - 1), 1) if self.stage.steps > 1 else 1

    def pair(self) -> BothWays:
        # Nesterov's (1983) momentum, which fades towards the end. Sliding is slow without it.
        self.ahead = self.verts + self.stage.momentum * min(5 * (1 - self.progress), 1) * self.velocity
        return self.data.pair(self.ahead)

    def weigh(self, pairs: BothWays) -> tuple[System, Expansion]:
        verts, stage, regularizer = self.ahead, self.stage, self.regularizer
        data = self.data.expand(verts, pairs, stage, self.progress, regularizer.shrinks_bridges)
        data.hessian[:, :3] += stage.damping + (self.guard.drag if self.guard else 0)
        self.stiffness = between(stage.stiffness, self.progress)
        terms = [Term(part) for part in regularizer.blocks(verts, data.normals, data.bridges, self.stiffness)]
        return System(terms, len(verts), self.patterns), data

    def solve(self, equations: tuple[System, Expansion]) -> tuple[Tensor, Expansion]:
        system, data = equations
        gradient = system.gradient() + data.gradient
        return self.ahead + system.solve(-gradient, data.hessian[None].contiguous(), self.method)[0], data

    def move(self, proposed: tuple[Tensor, Expansion]) -> Iterate:
        (verts, data), guard, count, ending = proposed, self.guard, self.stage.steps, self.progress == 1
        move = verts - self.verts
        self.verts, self.velocity = guard.check(verts, move, ending) if guard else (verts, move)
        moved = divide((self.velocity * data.normals).sum(-1).abs().sum(), data.normals.norm(dim=-1).sum())
        distance, movement = torch.stack([data.distance, moved]).tolist()  # One wait for a GPU.
        checked, done = bool(guard and self.last and not guard.waited), min(self.clock / count, 1)
        self.finished = (ending and movement < AT_REST) or self.clock >= self.steps
        pace = 8 if movement < _STILL else 1
        self.clock = min(self.clock + pace, count) if self.clock < count else self.clock + 1
        level = self.stage.level
        return Iterate(self.verts, self.faces, level, self.stiffness, distance, movement, done, checked)
