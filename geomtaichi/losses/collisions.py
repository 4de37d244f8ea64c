"""Losses that keep surfaces apart."""

import torch
from torch import Tensor

from geomtaichi.losses.reductions import reduce_batch
from geomtaichi.ops.contact import Contact, contact_between, contact_within


def _total(contact: Contact, reduction: str) -> Tensor:
    return reduce_batch(torch.stack([term.sum(-1) for term in contact.terms()]).sum(0), reduction)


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
    - for the other faces of the first mesh, how far their distance to the second's is below `margin`.

    `reduction` is "mean", "sum" or "none", over the leading dimensions.
    """
    return _total(contact_between((verts_a, faces_a, verts_b, faces_b), margin), reduction)


def self_collision_loss(
    verts: Tensor, faces: Tensor, *, margin: float | Tensor = 0, reduction: str = "mean"
) -> Tensor:
    """A length that is zero if a mesh does not cross itself, and keeps gaps of `margin`.

    It is the length of the lines in which the surface crosses itself (Volino and Magnenat-Thalmann,
    "Resolving surface collisions through intersection contour minimization", 2006), plus how far each face's
    distance to one that faces it is below `margin`. Two faces face each other if each is in front of the
    other and their normals are over 120 degrees apart, so a margin needs faces that are wound outwards.
    Shapes and `reduction` are as for `collision_loss`.
    """
    return _total(contact_within(verts, faces, margin), reduction)
