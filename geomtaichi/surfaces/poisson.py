"""The inside of a cloud with normals, as a field on a grid: a spectral Poisson solve (Peng et al., 2021)."""

from collections.abc import Sequence
from math import ceil, floor, log2, pi, prod
from typing import Any

import torch
from torch import Tensor
from torch.fft import fftfreq, irfftn, rfftfreq, rfftn

from geomtaichi.autograd.functions.mesh_terms import SPLAT
from geomtaichi.autograd.functions.voxels import largest
from geomtaichi.core.checks import as_floats, check_positive, check_shape
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.value_checks import require
from geomtaichi.core.vectors import divide, power_of_two
from geomtaichi.ops import knn
from geomtaichi.ops.alignment import align

MOST_NODES = 1 << 26  # A solve needs about 45 bytes for each in float32.
USUAL_NODES = 1 << 24  # The most that a default spacing gives.
CELL = 0.75  # The default spacing of nodes, over that of the points.
_NEIGHBORS = 12
_MARGIN = 6  # Cells round the points. The solve is periodic, so opposite sides must be kept apart.
_BLUR = 0.7  # The standard deviation of the smoothing, in cells.

Box = Sequence[Sequence[float]]


def _areas(points: Tensor) -> Tensor:
    """(..., N, 1): what each point stands for. A stray among denser points gets no more than twice theirs."""
    squares, index = knn(points, points, min(_NEIGHBORS, int(points.shape[-2])), squared=True)
    areas = squares.mean(-1, keepdim=True) * (2 * pi / squares.shape[-1])
    return areas.minimum(2 * take_corners(areas, index[..., 1:]).mean(-2))


def finest_spacing(box: Box) -> float:
    """The spacing at which a grid round the box has the usual most nodes."""
    sides = [high - low for low, high in zip(*box)]
    spacing = max(sides) / 4096
    while prod(side / spacing + 2 * _MARGIN + 8 for side in sides) > USUAL_NODES:
        spacing *= 1.05
    return spacing


def grid_round(box: Box, spacing: float) -> tuple[Box, list[int]]:
    """Bounds with a margin, and numbers of nodes that are one more than a multiple of eight."""
    first = [floor(low / spacing) - _MARGIN for low in box[0]]
    cells = [8 * ceil((high / spacing + _MARGIN - start) / 8) for high, start in zip(box[1], first)]
    last = [start + count for start, count in zip(first, cells)]
    return [[node * spacing for node in corner] for corner in (first, last)], [count + 1 for count in cells]


def _corner(corner: Any) -> list[float]:
    """Plain numbers never become tensors, whose values a compiler could not read."""
    corner = corner.tolist() if hasattr(corner, "tolist") else corner
    return [float(x) for x in corner] if isinstance(corner, Sequence) else [float(corner)] * 3


def _grid(points: Tensor, spacings: Tensor, spacing: float | None, bounds: Any) -> tuple[Box, list[int]]:
    """Defaults are rounded, so that they stay the same when the points move a little."""
    if bounds is None:
        box = [[sign * largest(sign * axis) for axis in points.detach().unbind(-1)] for sign in (-1, 1)]
    else:
        box = [_corner(x) for x in bounds]
        if [len(corner) for corner in box] != [3, 3] or not all(
            0 < high - low < torch.inf for low, high in zip(*box)
        ):
            raise ValueError("bounds must be two corners that are finite, and rise on every axis")
    if spacing is None:
        if box[0] == box[1]:
            raise ValueError("points have no extent: they all lie in one place")
        spacing = 2 ** (ceil(8 * log2(max(CELL * largest(spacings.detach()), finest_spacing(box)))) / 8)
    if bounds is None:
        return grid_round(box, spacing)
    return box, [max(round((high - low) / spacing), 2) + 1 for low, high in zip(*box)]


def poisson_field(
    points: Tensor, normals: Tensor, *, spacing: float | None = None, bounds: Any = None
) -> tuple[Tensor, Tensor]:
    """A field (..., X, Y, Z) for the solid that `points` (..., N, 3) with outward `normals` enclose, and its
    bounds (2, 3) in float64 if the points are. `isosurface(field, bounds=bounds)` gives the surface.

    The field is about -1/2 inside and 1/2 outside, and its mean at the points is zero. Each point counts by
    the area round it, times the length of its normal. The field is differentiable in both arguments.

    Args:
        spacing: of the nodes. By default it follows that of the points. Over 2^26 nodes are refused.
        bounds: the first and the last node, as two numbers or two points. They must hold all points, with a
            few cells to spare. A batch shares one grid. Give both options to compile without a graph break.
    """
    check_shape("points", points, "N", 3)
    check_shape("normals", normals, points.shape[-2], 3)
    check_positive(spacing=spacing)
    if points.shape[-2] < 2:
        raise ValueError(f"points must have at least 2 rows, got {points.shape[-2]}")
    points, normals = as_floats(points=points, normals=normals)
    points, normals = align(points=points, normals=normals)
    points = require(points, points.isfinite() & normals.isfinite(), "points and normals must be finite")
    unit = power_of_two(points.abs().amax((-2, -1), keepdim=True))
    areas = _areas(points / unit)
    box, sizes = _grid(points, areas.mean(-2, keepdim=True).sqrt() * unit, spacing, bounds)
    if prod(sizes) > MOST_NODES:
        raise ValueError(f"spacing is too fine: it gives {prod(sizes):,} nodes, over the limit of 2^26")
    corners = points.new_tensor(box, dtype=torch.float64)
    cells = [size - 1 for size in sizes]
    steps = corners.diff(dim=0) / corners.new_tensor(cells)
    places = ((points - corners[0]) / steps).to(points.dtype)
    places = require(
        places, (places >= 0) & (places <= places.new_tensor(cells)), "points must lie in bounds"
    )
    areas = areas * (unit / steps.amin()).square().to(areas.dtype)
    weights = areas * torch.linalg.vector_norm(normals, dim=-1, keepdim=True)
    sums = _splatted(places, torch.cat([areas * normals, weights], -1), cells)
    field = _integrated(sums[..., :3], (steps[0] / steps.amin()).to(points.dtype))
    density, axes = sums[..., 3], (-3, -2, -1)
    field = field - divide((field * density).sum(axes, keepdim=True), density.sum(axes, keepdim=True))
    for axis in axes:  # The last node is the first again.
        field = torch.cat([field, field.narrow(axis, 0, 1)], axis)
    return field, corners.to(points.dtype)


def _splatted(places: Tensor, values: Tensor, cells: list[int]) -> Tensor:
    """`values` (..., N, 4) at `places` (..., N, 3), summed on a periodic grid (..., X, Y, Z, 4)."""
    first = places.detach().floor()
    x, y, z = (torch.stack([at, at + 1], -1) % size for at, size in zip(first.long().unbind(-1), cells))
    nodes = (x[..., :, None, None] * cells[1] + y[..., None, :, None]) * cells[2] + z[..., None, None, :]
    nodes = nodes.flatten(-3)
    return SPLAT.sums(nodes[..., :1], nodes, prod(cells), places - first, values).unflatten(-2, cells)


def _integrated(flow: Tensor, steps: Tensor) -> Tensor:
    """The smoothed field whose gradient is nearest to `flow` (..., X, Y, Z, 3), on cells of `steps`."""
    sizes, axes = flow.shape[-4:-1], (-3, -2, -1)
    waves = [
        (2 * pi * frequencies(size, dtype=flow.dtype, device=flow.device) / step).view(-1, *[1] * -(axis + 1))
        for frequencies, size, step, axis in zip((fftfreq, fftfreq, rfftfreq), sizes, steps, axes)
    ]
    # In real pairs, which torch multiplies faster. The Nyquist wave has no derivative.
    divergence = sum(
        torch.view_as_real(rfftn(part, dim=axes)) * (wave * (wave.abs() * step < 0.9999 * pi))[..., None]
        for part, wave, step in zip(flow.unbind(-1), waves, steps)
    )
    squares = waves[0].square() + waves[1].square() + waves[2].square()
    gain = divide((squares * (-0.5 * _BLUR**2)).exp(), squares * steps.prod())
    return irfftn(torch.view_as_complex(divergence * gain[..., None]) * -1j, sizes, axes)
