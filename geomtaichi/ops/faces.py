"""Distances between points and triangles."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomtaichi.autograd.functions.faces import face_values, find_face, find_from_face, find_signed_face
from geomtaichi.autograd.functions.winding import depending_on, find_inside
from geomtaichi.core.checks import as_floats, as_long, check_shape
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.ops.alignment import align, align_kept, as_limit, optional_long
from geomtaichi_kernels.tree.layout import MAX_FACES


class ClosestPoint(NamedTuple):
    """From `closest_point`. Where there is no face: distance inf, face -1, and NaN for the rest.

    Attributes:
        point: (..., P, 3), on the mesh.
        distance: (..., P), to that point.
        face: (..., P) int64, the row of `faces` that it lies on.
        barycentric: (..., P, 3), the weights of that face's corners in `point`.
    """

    point: Tensor
    distance: Tensor
    face: Tensor
    barycentric: Tensor


class FaceHits(NamedTuple):
    """A finished search, and its arguments in the form that the Functions take."""

    hits: Tensor
    face: Tensor
    points: Tensor
    verts: Tensor
    faces: Tensor

    def distance(self, squared: bool = False) -> Tensor:
        return face_values(self.hits, self.points, self.verts, squared=bool(squared))[0]

    def from_faces(self) -> "FaceHits":
        """After `find_from_faces`: with the nearest point in each face's row."""
        return FaceHits(
            self.hits, self.face, take_rows(self.points, self.face, shared=True), self.verts, self.faces
        )

    def closest_point(self) -> ClosestPoint:
        distance, point, barycentric = face_values(self.hits, self.points, self.verts, full=True)
        return ClosestPoint(point, distance, self.face, barycentric)


def long_faces(verts: Tensor, faces: Tensor) -> Tensor:
    """Check shapes, and return `faces` as int64. The build checks their values."""
    check_shape("verts", verts, "V", 3)
    check_shape("faces", faces, "F", 3)
    if faces.shape[-2] > MAX_FACES:
        raise ValueError(f"a mesh may have at most {MAX_FACES:,} faces or edges, got {faces.shape[-2]:,}")
    return as_long("faces", faces, verts.device)


def _checked(points: Tensor, verts: Tensor, faces: Tensor) -> list[Tensor]:
    check_shape("points", points, "P", 3)
    faces = long_faces(verts, faces)
    points, verts = as_floats(points=points, verts=verts)
    return align(points=points, verts=verts, faces=faces)


def find_faces(
    points: Tensor, verts: Tensor, faces: Tensor, signed: bool = False, kept: Sequence[Tensor] = ()
) -> FaceHits:
    points, verts, faces = _checked(points, verts, faces)
    find = find_signed_face if signed else find_face
    hits, face = find(points, verts, target_faces=faces, kept=align_kept(kept, verts))
    return FaceHits(hits, face, points, verts, faces)


def closest_point(points: Tensor, verts: Tensor, faces: Tensor) -> ClosestPoint:
    """The nearest point of a mesh to each of `points` (..., P, 3).

    `verts` is (..., V, 3) and `faces` (F, 3) or (..., F, 3); leading dimensions broadcast, and rows of
    -1 in `faces` are padding. The point, the distance and the weights are all differentiable.
    """
    return find_faces(points, verts, faces).closest_point()


def point_face_distance(points: Tensor, verts: Tensor, faces: Tensor, *, squared: bool = False) -> Tensor:
    """The distance (..., P) from each point to the mesh. Shapes are as for `closest_point`."""
    return find_faces(points, verts, faces).distance(squared)


def signed_distance(points: Tensor, verts: Tensor, faces: Tensor) -> Tensor:
    """The distance (..., P) from each point to the mesh, negative inside.

    Inside means a generalised winding number above one half in absolute value, so the mesh may be
    open, unwelded, overlapping or inside out. Neighbours that are wound against each other raise
    `ValueError`; `orient_faces` mends them. Shapes are as for `closest_point`.
    """
    return find_faces(points, verts, faces, signed=True).distance()


def contains(points: Tensor, verts: Tensor, faces: Tensor) -> Tensor:
    """Whether each point's `signed_distance` is negative: bool (..., P). It finds no distance."""
    return points_inside(points, verts, faces)


def points_inside(points: Tensor, verts: Tensor, faces: Tensor, kept: Sequence[Tensor] = ()) -> Tensor:
    points, verts, faces = _checked(points, verts, faces)
    return find_inside(points, verts, target_faces=faces, kept=align_kept(kept, verts))[0][..., 0].bool()


def winding_number(points: Tensor, verts: Tensor, faces: Tensor, *, tolerance: float = 0) -> Tensor:
    """The generalised winding number (..., P): 1 inside a closed mesh wound outwards, and 0 outside.

    It is exact to rounding, in a time that grows with the number of boundary edges. A `tolerance` allows
    that much error, and is much faster on a soup. Asking for a derivative raises `NotImplementedError`.
    Shapes are as for `closest_point`.
    """
    return winding_at(points, verts, faces, tolerance)


def winding_at(
    points: Tensor, verts: Tensor, faces: Tensor, tolerance: float, kept: Sequence[Tensor] = ()
) -> Tensor:
    points, verts, faces = _checked(points, verts, faces)
    limits = as_limit("tolerance", tolerance, verts)
    _, numbers = find_inside(points, verts, target_faces=faces, limits=limits, kept=align_kept(kept, verts))
    return depending_on(numbers.to(verts.dtype)[..., None], points, verts)[..., 0]


def face_point_distance(
    points: Tensor, verts: Tensor, faces: Tensor, *, lengths: Tensor | None = None, squared: bool = False
) -> Tensor:
    """The distance (..., F) from each face to the nearest of `points` (..., P, 3).

    `lengths` (...) says how many leading points of each cloud count. A padding face, or any face
    against an empty cloud, has distance inf.
    """
    return find_from_faces(points, verts, faces, lengths).from_faces().distance(squared)


def find_from_faces(points: Tensor, verts: Tensor, faces: Tensor, lengths: Tensor | None) -> FaceHits:
    """A row for each face. The index of its nearest point is in `face`."""
    check_shape("points", points, "P", 3)
    faces = checked_cells("faces", long_faces(verts, faces), 3, verts)
    points, verts = as_floats(points=points, verts=verts)
    lengths = optional_long("lengths", lengths, points)
    points, verts, faces, lengths = align(points=points, verts=verts, faces=faces, lengths=lengths)
    hits, index = find_from_face(verts, points, query_faces=faces, lengths=lengths)
    return FaceHits(hits, index, points, verts, faces)
