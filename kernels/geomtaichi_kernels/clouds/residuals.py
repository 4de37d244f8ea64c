"""The robust normal equations of a scan against the pieces of a target that its points are nearest to.

Everything is in float64. A pose takes the scan's unit frame to the target, and residuals are in the
scan's units, so that shrinking the scan gains nothing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.lanes import (
    V3,
    Bundle,
    at,
    cross,
    dot,
    flat,
    inline,
    let,
    maximum,
    put,
    read3,
    root,
    where,
)
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Int, Longs1, Longs2, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

# A patch is a row of three axes, along the first RANK of which it measures; how much rougher it is than
# is usual; and how far it reaches along the other axes. A face's row is its normal alone.
ROUGH, REACH, RANK, PATCH = 9, 10, 11, 12
# A pose's settings: the robust scale; a factor on it that leaves each point's precision alone; whether
# points beyond a border pull; how much of a patch's roughness adds to the scale; and a face's reach.
SCALE, WIDEN, PULL, LENIENCE, ROUNDING = range(5)
# After the 8 x 8 matrix come sums of: the robust weight; that times the precision; and that times
# the distance over the scale.
COUNT, WEIGHT, RATIO, SUMS = 64, 65, 66, 67
_BLOCK = 64  # Fixed, so that the sums do not depend on the number of threads.


class Pairs(NamedTuple):
    """S poses of B scans of P points, and what each moved point is nearest to."""

    points: Tensor  # (B, P, 3)
    weights: Tensor  # (B, P)
    poses: Tensor  # (B, S, 3, 4)
    nearest: Tensor  # (B, S * P), a row of `patches`
    anchors: Tensor  # (T, N, 3) for a cloud; for a mesh the closest points (B, S * P, 3)
    patches: Tensor  # (T, N, PATCH), or (T, F, 3)
    targets: Tensor  # (B,), which of the T each scan has


@inline
def _three(array: Any, slot: Any, row: Any, first: Any) -> V3:
    place = let((slot * array.shape[1] + row) * array.shape[2] + first)
    return V3(*(flat(array, place + i) for i in range(3)))


@inline
def _welsch(ratio: Any) -> Any:
    """exp(-ratio^2) to within 0.005, for a ratio under 8, and much sooner."""
    value = let(1.0 - ratio * ratio * (1 / 64))
    for _ in range(6):
        value = let(value * value)
    return value


@inline
class _Pose(Bundle):
    def __init__(self, poses: Any, number: Any) -> None:
        rows = [_three(poses, number, i, 0) for i in range(3)]
        self.size = root(dot(rows[0], rows[0]))
        self.shrink = let(1.0 / self.size)
        self.rows = [row * self.shrink for row in rows]
        self.shift = V3(*(at(poses, number, i, 3) for i in range(3)))

    @inline
    def turn(self, vector: V3) -> V3:
        return V3(*(dot(row, vector) for row in self.rows))


@inline
class _Sums(Bundle):
    def __init__(self) -> None:
        self.matrix = {(i, j): let(0.0) for i in range(8) for j in range(i, 8)}
        self.totals = [let(0.0) for _ in range(SUMS - COUNT)]

    @inline
    def add(self, weight: Any, arm: V3, first: V3, second: V3, residual: Any) -> None:
        """The symmetric product of two rows: slopes in the shift, turn and scaling, and the residual."""
        a, b = ([*x, *cross(arm, x), let(dot(arm, x) - residual), residual] for x in (first, second))
        a = [let((1.0 if first is second else 0.5) * weight * x) for x in a]
        for (i, j), cell in self.matrix.items():
            put(cell, cell + (a[i] * b[j] if first is second else a[i] * b[j] + a[j] * b[i]))

    @inline
    def tally(self, *values: Any) -> None:
        for cell, value in zip(self.totals, values):
            put(cell, cell + value)

    @inline
    def write(self, sums: Any, task: Any) -> None:
        values = [self.matrix[min(i, j), max(i, j)] for i in range(8) for j in range(8)]
        for column, value in enumerate(values + self.totals):
            put(at(sums, task, column), value)


@ti.kernel
def pair_sums(
    crossed: Static,
    points: Reals3,
    weights: Reals2,
    poses: Reals3,
    nearest: Longs2,
    anchors: Reals3,
    patches: Reals3,
    targets: Longs1,
    settings: Reals2,
    own: Reals3,
    sums: Reals2,
    gaps: Reals3,
    blocks: Int,
):
    for task in range(sums.shape[0]):
        number, count, starts = task // blocks, points.shape[1], poses.shape[0] // points.shape[0]
        item, begin, pose, total = number // starts, task % blocks * _BLOCK, _Pose(poses, number), _Sums()
        target, mesh, scale = ti.i32(targets[item]), patches.shape[2] == 3, settings[number, SCALE]
        for row in range(begin, ti.min(begin + _BLOCK, count)):
            query = number % starts * count + row
            patch = ti.i32(nearest[item, query])
            if patch >= 0:
                anchor = read3(anchors, where(mesh, item, target), where(mesh, query, patch))
                arm = pose.turn(read3(points, item, row))
                offset = arm + (pose.shift - anchor) * pose.shrink
                rank, rough, reach = 1, 0.0, settings[number, ROUNDING]
                if not mesh:
                    rank = ti.i32(patches[target, patch, RANK])
                    rough = patches[target, patch, ROUGH] * pose.shrink * settings[number, LENIENCE]
                    reach = patches[target, patch, REACH] * pose.shrink
                side, square = V3(offset.x, offset.y, offset.z), 0.0
                for k in range(rank):
                    axis = _three(patches, target, patch, 3 * k)
                    height = dot(axis, offset)
                    square += height * height
                    side.set(side - axis * height)
                aside = root(dot(side, side))
                beyond = where(rank < 3, maximum(aside - reach, 0.0), 0.0)
                distance, width = root(square + beyond * beyond), root(scale * scale + rough * rough)
                if gaps.shape[0] > 0:
                    gaps[number, row, 0], gaps[number, row, 1] = distance, width
                pull, ratio = settings[number, PULL] > 0, distance / (width * settings[number, WIDEN])
                if gaps.shape[0] == 0 and ratio < 6.0 and (pull or beyond * beyond <= square):
                    trust = weights[item, row] * _welsch(ratio)
                    weight = trust * scale * scale / (width * width)
                    total.tally(trust, weight, weight * ratio)
                    for k in range(rank):
                        axis = _three(patches, target, patch, 3 * k)
                        residual = dot(axis, offset)
                        if pull and rank == 1 and beyond > 0.0:
                            axis.set((axis * residual + side * (beyond / aside)) * (1.0 / distance))
                            residual = distance
                        twin = V3(axis.x, axis.y, axis.z)
                        if ti.static(crossed):  # The part of the axis that the scan's patch measures too.
                            twin.set(V3(0.0, 0.0, 0.0))
                            for j in range(ti.i32(own[item, row, RANK])):
                                other = pose.turn(_three(own, item, row, 3 * j))
                                twin.set(twin + other * dot(other, axis))
                        total.add(weight, arm, axis, twin if ti.static(crossed) else axis, residual)
        total.write(sums, task)


def accumulate(
    pairs: Pairs, settings: Tensor, own: Tensor | None = None, gaps: Tensor | None = None
) -> Tensor:
    """The sums (B, S, SUMS) under `settings` (B, S, 5).

    With `own` (B, P, PATCH), the scan's patches, one factor of each product comes from those. Given
    `gaps` (B, S, P, 2), it fills that with each point's distance and robust scale instead.
    """
    blocks = -(-pairs.points.shape[1] // _BLOCK)
    sums = empty(settings, *settings.shape[:2], blocks, SUMS)
    inputs = [x if x is None else x.contiguous() for x in (*pairs, settings, own)]
    with backend.lock:
        launch(
            backend.active(sums.device),
            pair_sums,
            torch.float64,
            (own is not None,),
            *inputs,
            sums,
            gaps,
            blocks,
        )
    return sums.sum(2)
