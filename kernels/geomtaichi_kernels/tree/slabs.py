"""The CPU's way into k-d order, in which each pass cuts a run into four slabs across its longest axis.

A pass is a counting sort into bins, from one half of the records to the other. It is stable, so several tasks
can share it and give the same order as one. A last pass halves each pair of leaves, to keep leaves square.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    Bundle,
    at,
    clamp,
    each,
    inline,
    lane,
    lane_numbers,
    let,
    maximum,
    minimum,
    real,
    spread,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.tree import order

BINS = 256
CROWDED = 8  # A cut through a bin with more records than this is made exact.


@inline
class Cut(Bundle):
    """The bins for the records `begin` to `end`, which move from offset `source` to offset `target`."""

    def __init__(self, records: Any, source: Any, target: Any, begin: Any, end: Any, bins: Any) -> None:
        self.records, self.source, self.target = records, source, target
        self.begin, self.end, self.bins = begin, end, let(bins)
        self.axis, self.low, size = order.extent(records, source + begin, source + end)
        self.per_bin = where(size > real().tiny * 2**20, self.bins / size, 0.0)
        self.last = let(ti.cast(self.bins - 1, float))

    @inline
    def key(self, place: Any) -> Any:
        return let(lane(at(self.records, place), self.axis))

    @inline
    def bin(self, key: Any) -> Any:
        return each(lambda x: ti.cast(x, ti.i32), clamp((key - self.low) * self.per_bin, 0.0, self.last))


@ti.func
def count(cut: Static, tallies: Static, row: Int, begin: Int, end: Int):
    for i in range(cut.bins):
        tallies[row + i] = 0
    for i in range(cut.source + begin, cut.source + end):
        place = row + cut.bin(cut.key(i))
        tallies[place] = tallies[place] + 1  # `+=` would be an atomic.


@ti.func
def offsets(cut: Static, tallies: Static, first_row: Int, end_row: Int, own_row: Int, into: Int):
    """From the tallies of the tasks that share a run: where the one in `own_row` puts each bin's records."""
    total = cut.begin
    if end_row == first_row + BINS and own_row == first_row:
        for i in range(cut.bins):
            tallies[into + i], total = total, total + tallies[first_row + i]
    else:
        for i in range(cut.bins):
            row = first_row
            while row < end_row:
                if row == own_row:
                    tallies[into + i] = total
                total, row = total + tallies[row + i], row + BINS
            if own_row == end_row:
                tallies[into + i] = total


@ti.func
def scatter(cut: Static, tallies: Static, row: Int, begin: Int, end: Int):
    """Leaves each of the offsets in `row` at the end of what it has moved."""
    for i in range(cut.source + begin, cut.source + end):
        cell, record = row + cut.bin(cut.key(i)), cut.records[i]
        place = tallies[cell]
        tallies[cell], cut.records[cut.target + place] = place + 1, record


@ti.func
def sharpen(cut: Static, tallies: Static, row: Int, slab: Int):
    """`row` holds the end of each bin. Clusters, repeats and stray points crowd a bin; little else does."""
    border = cut.begin + slab
    while border < cut.end:
        cell = cut.bin(cut.key(cut.target + border))
        begin, end = border - slab, tallies[row + cell]
        if cell > 0:
            begin = maximum(tallies[row + cell - 1], begin)
        if end - begin > CROWDED:
            order.select(cut.records, cut.target + begin, cut.target + end, cut.target + border, cut.axis)
        border += slab


@ti.func
def halve(records: Static, lanes: Static, source: Int, target: Int, begin: Int, end: Int):
    """Sort at most two leaves' records, by counting for each how many come before it."""
    cut, keys = Cut(records, source, target, begin, end, 1 << 16), spread(0.0, 2 * lanes)
    for i in range(2 * lanes):
        keys[i] = cut.key(source + minimum(begin + i, end - 1))
    places = lane_numbers(2 * lanes)
    codes = where(places < end - begin, cut.bin(keys), cut.bins) << 6 | places
    ranks, stored = spread(0, 2 * lanes), codes
    for i in range(2 * lanes):
        ranks += where(spread(stored[i], 2 * lanes) < codes, 1, 0)
    places = ranks
    for i in range(end - begin):
        records[target + begin + places[i]] = records[source + begin + i]
