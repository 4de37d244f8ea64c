"""Descriptors of local shape, and which matches between them could both be right. All in float32."""

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import clamp, cross, dot, magnitude, maximum, read3, root, where
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Int, Longs2, Real, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

SHELLS, ANGLES, BINS = 2, 3, 8
_BLOCK = 32


@ti.func
def _vote(counts: Static, row: Int, angle: Int, shell: float, value: float):
    """Share a vote between two shells and two bins. Both `shell` and `value` run from 0 to 1."""
    place = clamp(value, 0.0, 0.9999) * (BINS - 1)
    low = ti.i32(place)
    for ring in range(SHELLS):
        share = maximum(1.0 - magnitude(shell * (SHELLS - 1) - ring), 0.0)
        first = (ring * ANGLES + angle) * BINS + low
        counts[row, first] = counts[row, first] + share * (1.0 - (place - low))
        counts[row, first + 1] = counts[row, first + 1] + share * (place - low)


@ti.kernel
def pair_histograms(points: Reals3, normals: Reals3, neighbors: Longs2, counts: Reals2, radius: Real):
    for task in range((counts.shape[0] + _BLOCK - 1) // _BLOCK):
        for row in range(task * _BLOCK, ti.min((task + 1) * _BLOCK, counts.shape[0])):
            point, normal, bulge = read3(points, 0, row), read3(normals, 0, row), 0.0
            for k in range(1, neighbors.shape[1]):
                other = ti.i32(neighbors[row, k])
                if other >= 0:
                    bulge += dot(read3(points, 0, other) - point, normal)
            normal.set(normal * where(bulge > 0.0, -1.0, 1.0))  # Normals have no sign: take the convex side.
            for k in range(1, neighbors.shape[1]):
                other = ti.i32(neighbors[row, k])
                if other >= 0:
                    offset, there = read3(points, 0, other) - point, read3(normals, 0, other)
                    length = maximum(root(dot(offset, offset)), 1e-20)
                    along = offset * (1.0 / length)
                    rise, slope = dot(normal, along), dot(there, along)
                    # On a sphere, one normal is the other's mirror image across the chord.
                    sign = where(dot(normal, there) - 2.0 * rise * slope < 0.0, -1.0, 1.0)
                    shell = clamp(2.0 * length / float(radius) - 0.8, 0.0, 1.0)
                    _vote(counts, row, 0, shell, 0.65 + 0.8 * rise)
                    _vote(counts, row, 1, shell, 0.5 + 0.8 * (sign * slope + rise))
                    _vote(counts, row, 2, shell, 0.5 + 0.8 * sign * dot(cross(normal, along), there))


@ti.kernel
def compatible_matches(ends: Reals3, normals: Reals3, result: Reals2, slack: Real):
    for row in range(result.shape[0]):
        a, b, m, n = read3(ends, 0, row), read3(ends, 1, row), read3(normals, 0, row), read3(normals, 1, row)
        square = float(slack) * float(slack)
        for other in range(result.shape[1]):
            u, v = read3(ends, 0, other) - a, read3(ends, 1, other) - b
            first, second, value = dot(u, u), dot(v, v), 0.0
            # Whether the two lengths differ by less than the slack, with no root.
            excess = first - second + square
            if (excess * excess < 4.0 * square * first) & (first > 4.0 * square):
                p, q = read3(normals, 0, other), read3(normals, 1, other)
                u.set(u * (1.0 / root(first)))
                v.set(v * (1.0 / root(second)))
                here = magnitude(magnitude(dot(m, u)) - magnitude(dot(n, v)))
                there = magnitude(magnitude(dot(p, u)) - magnitude(dot(q, v)))
                between = magnitude(magnitude(dot(m, p)) - magnitude(dot(n, q)))
                value = where(maximum(maximum(here, there), between) < 0.25, 1.0, 0.0)
            result[row, other] = value


def _launch(kernel: object, *values: Tensor | float) -> None:
    with backend.active(values[0].device) as active:  # type: ignore[union-attr]
        launch(active, kernel, torch.float32, (), *values)


def histograms(points: Tensor, normals: Tensor, neighbors: Tensor, radius: float) -> Tensor:
    """Counts (N, C) of the angles between each of `points` (N, 3) and its `neighbors` (N, K), by distance."""
    counts = empty(points, len(points), SHELLS * ANGLES * BINS).zero_()
    _launch(pair_histograms, points[None].contiguous(), normals[None].contiguous(), neighbors, counts, radius)
    return counts


def compatibility(ends: Tensor, normals: Tensor, slack: float) -> Tensor:
    """(M, M): 1 where two matches, with `ends` and `normals` (2, M, 3), keep their length and angles."""
    result = empty(ends, ends.shape[1], ends.shape[1])
    _launch(compatible_matches, ends.contiguous(), normals.contiguous(), result, slack)
    return result
