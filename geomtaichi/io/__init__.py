"""Meshes and point clouds in files. docs/files.md gives the formats and their rules."""

from geomtaichi.io.load import load_mesh, load_points
from geomtaichi.io.save import save_mesh

__all__ = ["load_mesh", "load_points", "save_mesh"]
