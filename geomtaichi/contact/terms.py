"""What the collision losses and their costs are made of: depths, gaps and crossing lines."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.functions.gaps import find_facing_face, find_features, find_near_face, gap_values
from geomtaichi.autograd.functions.paired import paired_distance
from geomtaichi.autograd.functions.pairs import find_crossings, find_self_crossings
from geomtaichi.contact.solids import enclosure, is_solid, pass_through, rounding
from geomtaichi.core.checks import check_choice, check_shape
from geomtaichi.core.gathers import sum_corners, take_corners, take_rows
from geomtaichi.core.vectors import unit
from geomtaichi.mesh.normals import face_normals, vertex_normals
from geomtaichi.ops import raycast, winding_number
from geomtaichi.ops.alignment import as_limit
from geomtaichi.ops.crossings import MAX_PAIRS, one_mesh, two_meshes
from geomtaichi.ops.faces import FaceHits, find_faces
from geomtaichi.ops.mesh_distance import corners_in, spoil

SOLIDS = "auto", "a", "b", "both", "neither"
# The openness up to which a mesh can be inside itself. With more, a sleeve would bury the arm in it.
_CLOSED = 0.02
_ALIKE = 1e-3  # A cosine that is not rounding: boxes meet at right angles.


class Depths(NamedTuple):
    """One mesh in the other. The points are its V vertices, and two on the face of each of the N pairs that
    meet: the middle of all the segments on that face, and then its centroid."""

    hits: FaceHits
    of_verts: Tensor  # (..., V), below the margin
    of_faces: Tensor  # (..., 2 N)
    shares: Tensor  # (..., 2 N): one over the number of pairs with that face
    faces: Tensor  # (..., N, 3)


class Contact(NamedTuple):
    """Finished searches. Vertices (..., N, 5) name features as `find_features` does."""

    verts_a: Tensor
    verts_b: Tensor
    margin: Tensor  # (..., 1)
    broken: Tensor  # (...)
    ends: Sequence[Tensor]  # Vertices for both ends of each segment in which two faces meet.
    lines: Tensor  # (..., N), whether that segment's length counts.
    taut: Sequence[Tensor]  # For each mesh, the buried faces (..., F) while it crosses a solid and is one.
    near: Tensor | None  # Vertices for each face of the first mesh; None if the margin is zero.
    inside: Sequence[Depths] = ()  # Between two meshes.
    exits: Tensor | None = None  # Within one: vertices for each buried vertex and the face behind it.

    def corners(self, vertices: Tensor) -> Tensor:
        return corners_in(self.verts_a, self.verts_b, vertices)

    def end_points(self) -> list[Tensor]:
        return [gap_values(self.corners(vertices))[2] for vertices in self.ends]

    def terms(self) -> list[Tensor]:
        """Lengths (..., R) that add up to the loss: one total, the faces' and the vertices'."""
        total = paired_distance(*self.end_points(), squared=False).where(self.lines, 0).sum(-1)
        for part in self.inside:
            total = total + (part.of_faces * part.shares).sum(-1)
        if self.exits is not None:
            total = total + gap_values(self.corners(self.exits))[0].sum(-1)
        terms = [(total + spoil(self.broken, self.verts_a, self.verts_b))[..., None]]
        if self.near is not None:
            short = self.margin - gap_values(self.corners(self.near))[0]
            terms.append(short.relu().masked_fill(self.near[..., 0] < 0, 0))
        return terms + [part.of_verts for part in self.inside]


def checked_groups(groups: Tensor | None, faces: Tensor) -> Tensor | None:
    if groups is not None:
        check_shape("groups", groups, "G", faces.shape[-2], batched=False)
        if groups.dtype != torch.bool:
            raise TypeError(
                f"groups must be a mask of each group's faces, with dtype bool; got {groups.dtype}"
            )
    return groups


def _is_zero(margin: float | Tensor) -> bool:
    return not isinstance(margin, Tensor) and margin == 0


def _padded(pairs: Tensor) -> Tensor:
    """With two rows more, torch.compile need not ask whether there are none or one."""
    return pad(pairs, (0, 0, 0, 2), value=-1)


def _listed(cells: Tensor, size: int) -> Tensor:
    """Whether each of `size` numbers occurs in `cells` (..., N, K)."""
    return sum_corners(torch.ones_like(cells)[..., None], cells, size)[..., 0] > 0


def any_at(flags: Tensor, cells: Tensor) -> Tensor:
    """Whether `flags` (..., M) holds at any corner of `cells` (..., N, K)."""
    return take_corners(flags[..., None].long(), cells)[..., 0].sum(-1) > 0


def _broken(verts: Tensor, used: Tensor) -> Tensor:
    return (used & ~verts.isfinite().all(-1)).any(-1)


def _with_own(partners: Tensor) -> Tensor:
    """Pairs (..., N, 2) of each row and its partner, or padding where it has none."""
    own = torch.arange(partners.shape[-1], device=partners.device).expand_as(partners)
    return torch.stack([own.where(partners >= 0, -1), partners], -1)


def _leads_outwards(verts: Tensor, faces: Tensor, face: Tensor, hits: FaceHits) -> Tensor:
    """For the points of `Depths`: whether the way to the other surface leaves their own solid."""
    sides = take_rows(face_normals(verts, faces), face)
    normals = torch.cat([vertex_normals(verts, faces).expand(*face.shape[:-1], -1, -1), sides, sides], -2)
    cosines = (normals * unit((hits.closest_point().point - hits.points).detach())).sum(-1)
    return cosines.where(enclosure(verts, faces)[1][..., None], -cosines) > _ALIKE


def _depths(
    own: Sequence[Tensor],
    used: Tensor,
    other: Sequence[Tensor],
    face: Tensor,
    middles: Tensor,
    margin: Tensor,
    tangled: Tensor,
) -> tuple[Depths, Tensor]:
    """For segments with `middles` (..., N, 3) on faces `face` (..., N, 1). Also gives the buried faces.

    While two solids are `tangled` (..., 1), a point has no depth if its way out leads outwards of its own
    solid, as through the far side of a thin one. That would add to the overlap.
    """
    (verts, faces), count = own, own[0].shape[-2]
    sums = sum_corners(pad(middles, (0, 1), value=1)[..., None, :], face, faces.shape[-2])
    sums = take_rows(sums, face[..., 0])
    # No detach and no mean here: torch.compile cannot make a zero tangent whose size depends on the data.
    shares = sums[..., 3:].clamp(min=1).reciprocal()
    batch, cells = middles.shape[:-2], take_rows(faces, face[..., 0]).masked_fill(face < 0, -1)
    corners, met = take_corners(verts, cells), face[..., 0] >= 0
    centroids = corners[..., 0, :].lerp(corners[..., 1, :], 1 / 2).lerp(corners[..., 2, :], 1 / 3)
    points = verts.where(used[..., None], 0).expand(*batch, -1, -1), sums[..., :3] * shares, centroids
    hits = find_faces(torch.cat(points, -2), other[0], other[1], signed=True)
    real = torch.cat([used.expand(*batch, -1), met, met], -1) & (hits.face >= 0)
    distance = hits.distance().masked_fill(~real, torch.inf)
    # If a face meets just one other, the middle is on the surface.
    sunk = distance[..., count:] < -rounding(corners).tile(2)
    buried = _listed(face.tile(2, 1).where(sunk[..., None], -1), faces.shape[-2])
    buried = buried | any_at(distance[..., :count] < 0, faces)
    wrong = tangled & (distance < 0) & _leads_outwards(verts.detach(), faces, face[..., 0], hits)
    depths = (margin - distance[..., :count]).relu(), -distance[..., count:].where(sunk, 0)
    depths = depths[0].masked_fill(wrong[..., :count], 0), depths[1].masked_fill(wrong[..., count:], 0)
    return Depths(hits, *depths, shares[..., 0].tile(2), cells), buried


def _solids(meshes: Sequence[Tensor], solid: str) -> list[Tensor]:
    check_choice("solid", solid, *SOLIDS)
    if solid == "auto":
        return [is_solid(*mesh) for mesh in (meshes[:2], meshes[2:])]
    return [meshes[0].new_full((), solid in (name, "both"), dtype=torch.bool) for name in "ab"]


def contact_between(meshes: Sequence[Tensor], margin: float | Tensor, solid: str) -> Contact:
    """A buried face is left to its depth: its crossing line can also be shortened by going further in."""
    verts_a, faces_a, verts_b, faces_b = two_meshes(*meshes)
    if torch.compiler.is_compiling():  # Give both a tangent if one has: it could not make up zeros later.
        zero = verts_a[..., :0, :].sum() + verts_b[..., :0, :].sum()
        verts_a, verts_b = verts_a + zero, verts_b + zero
    meshes = verts_a, faces_a, verts_b, faces_b
    limit, solids = as_limit("margin", margin, verts_a), _solids(meshes, solid)
    pairs = _padded(find_crossings(*meshes, (), MAX_PAIRS))
    ends = find_features(pairs, meshes, ends=True)
    start, end = (gap_values(corners_in(verts_a, verts_b, vertices))[2] for vertices in ends)
    middles = start.lerp(end, 0.5)
    sides = pairs.masked_fill(ends[0][..., :1] < 0, -1).split(1, -1)  # Faces in one plane have no segment.
    # A mesh that has no inside is searched as if it had no faces.
    solid_a, solid_b = (f.masked_fill(~x[..., None, None], -1) for f, x in zip(meshes[1::2], solids))
    used_a, used_b = _listed(faces_a, verts_a.shape[-2]), _listed(faces_b, verts_b.shape[-2])
    lines = pass_through(meshes, pairs, ~(solids[0] | solids[1]))
    tangled = (lines.any(-1) & solids[0] & solids[1])[..., None]
    first = _depths(meshes[:2], used_a, (verts_b, solid_b), sides[0], middles, limit[..., 0], tangled)
    second = _depths(meshes[2:], used_b, (verts_a, solid_a), sides[1], middles, limit[..., 0], tangled)
    inside, buried = (first[0], second[0]), (first[1], second[1])
    taut = [flags & tangled for flags in buried]
    lines, near = lines & ~any_at(buried[0], sides[0]) & ~any_at(buried[1], sides[1]), None
    if not _is_zero(margin):
        free_a, free_b = (
            faces.masked_fill((flags | _listed(meeting, faces.shape[-2]))[..., None], -1)
            for faces, flags, meeting in zip((faces_a, faces_b), buried, pairs.split(1, -1))
        )
        _, partners = find_near_face(verts_a, verts_b, query_faces=free_a, target_faces=free_b, limits=limit)
        (near,) = find_features(_with_own(partners), meshes)
    broken = _broken(verts_a, used_a) | _broken(verts_b, used_b)
    return Contact(verts_a, verts_b, limit[..., 0], broken, ends, lines, taut, near, inside)


def _exits(verts: Tensor, faces: Tensor, outward: Tensor, wanted: Tensor) -> Tensor:
    """For each vertex that is buried in the mesh, the next face (..., V) along its inward normal, or -1."""
    verts = verts.detach()
    sign = torch.where(outward, 1, -1)[..., None]
    inward = -sign[..., None] * vertex_normals(verts, faces, weighting="angle")
    # NaN costs no search.
    starts = verts + 8 * rounding(verts[..., None, :])[..., None] * inward
    starts = starts.masked_fill(~wanted[..., None, None], torch.nan)
    twice = sign * winding_number(starts, verts, faces, tolerance=0.1) > 1.5
    return raycast(starts.masked_fill(~twice[..., None], torch.nan), inward, verts, faces).face


def _ungrouped(pairs: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor:
    """`pairs` (..., N, 2) without those that share a group. Each column has its memberships (..., M, G)."""
    if first is None or second is None:
        return pairs
    shared = take_rows(first, pairs[..., 0]) & take_rows(second, pairs[..., 1])
    return pairs.masked_fill(shared.any(-1, keepdim=True), -1)


def contact_within(verts: Tensor, faces: Tensor, margin: float | Tensor, groups: Tensor | None) -> Contact:
    verts, faces = one_mesh(verts, faces)
    meshes, limit, count = (verts, faces, verts, faces), as_limit("margin", margin, verts), verts.shape[-2]
    of_faces = of_verts = None
    if groups is not None:
        of_faces = groups.T.to(verts.device)
        of_verts = sum_corners(of_faces[:, None].int(), faces, count) > 0
    pairs = _ungrouped(_padded(find_self_crossings(*meshes, (), MAX_PAIRS)), of_faces, of_faces)
    openness, outward = enclosure(verts, faces)
    behind = _exits(verts, faces, outward, (openness < _CLOSED) & (pairs[..., 0] >= 0).any(-1))
    behind = _ungrouped(_with_own(behind), of_verts, of_faces)
    points = torch.arange(count, device=verts.device)[:, None].expand(*faces.shape[:-2], count, 3)
    (exits,) = find_features(behind, (verts, points, verts, faces))
    buried, near = any_at(behind[..., 1] >= 0, faces), None
    lines = pass_through(meshes, pairs, openness >= _CLOSED)
    if not _is_zero(margin):
        free = faces.masked_fill((buried | _listed(pairs, faces.shape[-2]))[..., None], -1)
        _, partners = find_facing_face(verts, verts, query_faces=free, target_faces=free, limits=limit)
        (near,) = find_features(_ungrouped(_with_own(partners), of_faces, of_faces), meshes)
    ends, broken = find_features(pairs, meshes, ends=True), _broken(verts, _listed(faces, count))
    taut = buried & lines.any(-1, keepdim=True)
    return Contact(verts, verts, limit[..., 0], broken, ends, lines, [taut], near, exits=exits)
