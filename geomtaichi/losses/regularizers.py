"""Losses that keep a mesh well shaped.

Each takes `verts` (..., V, 3) and either `faces` (..., F, 3) or their `MeshTopology`, and averages within
each mesh. `reduction` then takes the "mean" or "sum" over the leading dimensions, or keeps them ("none").
"""

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_shape
from geomtaichi.losses.reductions import mean_by, reduce_batch
from geomtaichi.mesh.laplacian import edge_vectors, edge_weights, laplacian
from geomtaichi.mesh.normals import area_vectors
from geomtaichi.mesh.rotations import vertex_rotations
from geomtaichi.mesh.rows import sum_corners, take_corners
from geomtaichi.mesh.topology import MeshTopology, checked_topology
from geomtaichi.mesh.vectors import divide, length, unit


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
    per_edge = isinstance(target_length, Tensor) and target_length.shape[-1:] not in ((), (1,))
    verts, topology = checked_topology(verts, faces, compact=per_edge)
    real = topology.edges[..., 0] >= 0
    if isinstance(target_length, Tensor):
        if per_edge:
            check_shape("target_length", target_length, real.shape[-1])
        verts, target_length = as_floats(verts=verts, target_length=target_length)
        batch_shape(verts=verts.shape[:-2], faces=real.shape[:-1], target_length=target_length.shape[:-1])
    spans = edge_vectors(verts, topology.edges)
    if isinstance(target_length, Tensor) or target_length != 0:
        errors = torch.where(real, length(spans) - target_length, 0).square()
    else:
        errors = spans.square().sum(-1)
    return reduce_batch(mean_by(errors, real), reduction)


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
    pull, total = laplacian(verts, topology.edges, edge_weights(verts, topology, method))
    offsets = divide(pull, total)
    errors = offsets.square().sum(-1) if squared else length(offsets)
    return reduce_batch(mean_by(errors, total[..., 0] != 0), reduction)


def normal_consistency_loss(
    verts: Tensor, faces: Tensor | MeshTopology, *, reduction: str = "mean"
) -> Tensor:
    """The mean of 1 - cos(bend) over all pairs of faces that share an edge: 0 if flat, 2 if folded shut.

    `verts` is (..., V, 3) and `faces` (..., F, 3). Winding is ignored. A pair with a collapsed face
    scores 1. `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    verts, topology = checked_topology(verts, faces)
    faces, face_edges, count = topology.faces, topology.face_edges, topology.edges.shape[-2]
    normals = unit(area_vectors(take_corners(verts, faces)))
    # Wind each face along the edge at hand. Flat neighbours then cancel, and the sum over an edge's pairs
    # of 1 + m.n follows from the sum of its normals, however many faces meet there.
    turned = (faces.roll(1, -1) - faces.roll(-1, -1)).sign()[..., None] * normals[..., None, :]
    summed = sum_corners(turned, face_edges, count)
    solid = sum_corners((normals != 0).any(-1).long()[..., None, None], face_edges, count)[..., 0]
    wings = sum_corners((face_edges >= 0).all(-1).long()[..., None, None], face_edges, count)[..., 0]
    pairs = wings * (wings - 1) // 2
    errors = (summed.square().sum(-1) + (2 * pairs - solid)) / 2
    return reduce_batch(mean_by(errors * (pairs > 0), pairs), reduction)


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
    `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    verts, topology = checked_topology(verts, faces)
    edges = topology.edges
    check_shape("rest_verts", rest_verts, verts.shape[-2], 3)
    verts, rest_verts = as_floats(verts=verts, rest_verts=rest_verts)
    batch_shape(verts=verts.shape[:-2], rest_verts=rest_verts.shape[:-2], faces=edges.shape[:-2])
    weights = edge_weights(rest_verts, topology, method).clamp(min=0)
    spans, rest_spans = edge_vectors(verts, edges), edge_vectors(rest_verts, edges)
    rotations = vertex_rotations(spans, rest_spans, edges, weights, verts.shape[-2])
    at_ends = take_corners(rotations.flatten(-2), edges).unflatten(-1, (3, 3))
    residuals = spans[..., None, :] - (at_ends * rest_spans[..., None, None, :]).sum(-1)
    return reduce_batch(mean_by(weights * residuals.square().sum((-2, -1)), 2 * weights), reduction)
