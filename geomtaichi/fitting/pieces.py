"""What a fit leaves out of its target: outliers, and small pieces that float apart from the rest."""

from collections.abc import Callable

import torch
from torch import Tensor

from geomtaichi.core.connectivity import components, first_equal
from geomtaichi.core.vectors import area_vectors
from geomtaichi.fitting import tuning
from geomtaichi.ops import knn, point_face_distance, self_intersections
from geomtaichi.solve.targets.patches import NEIGHBORS
from geomtaichi.solve.targets.shape import UnitShape
from geomtaichi.surfaces.strays import on_surface


def strays(labels: Tensor, areas: Tensor, near: Callable[[Tensor], Tensor]) -> tuple[Tensor, float]:
    """Whether each node is in a small piece that no chain of near pieces joins to a large one; and the share
    of the area in the largest such piece.

    `near(stray)` says which of the `stray` nodes are near one of the others.
    """
    total = areas.sum()
    shares = torch.zeros_like(areas).index_add(0, labels, areas)[labels] / total
    stray = shares < tuning.SMALL_PIECE
    while stray.any() and (areas * ~stray).any():
        joined = torch.zeros_like(stray).index_fill(0, labels[stray][near(stray)], True)[labels]
        if not joined.any():
            break
        stray &= ~joined
    stray &= (areas * stray).sum() <= tuning.ALL_STRAYS * total
    return stray, float((shares * stray).max())


def stray_faces(verts: Tensor, faces: Tensor, gap: float) -> tuple[Tensor, float]:
    """`strays` for `faces` (F, 3), of pieces that are further than `gap` from the rest."""
    links = torch.cat([faces[:, :2], faces[:, 1:]])
    labels = components(links, len(verts))[0][faces[:, 0]]
    if (labels == labels[0]).all():
        return labels < 0, 0
    used = faces.unique()
    seams = torch.stack([used, used[first_equal(verts[used])]], 1)
    links = torch.cat([links, seams, faces[self_intersections(verts, faces), 0]])
    labels = components(links, len(verts))[0][faces[:, 0]].unique(return_inverse=True)[1]

    def near(stray: Tensor) -> Tensor:
        return point_face_distance(verts[faces[stray]], verts, faces[~stray]).amin(1) <= gap

    return strays(labels, area_vectors(verts[faces]).norm(dim=1), near)


def trimmed(name: str, verts: Tensor, faces: Tensor | None, gap: float) -> tuple[UnitShape, float]:
    """The surface without its strays, for a `gap` in its own radii, and the share of the largest of those.

    A cloud's points count by their areas.
    """
    whole = UnitShape(name, verts, faces)
    if whole.mesh:
        stray, share = stray_faces(whole.mesh.verts, whole.mesh.faces, gap)
        return UnitShape(name, verts, whole.mesh.faces[~stray]) if stray.any() else whole, share
    points = whole.rounded
    distance, neighbors = found = knn(points, points, min(NEIGHBORS, len(points)))
    radii, trusted = distance[:, -1], on_surface(points, found)
    usual = radii.clamp(min=1e-7).log()[neighbors].mean(1)[neighbors].mean(1).exp()
    areas = usual.square() * trusted

    def near(stray: Tensor) -> Tensor:
        found = knn(points[stray], points[~stray & trusted])
        return found.distance[:, 0] <= usual[~stray & trusted][found.index[:, 0]].clamp(min=gap)

    # A link must be short by the standard of both its ends.
    heads = neighbors[:, 1 : 1 + tuning.LINKS]
    linked = (
        (distance[:, 1 : 1 + tuning.LINKS] <= tuning.LINK_LENGTH * radii[heads])
        & trusted[heads]
        & trusted[:, None]
    )
    links = torch.stack([neighbors[:, :1].expand_as(heads), heads], -1)[linked]
    stray, share = strays(components(links, len(points))[0], areas, near)
    return UnitShape(name, verts[whole.rows[~stray]], weights=areas[~stray]), share
