"""Gauss-Newton steps on S poses of each of B scans, under Welsch's weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.rigid.poses import Freedom, moved, size_of
from geomtaichi.fitting.rigid.scan import Sample, Scan
from geomtaichi.fitting.rigid.target import Target
from geomtaichi_kernels.clouds.residuals import LENIENCE, PULL, RATIO, ROUNDING, SCALE, WEIGHT, Pairs
from geomtaichi_kernels.clouds.residuals import accumulate as sums_of
from geomtaichi_kernels.clouds.step import SCALE_PER_MEAN, SETTLED, advance

# Lengths are in units of the scan's radius.
_LEAST_SCALE = 1e-4
_LEAST_TOLERANCE = 0.006  # A model may differ this much from what was scanned, however clean the scan.
_MOST_TOLERANCE = 0.15


class State(NamedTuple):
    poses: Tensor  # (B, S, 3, 4), from the scan's unit frame to the target
    scale: Tensor  # (B, S), of the robust weight
    settled: Tensor  # (B, S) bool

    @staticmethod
    def start(poses: Tensor, scale: Tensor) -> "State":
        return State(poses.expand(*scale.shape, 3, 4), scale, torch.zeros_like(scale, dtype=torch.bool))

    def take(self, chosen: Tensor) -> "State":
        """The poses `chosen` (B, K)."""
        poses = self.poses.take_along_dim(chosen[..., None, None], 1)
        return State(poses, self.scale.gather(1, chosen), self.settled.gather(1, chosen))

    def beside(self, other: "State") -> "State":
        return State(*(torch.cat(pair, 1) for pair in zip(self, other)))


class Problem(NamedTuple):
    scan: Scan
    target: Target
    batch: tuple[int, ...]  # The B scans' leading dimensions, against which the target's broadcast.
    targets: Tensor  # (B,), which target each scan has
    freedom: Freedom
    fixed_scale: float | None  # In the target's units.

    def in_scan_units(self, lengths: Tensor, poses: Tensor) -> Tensor:
        """A length (T,) for each target, as (B, S)."""
        return lengths[self.targets, None] / size_of(poses)

    def unit(self, poses: Tensor) -> Tensor:
        """(B, S): the radius of the smaller of the two shapes."""
        return self.in_scan_units(self.target.radius, poses).clamp(max=1)

    def least_scale(self, poses: Tensor) -> Tensor:
        return (_LEAST_SCALE * self.unit(poses)).maximum(4 * self.in_scan_units(self.target.rounding, poses))

    def tolerance(self, poses: Tensor, noise: float = 4) -> Tensor:
        """(B, S): the distance that so many deviations of the shapes' own `noise` explain."""
        deviation = self.scan.noise[:, None].hypot(self.in_scan_units(self.target.noise, poses))
        unit = self.unit(poses)
        tolerance = (noise * deviation).clamp(_LEAST_TOLERANCE * unit, _MOST_TOLERANCE * unit)
        return tolerance.maximum(self.least_scale(poses))

    def pair(self, sample: Sample, poses: Tensor) -> Pairs:
        queries = moved(poses, sample.points[:, None]).view(*self.batch, -1, 3)
        nearest, anchors = self.target.nearest(queries)
        return Pairs(*sample, poses, nearest.view(len(poses), -1), anchors, self.target.patches, self.targets)

    def settings(self, poses: Tensor, scale: Tensor) -> Tensor:
        """(B, S, 5), under which points beyond a border do not pull."""
        settings = scale.new_ones(*scale.shape, 5)
        settings[..., SCALE], settings[..., ROUNDING] = (
            scale,
            64 * self.in_scan_units(self.target.rounding, poses),
        )
        settings[..., PULL].zero_()
        return settings


def gaps_of(pairs: Pairs, settings: Tensor) -> Tensor:
    """(B, S, P, 2): each point's distance, and its robust scale. NaN for a point that is not finite."""
    gaps = settings.new_full((*settings.shape[:2], pairs.points.shape[1], 2), torch.nan)
    sums_of(pairs, settings, gaps=gaps)
    return gaps


def scale_from(sums: Tensor, scale: Tensor) -> Tensor:
    """The scale that the residuals ask for."""
    return (SCALE_PER_MEAN * scale * sums[..., RATIO] / sums[..., WEIGHT]).nan_to_num(torch.inf)


def descend(
    problem: Problem,
    sample: Sample,
    state: State,
    steps: int,
    *,
    tight: bool,
    pull: Tensor | None = None,
    damping: float = 1e-9,
    resting: Tensor | None = None,
    pairs: Pairs | None = None,
) -> State:
    """Step until each pose moves by less than its own standard error, and its scale has stopped shrinking.

    Args:
        tight: the scale always follows the residuals down; with this it also goes to the user's, or under
            what the noise explains.
        pull: (S,), for which poses the points beyond the target's border count.
        resting: (B, S), the poses that stay as they are.
        pairs: those of the first step, if they are known.
    """
    poses, scale = state.poses.clone(memory_format=torch.contiguous_format), state.scale
    settings, least, freedom = problem.settings(poses, scale), problem.least_scale(poses), problem.freedom
    lowest, highest = least, problem.tolerance(poses) if tight else scale
    if problem.fixed_scale is not None:
        lowest = problem.fixed_scale / size_of(poses)
        highest = lowest if tight else highest.maximum(lowest)
        settings[..., LENIENCE].zero_()
    if pull is not None:
        settings[..., PULL] = pull
    limits = torch.stack([lowest, highest, 0.1 * least, 0 * least if resting is None else resting], -1)
    settled, basis = limits[..., SETTLED], freedom.basis(poses)
    for _ in range(steps):
        advance(
            sums_of(pairs or problem.pair(sample, poses), settings), basis, poses, settings, limits, damping
        )
        pairs = None
        if not all(freedom.free[:6]):
            poses = freedom.project(poses).contiguous()
            basis = freedom.basis(poses)
        if settled.all():
            break
    settled = settled > 0
    return State(
        poses, settings[..., SCALE], settled if resting is None else settled.where(~resting, state.settled)
    )
