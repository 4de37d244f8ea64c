"""What a fit is asked to do, and what is prepared for it."""

from typing import NamedTuple

from torch import Tensor

from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.pairs import Goal
from geomtaichi.fitting.schedules import Recipe, Stage


class Options(NamedTuple):
    """As `fit_mesh` takes them."""

    recipe: Recipe
    direction: str
    stiffness: float
    steps: int
    align: bool
    landmarks: tuple[Tensor, Tensor] | None
    landmark_weight: float
    robust: str | None
    scale: float | None


class Job(NamedTuple):
    goal: Goal
    recipe: Recipe
    levels: list[Level]  # of the welded mesh, at its start
    stages: list[Stage]
    rows: Tensor  # (V,): each given vertex's row in that mesh, or -1
    left_out: float  # the share of the target's area in the largest piece that is not fitted
    doubt: str | None  # why another start may be the right one
