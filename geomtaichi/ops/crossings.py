"""Which faces meet."""

from collections.abc import Sequence

from torch import Tensor

from geomtaichi.autograd.functions.pairs import find_crossings, find_self_crossings
from geomtaichi.core.checks import as_floats, check_count, check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.ops.alignment import align, align_kept
from geomtaichi.ops.faces import long_faces

MAX_PAIRS = 1 << 24


def one_mesh(verts: Tensor, faces: Tensor) -> list[Tensor]:
    """A mesh in the form that the searches take."""
    faces = long_faces(verts, faces)
    return list(align(verts=as_floats(verts=verts)[0], faces=faces))


def two_meshes(verts_a: Tensor, faces_a: Tensor, verts_b: Tensor, faces_b: Tensor) -> list[Tensor]:
    """Two meshes, checked, in one precision and with equally many batch axes."""
    check_shape("verts_a", verts_a, "V", 3)
    check_shape("verts_b", verts_b, "V", 3)
    verts_a, verts_b = as_floats(verts_a=verts_a, verts_b=verts_b)
    faces_a = long_faces(verts_a, checked_cells("faces_a", faces_a, 3, verts_a))
    faces_b = long_faces(verts_b, checked_cells("faces_b", faces_b, 3, verts_b))
    return list(align(verts_a=verts_a, faces_a=faces_a, verts_b=verts_b, faces_b=faces_b))


def pairs_between(meshes: Sequence[Tensor], max_pairs: int, kept: Sequence[Tensor] = ()) -> Tensor:
    meshes = two_meshes(*meshes)
    return find_crossings(*meshes, align_kept(kept, meshes[2]), check_count("max_pairs", max_pairs))


def pairs_within(verts: Tensor, faces: Tensor, max_pairs: int, kept: Sequence[Tensor] = ()) -> Tensor:
    mesh = one_mesh(verts, faces)
    return find_self_crossings(*mesh, *mesh, align_kept(kept, mesh[0]), check_count("max_pairs", max_pairs))


def intersections(
    verts_a: Tensor, faces_a: Tensor, verts_b: Tensor, faces_b: Tensor, *, max_pairs: int = MAX_PAIRS
) -> Tensor:
    """The pairs (..., N, 2) of a face of the first mesh and a face of the second that cross or touch.

    Vertices are (..., V, 3) and faces (F, 3) or (..., F, 3). The test is exact. Pairs are sorted, and rows
    of -1 pad a batch. An item with NaN or inf in a vertex that a face uses has no pairs. More than
    `max_pairs` in the whole batch raise `ValueError`.
    """
    return pairs_between((verts_a, faces_a, verts_b, faces_b), max_pairs)


def self_intersections(verts: Tensor, faces: Tensor, *, max_pairs: int = MAX_PAIRS) -> Tensor:
    """The pairs (..., N, 2) of faces of one mesh that cross or touch, the lower index first.

    Faces that share a vertex or an edge count only if they also meet elsewhere. Equal positions are the
    same vertex, so seams do not count; coplanar overlaps and doubled faces do. The rest is as for
    `intersections`.
    """
    return pairs_within(verts, faces, max_pairs)
