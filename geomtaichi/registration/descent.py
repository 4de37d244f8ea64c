"""Gauss-Newton steps on S poses of a scan at once, under Welsch's weight.

A pose takes the scan's unit frame to the target's. Lengths are in units of the scan's radius.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.registration.poses import Freedom, size_of
from geomtaichi.solve.loop import iterate
from geomtaichi.solve.targets.patches import MARKERS, Patches
from geomtaichi.solve.targets.shape import Shape
from geomtaichi_kernels.registration.residuals import (
    LENIENCE,
    PULL,
    ROUNDING,
    SCALE,
    Pairs,
    accumulate,
    placed,
)
from geomtaichi_kernels.registration.step import SETTLED, advance

_LEAST_SCALE = 1e-4
_LEAST_TOLERANCE = 0.006  # A model may differ this much from what was scanned, however clean the scan.
# Markers have no normals to confirm a pose. Within a wide tolerance they would fit a surface anywhere.
_MOST_TOLERANCE, _MOST_FOR_MARKERS = 0.15, 0.03


class State(NamedTuple):
    poses: Tensor  # (S, 3, 4)
    scale: Tensor  # (S,), of the robust weight
    settled: Tensor  # (S,) bool

    @staticmethod
    def start(poses: Tensor, scale: Tensor) -> "State":
        return State(poses.expand(len(scale), 3, 4), scale, torch.zeros_like(scale, dtype=torch.bool))

    def take(self, chosen: Tensor) -> "State":
        return State(*(part[chosen] for part in self))


class Problem(NamedTuple):
    scan: Shape
    ours: Patches  # of the scan's first points, on which poses are judged
    target: Shape
    theirs: Patches
    freedom: Freedom
    fixed_scale: float | None  # in the target's unit frame

    def unit(self, poses: Tensor) -> Tensor:
        """(S,): the radius of the smaller of the two shapes."""
        return 1 / size_of(poses).clamp(min=1)

    def least_scale(self, poses: Tensor) -> Tensor:
        return (_LEAST_SCALE * self.unit(poses)).maximum(4 * self.target.rounding / size_of(poses))

    def tolerance(self, poses: Tensor, deviations: float = 4) -> Tensor:
        """(S,): the distance that so many deviations of the shapes' own noise explain."""
        noise = ((self.theirs.noise / size_of(poses)) ** 2 + self.ours.noise**2).sqrt()
        unit = self.unit(poses)
        most = (
            _MOST_FOR_MARKERS if len(self.ours.rows) <= MARKERS < len(self.theirs.rows) else _MOST_TOLERANCE
        )
        return (
            (deviations * noise).clamp(_LEAST_TOLERANCE * unit, most * unit).maximum(self.least_scale(poses))
        )

    def pair(self, points: Tensor, weights: Tensor, poses: Tensor) -> Pairs:
        return Pairs(points, weights, poses, *self.target.nearest(placed(poses, points)), self.theirs.rows)

    def pair_first(self, count: int, poses: Tensor) -> Pairs:
        return self.pair(self.scan.points[:count], self.scan.weights[:count], poses)

    def settings(self, poses: Tensor, scale: Tensor) -> Tensor:
        """(S, 5), under which points beyond a border do not pull."""
        settings = scale.new_ones(len(scale), 5)
        settings[:, SCALE], settings[:, ROUNDING] = scale, 64 * self.target.rounding / size_of(poses)
        settings[:, PULL].zero_()
        return settings


def descend(
    problem: Problem,
    state: State,
    count: int,
    steps: int,
    *,
    tight: bool = True,
    pull: Tensor | None = None,
    damping: float = 1e-9,
    pairs: Pairs | None = None,
) -> State:
    """Step on `count` points until each pose moves by less than its standard error, and its scale is steady.

    Args:
        tight: the scale always follows the residuals down; with this it also goes to the user's, or under
            what the noise explains.
        pull: (S,), for which poses the points beyond the target's border count.
        pairs: those of the first step, if they are known.
    """
    poses, scale = state.poses.clone(memory_format=torch.contiguous_format), state.scale
    settings, least = problem.settings(poses, scale), problem.least_scale(poses)
    lowest, highest = least, problem.tolerance(poses) if tight else scale
    if problem.fixed_scale is not None:
        lowest = problem.fixed_scale / size_of(poses)
        highest = lowest if tight else highest.maximum(lowest)
        settings[:, LENIENCE].zero_()
    if pull is not None:
        settings[:, PULL] = pull
    limits = torch.stack([lowest, highest, 0.1 * least, 0 * least], 1)
    stepper = _Poses(problem, poses, count, pairs, settings, limits, damping)
    *_, last = iterate(stepper, steps)
    return last


@dataclass
class _Poses:
    """The steps of `descend`. One kernel rejects and weighs the pairs, and another solves for each pose."""

    problem: Problem
    poses: Tensor
    count: int
    known: Pairs | None
    settings: Tensor
    limits: Tensor
    damping: float
    finished: bool = False

    def pair(self) -> Pairs:
        return self.known or self.problem.pair_first(self.count, self.poses)

    def weigh(self, pairs: Pairs) -> Tensor:
        return accumulate(pairs, self.settings)

    def solve(self, sums: Tensor) -> Tensor:
        basis = self.problem.freedom.basis(self.poses)
        advance(sums, basis, self.poses, self.settings, self.limits, self.damping)
        return self.poses

    def move(self, proposed: Tensor) -> State:
        self.poses, self.known = self.problem.freedom.project(proposed), None
        state = State(self.poses, self.settings[:, SCALE], self.limits[:, SETTLED] > 0)
        self.finished = bool(state.settled.all())
        return state
