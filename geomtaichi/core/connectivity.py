"""Which rows are equal, connected or near. All are repeatable on any device."""

import torch
from torch import Tensor

from geomtaichi.core.vectors import divide

_MIXER = 0x9E3779B97F4A7C15 - 2**64  # 2**64 over the golden ratio, for Knuth's multiplicative hash.


def first_equal(rows: Tensor) -> Tensor:
    """For each of `rows` (N, C), the lowest one that equals it. One that is not finite equals no other.

    The lowest row in each bucket of a hash table claims its equals, and the rest try another hash.
    That is many times as fast as `unique(dim=0)`.
    """
    first = left = torch.arange(len(rows), device=rows.device)
    if rows.is_floating_point():
        left = first[(rows - rows).sum(1) == 0]
        rows = (rows[left] + 0).view(torch.int64 if rows.element_size() == 8 else torch.int32)  # -0 is 0.
    first = first.clone()
    while count := len(left):
        keys = torch.full_like(left, count)
        for column in rows.T:
            keys.bitwise_xor_(column).mul_(_MIXER).bitwise_xor_(keys >> 32)
        keys.bitwise_and_((2 << count.bit_length()) - 1)
        table = keys.new_full((2 << count.bit_length(),), count)
        lowest = table.scatter_reduce_(0, keys, torch.arange(count, device=keys.device), "amin")[keys]
        first[left] = left[lowest]
        others = (rows != rows.index_select(0, lowest)).any(1).nonzero()[:, 0]
        left, rows = left[others], rows[others]
    return first


def numbered(labels: Tensor) -> tuple[Tensor, Tensor]:
    """For `labels` (N,) that name the lowest row of each group: which rows those are, and a number from 0 up
    for each row's group."""
    lowest = labels == torch.arange(len(labels), device=labels.device)
    return lowest, (lowest.cumsum(0) - 1)[labels]


def components(links: Tensor, count: int, opposed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For each of `count` nodes, the lowest one that `links` (E, 2) connect it to, and whether an odd number
    of the links on one way there are `opposed` (E,)."""
    # A union-find in which a node holds twice its parent, plus one if it is opposed to it.
    held = 2 * torch.arange(count, device=links.device)
    odd = torch.zeros_like(links[:, 0]) if opposed is None else opposed.long()
    while len(links):
        a, b = held[links].unbind(1)
        low, high = a.minimum(b) >> 1, a.maximum(b) >> 1
        apart = (low != high).nonzero()[:, 0]
        held = held.scatter_reduce(0, high[apart], (2 * low + ((a + b + odd) & 1))[apart], "amin")
        while not torch.equal(held, shorter := held[held >> 1] ^ (held & 1)):
            held = shorter
        links, odd = links[apart], odd[apart]
    return held >> 1, held & 1 == 1


def cell_by_cell(points: Tensor) -> Tensor:
    """An order in which near points are mostly near in memory, which makes walks on a mesh faster."""
    low, high = points.double().aminmax(dim=0)
    cells = (31.7 * divide(points - low, (high - low).max())).long()
    return ((cells[:, 0] * 32 + cells[:, 1]) * 32 + cells[:, 2]).argsort(stable=True)
