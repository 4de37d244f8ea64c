"""Losses that keep a mesh well shaped.

Each takes `verts` (..., V, 3) and either `faces` (..., F, 3) or their `MeshTopology`, and averages within
each mesh. `reduction` then takes the "mean" or "sum" over the leading dimensions, or keeps them ("none").
"""

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BEND, EDGE_ERROR, RING_OFFSET, WINGS
from geomtaichi.autograd.functions.rotations import STRAIN, vertex_rotations
from geomtaichi.core.checks import as_floats, batch_shape, check_shape
from geomtaichi.core.reductions import mean_by, reduce_batch
from geomtaichi.core.value_checks import require
from geomtaichi.mesh.laplacian import edge_weights, ring_sums
from geomtaichi.mesh.topology import MeshTopology, checked_topology


def edge_loss(
    verts: Tensor,
    faces: Tensor | MeshTopology,
    *,
    target_length: float | Tensor = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The mean over edges of (length - target_length)^2, for `verts` (..., V, 3), `faces` (..., F, 3).

    `target_length` is a number, or a tensor (..., E) or (..., 1) in the order of `mesh_edges(faces)`.
    `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    verts, topology = checked_topology(verts, faces)
    edges, targets = topology.edges, None
    if isinstance(target_length, Tensor):
        verts, target_length = as_floats(verts=verts, target_length=target_length)
        batch_shape(verts=verts.shape[:-2], faces=edges.shape[:-2], target_length=target_length.shape[:-1])
        if target_length.ndim and target_length.shape[-1] != 1:
            if not isinstance(
                faces, MeshTopology
            ):  # Its edges are padded, as no shape may depend on their values.
                spare = target_length.shape[-1] - (edges[..., 0] >= 0).sum(-1)
                message = (
                    "target_length must have shape (..., E), with a length for each of mesh_edges(faces)"
                )
                target_length = require(target_length, (spare >= 0) & (spare == 0).any(), message)
                edges = edges[..., : target_length.shape[-1], :]
            check_shape("target_length", target_length, edges.shape[-2])
        targets = target_length[..., None].expand(*target_length.shape[:-1], edges.shape[-2], 1)
    elif target_length != 0:
        targets = verts.new_ones(edges.shape[-2], 1) * target_length
    return reduce_batch(EDGE_ERROR.total(edges, verts, targets, mean=True), reduction)


def laplacian_loss(
    verts: Tensor,
    faces: Tensor | MeshTopology,
    *,
    method: str = "uniform",
    squared: bool = True,
    reduction: str = "mean",
) -> Tensor:
    """The mean squared distance from each vertex to the weighted mean of its neighbours.

    `verts` is (..., V, 3) and `faces` (..., F, 3); unused vertices do not count. "uniform" weights also
    even out the triangles; "cotangent" weights measure bending alone, and are differentiated too.
    `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    verts, topology = checked_topology(verts, faces)
    sums = ring_sums(verts, topology.edges, edge_weights(verts, topology, method))
    return reduce_batch(RING_OFFSET[bool(squared)].total(None, sums, mean=True), reduction)


def normal_consistency_loss(
    verts: Tensor, faces: Tensor | MeshTopology, *, reduction: str = "mean"
) -> Tensor:
    """The mean of 1 - cos(bend) over all pairs of faces that share an edge: 0 if flat, 2 if folded shut.

    `verts` is (..., V, 3) and `faces` (..., F, 3). Winding is ignored. A face with no area has no
    normal, and is in no pair. `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    verts, topology = checked_topology(verts, faces)
    sums = WINGS.sums(topology.faces, topology.face_edges, topology.edges.shape[-2], verts)
    return reduce_batch(BEND.total(None, sums, mean=True), reduction)


def arap_loss(
    verts: Tensor,
    rest_verts: Tensor,
    faces: Tensor | MeshTopology,
    *,
    method: str = "uniform",
    reduction: str = "mean",
) -> Tensor:
    """The as-rigid-as-possible energy of `verts` against `rest_verts`, both (..., V, 3).

    Each vertex turns its rest edges by the rotation that fits them best. The loss is the weighted mean of
    |edge - turned rest edge|^2 over both ends of the edges of `faces` (..., F, 3), so rigid motion is free.
    Weights are "uniform", or "cotangent" on the rest pose with negative ones set to zero.
    `reduction` is "mean", "sum" or "none", over the leading dimensions. Derivatives of any order are right,
    at the rest pose too, wherever the best rotations are unique.

    The energy is from Sorkine and Alexa, "As-Rigid-As-Possible Surface Modeling", SGP 2007.
    """
    verts, topology = checked_topology(verts, faces)
    edges = topology.edges
    check_shape("rest_verts", rest_verts, verts.shape[-2], 3)
    verts, rest_verts = as_floats(verts=verts, rest_verts=rest_verts)
    batch_shape(verts=verts.shape[:-2], rest_verts=rest_verts.shape[:-2], faces=edges.shape[:-2])
    weights = edge_weights(rest_verts, topology, method)
    weights = weights if weights is None else torch.where(weights >= 0, weights, 0)
    fixed = verts.detach(), rest_verts.detach(), edges, weights if weights is None else weights.detach()
    inputs = verts, rest_verts, weights, vertex_rotations(*fixed).flatten(-2)
    energy = STRAIN.total(edges, *inputs, mean=weights is None, size=verts.shape[-2])
    return reduce_batch(energy if weights is None else mean_by(energy[..., None], weights[..., 0]), reduction)
