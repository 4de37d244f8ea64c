"""The robust normal equations of a scan against the pieces of a target that its points are nearest to.

Everything is in float64. A pose takes the scan's unit frame to the target, and residuals are in the
scan's units, so that shrinking the scan gains nothing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    NAN,
    V3,
    Bundle,
    across,
    add,
    at,
    choose,
    cross,
    dot,
    each,
    inline,
    is_vector,
    lanes_from,
    lanes_of,
    let,
    maximum,
    minimum,
    put,
    root,
    where,
)
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Int, Longs1, Reals1, Reals2, Reals3, Static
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
_FEW = 512  # Pairs that are not worth waking other threads.
# The points of a task, in lanes and on a GPU. Fixed, so that the sums do not depend on the number of threads.
_BLOCKS = {8: 256, 1: 64}


class PosedPairs(NamedTuple):
    """S poses of a scan of P points, and what each moved point is nearest to."""

    points: Tensor  # (P, 3)
    weights: Tensor  # (P,)
    poses: Tensor  # (S, 3, 4)
    nearest: Tensor  # (S * P,), a row of `patches`
    anchors: Tensor  # (N, 3) for a cloud; for a mesh the closest points (S * P, 3)
    patches: Tensor  # (N, PATCH), or (F, 3)


@inline
def _read(array: Any, rows: Any, *column: Any) -> Any:
    return each(lambda row: at(array, row, *column), rows)


@inline
def _three(array: Any, rows: Any, first: Any = 0) -> V3:
    return V3(*(_read(array, rows, first + i) for i in range(3)))


@inline
def _most(ranks: Any) -> Any:
    return ti.cast(across(maximum, ranks) if is_vector(ranks) else ranks, ti.i32)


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
        rows = [V3(*(at(poses, number, i, j) for j in range(3))) for i in range(3)]
        self.size = root(dot(rows[0], rows[0]))
        self.shrink = let(1.0 / self.size)
        self.rows = [row * self.shrink for row in rows]
        self.shift = V3(*(at(poses, number, i, 3) for i in range(3)))

    @inline
    def turn(self, vector: V3) -> V3:
        return V3(*(dot(row, vector) for row in self.rows))


@inline
class _Sums(Bundle):
    def __init__(self, zero: Any) -> None:
        self.matrix = {(i, j): let(zero) for i in range(8) for j in range(i, 8)}
        self.totals = [let(zero) for _ in range(SUMS - COUNT)]

    @inline
    def add(self, weight: Any, arm: V3, first: V3, second: V3, residual: Any) -> None:
        """The symmetric product of two rows: derivatives in the shift, turn and scaling, and the residual."""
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
        for (i, j), cell in [*self.matrix.items(), *(((8, j), x) for j, x in enumerate(self.totals))]:
            value = across(add, cell) if is_vector(cell) else cell
            for column in {8 * i + j, 8 * j + i} if i < 8 else [COUNT + j]:
                put(at(sums, task, column), value)


@inline
def _write_gaps(gaps: Any, number: Any, rows: Any, *values: Any) -> None:
    for row, *own in zip(*map(lanes_of, (rows, *values))):
        for column, value in enumerate(own):
            put(at(gaps, number, row, column), value)


@ti.kernel
def pair_sums(
    width: Static, crossed: Static,
    points: Reals2, weights: Reals1, poses: Reals3, nearest: Longs1, anchors: Reals2, patches: Reals2,
    settings: Reals2, own: Reals2, sums: Reals2, gaps: Reals3, blocks: Int,
):  # fmt: skip
    for task in range(sums.shape[0]):
        number, begin, count = task // blocks, task % blocks * ti.static(_BLOCKS[width]), points.shape[0]
        zero, pose, scale = (
            ti.cast(0 * lanes_from(0, width), float),
            _Pose(poses, number),
            settings[number, SCALE],
        )
        total, nothing, mesh = _Sums(zero), V3(zero, zero, zero), patches.shape[1] == 3
        for group in range((ti.min(ti.static(_BLOCKS[width]), count - begin) + width - 1) // width):
            wanted = lanes_from(begin + group * width, width)
            rows = minimum(wanted, count - 1)
            found = ti.cast(_read(nearest, number * count + rows), ti.i32)
            patch, arm = maximum(found, 0), pose.turn(_three(points, rows))
            offset = (
                arm + (pose.shift - _three(anchors, where(mesh, number * count + rows, patch))) * pose.shrink
            )
            rank, rough, reach = zero + 1.0, zero, zero + settings[number, ROUNDING]
            if not mesh:
                rank, reach = _read(patches, patch, RANK), _read(patches, patch, REACH) * pose.shrink
                rough = _read(patches, patch, ROUGH) * (pose.shrink * settings[number, LENIENCE])
            side, square, ranks = V3(offset.x, offset.y, offset.z), zero, _most(rank)
            for k in range(ranks):
                axis = _three(patches, patch, 3 * k)
                height = where(rank > k, dot(axis, offset), 0.0)
                square = square + height * height
                side.set(side - axis * height)
            aside = root(dot(side, side))
            beyond = where(rank < 3.0, maximum(aside - reach, 0.0), 0.0)
            distance, spread = root(square + beyond * beyond), root(scale * scale + rough * rough)
            if gaps.shape[0] > 0:
                _write_gaps(gaps, number, rows, where(found >= 0, distance, NAN), spread)
                continue
            pull, ratio = settings[number, PULL] > 0, distance / (spread * settings[number, WIDEN])
            used = (
                (wanted < count)
                & (found >= 0)
                & (ratio < 6.0)
                & (where(pull, zero, beyond * beyond) <= square)
            )
            ratio = where(used, ratio, 0.0)
            trust = where(used, _read(weights, rows) * _welsch(ratio), 0.0)
            weight = trust * (scale * scale) / (spread * spread)
            total.tally(trust, weight, weight * ratio)
            arm.set(choose(used, arm, nothing))
            for k in range(ranks):
                axis = _three(patches, patch, 3 * k)
                residual = dot(axis, offset)
                if pull:
                    past = (rank == 1.0) & (beyond > 0.0)
                    axis.set(
                        choose(past, (axis * residual + side * (beyond / aside)) * (1.0 / distance), axis)
                    )
                    residual = where(past, distance, residual)
                axis.set(choose(used, axis, nothing))
                twin = V3(zero, zero, zero)
                if ti.static(crossed):  # The part of the axis that the scan's patch measures too.
                    ours = _read(own, rows, RANK)
                    for j in range(_most(ours)):
                        other = pose.turn(_three(own, rows, 3 * j))
                        twin.set(twin + other * where(ours > j, dot(other, axis), 0.0))
                total.add(
                    where(rank > k, weight, 0.0),
                    arm,
                    axis,
                    twin if ti.static(crossed) else axis,
                    where(used, residual, 0.0),
                )
        total.write(sums, task)


@ti.kernel
def place_scan(points: Reals2, poses: Reals3, placed: Reals2):
    for task in range(poses.shape[0] * ((points.shape[0] + 63) // 64)):
        number, begin = task % poses.shape[0], task // poses.shape[0] * 64
        for row in range(begin, ti.min(begin + 64, points.shape[0])):
            for i in ti.static(range(3)):
                axis = V3(poses[number, i, 0], poses[number, i, 1], poses[number, i, 2])
                placed[number * points.shape[0] + row, i] = (
                    dot(axis, _three(points, row)) + poses[number, i, 3]
                )


def placed(poses: Tensor, points: Tensor) -> Tensor:
    """(S * P, 3): the points under each pose."""
    result = empty(points, len(poses) * len(points), 3)
    with backend.active(points.device) as active:
        launch(
            active,
            place_scan,
            torch.float64,
            (),
            points.contiguous(),
            poses.contiguous(),
            result,
            serial=True,
        )
    return result


def accumulate(
    pairs: PosedPairs, settings: Tensor, own: Tensor | None = None, gaps: Tensor | None = None
) -> Tensor:
    """The sums (S, SUMS) under `settings` (S, 5).

    With `own` (P, PATCH), the scan's patches, one factor of each product comes from those.
    """
    inputs = [x if x is None else x.contiguous() for x in (*pairs, settings, own)]
    with backend.active(settings.device) as active:
        small = own is not None or len(pairs.nearest) <= _FEW
        width = 8 if active.variant.wide else 1
        blocks = -(-len(pairs.points) // _BLOCKS[width])
        sums = empty(settings, len(settings), blocks, SUMS)
        launch(
            active,
            pair_sums,
            torch.float64,
            (width, own is not None),
            *inputs,
            sums,
            gaps,
            blocks,
            serial=small,
        )
    return sums.sum(1)


def gaps_of(pairs: PosedPairs, settings: Tensor) -> Tensor:
    """(S, P, 2): each point's distance, and its robust scale. NaN for a point that is not finite."""
    gaps = empty(settings, len(settings), len(pairs.points), 2)
    accumulate(pairs, settings, gaps=gaps)
    return gaps


def normal_matrix(sums: Tensor) -> Tensor:
    """(..., 7, 7), of a step's shift, turn and scaling, from what `accumulate` gives."""
    return sums[..., :COUNT].unflatten(-1, (8, 8))[..., :7, :7]
