"""Mirrors `pytorch3d.utils`."""

import torch

from geomtaichi.compat.pytorch3d.structures import Meshes
from geomtaichi.mesh import primitives

__all__ = ["ico_sphere"]


def ico_sphere(level: int = 0, device: torch.device | str | None = None) -> Meshes:
    """A unit sphere of 20 * 4**level faces, as a batch of one mesh."""
    verts, faces = primitives.ico_sphere(level, device=device)
    return Meshes([verts], [faces])
