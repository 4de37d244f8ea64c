"""Probes from a point to the k nearest points."""

from typing import Any

import taichi as ti
import torch
from torch import Tensor

from geomtaichi_kernels.lanes import (
    INF,
    V3,
    Bundle,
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
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, optional
from geomtaichi_kernels.search import brute
from geomtaichi_kernels.search.candidates import write_neighbors
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.tree.layout import box_gap, query_scale


@inline
class Manhattan(Probe):
    """The measure is the sum over the axes of `term`, and the search keeps the lowest `rank`."""

    @classmethod
    def allocate(cls, inputs: Inputs, batch: tuple[int, ...], k: int) -> list[Tensor]:
        shape = *batch, inputs.queries.shape[-2], k
        return [empty(inputs.queries, *shape, dtype=dtype) for dtype in (torch.int32, torch.int64)]

    @classmethod
    def run(cls, backend: Backend, inputs: Inputs, kept: Any, k: int, hits: Tensor, index: Tensor) -> None:
        if inputs.queries.shape[-1] > 3:
            brute.search(backend, cls, inputs, hits, index)
        else:
            super().run(backend, inputs, kept, k, hits, index)

    @staticmethod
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

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, point = task.queue.take(turn)
        scale = query_scale(task.power, largest(point))
        self.limit = self.limit_for(optional(task.limits.array, task.limits.slot, 0, 0, INF) * scale)
        self.point = point * scale
        self.start(task, row, finite(residue(point)), self.limit)

    def _rank(self, offset: V3) -> Any:
        return self.rank(let(self.term(offset.x) + self.term(offset.y) + self.term(offset.z)), self.limit)

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        return self._rank(box_gap(low, high, self.point, self.point))

    def test(self, leaf: list[Any]) -> tuple[Any, Any]:
        return self._rank(self.point - V3(*leaf[:3])), real_as_id(leaf[-1])

    @inline
    def write(self) -> None:
        write_neighbors(self.best, self.why, self.task.hits, self.task.index, self.task.item, self.row)


class Euclidean(Manhattan):
    @staticmethod
    def term(offset: Any) -> Any:
        return offset * offset

    @classmethod
    @inline
    def limit_for(cls, radius: Any) -> Any:
        """Any square whose root is at most the radius is in range."""
        radius, form = let(radius), real()
        limit = super().limit_for(radius)
        above = let(ti.bit_cast(ti.bit_cast(limit, form.bits) + 1, form.dtype))
        return where(root(above) <= radius, above, limit)


class Within(Manhattan):
    """All points strictly within the radius tie, so that the lowest indices win."""

    term = staticmethod(Euclidean.term)

    @staticmethod
    @inline
    def rank(measure: Any, limit: Any) -> Any:
        return where(measure < limit, 0.0, INF)
