"""Coarser copies of a mesh. Large moves take a fine mesh many iterations, so a coarse one makes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.connectivity import cell_by_cell, first_equal, numbered
from geomtaichi.core.vectors import divide, length
from geomtaichi.fitting import tuning
from geomtaichi.mesh.topology import mesh_edges
from geomtaichi.solve.hierarchy import clusters
from geomtaichi.solve.regularizers import Laplacian
from geomtaichi.solve.rings import Rings


class Level(NamedTuple):
    rest: Tensor  # (V, 3)
    faces: Tensor  # (F, 3)
    rings: Rings
    owner: Tensor  # (V0,), the vertex here that stands for each vertex of the whole mesh
    parent: Tensor | None = None  # (V,), the same from here to the next coarser level

    def spacing(self) -> Tensor:
        """(V,), the mean length of each vertex's edges."""
        return divide(self.rings.sum(length(self.rings.vectors(self.rest[None])))[0], self.rings.degrees)


def welded(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mesh without unused vertices or seams, and each old vertex's row in it, or -1."""
    used = faces.unique()
    first, merged = numbered(first_equal(verts[used]))
    kept = verts[used[first]]
    order = cell_by_cell(kept) if len(kept) else used
    rows = torch.full((len(verts),), -1, device=verts.device).index_put((used,), order.argsort()[merged])
    faces = rows[faces]
    return kept[order], faces[faces[:, 0].argsort(stable=True)], rows


def levels_of(rest: Tensor, faces: Tensor, small_enough: float) -> list[Level]:
    """The mesh and its coarser copies, finest first. Each has about a quarter of the vertices, and the
    last has `small_enough`."""
    levels: list[Level] = []
    owner = torch.arange(len(rest), device=rest.device)
    while True:
        level = Level(rest, faces, Rings(mesh_edges(faces), len(rest)), owner)
        if len(rest) <= small_enough:
            return [*levels, level]
        seeds, parent = clusters(level.rings.edges, len(rest)).unique(return_inverse=True)
        coarse = parent[faces]
        coarse = coarse[(coarse != coarse.roll(1, 1)).all(1)]
        if len(coarse) < len(seeds):  # Many small pieces, which would vanish.
            return [*levels, level]
        levels.append(level._replace(parent=parent))
        rest = rest[seeds]
        faces = coarse
        owner = parent[owner]


def finest(levels: list[Level], index: int, verts: Tensor) -> Tensor:
    """Carry `verts` from level `index` to the whole mesh."""
    for finer in reversed(range(index)):
        verts = refine(levels, finer, verts)
    return verts


def refine(levels: list[Level], index: int, verts: Tensor) -> Tensor:
    """Carry `verts` from level `index + 1` to level `index`."""
    level = levels[index]
    move = (verts - levels[index + 1].rest)[level.parent]
    laplacian = Laplacian(level.rings, verts.dtype)
    for _ in range(tuning.SMOOTHINGS):
        move = move - tuning.SMOOTHING_RATE * laplacian(move[None]).errors[0]
    return level.rest + move
