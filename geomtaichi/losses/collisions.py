"""Losses that keep surfaces apart."""

import torch
from torch import Tensor

from geomtaichi.losses.reductions import reduce_batch
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.ops import contains, point_distance
from geomtaichi.ops.contact import Contact, any_at, contact_between, contact_within
from geomtaichi.rows import sum_corners, take_corners

# The weights of buried faces' perimeters. Without that term, free vertices crumple round a deep crossing.
TENSION, SELF_TENSION = 0.5, 0.1


def _total(contact: Contact) -> Tensor:
    return torch.stack([term.sum(-1) for term in contact.terms()]).sum(0)


def _perimeters(verts: Tensor, faces: Tensor) -> Tensor:
    corners = take_corners(verts, faces)
    return point_distance(corners, corners.roll(1, -2)).sum(-1)


def _buried_length(verts: Tensor, faces: Tensor, buried: Tensor) -> Tensor:
    """The perimeters of the faces that have a vertex among the `buried` (..., V)."""
    return _perimeters(verts, faces.masked_fill(~any_at(buried, faces)[..., None], -1)).sum(-1)


def _buried_in_itself(verts: Tensor, faces: Tensor, crossed: Tensor) -> Tensor:
    """The vertices (..., V) that have the mesh's inside on both sides, if it has `crossed` (...) itself."""
    verts, perimeters = verts.detach(), _perimeters(verts.detach(), faces)
    around = torch.stack([perimeters, torch.ones_like(perimeters)], -1)[..., None, :]
    total, count = sum_corners(around, faces, verts.shape[-2]).split(1, -1)
    step = vertex_normals(verts, faces) * total / (100 * count)
    # NaN is never inside, and costs no search.
    sides = torch.cat([verts + step, verts - step], -2).masked_fill(~crossed[..., None, None], torch.nan)
    return contains(sides, verts, faces).unflatten(-1, (2, verts.shape[-2])).all(-2)


def collision_loss(
    verts_a: Tensor,
    faces_a: Tensor,
    verts_b: Tensor,
    faces_b: Tensor,
    *,
    margin: float | Tensor = 0,
    reduction: str = "mean",
) -> Tensor:
    """A length that is zero if two meshes are `margin` apart and neither is inside the other.

    Vertices are (..., V, 3) and faces (F, 3) or (..., F, 3). It is the sum of:

    - how far each vertex's `signed_distance` to the other mesh is below `margin`;
    - the length of the lines in which faces cross that have no vertex inside the other mesh;
    - for the other faces of the first mesh, how far their distance to the second's is below `margin`;
    - while the surfaces cross, half the perimeters of the faces that have a vertex inside.

    `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    contact = contact_between((verts_a, faces_a, verts_b, faces_b), margin)
    total, meshes = _total(contact), ((contact.verts_a, faces_a), (contact.verts_b, faces_b))
    for (verts, faces), (_, depths) in zip(meshes, contact.inside):
        buried = (depths > contact.margin) & contact.crossed[..., None]
        total = total + TENSION * _buried_length(verts, faces.long(), buried)
    return reduce_batch(total, reduction)


def self_collision_loss(
    verts: Tensor, faces: Tensor, *, margin: float | Tensor = 0, reduction: str = "mean"
) -> Tensor:
    """A length that is zero if a mesh does not cross itself, and keeps gaps of `margin`.

    It is the sum of:

    - the length of the lines in which the surface crosses itself (Volino and Magnenat-Thalmann, "Resolving
      surface collisions through intersection contour minimization", 2006);
    - while it does, a tenth of the perimeters of the faces that have a vertex buried in the mesh;
    - how far each face's distance to one that faces it is below `margin`. Two faces face each other if each
      is in front of the other and their normals are over 120 degrees apart, so wind them outwards.

    Shapes and `reduction` are as for `collision_loss`.
    """
    contact, faces = contact_within(verts, faces, margin), faces.long()
    buried = _buried_in_itself(contact.verts_a, faces, contact.crossed)
    total = _total(contact) + SELF_TENSION * _buried_length(contact.verts_a, faces, buried)
    return reduce_batch(total, reduction)
