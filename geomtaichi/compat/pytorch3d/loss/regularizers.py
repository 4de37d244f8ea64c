"""pytorch3d's mesh regularisers. Each averages within a mesh, then over the batch, empty meshes included."""

from typing import Any

from torch import Tensor

from geomtaichi.checks import check_choice
from geomtaichi.compat.pytorch3d.structures.meshes import verts_and_topology
from geomtaichi.losses import edge_loss, normal_consistency_loss
from geomtaichi.losses.reductions import reduce_batch
from geomtaichi.losses.regularizers import finite_mesh
from geomtaichi.mesh.laplacian import edge_weights, laplacian
from geomtaichi.mesh.normals import corner_areas
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import divide, length


def mesh_edge_loss(meshes: Any, target_length: float = 0.0) -> Tensor:
    """The mean over edges of (length - target_length)^2."""
    return edge_loss(*verts_and_topology(meshes), target_length=target_length)


def mesh_laplacian_smoothing(meshes: Any, method: str = "uniform") -> Tensor:
    """The mean length of the vertices' Laplacian vectors: "uniform", "cot" or "cotcurv".

    The weights are constants for the gradient.
    """
    check_choice("method", method, "uniform", "cot", "cotcurv")
    verts, topology, flaw = finite_mesh(*verts_and_topology(meshes))
    weights = edge_weights(verts.detach(), topology, "uniform" if method == "uniform" else "cotangent")
    pull, total = laplacian(verts, topology.edges, weights)
    if method == "cotcurv":
        areas, scale = corner_areas(verts.detach(), topology.faces)
        pull = pull / scale
        total = 4 * sum_corners(length(areas)[..., None], topology.faces, verts.shape[1]) * scale
    losses = length(divide(pull, total)).sum(1) / meshes.num_verts_per_mesh().clamp(min=1)
    return reduce_batch(losses + flaw, "mean")


def mesh_normal_consistency(meshes: Any) -> Tensor:
    """The mean of 1 - cos(bend) over pairs of faces that share an edge."""
    return normal_consistency_loss(*verts_and_topology(meshes))
