"""Mirrors `pytorch3d.loss`."""

from geomtaichi.compat.pytorch3d.loss.chamfer import chamfer_distance
from geomtaichi.compat.pytorch3d.loss.point_mesh_distance import (
    point_mesh_edge_distance,
    point_mesh_face_distance,
)
from geomtaichi.compat.pytorch3d.loss.regularizers import (
    mesh_edge_loss,
    mesh_laplacian_smoothing,
    mesh_normal_consistency,
)

__all__ = [
    "chamfer_distance",
    "mesh_edge_loss",
    "mesh_laplacian_smoothing",
    "mesh_normal_consistency",
    "point_mesh_edge_distance",
    "point_mesh_face_distance",
]
