"""The recipes of a non-rigid fit. Weights are against 1 for a vertex's squared distance."""

import math
from typing import NamedTuple

from geomtaichi.fitting import tuning
from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.regularizers import Displacement, Redistributing, Regularizer, Rigid

Range = tuple[float, float]  # A value at the start and at the end. It changes by a constant factor.


class Stage(NamedTuple):
    """A run of steps on one mesh."""

    steps: float
    stiffness: Range
    friction: Range  # the share of the pairs' point-to-point weight
    momentum: float
    damping: float
    guarded: bool = False  # whether crossings are taken back, as they always are in the last stage
    level: int = 0


class Recipe(NamedTuple):
    """Its stages have steps as multiples of the caller's, and stiffnesses as multiples of the last."""

    regularizer: type[Regularizer]
    first: float  # the stiffness at the start, for 2,500 vertices
    power: int  # n times the vertices need n**power times the stiffness to bend alike
    last: float
    last_on_cloud: float  # higher, as a cloud is noisier and cannot tell its two sides apart
    samples: float  # of the target, for each vertex
    coarsest: float  # the most vertices with which the large moves are made
    near: float  # the mean gap, in target radii, under which there are no large moves to make
    rough: Stage  # makes the large moves
    fine: Stage  # on each finer level
    template: bool = False  # whether it is laid on the target rigidly, or stretched to its proportions
    keeps_shape: bool = True  # whether strain shows a wrong fit
    advice: str = ""  # for a poor fit


# A stiffer start leaves too few steps in which fins and limbs can grow.
GROW = Recipe(
    Redistributing, first=20, power=2, last=0.1, last_on_cloud=0.2, samples=2, coarsest=6000, near=0.01,
    # The two sides of a bridge would pass through each other.
    rough=Stage(1, (1, 1), friction=(1, 0.1), momentum=0.6, damping=0.002, guarded=True),
    fine=Stage(0.5, (30, 1), friction=(0.1, 0.5), momentum=0, damping=0.01),
    keeps_shape=False, advice="; for long limbs, use reconstruct",
)  # fmt: skip
DISPLACE = Recipe(
    Displacement, first=1000, power=2, last=0.05, last_on_cloud=2, samples=2, coarsest=6000, near=0.001,
    rough=Stage(1, (1, 1), friction=(1, 1), momentum=0, damping=1e-3),
    fine=Stage(0.5, (160, 1), friction=(1, 1), momentum=0, damping=1e-3),
)  # fmt: skip
BEND = Recipe(
    Rigid, first=10, power=1, last=3e-5, last_on_cloud=1e-2, samples=0.7, coarsest=2000, near=0.001,
    rough=Stage(1, (1, 300), friction=(1, 1e-3), momentum=0.85, damping=1e-5),
    fine=Stage(0.9, (1000, 1), friction=(0.1, 1e-3), momentum=0.85, damping=1e-5),
    template=True,
)  # fmt: skip
# By the regulariser, and whether the fit goes both ways.
RECIPES = {
    ("laplacian", True): GROW,
    ("laplacian", False): DISPLACE,
    ("arap", True): BEND,
    ("arap", False): BEND,
}


def between(values: Range, progress: float) -> float:
    return values[0] * (values[1] / values[0]) ** progress


def on_levels(recipe: Recipe, levels: list[Level], last: float, steps: int, gap: float) -> list[Stage]:
    """A rough stage on the coarsest level, unless the mesh starts near, and a fine one on each other."""
    rough = recipe.rough
    fine = recipe.fine
    most = tuning.STIFFEST * recipe.first
    fine = fine._replace(stiffness=(max(min(fine.stiffness[0] * last, most), last), last))
    if gap < recipe.near:
        return [fine._replace(steps=math.ceil(fine.steps * steps))]
    if len(levels) == 1:  # Both stages then run on the whole mesh, where steps cost more.
        rough, fine = (
            rough._replace(steps=tuning.ONE_LEVEL_STEPS[0] * rough.steps),
            fine._replace(steps=tuning.ONE_LEVEL_STEPS[1] * fine.steps),
        )
    first = min(recipe.first * (len(levels[-1].rest) / tuning.REFERENCE_COUNT) ** recipe.power, most)
    end = last if rough.stiffness[1] == 1 else max(last, rough.stiffness[1] * recipe.last)
    stages = [rough._replace(stiffness=(max(first, end), end), level=len(levels) - 1)]
    stages += [fine._replace(level=level) for level in reversed(range(max(len(levels) - 1, 1)))]
    return [stage._replace(steps=math.ceil(stage.steps * steps)) for stage in stages]
