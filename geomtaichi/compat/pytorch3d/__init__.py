"""pytorch3d's geometry functions: import from `geomtaichi.compat.pytorch3d` in place of `pytorch3d`."""

from geomtaichi.compat.pytorch3d import io, loss, ops, structures, utils

__all__ = ["io", "loss", "ops", "structures", "utils"]
