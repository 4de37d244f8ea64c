"""Probes from a point to the k nearest points."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    V3,
    Bundle,
    each,
    finite,
    inline,
    largest,
    let,
    magnitude,
    minimum,
    real,
    real_as_id,
    residue,
    root,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, optional, slot, span
from geomtaichi_kernels.evaluate import neighbors
from geomtaichi_kernels.geometry.hits import MISSING
from geomtaichi_kernels.runtime.annotations import Ints2, Ints3, Longs3, Reals3
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.search import brute, scan
from geomtaichi_kernels.search.candidates import write_neighbors
from geomtaichi_kernels.search.packets import ListPacket, PointPacket
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.tree.build import build
from geomtaichi_kernels.tree.layout import box_gap, query_scale


@ti.kernel
def drop_beyond(radius: Reals3, slots: Ints2, distance: Reals3, hits: Ints3, index: Longs3):
    for task in range(count_tasks(hits, 1)):
        item, row, _end = span(task, hits.shape[1], 1)
        kept = 0
        for rank in range(hits.shape[2]):
            hit = hits[item, row, rank]
            if hit >= 0:
                hits[item, row, rank], index[item, row, rank] = MISSING, -1
                if distance[item, row, rank] <= radius[slot(slots, item, 0), 0, 0]:
                    hits[item, row, kept], index[item, row, kept] = hit, hit
                    kept += 1


@inline
class Manhattan(Probe):
    """The measure is the sum over the axes of `term`, and the search keeps the lowest `rank`."""

    norm = 1  # Of the reported distance, which the radius has to hold for; or 0.
    reads = "queries", "limits"
    packets: tuple[Any, ...] = PointPacket, ListPacket

    @classmethod
    def allocate(cls, inputs: Inputs, batch: tuple[int, ...], k: int) -> list[Tensor]:
        shape = *batch, inputs.queries.shape[-2], k
        return [empty(inputs.queries, *shape, dtype=dtype) for dtype in (torch.int32, torch.int64)]

    @classmethod
    def run(cls, backend: Backend, inputs: Inputs, kept: Any, k: int, hits: Tensor, index: Tensor) -> None:
        # On a GPU each kernel rounds in its own way, so search further and let the evaluation decide.
        radius, size = inputs.limits if backend.cuda and cls.norm else None, inputs.queries.shape[-1]
        if radius is not None:
            inputs = inputs._replace(limits=radius * (1 + (8 + size) * torch.finfo(radius.dtype).eps))
        if size > 3 or (kept is None and scan.suits(backend, inputs, hits)):
            (brute if backend.variant.wide else scan).search(backend, cls, inputs, hits, index)
        else:
            super().run(backend, inputs, kept, k, hits, index)
        if radius is not None and hits.numel():
            batch, distance = hits.shape[:-2], empty(radius, *hits.shape)
            neighbors.forward(
                backend, batch, [hits, inputs.queries, inputs.targets], [distance], False, cls.norm
            )
            launch(
                backend,
                drop_beyond,
                radius.dtype,
                (),
                radius,
                slot_table(batch, radius),
                distance,
                hits,
                index,
            )

    @classmethod
    def run_both_ways(cls, backend: Backend, x: Tensor, y: Tensor, results: list[Tensor]) -> None:
        """The hits and index from x to y, then back. Each cloud's order serves as tree and as packets."""
        ways = (Inputs(x, y), results[:2]), (Inputs(y, x), results[2:])
        if not backend.variant.wide or x.shape[-1] > 3:
            for inputs, found in ways:
                cls.run(backend, inputs, None, 1, *found)
            return
        trees = [build(backend, cloud, None, None) for cloud in (x, y)]
        for (inputs, (hits, index)), own, other in zip(ways, trees, trees[::-1]):
            cls.search(backend, other, inputs, 1, hits, index, own.records)

    @staticmethod
    @inline
    def term(offset: Any) -> Any:
        return magnitude(offset)

    @staticmethod
    @inline
    def rank(measure: Any, limit: Any) -> Any:
        return measure

    @classmethod
    @inline
    def limit_for(cls, radius: Any) -> Any:
        """The largest measure that is in range."""
        return minimum(cls.term(let(radius)), real().huge)

    @classmethod
    def limit(cls, task: Bundle, scale: Any) -> Any:
        return cls.limit_for(scale * optional(task.limits.array, task.limits.slot, 0, 0, INF))

    @classmethod
    def measure(cls, offset: V3) -> Any:
        return let(cls.term(offset.x) + cls.term(offset.y) + cls.term(offset.z))

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, point = task.queue.take(turn)
        scale = query_scale(task.power, largest(point))
        self.point, self.furthest = point * scale, self.limit(task, scale)
        self.start(task, row, finite(residue(point)), self.furthest)

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        return self.rank(self.measure(box_gap(low, high, self.point, self.point)), self.furthest)

    @inline
    def test(self, leaf: list[Any]) -> tuple[Any, Any]:
        return self.rank(self.measure(self.point - V3(*leaf[:3])), self.furthest), real_as_id(leaf[-1])

    @inline
    def write(self) -> None:
        write_neighbors(self.best, self.why, self.task.hits, self.task.index, self.task.item, self.row)


class Euclidean(Manhattan):
    norm = 2

    @staticmethod
    @inline
    def term(offset: Any) -> Any:
        return offset * offset

    @classmethod
    @inline
    def limit_for(cls, radius: Any) -> Any:
        """Any square whose root is at most the radius is in range."""
        radius, form = let(radius), real()
        limit = super().limit_for(radius)
        above = each(lambda x: ti.bit_cast(ti.bit_cast(x, form.bits) + 1, form.dtype), limit)
        return where(root(above) <= radius, above, limit)


class Within(Manhattan):
    """All points strictly within the radius tie, so that the lowest indices win."""

    norm, term, packets = 0, staticmethod(Euclidean.term), ()

    @staticmethod
    @inline
    def rank(measure: Any, limit: Any) -> Any:
        return where(measure < limit, 0.0, INF)
