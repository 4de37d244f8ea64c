"""Fast, exact, differentiable distance and neighbour queries for PyTorch."""

import importlib as _importlib
import types as _types

from geomtaichi import plot, samples
from geomtaichi.contact.losses import collision_loss, self_collision_loss
from geomtaichi.fitting import FitStep, MeshFit, MeshOptimizer, Untangled, fit_mesh, untangle
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.io import load_mesh, load_points, save_mesh
from geomtaichi.losses.distances import chamfer_loss, point_mesh_loss
from geomtaichi.losses.regularizers import arap_loss, edge_loss, laplacian_loss, normal_consistency_loss
from geomtaichi.mesh.batches import collate
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.conversions import as_mesh
from geomtaichi.mesh.normals import face_normals, vertex_normals
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.mesh.sampling import SurfaceSamples, interpolate, sample_surface
from geomtaichi.mesh.topology import MeshTopology, mesh_edges
from geomtaichi.metrics.matching import Matching, emd_loss, match_points
from geomtaichi.metrics.scores import Comparison, compare
from geomtaichi.metrics.volumes import volume_iou
from geomtaichi.ops import (
    ClosestPoint,
    DistanceJacobian,
    MeshDistance,
    Neighbors,
    RayHit,
    Voxels,
    closest_point,
    contains,
    edge_point_distance,
    estimate_normals,
    face_point_distance,
    farthest_points,
    intersections,
    knn,
    mesh_distance,
    orient_faces,
    point_distance,
    point_edge_distance,
    point_face_distance,
    point_face_jacobian,
    raycast,
    self_intersections,
    signed_distance,
    visible,
    voxel_downsample,
    winding_number,
)
from geomtaichi.registration import Registration, register
from geomtaichi.render.cameras import Camera
from geomtaichi.render.outlines import silhouette_loss
from geomtaichi.render.raster import Fragments, rasterize
from geomtaichi.render.silhouettes import antialias, silhouette
from geomtaichi.status import Status
from geomtaichi.stored import publish as _publish
from geomtaichi.surfaces.isosurfaces import isosurface
from geomtaichi.surfaces.orientation import orient_normals
from geomtaichi.surfaces.poisson import poisson_field
from geomtaichi.surfaces.reconstruction import reconstruct
from geomtaichi.surfaces.remeshing import Remeshed, decimate, remesh
from geomtaichi.surfaces.subdivision import subdivide
from geomtaichi.surfaces.welding import Welded, components, weld

__version__ = "0.2.0"

__all__ = [
    "Camera",
    "ClosestPoint",
    "Comparison",
    "DistanceJacobian",
    "FitStep",
    "Fragments",
    "Matching",
    "Mesh",
    "MeshDistance",
    "MeshFit",
    "MeshIndex",
    "MeshOptimizer",
    "MeshTopology",
    "Neighbors",
    "PointIndex",
    "RayHit",
    "Registration",
    "Remeshed",
    "Status",
    "SurfaceSamples",
    "Untangled",
    "Voxels",
    "Welded",
    "antialias",
    "arap_loss",
    "as_mesh",
    "chamfer_loss",
    "closest_point",
    "collate",
    "collision_loss",
    "compare",
    "components",
    "contains",
    "decimate",
    "edge_loss",
    "edge_point_distance",
    "emd_loss",
    "estimate_normals",
    "face_normals",
    "face_point_distance",
    "farthest_points",
    "fit_mesh",
    "ico_sphere",
    "interpolate",
    "intersections",
    "isosurface",
    "knn",
    "laplacian_loss",
    "load_mesh",
    "load_points",
    "match_points",
    "mesh_distance",
    "mesh_edges",
    "normal_consistency_loss",
    "orient_faces",
    "orient_normals",
    "plot",
    "point_distance",
    "point_edge_distance",
    "point_face_distance",
    "point_face_jacobian",
    "point_mesh_loss",
    "poisson_field",
    "rasterize",
    "raycast",
    "reconstruct",
    "register",
    "remesh",
    "sample_surface",
    "samples",
    "save_mesh",
    "self_collision_loss",
    "self_intersections",
    "signed_distance",
    "silhouette",
    "silhouette_loss",
    "subdivide",
    "untangle",
    "vertex_normals",
    "visible",
    "volume_iou",
    "voxel_downsample",
    "weld",
    "winding_number",
]
_publish(__name__, __all__)


def __getattr__(name: str) -> _types.ModuleType:
    if name in ("compat", "theseus"):  # Loaded on demand: theseus need not be installed.
        return _importlib.import_module(f"geomtaichi.{name}")
    raise AttributeError(f"module 'geomtaichi' has no attribute {name!r}")
