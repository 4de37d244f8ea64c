"""Losses for fitting meshes and point clouds."""

from geomtaichi.losses.collisions import collision_loss, self_collision_loss
from geomtaichi.losses.distances import chamfer_loss, point_mesh_loss
from geomtaichi.losses.regularizers import arap_loss, edge_loss, laplacian_loss, normal_consistency_loss

__all__ = [
    "arap_loss",
    "chamfer_loss",
    "collision_loss",
    "edge_loss",
    "laplacian_loss",
    "normal_consistency_loss",
    "point_mesh_loss",
    "self_collision_loss",
]
