"""The public distance functions. Each checks its arguments, searches, and evaluates what was found."""

from geomtaichi.ops.clouds import Voxels, estimate_normals, voxel_downsample
from geomtaichi.ops.crossings import intersections, self_intersections
from geomtaichi.ops.edges import edge_point_distance, point_edge_distance
from geomtaichi.ops.faces import (
    ClosestPoint,
    closest_point,
    contains,
    face_point_distance,
    point_face_distance,
    signed_distance,
    winding_number,
)
from geomtaichi.ops.farthest import farthest_points
from geomtaichi.ops.jacobian import DistanceJacobian, point_face_jacobian
from geomtaichi.ops.mesh_distance import MeshDistance, mesh_distance
from geomtaichi.ops.neighbors import Neighbors, knn
from geomtaichi.ops.orient import orient_faces
from geomtaichi.ops.paired import point_distance
from geomtaichi.ops.rays import RayHit, raycast, visible

__all__ = [
    "ClosestPoint",
    "DistanceJacobian",
    "MeshDistance",
    "Neighbors",
    "RayHit",
    "Voxels",
    "closest_point",
    "contains",
    "edge_point_distance",
    "estimate_normals",
    "face_point_distance",
    "farthest_points",
    "intersections",
    "knn",
    "mesh_distance",
    "orient_faces",
    "point_distance",
    "point_edge_distance",
    "point_face_distance",
    "point_face_jacobian",
    "raycast",
    "self_intersections",
    "signed_distance",
    "visible",
    "voxel_downsample",
    "winding_number",
]
