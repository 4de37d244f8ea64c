"""pytorch3d's mesh regularisers. Each averages within a mesh, then over the batch, empty meshes included."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import RING_OFFSET, ROOT_AREA, SIZE
from geomtaichi.compat.pytorch3d.structures.meshes import padded_mesh
from geomtaichi.core.checks import check_choice
from geomtaichi.core.gathers import sum_corners, take_corners
from geomtaichi.core.reductions import reduce_batch
from geomtaichi.core.vectors import divide
from geomtaichi.losses.regularizers import edge_loss, normal_consistency_loss
from geomtaichi.mesh.laplacian import edge_weights, ring_sums
from geomtaichi.mesh.topology import checked_topology


def mesh_edge_loss(meshes: Any, target_length: float = 0.0) -> Tensor:
    """The mean over edges of (length - target_length)^2."""
    return edge_loss(*padded_mesh(meshes), target_length=target_length)


def mesh_laplacian_smoothing(meshes: Any, method: str = "uniform") -> Tensor:
    """The mean length of the vertices' Laplacian vectors: "uniform", "cot" or "cotcurv".

    The weights are constants for the gradient.
    """
    check_choice("method", method, "uniform", "cot", "cotcurv")
    verts, topology = checked_topology(*padded_mesh(meshes))
    fixed, faces, count = verts.detach(), topology.faces, verts.shape[1]
    weights = edge_weights(fixed, topology, "uniform" if method == "uniform" else "cotangent")
    sums = ring_sums(verts, topology.edges, weights)
    if (
        method == "cotcurv"
    ):  # Divide by four times the area round each vertex, in two factors that are in range.
        sizes = SIZE.sums(faces, faces, count, fixed).nan_to_num(1)
        areas = divide(ROOT_AREA.rows(faces, fixed)[..., None], take_corners(sizes, faces)).square()
        sums = torch.cat([divide(sums[..., :3], sizes), 2 * sum_corners(areas, faces, count) * sizes], -1)
    return reduce_batch(
        RING_OFFSET[False].total(None, sums) / meshes.num_verts_per_mesh().clamp(min=1), "mean"
    )


def mesh_normal_consistency(meshes: Any) -> Tensor:
    """The mean of 1 - cos(bend) over pairs of faces that share an edge."""
    return normal_consistency_loss(*padded_mesh(meshes))
