"""The loop of a non-rigid fit: pair, reject, weigh, solve and move."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.levels import Level, levels_of, refine
from geomtaichi.fitting.pairs import DataTerm, Goal
from geomtaichi.fitting.schedules import Recipe, Stage, between
from geomtaichi.rows import sum_corners
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Limits, Method
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.system import System, Term
from geomtaichi.surfaces.remeshing import remesh
from geomtaichi.vectors import area_vectors, divide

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
        for iterate in _steps(goal, recipe, stage, level, verts, guard, last):
            yield iterate._replace(done=(done + iterate.done * stage.steps) / planned)
        verts, done = iterate.verts, done + stage.steps


def _steps(
    goal: Goal, recipe: Recipe, stage: Stage, level: Level, verts: Tensor, guard: Guard | None, last: bool
) -> Iterator[Iterate]:
    data = DataTerm(goal, level, verts, recipe.samples)
    regularizer = recipe.regularizer(level, last, not goal.target.mesh)
    # The pairs change after every step, so a rough solution serves as well as an exact one. Only a template,
    # which must slide as a whole, gains from coarse levels in the preconditioner.
    edges, iterations = (level.rings.edges, 30) if regularizer.slides else (level.rings.edges[:0], 80)
    limits = Limits(tolerance=0.03, iterations=iterations, entrywise=False, look_every=40)
    method, patterns = Method(levels_for(edges, len(verts), verts.dtype), limits, checked=False), Memo()
    move, clock, pace, count = torch.zeros_like(verts), 0.0, 1, stage.steps
    # The last stage gets further steps at the last stiffness, if it needs them to settle.
    while clock < count + last * (count // 2):
        clock = min(clock + pace, count) if clock < count else clock + 1
        progress = min(max(clock - 1, 0) / (count - 1), 1) if count > 1 else 1
        weight = between(stage.stiffness, progress)
        # Nesterov's (1983) momentum, which fades towards the end. Sliding is slow without it.
        before, verts = verts, verts + stage.momentum * min(5 * (1 - progress), 1) * move
        face_normals = area_vectors(verts.index_select(0, level.faces.flatten()).view(-1, 3, 3))
        normals = sum_corners(face_normals[:, None], level.faces, len(verts))
        pairs = data.expand(verts, face_normals, normals, stage, progress, regularizer.sheds_webs)
        terms = [Term(part) for part in regularizer.blocks(verts, normals, pairs.webs, weight)]
        system = System(terms, len(verts), patterns)
        pairs.hessian[:, :3] += stage.damping + (guard.drag if guard else 0)
        gradient = system.gradient() + pairs.gradient
        verts = verts + system.solve(-gradient, pairs.hessian[None].contiguous(), method)[0]
        move = verts - before
        if guard:
            verts, move = guard.check(verts, move, progress == 1)
        moved = divide((move * normals).sum(-1).abs().sum(), normals.norm(dim=-1).sum())
        distance, movement = torch.stack([pairs.distance, moved]).tolist()  # One wait for a GPU.
        checked = bool(guard and last and not guard.waited)
        done = min(clock / count, 1)
        yield Iterate(verts, level.faces, stage.level, weight, distance, movement, done, checked)
        if progress == 1 and movement < AT_REST:
            break
        pace = 8 if movement < _STILL else 1
