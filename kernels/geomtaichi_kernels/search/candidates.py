"""The best candidates so far, ordered by (distance, id). `distance` and `id` are those of the k-th."""

from typing import Any

import taichi as ti
import torch
from torch import Tensor

from geomtaichi_kernels.lanes import (
    NO_ID,
    SINGLE,
    Bundle,
    across,
    at,
    inline,
    lane,
    let,
    minimum,
    order_key,
    put,
    real,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.search import network
from geomtaichi_kernels.search.network import WIDTH, Block

SLACK = 8  # In units of the last place, for the rounding in a triangle's distance.
SPACING = 2  # Spare blocks between the lists of CPU threads, which would otherwise fight over cache lines.


def candidate_rows(backend: Backend, like: Tensor, lists: int, k: int) -> Tensor | None:
    """Scratch for this many `Candidates`."""
    if k == 1:
        return None
    lanes = backend.variant.lanes(like.dtype)
    blocks = -(-k // lanes) + SPACING * backend.variant.wide
    return empty(like, lists * blocks * lanes // WIDTH * like.element_size() // 4, WIDTH, dtype=torch.float64)


@inline
class Candidates(Bundle):
    """For k = 1, two variables. Otherwise also a sorted list of blocks, in scratch part `own`."""

    def __init__(self, many: bool, limit: Any, k: Any, rows: Any, own: Any, wide: bool, lanes: int) -> None:
        self.many, self.k, self.lanes, self.shift = many, k, lanes, lanes.bit_length() - 1
        self.distance, self.id, self.bound = let(limit), let(NO_ID), let(0)
        self.tighten(self.distance, self.id)
        if many:
            self.rows, self.limit, self.filled = rows, let(limit), let(0)
            self.registers, self.parts = lanes // WIDTH, 1 if real() is SINGLE else 2
            self.blocks = let(((k - 1) >> self.shift) + 1)
            self.first = let(own * (self.blocks + SPACING * wide))

    @inline
    def tighten(self, distance: Any, index: Any) -> None:
        """`bound` is the largest key of a box that is still worth a look."""
        put(self.distance, distance)
        put(self.id, index)
        put(self.bound, (order_key(self.distance) + SLACK) | (self.lanes - 1))

    def _register(self, block: Any, register: Any) -> list[Any]:
        first = let((((self.first + block) * self.registers) & ((1 << 28) - 1)) + register)
        return [at(self.rows, first * self.parts + part) for part in range(self.parts)]

    @inline
    def block(self, number: Any) -> Block:
        return [self._register(number, register) for register in range(self.registers)]

    @inline
    def entry(self, rank: Any) -> list[Any]:
        place, bits = let(rank & (self.lanes - 1)), self.registers.bit_length() - 1
        return [
            let(lane(row, place >> bits))
            for row in self._register(rank >> self.shift, place & (self.registers - 1))
        ]


@inline
def _copy(source: Block, target: Block) -> None:
    for rows, values in zip(target, source):
        for row, value in zip(rows, values):
            put(row, value)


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
        _copy(network.settle(low), best.block(number))
        number += 1
        if number < best.blocks:
            _copy(network.settle(high), carried)
    if number < best.blocks:
        _copy(carried, best.block(number))
        best.filled += 1
    if best.filled == best.blocks:
        distance, index = network.unpack(best.entry(best.k - 1))
        if distance <= best.limit:
            best.tighten(distance, index)


@ti.func
def offer(best: Static, distances: Value, ids: Value):
    """Take the lanes that beat the k-th best."""
    distance = across(minimum, distances)
    if distance <= best.distance:
        if ti.static(best.many):
            _merge(best, distances, ids)
        else:
            index = across(minimum, where(distances == distance, ids, NO_ID))
            best.tighten(distance, where(distance < best.distance, index, minimum(index, best.id)))


@ti.func
def write_neighbors(best: Static, why: Int, hits: Static, index: Static, item: Int, row: Int):
    """`why` goes into `hits` where there is no neighbour."""
    for rank in range(best.k):
        found = best.id
        if ti.static(best.many):
            found = NO_ID
            if rank >> best.shift < best.filled:
                distance, candidate = network.unpack(best.entry(rank))
                found = where(distance <= best.limit, candidate, NO_ID)
        hits[item, row, rank] = where(found == NO_ID, why, found)
        index[(item * hits.shape[1] + row) * best.k + rank] = where(found == NO_ID, -1, found)
