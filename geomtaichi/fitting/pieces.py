"""Small pieces that float apart from the rest of a shape."""

from collections.abc import Callable

import torch
from torch import Tensor

from geomtaichi.graphs import components, first_equal
from geomtaichi.ops import point_face_distance, self_intersections
from geomtaichi.vectors import area_vectors

# Shares of the whole area: the most for a small piece, and for all stray ones together.
_SMALL, _ALL_STRAYS = 0.05, 0.25


def strays(labels: Tensor, areas: Tensor, near: Callable[[Tensor], Tensor]) -> Tensor:
    """Whether each node is in a small piece that no chain of near pieces joins to a large one.

    `near(stray)` says which of the `stray` nodes are near one of the others.
    """
    total = areas.sum()
    stray = torch.zeros_like(areas).index_add(0, labels, areas)[labels] < _SMALL * total
    while stray.any() and (areas * ~stray).any():
        joined = torch.zeros_like(stray).index_fill(0, labels[stray][near(stray)], True)[labels]
        if not joined.any():
            break
        stray &= ~joined
    return stray & ((areas * stray).sum() <= _ALL_STRAYS * total)


def stray_faces(verts: Tensor, faces: Tensor, gap: float) -> Tensor:
    """Whether each of `faces` (F, 3) is in a small piece that is further than `gap` from the rest."""
    links = torch.cat([faces[:, :2], faces[:, 1:]])
    labels = components(links, len(verts))[0][faces[:, 0]]
    if (labels == labels[0]).all():
        return labels < 0
    used = faces.unique()
    seams = torch.stack([used, used[first_equal(verts[used])]], 1)
    links = torch.cat([links, seams, faces[self_intersections(verts, faces), 0]])
    labels = components(links, len(verts))[0][faces[:, 0]].unique(return_inverse=True)[1]

    def near(stray: Tensor) -> Tensor:
        return point_face_distance(verts[faces[stray]], verts, faces[~stray]).amin(1) <= gap

    return strays(labels, area_vectors(verts[faces]).norm(dim=1), near)
