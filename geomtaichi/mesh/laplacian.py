"""Edge weights, and the weighted Laplacian that they define."""

from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import COTANGENTS, RING_SUMS, span
from geomtaichi.core.checks import check_choice
from geomtaichi.core.gathers import take_corners
from geomtaichi.mesh.topology import Topology


def edge_vectors(verts: Tensor, edges: Tensor) -> Tensor:
    """(..., E, 3), from each edge's first end to its second; zero for padding."""
    return span(take_corners(verts, edges))


def edge_weights(verts: Tensor, topology: Topology, method: str) -> Tensor | None:
    """None if "uniform"; if "cotangent", (..., E, 1), summed over the angles opposite each edge."""
    check_choice("method", method, "uniform", "cotangent")
    if method == "uniform":
        return None
    return COTANGENTS.sums(topology.faces, topology.face_edges, topology.edges.shape[-2], verts)


def ring_sums(verts: Tensor, edges: Tensor, weights: Tensor | None) -> Tensor:
    """(..., V, 4): for vertex i, the sums over its neighbours j of w (v_j - v_i), and then of w."""
    return RING_SUMS.sums(edges, edges, verts.shape[-2], verts, weights)
