"""Sample data that ships with the package: a dolphin, a partial scan of it, and a skinned figure."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geomtaichi.core.checks import check_choice
from geomtaichi.io import load_mesh, load_points
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.primitives import check_dtype
from geomtaichi.samples.figure import Figure
from geomtaichi.stored import publish

__all__ = ["Figure", "dolphin", "dolphin_scan", "dolphin_scan_pose", "path"]
publish(__name__, ["Figure"])

_FILES = {
    "dolphin": "dolphin.ply",
    "dolphin_scan": "dolphin_scan.ply",
    "dolphin_scan_pose": "dolphin_scan_pose.txt",
}


def path(name: str) -> Path:
    """The file of a sample: "dolphin" or "dolphin_scan" (PLY), or "dolphin_scan_pose" (text)."""
    check_choice("name", name, *_FILES)
    # Look beside this package, not on sys.path, where an editable install leaves a copy that goes stale.
    root = Path(__file__).resolve().parents[2]
    installed = root / "geomtaichi_data"
    return (installed if installed.is_dir() else root / "data") / _FILES[name]


def dolphin(*, dtype: torch.dtype = torch.float32, device: torch.device | str | None = None) -> Mesh:
    """A closed mesh of 4,000 vertices and 7,996 faces. It spans -1 to 1 in x, nose towards +x; z is up."""
    return load_mesh(path("dolphin"), dtype=dtype, device=device)


def dolphin_scan(*, dtype: torch.dtype = torch.float32, device: torch.device | str | None = None) -> Tensor:
    """Points (5000, 3) on one side of the dolphin, with noise of 0.002, turned by 18 degrees and shifted."""
    return load_points(path("dolphin_scan"), dtype=dtype, device=device)


def dolphin_scan_pose(
    *, dtype: torch.dtype = torch.float32, device: torch.device | str | None = None
) -> Tensor:
    """The transform (4, 4) that moves the scan onto the dolphin: `scan @ pose[:3, :3].T + pose[:3, 3]`."""
    check_dtype(dtype)
    return torch.as_tensor(np.loadtxt(path("dolphin_scan_pose")), dtype=dtype, device=device)
