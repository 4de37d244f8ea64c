"""Losses that keep surfaces apart."""

import torch
from torch import Tensor

from geomtaichi.contact.terms import Contact, checked_groups, contact_between, contact_within
from geomtaichi.core.checks import check_shape
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.reductions import reduce_batch
from geomtaichi.ops import point_distance

# The weights of buried faces' perimeters. Without that term, free vertices crumple round a deep crossing.
TENSION, SELF_TENSION = 0.5, 0.1


def _total(contact: Contact, tension: float, *faces: Tensor) -> Tensor:
    terms = contact.terms()
    for verts, cells, taut in zip((contact.verts_a, contact.verts_b), faces, contact.taut):
        corners = take_corners(verts, cells.long().masked_fill(~taut[..., None], -1))
        terms.append(tension * point_distance(corners, corners.roll(1, -2)).sum(-1))
    return torch.stack([term.sum(-1) for term in terms]).sum(0)


def collision_loss(
    verts_a: Tensor,
    faces_a: Tensor,
    verts_b: Tensor,
    faces_b: Tensor,
    *,
    margin: float | Tensor = 0,
    solid: str = "auto",
    reduction: str = "mean",
) -> Tensor:
    """A length that is zero if two meshes at most touch, keep a gap of `margin`, and neither is in the other.

    Vertices are (..., V, 3) and faces (F, 3) or (..., F, 3). It is the sum of:

    - depths in a solid mesh: how far each vertex's `signed_distance` to it is below `margin`, and for each
      face that meets it, the depths of its centroid and of the middle of the line in which they meet.
      While two solids cross, a depth counts only if going that way would lessen their overlap;
    - the length of the lines in which faces cross that have no such depth, as two sheets do;
    - for the other faces of the first mesh, how far their distance to the second's is below `margin`;
    - while two solids cross, half the perimeters of their buried faces.

    `solid` says which meshes have an inside: "a", "b", "both" or "neither". By "auto", one that is closed but
    for small holes and wound outwards has, and a sheet, a garment or a room has not. `reduction` is "mean",
    "sum" or "none", over the leading dimensions.
    """
    contact = contact_between((verts_a, faces_a, verts_b, faces_b), margin, solid)
    return reduce_batch(_total(contact, TENSION, faces_a, faces_b), reduction)


def self_collision_loss(
    verts: Tensor,
    faces: Tensor,
    *,
    margin: float | Tensor = 0,
    groups: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """A length that is zero if a mesh does not cross itself, and keeps gaps of `margin`.

    It is the sum of:

    - for each vertex of a closed mesh that is buried in it, the distance to the next face behind that vertex;
    - while it crosses itself, a tenth of the perimeters of the faces with such a vertex;
    - the length of the lines in which the surface crosses itself (Volino and Magnenat-Thalmann,
      "Resolving surface collisions through intersection contour minimization", 2006);
    - how far each face's distance to one that faces it is below `margin`. Two faces face each other if each
      is in front of the other and their normals are over 120 degrees apart, so wind them outwards.

    `groups` (G, F) is a mask of the faces in each group. Two faces that share a group do not collide, and a
    face whose nearest neighbour is in its group keeps no margin to others. Shapes
    and `reduction` are as for `collision_loss`.
    """
    check_shape("faces", faces, "F", 3)
    contact = contact_within(verts, faces, margin, checked_groups(groups, faces))
    return reduce_batch(_total(contact, SELF_TENSION, faces), reduction)
