"""For pytorch3d's users: `install` runs pytorch3d itself on our kernels, and the submodules mirror its
geometry functions for use under `torch.func`."""

import sys
from importlib import import_module
from importlib.util import find_spec

from geomtaichi.compat.pytorch3d import _C, io, loss, ops, structures, utils

__all__ = ["install", "io", "loss", "ops", "structures", "utils"]


def install() -> None:
    """Stand in for pytorch3d's compiled extension, `pytorch3d._C`, in this process. Call it before importing
    pytorch3d. It raises `RuntimeError` if the real extension has already been imported."""
    if sys.modules.setdefault("pytorch3d._C", _C) is not _C:
        raise RuntimeError(
            "pytorch3d has already imported its own extension; call install() before importing it"
        )
    # Python binds only the submodules that it loads itself.
    if "pytorch3d" in sys.modules or find_spec("pytorch3d"):
        vars(import_module("pytorch3d"))["_C"] = _C
