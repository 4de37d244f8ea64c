"""The gap between two features, each row on its own: its length, and its end on either feature.

A row holds the corners p0, p1, p2 of a face, edge or vertex and q0, q1 of an edge or vertex; a smaller
feature repeats its first corner. With the directions d = (p1 - p0, p2 - p0, q0 - q1), the gap is the
shortest r = p0 - q0 + sum(t d). For the dual basis g of d, and u the change in r at fixed t:

    d distance = direction . u      dt = -g . (u + sum(g (r . dd)))
"""

from functools import reduce
from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    at,
    cells,
    choose,
    clamp,
    dot,
    inline,
    largest,
    let,
    magnitude,
    maximum,
    power_of_two,
    power_to,
    put,
    real,
    root,
    where,
    write3,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, optional3, slots_of, span
from geomtaichi_kernels.evaluate.rows import launch_by_row, matters
from geomtaichi_kernels.geometry.features import CORNERS, unit
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Reals2, Reals3
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import ti


def _mix(weights: Any, vectors: Any) -> V3:
    return reduce(V3.__add__, (vector * weight for weight, vector in zip(weights, vectors)))


def _without(vector: V3, axes: list[V3]) -> V3:
    for axis in axes:
        vector = vector - axis * dot(vector, axis)
    return vector


def _directions(corners: list[V3]) -> list[V3]:
    return [corners[1] - corners[0], corners[2] - corners[0], corners[3] - corners[4]]


@inline
def _read(array: Any, slot: Any, row: Any) -> list[V3]:
    values = cells(array, slot, row, 3 * CORNERS)
    return [V3(*values[3 * i : 3 * i + 3]) for i in range(CORNERS)]


@inline
class Gap(Bundle):
    def __init__(self, corners: list[V3]) -> None:
        power = power_to(real().home, reduce(maximum, map(largest, corners)))
        self.corners, self.unit = corners, power_of_two(0 - power)
        scaled = [corner * power_of_two(power) for corner in corners]
        self.d, start = _directions(scaled), scaled[0] - scaled[3]
        axes: list[V3] = []
        self.g: list[V3] = []
        for d in self.d:  # Gram-Schmidt, twice over. Absent directions stay zero.
            axes.append(unit(_without(d, axes * 2)))
            new = axes[-1] * inverse(dot(axes[-1], d))
            self.g = [*(g - new * dot(g, d) for g in self.g), new]
        self.t = self._parameters(start, axes)
        rough = start + _mix(self.t, self.d)
        # A short gap is mostly rounding along the features. Between parallel edges the axes are.
        clean, noise = _without(rough, axes), reduce(maximum, map(largest, self.d)) * (16 * real().eps)
        pierces = let((largest(axes[1]) > 0.0) & (largest(axes[2]) > 0.0))
        self.r = choose(pierces, start - start, choose(largest(rough - clean) <= noise, clean, rough))
        self.distance = let(root(dot(self.r, self.r)) * self.unit)
        t0, t1, t2 = self.t
        self.p, self.q = [let(1.0 - t0 - t1), t0, t1], [let(1.0 - t2), t2]

    def _parameters(self, start: V3, axes: list[V3]) -> list[Any]:
        """By back substitution, kept within the features however nearly parallel they are."""
        d, t = self.d, [0.0, 0.0, 0.0]
        for k in 2, 1, 0:
            t[k] = clamp(0.0 - dot(start, axes[k]) * inverse(dot(d[k], axes[k])), 0.0, 1.0)
            start = start + d[k] * t[k]
        again = clamp(t[2] - dot(start, d[2]) * inverse(dot(d[2], d[2])), 0.0, 1.0)
        return [t[0], t[1], where(largest(d[1]) > 0.0, t[2], again)]

    @inline
    def points(self) -> tuple[V3, V3]:
        on_p, on_q = _mix(self.t[:2], self.d[:2]), self.d[2] * self.t[2]
        return self.corners[0] + on_p * self.unit, self.corners[3] - on_q * self.unit

    @inline
    def push(self, moves: list[V3]) -> tuple[Any, V3, V3]:
        on_p, on_q = _mix(self.p, moves[:3]), _mix(self.q, moves[3:])
        u = on_p - on_q
        turned = u + _mix([dot(self.r, dd) for dd in _directions(moves)], self.g)
        dt = [let(0.0 - dot(g, turned)) for g in self.g]
        return dot(unit(self.r), u), on_p + _mix(dt[:2], self.d[:2]), on_q - self.d[2] * dt[2]

    @inline
    def pull(self, of_distance: Any, of_p: V3, of_q: V3) -> list[V3]:
        d = self.d
        y = _mix([0.0 - dot(of_p, d[0]), 0.0 - dot(of_p, d[1]), dot(of_q, d[2])], self.g)
        of_u = unit(self.r) * of_distance + y
        a, b, c = (self.r * dot(g, y) for g in self.g)
        p0, p1, p2 = ((of_p + of_u) * weight for weight in self.p)
        q0, q1 = ((of_q - of_u) * weight for weight in self.q)
        return [p0 - a - b, p1 + a, p2 + b, q0 + c, q1 - c]


@inline
def _write(outputs: list[Any], item: Any, row: Any, distance: Any, p: V3, q: V3) -> None:
    put(at(outputs[0], item, row), distance)
    write3(outputs[1], item, row, p)
    write3(outputs[2], item, row, q)


@ti.kernel
def gaps_forward(corners: Reals3, distance: Reals2, p: Reals3, q: Reals3, slots: Ints2, block: Int):
    for task in range(count_tasks(distance, block)):
        item, begin, end = span(task, distance.shape[1], block)
        (slot,) = slots_of(slots, item, 1)
        for row in range(begin, end):
            gap = Gap(_read(corners, slot, row))
            _write([distance, p, q], item, row, gap.distance, *gap.points())


@inline
def _store(gradient: Any, item: Any, row: Any, values: list[V3]) -> None:
    for cell, x in zip(cells(gradient, item, row, 3 * CORNERS), (x for value in values for x in value)):
        put(cell, x)


@ti.kernel
def gaps_adjoint(
    corners: Reals3,
    by_distance: Reals2,
    by_p: Reals3,
    by_q: Reals3,
    gradient: Reals3,
    slots: Ints2,
    block: Int,
):
    for task in range(count_tasks(gradient, block)):
        item, begin, end = span(task, gradient.shape[1], block)
        slot, distance_slot, p_slot, q_slot = slots_of(slots, item, 4)
        for row in range(begin, end):
            of_distance, of_p, of_q = 0.0, optional3(by_p, p_slot, row), optional3(by_q, q_slot, row)
            if by_distance.shape[0] > 0:
                of_distance = by_distance[distance_slot, row]
            if matters(_total(of_distance, of_p, of_q)):
                _store(gradient, item, row, Gap(_read(corners, slot, row)).pull(of_distance, of_p, of_q))
            else:
                _store(gradient, item, row, [of_p, of_p, of_p, of_q, of_q])  # All zero.


@inline
def _total(number: Any, p: V3, q: V3) -> Any:
    return let(sum(map(magnitude, [number, *p, *q])))


@ti.kernel
def gaps_tangent(
    corners: Reals3, moves: Reals3, d_distance: Reals2, d_p: Reals3, d_q: Reals3, slots: Ints2, block: Int
):
    for task in range(count_tasks(d_distance, block)):
        item, begin, end = span(task, d_distance.shape[1], block)
        slot, move_slot = slots_of(slots, item, 2)
        for row in range(begin, end):
            gap = Gap(_read(corners, slot, row))
            _write([d_distance, d_p, d_q], item, row, *gap.push(_read(moves, move_slot, row)))


def forward(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Input corners (..., N, 15); outputs the distance and the two ends."""
    launch_by_row(backend, gaps_forward, (), batch, inputs, outputs)


def adjoint(backend: Backend, batch: Any, inputs: list[Any], gradient: Tensor, wrt: int) -> None:
    """Inputs corners and a cotangent, or None, for each output."""
    launch_by_row(backend, gaps_adjoint, (), batch, inputs, [gradient])


def tangent(backend: Backend, batch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Inputs corners and their tangent."""
    launch_by_row(backend, gaps_tangent, (), batch, inputs, outputs)
