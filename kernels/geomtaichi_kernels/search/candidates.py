"""The best candidates so far, ordered by (distance, id). `distance` and `id` are those of the k-th."""

from typing import Any

import taichi as ti
import torch
from torch import Tensor

from geomtaichi_kernels.lanes import (
    NO_ID,
    Bundle,
    across,
    at,
    inline,
    lane,
    let,
    lower,
    order_key,
    put,
    split,
    spread,
    vector,
    where,
)
from geomtaichi_kernels.runtime.arguments import Int, Static, Value
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty

SPACING = 8  # Spare rows between the lists of CPU threads, which would otherwise fight over cache lines.


@inline
def lane_keys(distances: Any) -> Any:
    """Keys whose low bits are the lane, so that one minimum finds both. They round down, which is safe."""
    return let(order_key(distances) & -distances.n | vector(list(range(distances.n))))


@inline
def key_bound(distance: Any, lanes: int) -> Any:
    """The largest key worth a look, with a few units of slack for the rounding in a triangle's distance."""
    return let((order_key(distance) + 8) | (lanes - 1))


@inline
def _after(distance: Any, index: Any, other: Any, other_index: Any) -> Any:
    return let((distance > other) | ((distance == other) & (index > other_index)))


def candidate_rows(backend: Backend, like: Tensor, lists: int, k: int) -> tuple[Tensor | None, Tensor | None]:
    """Scratch for this many `Candidates`."""
    if k == 1:
        return None, None
    lanes = backend.shape.lanes(like.dtype)
    shape = lists * (-(-k // lanes) + SPACING * backend.shape.wide), lanes
    return empty(like, *shape), empty(like, *shape, dtype=torch.int32)


@inline
class Candidates(Bundle):
    """For k = 1, two variables. Otherwise also a sorted list, in its share of the scratch rows."""

    def __init__(
        self, many: bool, limit: Any, k: Any, distances: Any, ids: Any, share: Any, wide: bool, lanes: int
    ) -> None:
        self.many, self.k, self.lanes, self.shift = many, k, lanes, lanes.bit_length() - 1
        self.distance, self.id = let(limit), let(NO_ID)
        self.bound = key_bound(self.distance, lanes)
        if many:
            self.distances, self.ids = distances, ids
            self.first = let(share * (((k - 1) >> self.shift) + 1 + SPACING * wide))
            self.limit, self.count = let(limit), let(0)

    @inline
    def tighten(self, distance: Any, index: Any) -> None:
        put(self.distance, distance)
        put(self.id, index)
        put(self.bound, key_bound(self.distance, self.lanes))

    @inline
    def entry(self, rank: Any) -> tuple[Any, Any]:
        row, place = let(self.first + (rank >> self.shift)), let(rank & (self.lanes - 1))
        return let(lane(at(self.distances, row), place)), let(lane(at(self.ids, row), place))


@ti.func
def write_neighbors(best: Static, why: Int, hits: Static, index: Static, item: Int, row: Int):
    """`why` goes into `hits` where there is no neighbour."""
    for rank in range(best.k):
        found = best.id
        if ti.static(best.many):
            found = NO_ID
            if rank < best.count:
                found = best.entry(rank)[1]
        hits[item, row, rank] = where(found == NO_ID, why, found)
        index[item, row * best.k + rank] = where(found == NO_ID, -1, found)


@inline
def _shifted(row: Any, first: Any) -> Any:
    return vector([first, *split(row)[:-1]])


@ti.func
def _insert(best: Static, distance: Value, index: Int):
    """Move everything after the newcomer up by one, a whole row at a time."""
    rank = lower(best.count, best.k - 1)
    row = best.first + (rank >> best.shift)
    if rank == best.count and rank & (best.lanes - 1) == 0:
        best.distances[row], best.ids[row] = spread(best.limit, best.lanes), spread(NO_ID, best.lanes)
    best.count = rank + 1
    while True:
        before, before_id = -1.0, 0
        if row > best.first:
            before, before_id = best.distances[row - 1][best.lanes - 1], best.ids[row - 1][best.lanes - 1]
        distances, ids = best.distances[row], best.ids[row]
        left, left_ids = _shifted(distances, before), _shifted(ids, before_id)
        moves, left_moves = _after(distances, ids, distance, index), _after(left, left_ids, distance, index)
        best.distances[row] = where(moves, where(left_moves, left, distance), distances)
        best.ids[row] = where(moves, where(left_moves, left_ids, index), ids)
        if not _after(before, before_id, distance, index):
            break
        row -= 1
    if best.count == best.k:
        best.tighten(*best.entry(best.k - 1))


@ti.func
def offer(best: Static, distances: Value, ids: Value):
    """Take the lanes that beat the k-th best."""
    if ti.static(best.many):
        keys = lane_keys(distances)
        while True:
            key = across(lower, keys)
            if key > best.bound:
                break
            keys = where(keys == key, NO_ID, keys)
            distance, index = distances[key & (best.lanes - 1)], ids[key & (best.lanes - 1)]
            if _after(best.distance, best.id, distance, index):
                _insert(best, distance, index)
    else:
        distance = across(lower, distances)
        if distance <= best.distance:
            index = across(lower, where(distances == distance, ids, NO_ID))
            best.tighten(distance, where(distance < best.distance, index, lower(index, best.id)))
