"""From a scan, or a mesh in any state, to a closed mesh."""

from collections.abc import Iterator

import torch
from torch import Tensor

from geomtaichi.core.checks import MeshLike, as_floats, check_count, check_positive, check_shape
from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.core.solving import solving
from geomtaichi.core.vectors import power_of_two
from geomtaichi.index import PointIndex, parts_of
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.normals import checked_mesh, face_normals
from geomtaichi.ops import knn, orient_faces, self_intersections
from geomtaichi.surfaces.heights import fitted_heights
from geomtaichi.surfaces.isosurfaces import isosurface
from geomtaichi.surfaces.isotropic import FACE_AREA, check_faces
from geomtaichi.surfaces.remeshing import remesh
from geomtaichi.surfaces.strays import on_surface
from geomtaichi.surfaces.volumes import NEIGHBORS, Cloud, Shell
from geomtaichi.surfaces.welding import pieces_of

_SUPPORT = 2 * NEIGHBORS  # A piece with fewer samples on it is debris.
_LOST = 3  # A sample that is so many cells from the solid belongs to a part that is too thin for the grid.
_OVERSHOOT = 1.08  # From a finer mesh, `remesh` makes edges that are so much shorter than asked.
_CLEAR = 0.01  # Nodes are kept so far from the level, so that no face is tiny.


def reconstruct(
    shape: Tensor | MeshLike | PointIndex,
    *,
    normals: Tensor | None = None,
    edge_length: float | None = None,
    num_faces: int | None = None,
) -> Mesh:
    """A closed, manifold, outward and even mesh of `shape`, with no self-intersections.

    `shape` is one cloud (N, 3), which may have noise, holes, strays, uneven density and rows that are not
    finite; or one mesh in any state. Separate parts stay, and a part too thin to have an inside becomes a
    thin solid. The result has no gradient, and the function raises under a `torch.func` transform.

    Args:
        normals: (N, 3), a cloud's, all outwards or all inwards. By default they are estimated.
        edge_length: of the result. With neither size, the edges follow the spacing of the points.
        num_faces: about how many faces to make instead. Over 2^21 are refused.
    """
    verts, faces, lengths = parts_of(shape)
    check_shape("shape", verts, "N", 3, batched=False)
    check_positive(edge_length=edge_length)
    if num_faces is not None:
        check_faces(check_count("num_faces", num_faces, 4), "num_faces is too large")
        if edge_length is not None:
            raise ValueError("give edge_length or num_faces, and not both")
    if normals is not None:
        if faces is not None:
            raise ValueError("normals are for a cloud; a mesh's faces have their own")
        check_shape("normals", normals, len(verts), 3, batched=False)
        normals = as_floats(shape=verts, normals=normals)[1].detach().nan_to_num(0, 0, 0).float()
    (verts,) = as_floats(shape=verts.detach())
    parts: list[Cloud | Shell]
    with solving("reconstruct", verts.device):
        if faces is None:
            rows = _scanned(verts[: lengths if lengths is None else int(lengths)])
            points, center, unit = _centered(verts[rows])
            groups = _far_apart(points[:, None], _SUPPORT)
            parts = [Cloud(points[x], None if normals is None else normals[rows[x]]) for x in groups]
        else:
            verts, faces = _wound(verts, faces)
            points, center, unit = _centered(verts)
            parts = [Shell(points, faces[x]) for x in _far_apart(points[faces], 1)]
        area = sum(part.area for part in parts)
        edge = float(edge_length) / unit if edge_length else max(parts, key=lambda part: part.area).edge
        edge = (area / num_faces / FACE_AREA) ** 0.5 if num_faces else edge
        check_faces(area / edge**2 / FACE_AREA)
        rough, samples, cell = _joined([_rough(part, edge) for part in parts])
        if num_faces:  # Holes are now filled, and buried faces gone.
            edge = (float(pieces_of(*rough)[1].sum()) / num_faces / FACE_AREA) ** 0.5
        points, faces = remesh(*rough, _OVERSHOOT * edge, steps=3)[:2]
        moves = fitted_heights(points, faces, samples[:, :3], samples[:, 3:], cell)
        return Mesh(_uncrossed(points.double() * unit + center, moves * unit, faces, verts.dtype), faces)


def _centered(verts: Tensor) -> tuple[Tensor, Tensor, float]:
    """In float32 and of about unit size, with their centre and that unit."""
    low, high = verts.double().aminmax(dim=0)
    center, unit = low / 2 + high / 2, float(power_of_two((high / 2 - low / 2).max()))
    return ((verts - center) / unit).float(), center, unit


def _scanned(points: Tensor) -> Tensor:
    """The rows that are finite, distinct and on a surface."""
    rows = (numbered(first_equal(points))[0] & points.isfinite().all(1)).nonzero()[:, 0]
    if len(rows) < _SUPPORT:
        raise ValueError(f"shape has {len(rows)} distinct, finite points, and needs at least {_SUPPORT}")
    points = points[rows] / power_of_two(points[rows].abs().max())
    points = points - points[0]
    return rows[on_surface(points, knn(points, points, NEIGHBORS))]


def _wound(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """Only the faces that are real, oriented, and the vertices that they use."""
    check_shape("faces", faces, "F", 3, batched=False)
    faces = orient_faces(*checked_mesh(verts, faces))
    if not face_normals(verts, faces).any():
        raise ValueError("shape has no face with an area; a cloud is given without faces")
    used, faces = faces[faces[:, 0] >= 0].unique(return_inverse=True)
    return verts[used], faces


def _far_apart(corners: Tensor, fewest: int) -> Iterator[Tensor]:
    """The rows of `corners` (N, K, 3) in groups, cut at each gap that is most of their extent.

    One grid round both sides would be coarse for either. A group of under `fewest` rows is debris.
    """
    low, high = corners.aminmax(dim=1)
    middle = (low.amin(0) + high.amax(0)) / 2
    before = high < middle
    gaps = low.where(~before, torch.inf).amin(0) - high.where(before, -torch.inf).amax(0)
    gaps = gaps.where(before.any(0), 0)
    if gaps.max() <= (high.amax(0) - low.amin(0)).max() / 2:
        yield torch.arange(len(low), device=low.device)
        return
    for side in before[:, gaps.argmax()], ~before[:, gaps.argmax()]:
        if len(rows := side.nonzero()[:, 0]) >= fewest:
            yield from (rows[group] for group in _far_apart(corners[rows], fewest))


def _rough(part: Cloud | Shell, edge: float) -> tuple[Mesh, Tensor, float]:
    """The isosurface without debris; the samples (S, 6) on it, with their normals; and a cell's side."""
    field, bounds = part.field(edge)
    cell = float(bounds[1, 0] - bounds[0, 0]) / (len(field) - 1)
    samples = torch.cat([part.samples, part.sample_normals], 1)
    mesh, lost = _supported(field, bounds, part.samples, cell)
    if lost.any():
        lost_nodes = ((part.samples[lost] - bounds[0]) / cell).round().long()
        near = torch.zeros_like(field, dtype=torch.bool).index_put_(lost_nodes.unbind(1), lost.any())
        for axis in range(3):
            for _ in range(_LOST + 1):
                near = near | near.roll(1, axis) | near.roll(-1, axis)
        # A ball of this radius holds a node wherever it lies.
        field[near] = field[near].minimum((part.distance(bounds[0] + near.nonzero() * cell) / cell - 0.9) / 4)
        mesh, samples = _supported(field, bounds, part.samples, cell)[0], samples[~lost]
    return mesh, samples, cell


def _supported(field: Tensor, bounds: Tensor, samples: Tensor, cell: float) -> tuple[Mesh, Tensor]:
    """The pieces of the isosurface that samples lie on, and which samples lie in a group far outside them."""
    field = field.abs().clamp_(min=_CLEAR).copysign_(field)
    for axis in range(3):
        field.index_fill_(axis, field.new_tensor([0, field.shape[axis] - 1]).long(), 0.5)
    verts, faces = isosurface(field, bounds=bounds)
    lost = torch.ones_like(samples[:, 0], dtype=torch.bool)
    if len(faces):
        piece, areas = pieces_of(verts, faces)
        distance, nearest = (x[:, 0] for x in knn(samples, verts))
        piece_at = piece.new_empty(len(verts)).index_put_((faces,), piece[:, None])[nearest]
        near = distance < _LOST * cell
        kept = piece_at[near].bincount(minlength=len(areas)) >= _SUPPORT
        faces = faces[kept[piece]]
        outside = field[((samples - bounds[0]) / cell).round().long().unbind(1)] > 0
        lost = outside & ~near
    if lost.any():
        lost[lost.clone()] = lost[knn(samples[lost], samples, min(NEIGHBORS, len(samples))).index].all(1)
    return Mesh(verts, faces), lost


def _joined(parts: list[tuple[Mesh, Tensor, float]]) -> tuple[Mesh, Tensor, float]:
    meshes, samples, cells = zip(*parts)
    firsts = [sum(len(mesh.verts) for mesh in meshes[:i]) for i in range(len(meshes))]
    faces = torch.cat([mesh.faces + first for mesh, first in zip(meshes, firsts)])
    if not len(faces):
        raise ValueError("shape encloses nothing: its points lie on no surface")
    return Mesh(torch.cat([mesh.verts for mesh in meshes]), faces), torch.cat(samples), max(cells)


def _uncrossed(verts: Tensor, moves: Tensor, faces: Tensor, dtype: torch.dtype) -> Tensor:
    """`verts + moves` in `dtype`, without the moves that would make faces cross."""
    while len(crossing := faces[self_intersections(moved := (verts + moves).to(dtype), faces)].flatten()):
        if not moves[crossing].any():
            raise ValueError(
                f"the faces are too small to keep apart in {dtype}; centre the shape, or use float64"
            )
        moves.index_fill_(0, crossing, 0)
    return moved
