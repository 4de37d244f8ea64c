"""Whether the first column of a table with no header may number or time its points."""

import numpy as np

_LARGEST_X = 1e8  # No map reaches further, but clocks that count from 1970 do.
_FEW = 8  # Fewer rows than this may be in order by chance.


def may_be_labels(verts: np.ndarray, further: np.ndarray) -> bool:
    """`verts` (P, 3) are the first three columns of numbers, and `further` (N, C) a sample of the others."""
    x, y, z = verts[np.isfinite(verts).all(1)].T
    if len(x) == 0:
        return False
    if abs(x).min() > _LARGEST_X > max(abs(y).max(), abs(z).max()):
        return True
    if _whole(x) and len(x) > 2 and (np.diff(x[:100]) > 0).all():
        return True
    if np.ptp(x) == 0 or _normals_or_colors(further):
        return False
    fourth = further[:, 0]
    if _whole(x) and not any(map(_whole, (y, z, fourth))):
        return True
    intensity = _whole(fourth) and np.ptp(fourth) > 0 and not (_whole(x) or (_whole(y) and _whole(z)))
    return not intensity and _runs_one_way(x) and not _is_grid(x, y)


def _whole(values: np.ndarray) -> bool:
    return np.array_equal(values, values.round(), equal_nan=True)


def _normals_or_colors(further: np.ndarray) -> bool:
    """Whether the further columns are all threes of them, which leaves no column over for z."""
    threes = further.shape[1] in (3, 6)
    return threes and (abs(further[:, :3]).max() <= 1 or _whole(further[:, :3]))


def _runs_one_way(values: np.ndarray) -> bool:
    """As a clock or a count does, which may jitter or start again once. Scan lines start again many times."""
    steps = np.diff(values)
    if len(values) < _FEW or abs(steps).sum() > 3 * np.ptp(values):
        return False
    return bool(max(np.mean(steps >= 0), np.mean(steps <= 0)) >= 0.8)


def _is_grid(x: np.ndarray, y: np.ndarray) -> bool:
    columns, rows = len(np.unique(x)), len(np.unique(y))
    return columns < len(x) and columns * rows <= 2 * len(x)
