"""What the collision losses and their costs are made of: depths of vertices, gaps and crossing lines."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.families.gaps import find_facing_face, find_features, find_near_face, gap_values
from geomtaichi.families.paired import paired_distance
from geomtaichi.families.pairs import find_crossings, find_self_crossings
from geomtaichi.ops.alignment import as_limit
from geomtaichi.ops.faces import FaceHits, find_faces
from geomtaichi.ops.intersections import MAX_PAIRS, one_mesh, two_meshes
from geomtaichi.ops.mesh_distance import corners_in, spoil
from geomtaichi.rows import sum_corners, take_corners


class Contact(NamedTuple):
    """Finished searches. Vertices (..., N, 5) name features as `find_features` does."""

    verts_a: Tensor
    verts_b: Tensor
    margin: Tensor  # (..., 1)
    broken: Tensor  # (...)
    crossed: Tensor  # (...), whether any faces meet.
    ends: Sequence[Tensor]  # Vertices for both ends of each segment in which two faces cross.
    near: Tensor | None  # Vertices for each face of the first mesh; None if the margin is zero.
    inside: Sequence[tuple[FaceHits, Tensor]] = ()  # Either mesh's vertices: hits, and depths (..., V).

    def corners(self, vertices: Tensor) -> Tensor:
        return corners_in(self.verts_a, self.verts_b, vertices)

    def end_points(self) -> list[Tensor]:
        return [gap_values(self.corners(vertices))[2] for vertices in self.ends]

    def terms(self) -> list[Tensor]:
        """Lengths (..., R) that add up to the loss: the crossing lines', the faces' and the vertices'."""
        lines = paired_distance(*self.end_points(), squared=False).sum(-1)
        terms = [(lines + spoil(self.broken, self.verts_a, self.verts_b))[..., None]]
        if self.near is not None:
            short = self.margin - gap_values(self.corners(self.near))[0]
            terms.append(short.relu().masked_fill(self.near[..., 0] < 0, 0))
        return terms + [depth for _, depth in self.inside]


def _is_zero(margin: float | Tensor) -> bool:
    return not isinstance(margin, Tensor) and margin == 0


def _padded(pairs: Tensor) -> Tensor:
    """With two rows more, torch.compile need not ask whether there are none or one."""
    return torch.nn.functional.pad(pairs, (0, 0, 0, 2), value=-1)


def _listed(cells: Tensor, size: int) -> Tensor:
    """Whether each of `size` numbers occurs in `cells` (..., N, K)."""
    return sum_corners(torch.ones_like(cells)[..., None], cells, size)[..., 0] > 0


def any_at(flags: Tensor, cells: Tensor) -> Tensor:
    """Whether `flags` (..., M) holds at any corner of `cells` (..., N, K)."""
    return take_corners(flags[..., None].long(), cells)[..., 0].sum(-1) > 0


def _broken(verts: Tensor, used: Tensor) -> Tensor:
    return (used & ~verts.isfinite().all(-1)).any(-1)


def _near_features(partners: Tensor, meshes: Sequence[Tensor]) -> Tensor:
    own = torch.arange(partners.shape[-1], device=partners.device).expand_as(partners)
    return find_features(torch.stack([own, partners], -1), meshes)[0]


def contact_between(meshes: Sequence[Tensor], margin: float | Tensor) -> Contact:
    """Faces with a vertex inside the other mesh are left to that vertex: the length of the line in which they
    cross can also be shortened by going further in."""
    meshes = verts_a, faces_a, verts_b, faces_b = two_meshes(*meshes)
    limit = as_limit("margin", margin, verts_a)
    inside, buried, broken = [], [], []
    for own, other in (meshes[:2], meshes[2:]), (meshes[2:], meshes[:2]):
        used = _listed(own[1], own[0].shape[-2])
        hits = find_faces(own[0].where(used[..., None], 0), other[0], other[1], signed=True)
        distance = hits.distance().masked_fill(~used | (hits.face < 0), torch.inf)
        inside.append((hits, (limit[..., 0] - distance).relu()))
        buried.append(any_at(distance < 0, own[1]))
        broken.append(_broken(own[0], used))
    pairs = _padded(find_crossings(*meshes, (), MAX_PAIRS))
    first, second = pairs[..., :1], pairs[..., 1:]
    seen = any_at(buried[0], first) | any_at(buried[1], second)
    ends, near = find_features(pairs.masked_fill(seen[..., None], -1), meshes, ends=True), None
    if not _is_zero(margin):
        clear_a, clear_b = (
            faces.masked_fill((flags | _listed(crossing, faces.shape[-2]))[..., None], -1)
            for faces, flags, crossing in zip((faces_a, faces_b), buried, (first, second))
        )
        _, partners = find_near_face(
            verts_a, verts_b, query_faces=clear_a, target_faces=clear_b, limits=limit
        )
        near = _near_features(partners, meshes)
    return Contact(
        verts_a,
        verts_b,
        limit[..., 0],
        broken[0] | broken[1],
        (first >= 0).any(-2)[..., 0],
        ends,
        near,
        inside,
    )


def contact_within(verts: Tensor, faces: Tensor, margin: float | Tensor) -> Contact:
    verts, faces = one_mesh(verts, faces)
    meshes, limit = (verts, faces, verts, faces), as_limit("margin", margin, verts)
    pairs = _padded(find_self_crossings(*meshes, (), MAX_PAIRS))
    ends, near = find_features(pairs, meshes, ends=True), None
    if not _is_zero(margin):
        clear = faces.masked_fill(_listed(pairs, faces.shape[-2])[..., None], -1)
        _, partners = find_facing_face(verts, verts, query_faces=clear, target_faces=clear, limits=limit)
        near = _near_features(partners, meshes)
    broken = _broken(verts, _listed(faces, verts.shape[-2]))
    return Contact(verts, verts, limit[..., 0], broken, (pairs[..., 0] >= 0).any(-1), ends, near)
