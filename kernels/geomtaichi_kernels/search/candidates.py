"""The best candidates so far, ordered by (distance, id). `distance` and `id` are those of the k-th."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    Bundle,
    across,
    at,
    flat,
    inline,
    lane,
    let,
    maximum,
    minimum,
    order_key,
    put,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search import network
from geomtaichi_kernels.search.network import WIDTH, Block

ONE, LISTED, BUFFERED = range(3)  # How the candidates are kept.
_LONGEST_LIST = 512
SLACK = 32  # In units of the last place, for the rounding in a triangle's distance.
SPACING = 2  # Spare blocks between the lists of CPU threads, which would otherwise fight over cache lines.


def keeping(k: int) -> int:
    """A sorted list takes time in k for each leaf, so a long one is buffered and sorted now and then."""
    return ONE if k == 1 else LISTED if k <= _LONGEST_LIST else BUFFERED


def candidate_rows(backend: Backend, like: Tensor, lists: int, k: int) -> Tensor | None:
    """Scratch for this many `Candidates`."""
    if k == 1:
        return None
    lanes = backend.variant.lanes(like.dtype)
    blocks = -(-k // lanes) * (4 if keeping(k) == BUFFERED else 1) + SPACING * backend.variant.wide
    return empty(like, lists * blocks * lanes // WIDTH * like.element_size() // 4, WIDTH, dtype=torch.float64)


@inline
class Candidates(Bundle):
    """For k = 1, two variables. Otherwise also a sorted list of blocks, in scratch part `own`."""

    def __init__(self, many: int, limit: Any, k: Any, rows: Any, own: Any, wide: bool, lanes: int) -> None:
        self.many, self.k, self.lanes, self.shift = many, k, lanes, lanes.bit_length() - 1
        self.distance, self.id, self.bound = let(limit), let(NO_ID), let(0)
        self.tighten(self.distance, self.id)
        if many:
            self.rows, self.limit, self.filled = rows, let(limit), let(0)
            self.registers, self.parts = lanes // WIDTH, network.parts()
            self.blocks = let(((k - 1) >> self.shift) + 1)
            self.first = let(own * (self.blocks * (4 if many == BUFFERED else 1) + SPACING * wide))
            self.other = let(2 * self.blocks)  # From the buffer to its twin, which merging fills.

    @inline
    def tighten(self, distance: Any, index: Any) -> None:
        """`bound` is the largest key of a box that is still worth a visit."""
        put(self.distance, distance)
        put(self.id, index)
        put(self.bound, (order_key(self.distance) + SLACK) | (self.lanes - 1))

    def _register(self, block: Any, register: Any) -> list[Any]:
        first = let((((self.first + block) * self.registers) & ((1 << 28) - 1)) + register)
        return [at(self.rows, first * self.parts + part) for part in range(self.parts)]

    @inline
    def block(self, number: Any) -> Block:
        return [self._register(number, register) for register in range(self.registers)]

    @ti.func
    def ranked(self, rank: Int):
        """The distance and the id at this rank, or inf and NO_ID."""
        distance, found = self.distance, self.id
        if ti.static(self.many):
            found = NO_ID
            if rank >> self.shift < self.filled:
                distance, candidate = network.unpack(self.entry(rank))
                found = where(distance <= self.limit, candidate, NO_ID)
        return where(found == NO_ID, INF, distance), found

    @inline
    def entry(self, rank: Any) -> list[Any]:
        place, bits = let(rank & (self.lanes - 1)), self.registers.bit_length() - 1
        return [
            let(lane(row, place >> bits))
            for row in self._register(rank >> self.shift, place & (self.registers - 1))
        ]


@ti.func
def _merge(best: Static, distances: Value, ids: Value):
    """Sort a leaf and pass it up the list: each block keeps the lower half and hands on the rest."""
    carried = network.sort(network.pack(distances, ids))
    least, number = [part[0] for part in carried[0]], best.filled
    while number > 0:
        if not network.before(least, best.entry((number << best.shift) - 1)):
            break
        number -= 1
    while number < best.filled:
        low, high = network.halves(let(best.block(number)), carried)
        network.copy(network.settle(low), best.block(number))
        number += 1
        if number < best.blocks:
            network.copy(network.settle(high), carried)
    if number < best.blocks:
        network.copy(carried, best.block(number))
        best.filled += 1
    _tighten_to_last(best)


@ti.func
def _tighten_to_last(best: Static):
    if best.filled == best.blocks:
        distance, index = network.unpack(best.entry(best.k - 1))
        if distance <= best.limit:
            best.tighten(distance, index)


@ti.func
def _sort_buffer(best: Static):
    """A merge sort of sorted blocks (Chhugani and others, 2008), which keeps enough for k entries."""
    width = 1
    while width < best.filled:
        for pair in range((best.filled - 1) // (2 * width) + 1):
            a = 2 * width * pair
            a_end, b_end = minimum(a + width, best.filled), minimum(a + 2 * width, best.filled)
            carried, b, a = let(best.block(a)), a_end, a + 1
            for number in range(a - 1, b_end - 1):
                from_a = b == b_end
                if a < a_end and b < b_end:
                    from_a = network.before(best.entry(a << best.shift), best.entry(b << best.shift))
                low, high = network.halves(let(best.block(where(from_a, a, b))), carried)
                network.copy(network.settle(low), best.block(best.other + number))
                network.copy(network.settle(high), carried)
                a, b = a + where(from_a, 1, 0), b + where(from_a, 0, 1)
            network.copy(carried, best.block(best.other + b_end - 1))
        best.first, best.other, width = best.first + best.other, -best.other, 2 * width
    best.filled = minimum(best.filled, best.blocks)
    _tighten_to_last(best)


@ti.func
def _append(best: Static, distances: Value, ids: Value):
    network.copy(network.sort(network.pack(distances, ids)), best.block(best.filled))
    best.filled += 1
    if best.filled == 2 * best.blocks:
        _sort_buffer(best)


@ti.func
def offer(best: Static, distances: Value, ids: Value, floor: Value = -1.0):
    """Take the lanes that beat the k-th best. For k = 1, the least distance counts as at least `floor`."""
    least = across(minimum, distances)
    distance = maximum(floor, least)
    if distance <= best.distance:
        if ti.static(best.many == LISTED):
            _merge(best, distances, ids)
        elif ti.static(best.many == BUFFERED):
            _append(best, distances, ids)
        else:
            index = across(minimum, where(distances == least, ids, NO_ID))
            best.tighten(distance, where(distance < best.distance, index, minimum(index, best.id)))


@inline
def conclude(best: Any) -> None:
    """Call this after the last offer, and before `ranked`."""
    if best.many == BUFFERED:
        _sort_buffer(best)


@ti.func
def write_neighbors(best: Static, why: Int, hits: Static, index: Static, item: Int, row: Int):
    """`why` goes into `hits` where there is no neighbour."""
    conclude(best)
    first = (item * hits.shape[1] + row) * best.k
    for rank in range(best.k):
        _distance, found = best.ranked(rank)
        put(flat(hits, first + rank), where(found == NO_ID, why, found))
        index[first + rank] = where(found == NO_ID, -1, found)
