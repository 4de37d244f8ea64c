"""What rounding does to coordinates."""

import math

import numpy as np
import torch

_OF_SIZE = 1e-5  # Rounding starts to change a shape at this share of its size.
_ON_A_MAP = 1e5, 1e8  # How far a georeferenced scan lies from the origin, in metres or feet.


def _moves(verts: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The most that any coordinate of each point moves when it is stored as `dtype`."""
    with np.errstate(all="ignore"):
        if dtype == torch.float32:
            gaps = verts.astype(np.float32) - verts
        else:
            gaps = torch.tensor(verts, device="cpu").to(dtype).double().numpy() - verts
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
    # Quantiles of the points that move, so that stray rows such as (0, 0, 0) do not decide.
    rows = np.flatnonzero(moves)
    rows = rows[:: len(rows) // 4096 + 1]
    low, middle, high = np.quantile(verts[rows], [0.05, 0.5, 0.95], 0, method="nearest")
    size = math.hypot(*(high - low).tolist()) or math.hypot(*np.ptp(verts, axis=0).tolist())
    blurred = np.quantile(moves[rows], 0.95, method="nearest") > _OF_SIZE * size > 0
    return worst if blurred or _ON_A_MAP[0] <= abs(middle).max() <= _ON_A_MAP[1] else 0.0
