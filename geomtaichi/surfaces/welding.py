"""Which vertices of a mesh are one, and which of its faces hang together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import ROOT_AREA
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core import connectivity
from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.core.gathers import take_corners, take_rows
from geomtaichi.mesh.laplacian import ring_sums
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi.mesh.topology import topology_of
from geomtaichi.ops import knn
from geomtaichi.ops.alignment import align
from geomtaichi.ops.neighbors import nearest_apart
from geomtaichi_kernels.runtime.batch import empty

_NEIGHBORS = 16


class Welded(NamedTuple):
    """A mesh with no two vertices in one place.

    Attributes:
        verts: (..., W, 3); in a batch, zeros pad them.
        faces: (..., F, 3) int64, in the order given.
        index: (..., V) int64, the new row of each old vertex.
    """

    verts: Tensor
    faces: Tensor
    index: Tensor  # type: ignore[assignment]


def _within(verts: Tensor, tolerance: float) -> Tensor:
    """For distinct, finite `verts`, the lowest one that steps of at most `tolerance` lead to."""
    index = knn(verts, verts, _NEIGHBORS, radius=tolerance).index
    links = torch.stack([torch.arange(len(verts), device=verts.device)[:, None].expand_as(index), index], -1)
    links, crowded = links[index >= 0], (index[:, -1] >= 0).nonzero()[:, 0]
    while True:  # A pair can have been missed only if both had too many neighbours to list.
        lowest = connectivity.components(links, len(verts))[0]
        distance, other = nearest_apart(verts[crowded], lowest[crowded])
        if not (near := distance <= tolerance).any():
            return lowest
        links = torch.cat([links, torch.stack([crowded[near], crowded[other[near]]], 1)])


def _merge(_: Any, verts: Tensor, tolerance: float) -> list[Tensor]:
    first = first_equal(verts)
    if tolerance:
        rows = (numbered(first)[0] & verts.isfinite().all(1)).nonzero()[:, 0]
        first = first.index_copy(0, rows, rows[_within(verts[rows], tolerance)])[first]
    kept, index = numbered(first)
    own = torch.arange(len(verts), device=verts.device)
    return [own[kept, None], index[:, None], torch.stack([first, own], 1).where(~kept[:, None], -1)]


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], _: float) -> list[Tensor]:
    verts, long = tensors[0], torch.int64
    return [
        open_ended(verts, batch, 1, long),
        *(empty(verts, *verts.shape[:-1], n, dtype=long) for n in (1, 2)),
    ]


_merged = item_by_item("weld", _merge, _allocate)


def weld(verts: Tensor, faces: Tensor, *, tolerance: float = 0) -> Welded:
    """The mesh `verts` (..., V, 3), `faces` (..., F, 3), with equal positions as one vertex.

    With a `tolerance`, vertices that are at most so far apart become one at their mean, and so do chains of
    them. Vertices keep the order of their first copies, unused ones too. One with NaN or inf stays alone.
    Faces keep their rows, even if they collapse. Copies share the gradient evenly, so that a seam stays shut.
    """
    verts, faces = checked_mesh(verts, faces)
    if not 0 <= tolerance < torch.inf:
        raise ValueError(f"tolerance must be at least 0 and finite, got {tolerance}")
    kept, index, copies = _merged((float(tolerance),), verts)
    means = take_rows(with_means(verts, copies), kept[..., 0])
    return Welded(means, take_corners(index + 1, faces)[..., 0] - 1, index[..., 0])


def with_means(verts: Tensor, copies: Tensor) -> Tensor:
    """`verts` with each first one of the pairs `copies` (..., N, 2) at the mean of itself and its copies."""
    sums = ring_sums(verts, copies, None)
    return verts + sums[..., :3] / (sums[..., 3:].detach() + 1)


def proper(faces: Tensor) -> Tensor:
    """The rows that are neither padding, collapsed nor repeated."""
    low, high = faces.aminmax(dim=1)
    middle = faces.sum(1) - low - high
    first = numbered(first_equal(torch.stack([low, middle, high], 1)))[0]
    return (first & (low < middle) & (middle < high)).nonzero()[:, 0]


def seams(verts: Tensor, faces: Tensor) -> Tensor:
    """(V,): for a vertex on a border, the first such one in its place, and else itself.

    So a closed surface that touches itself keeps its topology.
    """
    own = torch.arange(len(verts), device=verts.device)
    if torch.equal(first_equal(verts), own):
        return own
    topology = topology_of(faces[proper(faces)], len(verts))
    rim = topology.edges[topology.face_edges.flatten().bincount() == 1].unique()
    return own.index_copy(0, rim, rim[first_equal(verts[rim])])


def sewn(verts: Tensor, faces: Tensor) -> Tensor:
    return take_corners(seams(verts, faces)[:, None] + 1, faces)[..., 0] - 1


def pieces_of(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """The piece (F,) of each face, joined by shared indices, and each piece's area in float64."""
    links = torch.cat([faces[:, :2], faces[:, 1:]])
    labels, piece = connectivity.components(links, len(verts))[0][faces[:, 0]].unique(return_inverse=True)
    areas = ROOT_AREA.rows(faces, verts)[:, 0].double().square() / 2
    return piece, areas.new_zeros(len(labels)).index_add_(0, piece, areas)


def _number(_: Any, verts: Tensor, faces: Tensor) -> list[Tensor]:
    rows = (faces[:, 0] >= 0).nonzero()[:, 0]
    piece, areas = pieces_of(verts, first_equal(verts)[faces[rows]])
    places = areas.nan_to_num(-1).argsort(descending=True, stable=True).argsort()
    return [torch.full_like(faces[:, :1], -1).index_copy_(0, rows, places[piece, None])]


_pieces = item_by_item(
    "components", _number, lambda batch, mesh: [empty(mesh[1], *batch, mesh[1].shape[-2], 1)]
)


def components(verts: Tensor, faces: Tensor) -> Tensor:
    """The piece (..., F) of each face of the mesh `verts` (..., V, 3), `faces` (..., F, 3).

    Faces that share a vertex hang together, with equal positions as one vertex. Pieces are numbered from 0 by
    falling area, so `faces[components(verts, faces) == 0]` is the largest. Padding gets -1.
    """
    verts, faces = checked_mesh(verts, faces)
    return _pieces((), *align(verts=verts, faces=faces))[0][..., 0]
