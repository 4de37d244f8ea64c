"""Mirrors the neighbour and sampling functions of `pytorch3d.ops`."""

from geomtaichi.compat.pytorch3d.ops.knn import KNN as KNN
from geomtaichi.compat.pytorch3d.ops.knn import ball_query, knn_gather, knn_points
from geomtaichi.compat.pytorch3d.ops.sampling import sample_farthest_points, sample_points_from_meshes
from geomtaichi.naming import publish

__all__ = ["ball_query", "knn_gather", "knn_points", "sample_farthest_points", "sample_points_from_meshes"]
publish(__name__, ["KNN"])
