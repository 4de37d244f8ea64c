"""What rounding does to coordinates."""

import math

import numpy as np
import torch

# Rounding starts to change a shape at this share of its size, or of the distance to a point's neighbours.
_OF_SIZE, _OF_SPACING = 1e-5, 1e-3
_NEIGHBORS, _PROBES, _SAMPLE = 16, 7, 4096


def _moves(verts: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The most that any coordinate of each point moves when it is stored as `dtype`."""
    with np.errstate(all="ignore"):
        if dtype == torch.float32:
            gaps = verts.astype(np.float32) - verts
        else:
            gaps = torch.tensor(verts).to(dtype).double().numpy() - verts
        x, y, z = np.abs(gaps, out=gaps).T
        return np.maximum(np.maximum(x, y), z)


def rounding_error(verts: np.ndarray) -> float:
    return float(_moves(verts, torch.float32).max())


def fits_float32(verts: np.ndarray) -> bool:
    return rounding_error(verts) == 0


def blur(verts: np.ndarray, dtype: torch.dtype) -> float:
    """The most that `dtype` moves one of these finite coordinates, or 0 if that leaves the shape as it is."""
    if len(verts) == 0 or dtype == torch.float64 or (dtype == torch.float32 and verts.dtype == np.float32):
        return 0.0
    moves = _moves(verts, dtype)
    worst = float(moves.max())
    if worst in (0, math.inf):
        return worst
    # Stray rows, such as (0, 0, 0), must not make a far scan look large: judge the points that move, and
    # then those that move most, without the others.
    for least in 0, worst / 1000:
        rows = np.flatnonzero(moves > least)
        sample = rows[:: len(rows) // _SAMPLE + 1]
        size = _size(verts[sample]) or _size(verts)
        if moves[sample].max() > _OF_SIZE * size > 0 or _crowded(verts, moves, rows):
            return worst
    return 0.0


def _size(points: np.ndarray) -> float:
    return math.hypot(*np.ptp(points, axis=0).tolist())


def _crowded(verts: np.ndarray, moves: np.ndarray, rows: np.ndarray) -> bool:
    """Whether most of a few of the `rows` move far, for how close their neighbours are."""
    crowded, x = 0, np.ascontiguousarray(verts[:, 0])
    for row in rows[(np.arange(_PROBES) * 2 + 1) * len(rows) // (2 * _PROBES)]:
        reach = moves[row] / _OF_SPACING
        near = verts[(x >= x[row] - reach) & (x <= x[row] + reach)]
        near = near[np.abs(near - verts[row]).max(1) <= reach]
        crowded += len(near) > _NEIGHBORS and len(np.unique(near[:_SAMPLE], axis=0)) > _NEIGHBORS
    return crowded > _PROBES / 2
