"""One damped Gauss-Newton step for each pose, from the sums of `residuals`. All in float64.

In torch this is some sixty operations on tiny tensors, which take longer than the search.
"""

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    V3,
    cells,
    clamp,
    cross,
    dot,
    flat,
    maximum,
    minimum,
    put,
    root,
    split,
    spread,
    store,
    vector,
    where,
)
from geomtaichi_kernels.registration.residuals import COUNT, RATIO, SCALE, WEIGHT
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Int, Real, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

# A pose's limits: the lowest and highest robust scale to aim for; a residual that counts as none; and
# whether the pose has come to rest.
LOWEST, HIGHEST, NEGLIGIBLE, SETTLED = range(4)
_SHRINK, _QUICK_SHRINK = 0.7, 0.4  # The most that the scale narrows in a step, and in one that hardly moves.
SCALE_PER_MEAN = 4.0  # With this, the scale settles near three deviations of Gaussian noise.


@ti.func
def _solve(work: Static, pose: Int, size: Int):
    """Gauss-Jordan elimination, which needs no pivoting as the matrix is positive definite."""
    for pivot in range(size):
        inverse = 1.0 / maximum(work[pose, pivot, pivot], 1e-30)
        line = vector(cells(work, pose, pivot, 8))
        for row in range(size):
            factor = where(row == pivot, 0.0, work[pose, row, pivot] * inverse)
            store(work, pose, row, split(vector(cells(work, pose, row, 8)) - spread(factor, 8) * line))
    for row in range(size):
        work[pose, row, 7] = work[pose, row, 7] / maximum(work[pose, row, row], 1e-30)


@ti.func
def _move(poses: Static, pose: Int, work: Static):
    """Apply the step in the last row of `work`. The turn is Cayley's, about the scan's centre."""
    first = V3(poses[pose, 0, 0], poses[pose, 0, 1], poses[pose, 0, 2])
    size, growth = root(dot(first, first)), 1.0 + clamp(work[pose, 7, 6], -0.2, 0.2)
    half = V3(work[pose, 7, 3], work[pose, 7, 4], work[pose, 7, 5]) * 0.5
    for i in range(3):
        old = V3(poses[pose, 0, i], poses[pose, 1, i], poses[pose, 2, i])
        swing = cross(half, old)
        new = (old + (swing + cross(half, swing)) * (2.0 / (1.0 + dot(half, half)))) * growth
        poses[pose, 0, i], poses[pose, 1, i], poses[pose, 2, i] = new.x, new.y, new.z
        poses[pose, i, 3] = poses[pose, i, 3] + size * work[pose, 7, i]


@ti.kernel
def pose_step(
    sums: Reals2, basis: Reals3, poses: Reals3, settings: Reals2, limits: Reals2, work: Reals3, damping: Real
):
    for pose in range(poses.shape[0]):
        # What has settled stays put, so that it does not depend on the other poses.
        if limits[pose, SETTLED] == 0.0:
            own, size = pose % basis.shape[0], basis.shape[2]
            share = 1.0 / maximum(sums[pose, WEIGHT], 1e-200)
            variance, scale = sums[pose, 63] * share, settings[pose, SCALE]
            first = own * 7 * size  # Offsets spare a GPU's thread the loads of each array's shape.
            for b in range(8):
                for i in range(7):
                    entry = where(b == 7, sums[pose, 8 * i + 7] * share, 0.0)
                    # Damping holds still what the shape leaves free, and fades with the error. The shift's is
                    # capped, so that a distant scan comes over before it turns.
                    hold = minimum(damping + 0.1 * variance, where(i < 3, 0.1, 1e300))
                    for j in range(where(b < size, 7, 0)):
                        entry += (sums[pose, 8 * i + j] * share + where(i == j, hold, 0.0)) * flat(
                            basis, first + j * size + b
                        )
                    for a in range(size):
                        cell = (pose * 8 + a) * 8 + b
                        before = where(i == 0, 0.0, flat(work, cell))
                        put(flat(work, cell), before + flat(basis, first + i * size + a) * entry)
            _solve(work, pose, size)
            gain = 0.0
            for i in range(7):
                step = 0.0
                for a in range(size):
                    step -= basis[own, i, a] * work[pose, a, 7]
                work[pose, 7, i] = step
                gain -= step * sums[pose, 8 * i + 7] * share
            _move(poses, pose, work)
            asked = where(sums[pose, WEIGHT] > 0.0, SCALE_PER_MEAN * scale * sums[pose, RATIO] * share, scale)
            least = scale * where(gain < 0.1 * variance, _QUICK_SHRINK, _SHRINK)
            narrowed = maximum(clamp(asked, limits[pose, LOWEST], limits[pose, HIGHEST]), least)
            still = gain * sums[pose, COUNT] <= variance + limits[pose, NEGLIGIBLE] ** 2
            settings[pose, SCALE] = narrowed
            limits[pose, SETTLED] = where(still and narrowed > 0.9 * scale, 1.0, 0.0)


def advance(
    sums: Tensor, basis: Tensor, poses: Tensor, settings: Tensor, limits: Tensor, damping: float
) -> None:
    """Step `poses` (S, 3, 4) within `basis` (7, n) or (S, 7, n), and narrow the scale in `settings`.

    A pose is marked as settled in `limits` (S, 4) once its step is less than its standard error, and its
    scale has stopped shrinking. All three change in place.
    """
    work, basis = empty(poses, len(poses), 8, 8), basis[None].contiguous()
    with backend.active(poses.device) as active:
        values = sums, basis, poses, settings, limits, work, damping
        launch(active, pose_step, torch.float64, (), *values, serial=True)
