"""The principal axes of each point's neighbourhood."""

from typing import Any

from torch import Tensor

from geomtaichi_kernels.lanes import (
    SINGLE,
    V3,
    Bundle,
    at,
    cells,
    choose,
    inline,
    largest,
    let,
    magnitude,
    maximum,
    power_of_two,
    power_to,
    put,
    read3,
    real,
    root,
    where,
)
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Int, Longs3, Reals3
from geomtaichi_kernels.runtime.batch import count_tasks, empty, grain, span
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch

COLUMNS = 15  # Three unit axes, thinnest first; the standard deviation along each; and the mean.


@inline
class Neighborhood(Bundle):
    """The points that a row of `hits` names. Offsets are from the first, times a power of two, `scale`."""

    def __init__(self, hits: Any, slot: Any, row: Any, points: Any, cloud: Any) -> None:
        self.hits, self.slot, self.row, self.points, self.cloud = hits, slot, row, points, cloud
        self.origin, self.scale = read3(points, cloud, maximum(self.hit(0), 0)), let(1.0)
        self.count, self.total = let(0.0), V3(0.0, 0.0, 0.0)
        self.matrix = {(i, j): let(0.0) for i in range(3) for j in range(i, 3)}
        self.axes = [V3(*(float(i == j) for j in range(3))) for i in range(3)]
        self._diagonalize(4 if real() is SINGLE else 5)
        self.variances = [self.matrix[i, i] for i in range(3)]
        for i, j in (0, 1), (1, 2), (0, 1):
            (a, b), (u, v) = (self.variances[i], self.variances[j]), (self.axes[i], self.axes[j])
            swap = let(b < a)
            self.variances[i], self.variances[j] = where(swap, b, a), where(swap, a, b)
            self.axes[i], self.axes[j] = choose(swap, v, u), choose(swap, u, v)

    @inline
    def hit(self, rank: Any) -> Any:
        return let(ti.cast(at(self.hits, self.slot, self.row, rank), ti.i32))

    @inline
    def offset(self, hit: Any) -> V3:
        """From the mean, once that is known."""
        return (read3(self.points, self.cloud, hit) - self.origin) * self.scale - self.total

    @ti.func
    def _diagonalize(self, sweeps: Int):
        size, total = 0.0, V3(0.0, 0.0, 0.0)
        for rank in range(self.hits.shape[2]):
            if self.hit(rank) >= 0:
                size = maximum(size, largest(self.offset(self.hit(rank))))
        put(self.scale, power_of_two(power_to(0, size)))
        for rank in range(self.hits.shape[2]):
            if self.hit(rank) >= 0:
                self._add(total, self.offset(self.hit(rank)))
        self._center(total)
        for _ in range(sweeps):
            self._sweep()

    @inline
    def _add(self, total: V3, offset: V3) -> None:
        put(self.count, self.count + 1.0)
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
            changes = [m[p, p] - tan * m[p, q], m[q, q] + tan * m[p, q], 0.0]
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
        for cell, value in zip(
            cells(result, item, self.row, COLUMNS), [*values, *(self.origin + self.total * unit)]
        ):
            put(cell, value)


@ti.kernel
def neighborhood_axes(neighbors: Longs3, points: Reals3, result: Reals3, block: Int):
    for task in range(count_tasks(result, block)):
        item, begin, end = span(task, result.shape[1], block)
        for row in range(begin, end):
            Neighborhood(neighbors, item, row, points, item).write(result, item)


def principal_axes(neighbors: Tensor, points: Tensor) -> Tensor:
    """(P, COLUMNS) for the `neighbors` (P, K), or -1, among `points` (N, 3). There is no gradient."""
    result = empty(points, 1, len(neighbors), COLUMNS)
    with backend.lock:
        active = backend.active(points.device)
        inputs = neighbors[None].contiguous(), points[None].contiguous()
        launch(
            active,
            neighborhood_axes,
            points.dtype,
            (),
            *inputs,
            result,
            grain(active, 1, len(neighbors), 256),
        )
    return result[0]
