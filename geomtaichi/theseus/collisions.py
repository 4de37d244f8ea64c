"""Costs that keep surfaces apart. Their errors are the terms of the collision losses, but for the buried
faces' perimeters: a regularising cost does that job better."""

from collections.abc import Iterator, Sequence

import theseus as th
import torch
from torch import Tensor

from geomtaichi.autograd.functions.gaps import gap_gradient
from geomtaichi.contact.terms import SOLIDS, Contact, Depths, checked_groups, contact_between, contact_within
from geomtaichi.core.checks import check_choice
from geomtaichi.core.vectors import unit
from geomtaichi.ops.alignment import as_limit
from geomtaichi.ops.jacobian import jacobian_at
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.theseus.base import BlockCost
from geomtaichi.theseus.model import MeshModel
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, first_of

# The derivatives (B, N, K, 3) of the rows (N or 1,) in the vertices (B, N, K).
_Entries = tuple[Tensor, Tensor, Tensor]


def _of_ends(contact: Contact, pulls: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The vertices and their derivatives, for `pulls` (B, N, 3) on the two ends of each segment."""
    derivatives = [gap_gradient(contact.corners(end), None, pull) for end, pull in zip(contact.ends, pulls)]
    return torch.cat([*contact.ends], -1), torch.cat(derivatives, 2)


def _of_depths(contact: Contact, part: Depths, row: int, own: int, other: int) -> Iterator[_Entries]:
    """For a mesh whose vertices have the rows from `row` on, and the numbers from `own` on."""
    found, idle = jacobian_at(part.hits), torch.cat([part.of_verts, part.of_faces], 1)[..., None] == 0
    corners = (found.corners + other).masked_fill(idle, -1)
    d_points = -found.d_points.masked_fill(idle, 0)
    d_corners = -found.d_corners.masked_fill(idle[..., None], 0)
    count, shares = part.of_verts.shape[1], part.shares[..., None]
    numbers = torch.arange(count, device=corners.device)
    yield row + numbers, corners[:, :count], d_corners[:, :count]
    yield row + numbers, torch.where(idle[:, :count], -1, own + numbers[:, None]), d_points[:, :count, None]
    (to_middle, to_centroid), unused = (d_points[:, count:] * shares).chunk(2, 1), idle[:, count:].chunk(2, 1)
    vertices, derivatives = _of_ends(contact, [to_middle / 2] * 2)
    yield numbers[:1], vertices.masked_fill(unused[0], -1), derivatives
    yield numbers[:1], (own + part.faces).masked_fill(unused[1], -1), to_centroid[:, :, None].tile(3, 1) / 3
    yield numbers[:1], corners[:, count:], d_corners[:, count:] * shares[..., None]


def _entries(contact: Contact, terms: list[Tensor]) -> Iterator[_Entries]:
    """Of all rows, in the vertices of both meshes, numbered in turn."""
    along, first = unit(torch.sub(*contact.end_points())), contact.ends[0].new_zeros(1)
    vertices, derivatives = _of_ends(contact, [along, -along])
    yield first, vertices.masked_fill(~contact.lines[..., None], -1), derivatives
    if contact.exits is not None:
        corners = contact.corners(contact.exits)
        yield first, contact.exits, gap_gradient(corners, corners.new_ones(corners.shape[:2]), None)
    if contact.near is not None:
        short, rows = terms[1] > 0, 1 + torch.arange(terms[1].shape[1], device=first.device)
        derivatives = gap_gradient(contact.corners(contact.near), -short.to(along.dtype), None)
        yield rows, contact.near.masked_fill(~short[..., None], -1), derivatives
    count, start = contact.verts_a.shape[1], sum(term.shape[1] for term in terms[: -len(contact.inside)])
    for part, own, other in zip(contact.inside, (0, count), (count, 0)):
        yield from _of_depths(contact, part, start + own, own, other)


def _derivatives(contact: Contact, terms: list[Tensor]) -> SparseJacobian:
    parts = [
        (
            rows[:, None].expand(derivatives.shape[1:-1]).flatten(),
            vertices.expand(derivatives.shape[:-1]),
            derivatives,
        )
        for rows, vertices, derivatives in _entries(contact, terms)
    ]
    rows, *others = zip(*parts)
    columns, values = (torch.cat([x.flatten(1, 2) for x in part], 1) for part in others)
    return SparseJacobian(torch.cat(rows), columns, values[:, :, None])


def _face_rows(margin: float, faces: Tensor, verts: Verts) -> int:
    as_limit("margin", margin, first_of(verts).tensor)
    return len(faces) if margin else 0


class CollisionCost(BlockCost):
    """The terms of `collision_loss` between two meshes, with faces `faces_a` (Fa, 3) and `faces_b` (Fb, 3).

    `verts_a` is as `verts` is for `ScanMeshCost`. `verts_b` moves too if it is a th.Vector or a `MeshModel`;
    as a tensor or a th.Variable (B, Vb, 3) it is an obstacle. The errors are the total of the faces' depths
    and the crossing lines; if there is a `margin`, one for each face of the first mesh; and the depth of each
    vertex of the first mesh, and then of the second.
    """

    def __init__(
        self,
        verts_a: Verts | Tensor,
        faces_a: Tensor,
        verts_b: Verts | Aux,
        faces_b: Tensor,
        *,
        margin: float = 0,
        solid: str = "auto",
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        check_choice("solid", solid, *SOLIDS)
        self._solid = solid
        verts_a = as_verts("verts_a", verts_a)
        optimized, given = {"verts_a": verts_a}, {}
        if isinstance(verts_b, th.Vector | MeshModel):
            optimized["verts_b"] = as_verts("verts_b", verts_b)
            counts = count_of(verts_a), count_of(verts_b)
        else:
            given["verts_b"] = as_aux("verts_b", verts_b, verts_a, "V", 3)
            counts = count_of(verts_a), given["verts_b"].shape[1]
        as_cells("faces_a", faces_a, 3, counts[0])
        as_cells("faces_b", faces_b, 3, counts[1])
        self._faces = faces_a, faces_b
        size, self._margin = 1 + _face_rows(margin, faces_a, verts_a) + sum(counts), float(margin)
        super().__init__(optimized, given, (size, 1), cost_weight=cost_weight, name=name)

    def _blocks(self, linearize: bool) -> Blocks:
        moves, verts_a = "verts_b" in self._sources, self._points("verts_a")
        verts_b = self._points("verts_b") if moves else self.verts_b.tensor
        faces_a = self._cells("faces_a", self._faces[0], verts_a.shape[1])
        faces_b = self._cells("faces_b", self._faces[1], verts_b.shape[1])
        contact = contact_between((verts_a, faces_a, verts_b, faces_b), self._margin, self._solid)
        terms = contact.terms()
        errors = torch.cat(terms, 1)[..., None]
        if not linearize:
            return Blocks(errors)
        both, count = _derivatives(contact, terms), verts_a.shape[1]
        columns = both.columns.masked_fill(both.columns >= count, -1), (both.columns - count).clamp(min=-1)
        return Blocks(errors, tuple(both._replace(columns=own) for own in columns[: 1 + moves]))


class SelfCollisionCost(BlockCost):
    """The terms of `self_collision_loss`: one error for all depths and crossing lines, and if there is a
    `margin`, one for each face. `verts` is as for `ScanMeshCost`, and `groups` as for the loss."""

    def __init__(
        self,
        verts: Verts | Tensor,
        faces: Tensor,
        *,
        margin: float = 0,
        groups: Tensor | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        verts = as_verts("verts", verts)
        as_cells("faces", faces, 3, count_of(verts))
        self._faces = faces
        self._groups = checked_groups(groups, faces)
        size, self._margin = 1 + _face_rows(margin, faces, verts), float(margin)
        super().__init__({"verts": verts}, {}, (size, 1), cost_weight=cost_weight, name=name)

    def _blocks(self, linearize: bool) -> Blocks:
        verts = self._points("verts")
        faces = self._cells("faces", self._faces, verts.shape[1])
        contact = contact_within(verts, faces, self._margin, self._groups)
        terms = contact.terms()
        errors = torch.cat(terms, 1)[..., None]
        if not linearize:
            return Blocks(errors)
        both, count = _derivatives(contact, terms), verts.shape[1]
        columns = both.columns.where(both.columns < count, both.columns - count)
        return Blocks(errors, (both._replace(columns=columns),))
