"""Mirrors the neighbour, sampling and alignment functions of `pytorch3d.ops`."""

from geomtaichi.compat.pytorch3d.normals import (
    estimate_pointcloud_local_coord_frames,
    estimate_pointcloud_normals,
)
from geomtaichi.compat.pytorch3d.ops.alignment import (
    ICPSolution,
    SimilarityTransform,
    corresponding_points_alignment,
    iterative_closest_point,
)
from geomtaichi.compat.pytorch3d.ops.knn import KNN as KNN
from geomtaichi.compat.pytorch3d.ops.knn import ball_query, knn_gather, knn_points
from geomtaichi.compat.pytorch3d.ops.sampling import sample_farthest_points, sample_points_from_meshes
from geomtaichi.stored import publish

__all__ = [
    "ICPSolution",
    "SimilarityTransform",
    "ball_query",
    "corresponding_points_alignment",
    "estimate_pointcloud_local_coord_frames",
    "estimate_pointcloud_normals",
    "iterative_closest_point",
    "knn_gather",
    "knn_points",
    "sample_farthest_points",
    "sample_points_from_meshes",
]
publish(__name__, ["KNN", *__all__])
