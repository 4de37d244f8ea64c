"""What rounding does to coordinates."""

import numpy as np
import torch


def rounding_error(verts: np.ndarray, dtype: torch.dtype = torch.float32) -> float:
    """The most that a float64 coordinate moves when it is stored as `dtype`."""
    exact = torch.from_numpy(verts)
    return float((exact.to(dtype) - exact).abs().max())


def fits_float32(verts: np.ndarray) -> bool:
    return rounding_error(verts) == 0
