"""Costs that keep surfaces apart. Their errors are the terms of the collision losses, but for the buried
faces' perimeters: a regularising cost does that job better."""

import theseus as th
import torch
from torch import Tensor

from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.families.gaps import gap_gradient
from geomtaichi.ops.alignment import as_limit
from geomtaichi.ops.contact import Contact, contact_between, contact_within
from geomtaichi.ops.jacobian import jacobian_at
from geomtaichi.theseus.base import Aux, BlockCost
from geomtaichi.theseus.variables import as_aux, as_cells, as_free_points, points_of
from geomtaichi.vectors import unit


def _entries(rows: Tensor, vertices: Tensor, slopes: Tensor) -> Slopes:
    """From `rows` (N,), and `vertices` (B, N, K) with their `slopes` (B, N, K, 3)."""
    vertices = vertices.expand(slopes.shape[:-1])
    return Slopes(
        rows[:, None].expand(vertices.shape[1:]).flatten(),
        vertices.flatten(1),
        slopes.flatten(1, 2)[:, :, None],
    )


def _slopes(contact: Contact, terms: list[Tensor]) -> Slopes:
    """Of all rows, in the vertices of both meshes, numbered in turn."""
    sizes = [term.shape[1] for term in terms]
    rows = list(torch.arange(sum(sizes), device=terms[0].device).split(sizes))
    along = unit(torch.sub(*contact.end_points()))
    parts = [
        _entries(rows[0].expand(along.shape[1]), end, gap_gradient(contact.corners(end), None, along * sign))
        for end, sign in zip(contact.ends, (1, -1))
    ]
    signs = [-(term > 0).to(term.dtype) for term in terms]
    if contact.near is not None:
        slopes = gap_gradient(contact.corners(contact.near), signs[1], None)
        parts.append(_entries(rows[1], contact.near.masked_fill(signs[1][..., None] == 0, -1), slopes))
    count = contact.verts_a.shape[1]
    for (hits, _), numbers, sign, (own, other) in zip(
        contact.inside, rows[-2:], signs[-2:], ((0, count), (count, 0))
    ):
        found, idle = jacobian_at(hits), sign[..., None] == 0
        itself = torch.arange(own, own + len(numbers), device=numbers.device).expand_as(sign)
        vertices = torch.cat([itself[..., None], found.corners + other], -1).masked_fill(idle, -1)
        slopes = torch.cat([found.d_points[:, :, None], found.d_corners], 2)
        parts.append(_entries(numbers, vertices, -slopes.masked_fill(idle[..., None], 0)))
    lines, columns, values = zip(*parts)
    return Slopes(torch.cat(lines), torch.cat(columns, 1), torch.cat(values, 1))


def _face_rows(margin: float, faces: Tensor, verts: th.Vector) -> int:
    as_limit("margin", margin, verts.tensor)
    return len(faces) if margin else 0


class CollisionCost(BlockCost):
    """The terms of `collision_loss` between two meshes, with faces `faces_a` (Fa, 3) and `faces_b` (Fb, 3).

    `verts_a` is a th.Vector (B, 3 Va), or a tensor to start one from. `verts_b` moves too if it is a
    th.Vector; as a tensor or a th.Variable (B, Vb, 3) it is an obstacle. The errors are the total length of
    the crossing lines; if there is a `margin`, one for each face of the first mesh; and one for each vertex
    of either mesh.
    """

    def __init__(
        self,
        verts_a: th.Vector | Tensor,
        faces_a: Tensor,
        verts_b: th.Vector | Aux,
        faces_b: Tensor,
        *,
        margin: float = 0,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        verts_a = as_free_points("verts_a", verts_a)
        optimized, given = {"verts_a": verts_a}, {}
        if isinstance(verts_b, th.Vector):
            optimized["verts_b"] = as_free_points("verts_b", verts_b)
            counts = verts_a.dof() // 3, verts_b.dof() // 3
        else:
            given["verts_b"] = as_aux("verts_b", verts_b, verts_a, "V", 3)
            counts = verts_a.dof() // 3, given["verts_b"].shape[1]
        self._faces = as_cells("faces_a", faces_a, 3, counts[0]), as_cells("faces_b", faces_b, 3, counts[1])
        size, self._margin = 1 + _face_rows(margin, faces_a, verts_a) + sum(counts), float(margin)
        super().__init__(optimized, given, (size, 1), cost_weight=cost_weight, name=name)

    def _blocks(self, linearize: bool) -> Blocks:
        moves, verts_a = isinstance(self.verts_b, th.Vector), points_of(self.verts_a)
        verts_b = points_of(self.verts_b) if moves else self.verts_b.tensor
        faces_a, faces_b = (faces.to(verts_a.device) for faces in self._faces)
        contact = contact_between((verts_a, faces_a, verts_b, faces_b), self._margin)
        terms = contact.terms()
        errors = torch.cat(terms, 1)[..., None]
        if not linearize:
            return Blocks(errors)
        both, count = _slopes(contact, terms), verts_a.shape[1]
        columns = both.columns.masked_fill(both.columns >= count, -1), (both.columns - count).clamp(min=-1)
        return Blocks(errors, tuple(both._replace(columns=own) for own in columns[: 1 + moves]))


class SelfCollisionCost(BlockCost):
    """The terms of `self_collision_loss`: the total length of the lines in which the mesh crosses itself, and
    if there is a `margin`, one error for each face. `verts` is as `verts_a` is for `CollisionCost`."""

    def __init__(
        self,
        verts: th.Vector | Tensor,
        faces: Tensor,
        *,
        margin: float = 0,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        verts = as_free_points("verts", verts)
        self._faces = as_cells("faces", faces, 3, verts.dof() // 3)
        size, self._margin = 1 + _face_rows(margin, faces, verts), float(margin)
        super().__init__({"verts": verts}, {}, (size, 1), cost_weight=cost_weight, name=name)

    def _blocks(self, linearize: bool) -> Blocks:
        verts = points_of(self.verts)
        contact = contact_within(verts, self._faces.to(verts.device), self._margin)
        terms = contact.terms()
        errors = torch.cat(terms, 1)[..., None]
        if not linearize:
            return Blocks(errors)
        both, count = _slopes(contact, terms), verts.shape[1]
        columns = both.columns.where(both.columns < count, both.columns - count)
        return Blocks(errors, (both._replace(columns=columns),))
