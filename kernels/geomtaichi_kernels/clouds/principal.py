"""The principal axes of each point's neighbourhood."""

from functools import partial
from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    SINGLE,
    V3,
    Bundle,
    at,
    choose,
    each,
    flat,
    inline,
    lanes_from,
    lanes_of,
    largest,
    let,
    magnitude,
    maximum,
    minimum,
    power_of_two,
    power_to,
    put,
    real,
    root,
    store,
    where,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, span
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Int, Longs3, Reals3, Static
from geomtaichi_kernels.runtime.batch import empty, grain
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

# A row holds three unit axes, thinnest first; the standard deviation along each; and the mean.
COLUMNS = 15
NORMAL, AXES, SPREADS, MEAN = slice(0, 3), slice(0, 9), slice(9, 12), slice(12, 15)
THINNEST, MIDDLE, WIDEST = range(9, 12)


@inline
class Neighborhood(Bundle):
    """The points that a row of `hits` names. Offsets are from the first, times a power of two, `scale`.

    `row` may be a vector, for as many neighbourhoods at once.
    """

    def __init__(self, hits: Any, slot: Any, row: Any, points: Any, cloud: Any) -> None:
        self.hits, self.slot, self.row, self.points, self.cloud = hits, slot, row, points, cloud
        zero = each(lambda _: 0.0, row)
        self.origin, self.scale, self.count = self._point(self.hit(0)), let(zero + 1.0), let(zero)
        self.total, self.zero = V3(zero, zero, zero), zero
        self.matrix = {(i, j): let(zero) for i in range(3) for j in range(i, 3)}
        self.axes = [V3(*(zero + float(i == j) for j in range(3))) for i in range(3)]
        self._diagonalize(4 if real() is SINGLE else 5)
        self.variances = [self.matrix[i, i] for i in range(3)]
        for i, j in (0, 1), (1, 2), (0, 1):
            (a, b), (u, v) = (self.variances[i], self.variances[j]), (self.axes[i], self.axes[j])
            swap = let(b < a)
            self.variances[i], self.variances[j] = where(swap, b, a), where(swap, a, b)
            self.axes[i], self.axes[j] = choose(swap, v, u), choose(swap, u, v)

    @inline
    def hit(self, rank: Any) -> Any:
        return each(lambda row: ti.cast(at(self.hits, self.slot, row, rank), ti.i32), self.row)

    @inline
    def _point(self, hit: Any) -> V3:
        first = let((self.cloud * self.points.shape[1] + maximum(hit, 0)) * 3)
        return V3(*(each(partial(flat, self.points), first + i) for i in range(3)))

    @inline
    def offset(self, hit: Any) -> V3:
        """From the mean, once that is known."""
        return (self._point(hit) - self.origin) * self.scale - self.total

    @inline
    def _offset_or_zero(self, hit: Any) -> V3:
        return choose(let(hit >= 0), self.offset(hit), V3(self.zero, self.zero, self.zero))

    @ti.func
    def _diagonalize(self, sweeps: Int):
        size, total = self.zero, V3(self.zero, self.zero, self.zero)
        for rank in range(self.hits.shape[2]):
            size = maximum(size, largest(self._offset_or_zero(self.hit(rank))))
        put(self.scale, power_of_two(power_to(0, size)))
        for rank in range(self.hits.shape[2]):
            self._add(total, self.hit(rank))
        self._center(total)
        for _ in range(sweeps):
            self._sweep()

    @inline
    def _add(self, total: V3, hit: Any) -> None:
        offset = self._offset_or_zero(hit)
        put(self.count, self.count + where(hit >= 0, 1.0, 0.0))
        total.set(total + offset)
        for (i, j), cell in self.matrix.items():
            put(cell, cell + offset[i] * offset[j])

    @inline
    def _center(self, total: V3) -> None:
        share = let(1.0 / maximum(self.count, 1.0))
        self.total.set(total * share)
        for (i, j), cell in self.matrix.items():
            put(cell, cell * share - self.total[i] * self.total[j])

    @inline
    def _sweep(self) -> None:
        """One round of Jacobi's rotations, each of which zeroes an entry off the diagonal."""
        m = self.matrix
        for p, q, r in (0, 1, 2), (0, 2, 1), (1, 2, 0):
            gap, twice = let(m[q, q] - m[p, p]), let(2.0 * m[p, q])
            bottom = let(magnitude(gap) + root(gap * gap + twice * twice))
            tan = let(where(gap < 0.0, 0.0 - twice, twice) / where(bottom > 0.0, bottom, 1.0))
            cos = let(1.0 / root(1.0 + tan * tan))
            sin, rp, rq = let(tan * cos), m[min(r, p), max(r, p)], m[min(r, q), max(r, q)]
            changes = [m[p, p] - tan * m[p, q], m[q, q] + tan * m[p, q], self.zero]
            changes += [cos * rp - sin * rq, sin * rp + cos * rq]
            for cell, value in zip((m[p, p], m[q, q], m[p, q], rp, rq), [let(x) for x in changes]):
                put(cell, value)
            a, b = self.axes[p], self.axes[q]
            first, second = a * cos - b * sin, a * sin + b * cos
            a.set(first)
            b.set(second)

    @inline
    def write(self, result: Any, item: Any) -> None:
        unit = let(1.0 / self.scale)
        values = [x for axis in self.axes for x in axis] + [
            root(maximum(x, 0.0)) * unit for x in self.variances
        ]
        values = [lanes_of(let(x)) for x in [*values, *(self.origin + self.total * unit)]]
        for row, own in zip(lanes_of(self.row), zip(*values)):
            store(result, item, row, list(own))


@ti.kernel
def neighborhood_axes(width: Static, neighbors: Longs3, points: Reals3, result: Reals3, block: Int):
    for task in range(count_tasks(result, block)):
        item, begin, end = span(task, result.shape[1], block)
        for group in range((end - begin + width - 1) // width):
            rows = minimum(lanes_from(begin + group * width, width), end - 1)
            Neighborhood(neighbors, item, rows, points, item).write(result, item)


def principal_axes(neighbors: Tensor, points: Tensor) -> Tensor:
    """(P, COLUMNS) for the `neighbors` (P, K), or -1, among `points` (N, 3). There is no gradient."""
    result = empty(points, 1, len(neighbors), COLUMNS)
    with backend.active(points.device) as active:
        inputs = neighbors[None].contiguous(), points[None].contiguous()
        width, block = 8 if active.variant.wide else 1, grain(active, 1, len(neighbors), 256)
        launch(active, neighborhood_axes, points.dtype, (width,), *inputs, result, block)
    return result[0]
