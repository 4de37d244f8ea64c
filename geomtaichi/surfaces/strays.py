"""Which points of a cloud lie on no surface."""

from torch import Tensor

from geomtaichi.core.statistics import quantile
from geomtaichi.core.vectors import divide
from geomtaichi.ops import Neighbors
from geomtaichi_kernels.clouds.principal import SPREADS, principal_axes

_SPARSE = 3  # A point whose neighbours are this many times as far as is usual may be on no surface.
_FLAT = 0.06  # The most of a neighbourhood's variance that lies across it, if it is a surface.
_MANY_SHEETS = 0.2  # If this share of the sparse points is flat, they are a surface scanned from afar.


def on_surface(points: Tensor, found: Neighbors) -> Tensor:
    """(N,) for distinct `points` (N, 3) of about unit size, and their neighbours among themselves.

    Points that are as dense as most count, and sparser ones too if they form sheets, as outliers do not.
    """
    radii, neighbors = found.distance[:, -1], found.index
    trusted = radii <= _SPARSE * quantile(radii, 0.5)
    if trusted.all():
        return trusted
    variances = principal_axes(neighbors, points.float())[:, SPREADS].square()
    across = divide(variances[:, 0], variances.sum(1))
    even = ~trusted & (radii <= _SPARSE * radii[neighbors].amin(1))
    flat = even & (across[neighbors].mean(1)[neighbors].mean(1) < _FLAT)
    if flat.sum() >= (_MANY_SHEETS * even.sum()).clamp(min=neighbors.shape[1]):
        trusted |= radii <= 2 * quantile(radii[flat], 0.9)
    return trusted
