"""Coarser and coarser copies of a graph, for the preconditioner.

The interpolation is that of smoothed aggregation (Vanek, Mandel and Brezina 1996). It is smoothed three
times, since a bending term measures second derivatives: with fewer, iterations grow with the mesh.
"""

from itertools import pairwise, starmap

import torch
from torch import Tensor

from geomtaichi.core.gathers import spans
from geomtaichi.solve.rings import Rings
from geomtaichi.solve.sparse import Sparse, launching
from geomtaichi_kernels.sparse.matrix import padded
from geomtaichi_kernels.sparse.solve import Levels

_FEW = 30  # nodes, which need no coarser level
_SMOOTHING = 0.7, 1.0, 1.6  # Unequal steps damp a wider band of frequencies than equal ones.
_CHUNK = 8192  # Nodes that are smoothed at once, which bounds memory.


def clusters(edges: Tensor, count: int, reach: int = 1) -> Tensor:
    """For each of `count` nodes a seed at most `reach` of the `edges` (E, 2) away.

    Seeds are further than that from each other. They are found by Luby's (1986) algorithm.
    """
    ends, others = edges.flatten(), edges.flip(1).flatten()

    def most_nearby(values: Tensor, steps: int = reach) -> Tensor:
        for _ in range(steps):
            values = values.scatter_reduce(0, ends, values[others], "amax")
        return values

    generator = torch.Generator(ends.device).manual_seed(0)
    rank = torch.randperm(count, generator=generator, device=ends.device)
    own, seed = torch.arange(count, device=ends.device), torch.full_like(rank, -1)
    while (free := seed < 0).any():
        chosen = free & (most_nearby(rank.where(free, -1)) == rank)
        seed = torch.where(free, most_nearby(own.where(chosen, -1)), seed)
    if reach > 1:  # Join the nearest seed, which need not be the first that came within reach.
        seed = own.where(seed == own, -1)
        for _ in range(reach):
            seed = seed.where(seed >= 0, most_nearby(seed, 1))
    return seed


def levels_for(edges: Tensor, nodes: int, dtype: torch.dtype) -> Levels:
    """The levels above `nodes` nodes that `edges` (E, 2) join. Without edges there is just the finest."""
    device, bounds = edges.device, [(0, nodes)]
    entries = [(edges[:0, 0], edges[:0, 0], torch.empty(0, dtype=dtype, device=device))]
    count, edges = nodes, _distinct(edges, nodes)
    while len(joined := edges.unique()) > _FEW:  # A node without edges has nothing to share.
        seeds, parents = clusters(edges, count, 2)[joined].unique(return_inverse=True)
        parent = edges.new_full((count,), -1).index_put((joined,), parents)
        rows, columns, weights = _interpolation(edges, parent, len(seeds), dtype)
        first, end = bounds[-1]
        entries.append((first + rows, end + columns, weights))
        bounds.append((end, end + len(seeds)))
        count, edges = len(seeds), _distinct(parent[edges], len(seeds))
    total = bounds[-1][1]
    rows, columns, weights = (torch.cat(parts)[None] for parts in zip(*entries))
    transfer = Sparse.of(rows, columns, weights[..., None], (total, total))

    generator = torch.Generator(device).manual_seed(0)
    signs = 2 * torch.randint(2, (1, total, 3), generator=generator, device=device).to(dtype) - 1
    probes = []
    for _ in bounds[1:]:  # Each product brings every level's signs one level down.
        signs = transfer.times(signs)
        probes.append(signs[:, :nodes])
    with launching(device) as active:
        return Levels(
            transfer.packed(active, (1,)),
            torch.tensor([*bounds, (total, total)], dtype=torch.int32, device=device),
            padded(torch.cat([signs[:0, :nodes], *probes])),
        )


def _distinct(edges: Tensor, count: int) -> Tensor:
    low, high = edges.minimum(edges.flip(1))[:, 0], edges.maximum(edges.flip(1))[:, 0]
    keys = (low * count + high)[(low >= 0) & (low != high)].unique()
    return torch.stack([keys // count, keys % count], 1)


def _interpolation(edges: Tensor, parent: Tensor, coarse: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Rows, columns and weights: each node takes its `parent`'s value, and Jacobi steps then smooth that."""
    count, rings = len(parent), Rings(edges, len(parent))
    rows = (parent >= 0).nonzero()[:, 0]
    columns, weights = parent[rows], torch.ones_like(rows, dtype=dtype)
    cuts = torch.arange(0, count + _CHUNK, _CHUNK, device=edges.device)
    for step in _SMOOTHING:
        sizes, pieces = rows.bincount(minlength=count), []
        starts = sizes.cumsum(0) - sizes
        bounds = (pairwise(torch.searchsorted(ids, cuts).tolist()) for ids in (rows, rings.tails))
        for own, near in zip(*(starmap(slice, pairs) for pairs in bounds)):
            edge, entry = spans(starts[rings.heads[near]], sizes[rings.heads[near]])
            tails = rings.tails[near][edge]
            keys = torch.cat([rows[own] * coarse + columns[own], tails * coarse + columns[entry]])
            parts = torch.cat([(1 - step) * weights[own], step * weights[entry] / rings.degrees[tails]])
            keys, places = keys.unique(return_inverse=True)
            pieces.append(
                (keys // coarse, keys % coarse, parts.new_zeros(len(keys)).index_add(0, places, parts))
            )
        rows, columns, weights = map(torch.cat, zip(*pieces))
    # The preconditioner sums blocks with these weights, and a negative one could make a sum indefinite.
    rows, columns, weights = (tensor[weights > 0] for tensor in (rows, columns, weights))
    return rows, columns, weights / weights.new_zeros(count).index_add(0, rows, weights)[rows]
