"""The distance between two points and its derivative, shared by the paired and neighbour kernels."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    NAN,
    V3,
    Bundle,
    at,
    finite,
    inline,
    lane,
    let,
    maximum,
    power_of_two,
    power_to,
    read3,
    real,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static, Value
from geomtaichi_kernels.runtime.compiler import ti


@inline
def dimensions(three: bool, array: Any) -> Any:
    """Known when compiling for the usual three, so that loops over them unroll."""
    return 3 if three else array.shape[2]


@inline
class Pair(Bundle):
    """Row i of x and row j of y. Call `measure` before `value` or `derivative`."""

    def __init__(
        self, three: bool, manhattan: bool, x: Any, x_slot: Any, i: Any, y: Any, y_slot: Any, j: Any
    ):
        self.three, self.manhattan, self.size = three, manhattan, dimensions(three, x)
        self.ends = (x, x_slot, i), (y, y_slot, j)
        if three:
            self.offsets = vector(list(read3(x, x_slot, i) - read3(y, y_slot, j)))
        self.value, self.scale, self.factor = let(0.0), let(1.0), let(0.0)

    @inline
    def offset(self, axis: Any) -> Any:
        if self.three:
            return let(lane(self.offsets, axis))
        return let(at(*self.ends[0], axis) - at(*self.ends[1], axis))

    @inline
    def residue(self, axis: Any) -> Any:
        x, y = (let(at(*end, axis)) for end in self.ends)
        return (x - x) + (y - y)

    @inline
    def derivative(self, axis: Any) -> Any:
        """The derivative of `value` in this coordinate of x; in y it is the opposite."""
        offset = self.offset(axis)
        if self.manhattan:
            return (where(offset > 0.0, 1.0, 0.0) - where(offset < 0.0, 1.0, 0.0)) * self.factor
        return offset * self.scale * self.factor


@inline
def _derivatives(pair: Pair) -> V3:
    return V3(*map(pair.derivative, range(3)))


@ti.func
def add_gradient(pair: Static, share: Static, row: Int, weight: Value):
    """Add `weight` times the derivative in x to a row of the gradient."""
    if ti.static(pair.three):
        share.add3(row, _derivatives(pair) * weight)
    else:
        for axis in range(pair.size):
            share.add(row, axis, pair.derivative(axis) * weight)


@ti.func
def measure(pair: Static, squared: Int):
    total = 0.0
    for axis in range(pair.size):
        offset = pair.offset(axis)
        total += abs(offset) if ti.static(pair.manhattan) else offset * offset
    length, unit = total, 1.0
    if ti.static(not pair.manhattan):
        length = unit = ti.sqrt(total)
    if not finite(total) or total < ti.static(real().tiny / real().eps ** 2):
        # Squares overflowed or underflowed, or the input is not finite.
        reach, check, total = 0.0, 0.0, 0.0
        for axis in range(pair.size):
            reach, check = maximum(abs(pair.offset(axis)), reach), check + pair.residue(axis)
        if ti.static(not pair.manhattan):
            pair.scale = power_of_two(power_to(0, reach))
            for axis in range(pair.size):
                offset = pair.offset(axis) * pair.scale
                total += offset * offset
            unit = ti.sqrt(total)
            length, total = unit / pair.scale, total / pair.scale / pair.scale
        if not finite(check):
            length, total, pair.scale = NAN, NAN, NAN
    if ti.static(pair.manhattan):
        pair.value = where(squared != 0, length * length, length)
        pair.factor = where(squared != 0, 2.0 * length, 1.0) * pair.scale
    elif squared != 0:
        pair.value, pair.factor = total, 2.0 / pair.scale
    else:
        pair.value, pair.factor = length, where(unit > 0.0, 1.0 / unit, 0.0)
