"""Losses that keep a mesh well shaped.

Each takes `verts` (..., V, 3) and either `faces` (..., F, 3) or their `MeshTopology`, and averages within
each mesh. `reduction` then takes the "mean" or "sum" over the leading dimensions, or keeps them ("none").
"""

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_shape
from geomtaichi.losses.reductions import mean_by, reduce_batch, set_aside, weigh
from geomtaichi.mesh.laplacian import edge_vectors, edge_weights, laplacian
from geomtaichi.mesh.normals import area_vectors, unit_corners
from geomtaichi.mesh.rotations import vertex_rotations
from geomtaichi.mesh.rows import sum_corners, take_corners
from geomtaichi.mesh.topology import MeshTopology, checked_topology
from geomtaichi.mesh.vectors import divide, length, power_of_two, unit
from geomtaichi.ranges import require


def finite_mesh(verts: Tensor, faces: Tensor | MeshTopology) -> tuple[Tensor, MeshTopology, Tensor]:
    """`checked_topology`, with the vertices that are not finite `set_aside`, and the term for those."""
    verts, topology = checked_topology(verts, faces)
    used = sum_corners(torch.ones_like(topology.faces)[..., None], topology.faces, verts.shape[-2]) > 0
    verts, flaw = set_aside(verts, used)
    return verts, topology, flaw.sum(-1)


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
    verts, topology, flaw = finite_mesh(verts, faces)
    edges = topology.edges
    if isinstance(target_length, Tensor):
        verts, target_length = as_floats(verts=verts, target_length=target_length)
        batch_shape(verts=verts.shape[:-2], faces=edges.shape[:-2], target_length=target_length.shape[:-1])
        if target_length.ndim and target_length.shape[-1] != 1:
            if (
                topology is not faces
            ):  # Its edges are padded, as no shape may depend on the values in `faces`.
                spare = target_length.shape[-1] - (edges[..., 0] >= 0).sum(-1)
                message = (
                    "target_length must have shape (..., E), with a length for each of mesh_edges(faces)"
                )
                target_length = require(target_length, (spare >= 0) & (spare == 0).any(), message)
                edges = edges[..., : target_length.shape[-1], :]
            check_shape("target_length", target_length, edges.shape[-2])
        target_length, target_flaw = set_aside(target_length, edges[..., 0] >= 0)
        flaw = flaw + target_flaw
    spans, real = edge_vectors(verts, edges), edges[..., 0] >= 0
    if isinstance(target_length, Tensor) or target_length != 0:
        errors = torch.where(real, length(spans) - target_length, 0).square()
    else:
        errors = spans.square().sum(-1)
    return reduce_batch(mean_by(errors, real) + flaw, reduction)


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
    verts, topology, flaw = finite_mesh(verts, faces)
    pull, total = laplacian(verts, topology.edges, edge_weights(verts, topology, method))
    offsets = divide(pull, total)
    errors = offsets.square().sum(-1) if squared else length(offsets)
    return reduce_batch(mean_by(errors, total[..., 0] != 0) + flaw, reduction)


def normal_consistency_loss(
    verts: Tensor, faces: Tensor | MeshTopology, *, reduction: str = "mean"
) -> Tensor:
    """The mean of 1 - cos(bend) over all pairs of faces that share an edge: 0 if flat, 2 if folded shut.

    `verts` is (..., V, 3) and `faces` (..., F, 3). Winding is ignored. A pair with a collapsed face
    scores 1. `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    verts, topology, flaw = finite_mesh(verts, faces)
    faces, face_edges, count = topology.faces, topology.face_edges, topology.edges.shape[-2]
    normals = unit(area_vectors(unit_corners(verts, faces)[0]))
    # Orient each normal by the direction in which its face runs along the edge, so that the normals m and n
    # of flat neighbours cancel. The sum of 1 + m.n over an edge's pairs then follows from the squared
    # length of the sum of its normals, however many faces meet there.
    turned = (faces.roll(1, -1) - faces.roll(-1, -1)).sign()[..., None] * normals[..., None, :]
    summed = sum_corners(turned, face_edges, count)
    solid = sum_corners((normals != 0).any(-1).long()[..., None, None], face_edges, count)[..., 0]
    wings = sum_corners((face_edges >= 0).all(-1).long()[..., None, None], face_edges, count)[..., 0]
    pairs = wings * (wings - 1) // 2
    errors = (summed.square().sum(-1) + (2 * pairs - solid)) / 2
    return reduce_batch(mean_by(errors * (pairs > 0), pairs) + flaw, reduction)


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

    The energy is from Sorkine and Alexa, "As-Rigid-As-Possible Surface Modeling", SGP 2007.
    """
    verts, topology, flaw = finite_mesh(verts, faces)
    edges = topology.edges
    check_shape("rest_verts", rest_verts, verts.shape[-2], 3)
    verts, rest_verts = as_floats(verts=verts, rest_verts=rest_verts)
    batch_shape(verts=verts.shape[:-2], rest_verts=rest_verts.shape[:-2], faces=edges.shape[:-2])
    rest_verts, _, rest_flaw = finite_mesh(rest_verts, topology)
    weights = edge_weights(rest_verts, topology, method).clamp(min=0)
    spans, rest_spans = edge_vectors(verts, edges), edge_vectors(rest_verts, edges)
    rotations = vertex_rotations(_in_range(spans), _in_range(rest_spans), edges, weights, verts.shape[-2])
    at_ends = take_corners(rotations.flatten(-2), edges).unflatten(-1, (3, 3))
    residuals = spans[..., None, :] - (at_ends * rest_spans[..., None, None, :]).sum(-1)
    energies, weights = weigh(residuals.square().sum((-2, -1)), weights)
    return reduce_batch(mean_by(energies, 2 * weights) + flaw + rest_flaw, reduction)


def _in_range(spans: Tensor) -> Tensor:
    """The edge vectors (..., E, 3) of each mesh, scaled so that their products are in range."""
    size = spans.detach().abs().sum((-2, -1), keepdim=True)
    return spans / power_of_two(size / size.clamp(1, 2.0**50) + (size == 0))
