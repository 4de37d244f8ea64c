"""Gauss-Newton steps on S poses of a scan at once, under Welsch's weight.

A pose takes the scan's unit frame to the target's. Lengths are in units of the scan's radius.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.registration import tuning
from geomtaichi.registration.poses import Freedom, size_of
from geomtaichi.solve.targets.patches import MARKERS, Patches
from geomtaichi.solve.targets.shape import UnitShape
from geomtaichi_kernels.registration.residuals import (
    LENIENCE,
    PULL,
    ROUNDING,
    SCALE,
    PosedPairs,
    accumulate,
    placed,
)
from geomtaichi_kernels.registration.step import SETTLED, advance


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
    scan: UnitShape
    ours: Patches  # of the scan's first points, on which poses are judged
    target: UnitShape
    theirs: Patches
    freedom: Freedom
    fixed_scale: float | None  # in the target's unit frame

    def unit(self, poses: Tensor) -> Tensor:
        """(S,): the radius of the smaller of the two shapes."""
        return 1 / size_of(poses).clamp(min=1)

    def least_scale(self, poses: Tensor) -> Tensor:
        return (tuning.LEAST_SCALE * self.unit(poses)).maximum(
            tuning.ROUNDINGS_IN_SCALE * self.target.rounding / size_of(poses)
        )

    def tolerance(self, poses: Tensor, deviations: float = 4) -> Tensor:
        """(S,): the distance that so many deviations of the shapes' own noise explain."""
        noise = ((self.theirs.noise / size_of(poses)) ** 2 + self.ours.noise**2).sqrt()
        unit = self.unit(poses)
        most = (
            tuning.MOST_FOR_MARKERS
            if len(self.ours.rows) <= MARKERS < len(self.theirs.rows)
            else tuning.MOST_TOLERANCE
        )
        return (
            (deviations * noise)
            .clamp(tuning.LEAST_TOLERANCE * unit, most * unit)
            .maximum(self.least_scale(poses))
        )

    def near_scale(self, poses: Tensor) -> Tensor:
        return self.tolerance(poses).maximum(tuning.NEAR * self.unit(poses))

    def pair(self, points: Tensor, weights: Tensor, poses: Tensor) -> PosedPairs:
        return PosedPairs(
            points, weights, poses, *self.target.nearest(placed(poses, points)), self.theirs.rows
        )

    def pair_first(self, count: int, poses: Tensor) -> PosedPairs:
        return self.pair(self.scan.points[:count], self.scan.weights[:count], poses)

    def settings(self, poses: Tensor, scale: Tensor) -> Tensor:
        """(S, 5), under which points beyond a border do not pull."""
        settings = scale.new_ones(len(scale), 5)
        settings[:, SCALE] = scale
        settings[:, ROUNDING] = tuning.ROUNDINGS_ON_FACE * self.target.rounding / size_of(poses)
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
    pairs: PosedPairs | None = None,
) -> State:
    """Step on `count` points until each pose moves by less than its standard error, and its scale is steady.

    Args:
        tight: the scale always follows the residuals down; with this it also goes to the user's, or under
            what the noise explains.
        pull: (S,), for which poses the points beyond the target's border count.
        pairs: those of the first step, if they are known.
    """
    poses = state.poses.clone(memory_format=torch.contiguous_format)
    scale = state.scale
    settings = problem.settings(poses, scale)
    least = problem.least_scale(poses)
    lowest = least
    highest = problem.tolerance(poses) if tight else scale
    if problem.fixed_scale is not None:
        lowest = problem.fixed_scale / size_of(poses)
        highest = lowest if tight else highest.maximum(lowest)
        settings[:, LENIENCE].zero_()
    if pull is not None:
        settings[:, PULL] = pull
    limits = torch.stack([lowest, highest, tuning.AT_REST * least, 0 * least], 1)
    for step in range(steps):
        if step or pairs is None:
            pairs = problem.pair_first(count, poses)
        advance(accumulate(pairs, settings), problem.freedom.basis(poses), poses, settings, limits, damping)
        poses = problem.freedom.project(poses)
        settled = limits[:, SETTLED] > 0
        if settled.all():
            break
    return State(poses, settings[:, SCALE], settled)
