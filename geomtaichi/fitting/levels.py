"""Coarser copies of a mesh. Large moves take a fine mesh many iterations, so a coarse one makes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.linear import Graph
from geomtaichi.mesh.topology import mesh_edges
from geomtaichi.mesh.vectors import divide

_SMALL_ENOUGH = 6000


class Level(NamedTuple):
    rest: Tensor  # (V, 3)
    faces: Tensor  # (F, 3)
    graph: Graph
    owner: Tensor  # (V0,), the vertex here that stands for each vertex of the whole mesh
    parent: Tensor | None = None  # (V,), the same from here to the next coarser level


def levels_of(rest: Tensor, faces: Tensor) -> list[Level]:
    """The mesh and its coarser copies, finest first. Each has about a quarter of the vertices."""
    levels: list[Level] = []
    owner = torch.arange(len(rest), device=rest.device)
    while True:
        level = Level(rest, faces, Graph(mesh_edges(faces), len(rest)), owner)
        if len(rest) <= _SMALL_ENOUGH:
            return [*levels, level]
        seeds, parent = _clusters(level.graph).unique(return_inverse=True)
        coarse = parent[faces]
        coarse = coarse[(coarse != coarse.roll(1, 1)).all(1)]
        if len(coarse) < len(seeds):  # Many small pieces, which would vanish.
            return [*levels, level]
        levels.append(level._replace(parent=parent))
        rest, faces, owner = rest[seeds], coarse, parent[owner]


def refine(levels: list[Level], index: int, verts: Tensor) -> Tensor:
    """Carry `verts` from level `index + 1` to level `index`."""
    level = levels[index]
    move = (verts - levels[index + 1].rest)[level.parent]
    laplacian, degree = level.graph.laplacian(verts.new_ones(len(level.graph.edges)))
    for _ in range(6):
        move = move - 0.7 * divide(laplacian(move), degree)
    return level.rest + move


def _clusters(graph: Graph) -> Tensor:
    """For each vertex a seed, itself or a neighbour, such that no two seeds are neighbours."""
    ends, others = graph.edges.flatten(), graph.edges.flip(1).flatten()

    def most_nearby(values: Tensor) -> Tensor:
        return values.scatter_reduce(0, ends, values[others], "amax")

    generator = torch.Generator(ends.device).manual_seed(0)
    rank = torch.randperm(graph.count, generator=generator, device=ends.device)
    own, seed = torch.arange(graph.count, device=ends.device), torch.full_like(rank, -1)
    while (free := seed < 0).any():
        chosen = free & (most_nearby(rank.where(free, -1)) == rank)
        seed = torch.where(free, most_nearby(own.where(chosen, -1)), seed)
    return seed
