"""Edge weights, and the weighted Laplacian that they define."""

import torch
from torch import Tensor

from geomtaichi.checks import check_choice
from geomtaichi.mesh.normals import area_vectors, corner_dots, unit_corners
from geomtaichi.mesh.rows import sum_corners, take_corners
from geomtaichi.mesh.topology import MeshTopology
from geomtaichi.mesh.vectors import divide, length


def edge_vectors(verts: Tensor, edges: Tensor) -> Tensor:
    """(..., E, 3), from each edge's first end to its second; zero for padding."""
    start, end = take_corners(verts, edges).unbind(-2)
    return end - start


def edge_weights(verts: Tensor, topology: MeshTopology, method: str) -> Tensor:
    """(..., E): 1 if "uniform"; if "cotangent", summed over the angles opposite. Zero for padding."""
    check_choice("method", method, "uniform", "cotangent")
    if method == "uniform":
        return (topology.edges[..., 0] >= 0).to(verts.dtype)
    corners, _ = unit_corners(verts, topology.faces)
    area = length(area_vectors(corners))[..., None]
    # Derivatives of the quotient hold powers of the area, which for a sliver would be out of range.
    scale = torch.where(area == 0, 1, area).detach()
    cotangents = divide(corner_dots(corners) / scale, 2 * area / scale)
    return sum_corners(cotangents[..., None], topology.face_edges, topology.edges.shape[-2])[..., 0]


def laplacian(verts: Tensor, edges: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Per vertex i, the sums over its neighbours j of w (v_j - v_i), (..., V, 3), and of w, (..., V, 1)."""
    pull = weights[..., None] * edge_vectors(verts, edges)
    count = verts.shape[-2]
    total = sum_corners(weights[..., None, None], edges, count)
    return sum_corners(torch.stack([pull, -pull], -2), edges, count), total
