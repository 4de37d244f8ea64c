"""The stages of a non-rigid fit, and the steps within each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.vectors import divide
from geomtaichi.fitting import tuning
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.job import Job
from geomtaichi.fitting.levels import Level, refine
from geomtaichi.fitting.pairs import DataTerm, Expansion, Goal
from geomtaichi.fitting.schedules import Recipe, Stage, between
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Limits, Method
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.system import PlacedBlocks, System


class Iterate(NamedTuple):
    verts: Tensor  # after the step
    level: int
    stiffness: float
    distance: float  # before the step
    movement: float
    done: float  # the share of the planned steps
    checked: bool  # whether it is known not to cross itself


def trial(goal: Goal, recipe: Recipe, level: Level, stage: Stage) -> Tensor:
    """The vertices after one unguarded stage."""
    stepper = _Vertices(goal, recipe, stage, level, level.rest, None, False)
    while not stepper.finished:
        stepper.step()
    return stepper.verts


def deform(job: Job, guarded: bool) -> Iterator[Iterate]:
    goal, recipe, levels, stages = job[:4]
    level = levels[stages[0].level]
    planned = sum(stage.steps for stage in stages)
    verts = level.rest
    done = 0.0
    for stage in stages:
        if level is not levels[stage.level]:
            level = levels[stage.level]
            verts = refine(levels, stage.level, verts)
        last = stage is stages[-1]
        guard = Guard(level, goal.target.frame.leave) if guarded and (last or stage.guarded) else None
        if guard and last:
            # If that fails, it starts again from rest.
            ironed = guard.iron(verts)
            verts = level.rest if ironed is None else ironed
        stepper = _Vertices(goal, recipe, stage, level, verts, guard, last)
        while not stepper.finished:
            step = stepper.step()
            yield step._replace(done=(done + step.done * stage.steps) / planned)
        verts = stepper.verts
        done = done + stage.steps


class _Vertices:
    """The steps of one stage, by the sparse solver."""

    def __init__(
        self, goal: Goal, recipe: Recipe, stage: Stage, level: Level, verts: Tensor, guard: Guard | None,
        last: bool,
    ) -> None:  # fmt: skip
        self.stage = stage
        self.verts = verts
        self.guard = guard
        self.last = last
        self.data = DataTerm(goal, level, verts, recipe.samples)
        self.regularizer = recipe.regularizer(level, last, not goal.target.mesh)
        # The pairs change after every step, so a rough solution serves as well as an exact one. Only a
        # template, which must slide as a whole, gains from coarse levels in the preconditioner.
        slides = self.regularizer.slides
        edges = level.rings.edges
        limits = Limits(
            tuning.TOLERANCE,
            tuning.SLIDING_ITERATIONS if slides else tuning.ITERATIONS,
            entrywise=False,
            check_every=40,
        )
        hierarchy = levels_for(edges if slides else edges[:0], len(verts), verts.dtype)
        self.method = Method(hierarchy, limits, checked=False)
        self.patterns = Memo()
        # The last stage gets further steps at the last stiffness, if it needs them to settle.
        self.steps = int(stage.steps + last * (stage.steps // 2))
        self.velocity = torch.zeros_like(verts)
        self.clock = 1.0
        self.finished = False

    @property
    def progress(self) -> float:
        return min((self.clock - 1) / (self.stage.steps - 1), 1) if self.stage.steps > 1 else 1

    def step(self) -> Iterate:
        stage = self.stage
        regularizer = self.regularizer
        # Nesterov's (1983) momentum, which fades towards the end. Sliding is slow without it.
        verts = self.verts + stage.momentum * min(tuning.FADING * (1 - self.progress), 1) * self.velocity
        data = self.data.expand(
            verts, self.data.pair(verts), stage, self.progress, regularizer.shrinks_bridges
        )
        data.hessian[:, :3] += stage.damping + (self.guard.drag if self.guard else 0)
        self.stiffness = between(stage.stiffness, self.progress)
        terms = [
            PlacedBlocks(part)
            for part in regularizer.blocks(verts, data.normals, data.bridges, self.stiffness)
        ]
        system = System(terms, len(verts), self.patterns)
        gradient = system.gradient() + data.gradient
        move = system.solve(-gradient, data.hessian[None].contiguous(), self.method)[0]
        return self._move_to(verts + move, data)

    def _move_to(self, verts: Tensor, data: Expansion) -> Iterate:
        """Go there as far as the guard allows, and decide whether that was the last step."""
        guard = self.guard
        count = self.stage.steps
        ending = self.progress == 1
        move = verts - self.verts
        self.verts, self.velocity = guard.check(verts, move, ending) if guard else (verts, move)
        moved = divide((self.velocity * data.normals).sum(-1).abs().sum(), data.normals.norm(dim=-1).sum())
        distance, movement = torch.stack([data.distance, moved]).tolist()  # One wait for a GPU.
        checked = bool(guard and self.last and not guard.waited)
        done = min(self.clock / count, 1)
        self.finished = (ending and movement < tuning.AT_REST) or self.clock >= self.steps
        pace = tuning.HURRY if movement < tuning.STILL else 1
        self.clock = min(self.clock + pace, count) if self.clock < count else self.clock + 1
        level = self.stage.level
        return Iterate(self.verts, level, self.stiffness, distance, movement, done, checked)
