"""Merge the vertices that have equal positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.core.gathers import take_corners, take_rows
from geomtaichi.mesh.laplacian import ring_sums
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi_kernels.runtime.batch import empty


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


def _merge(_: Any, verts: Tensor) -> list[Tensor]:
    first = first_equal(verts)
    kept, index = numbered(first)
    own = torch.arange(len(verts), device=verts.device)
    return [own[kept, None], index[:, None], torch.stack([first, own], 1).where(~kept[:, None], -1)]


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor]) -> list[Tensor]:
    verts, long = tensors[0], torch.int64
    return [
        open_ended(verts, batch, 1, long),
        *(empty(verts, *verts.shape[:-1], n, dtype=long) for n in (1, 2)),
    ]


_merged = item_by_item("weld", _merge, _allocate)


def weld(verts: Tensor, faces: Tensor) -> Welded:
    """The mesh `verts` (..., V, 3), `faces` (..., F, 3), with exactly equal positions as one vertex.

    Vertices keep the order of their first copies, unused ones too. One with NaN or inf stays alone. Faces
    keep their rows, even if they collapse. Copies share the gradient evenly, so that a seam stays shut.
    """
    verts, faces = checked_mesh(verts, faces)
    kept, index, copies = _merged((), verts)
    sums = ring_sums(verts, copies, None)  # They are zero, and carry the derivative of the mean.
    means = verts + sums[..., :3] / (sums[..., 3:].detach() + 1)
    return Welded(take_rows(means, kept[..., 0]), take_corners(index + 1, faces)[..., 0] - 1, index[..., 0])
