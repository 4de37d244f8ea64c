"""Arithmetic that reads the same on scalars and on SIMD vectors ("lanes").

Straight-line code here and elsewhere is plain Python marked `@inline`. It builds Taichi expressions
directly, which compiles several times faster than `@ti.func`; that is kept for control flow.
Never negate a float vector (write `0.0 - v`): with real vectors that aborts the process.
"""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from geomtaichi_kernels.runtime.compiler import BY_REFERENCE, impl, ti

F = TypeVar("F")
NO_ID = 0x7FFFFFFF
INF, NAN = float("inf"), float("nan")


def inline(function: F) -> F:
    """Mark plain Python as meant for Taichi scope, where calling it would otherwise warn."""
    function._is_wrapped_kernel = True  # type: ignore[attr-defined]
    return function


class Format(NamedTuple):
    """A floating-point format, and the powers of two at which squares are safe in it."""

    dtype: Any
    bits: Any
    mantissa: int
    bias: int
    home: int  # Geometry is scaled so that its largest coordinate is about 2^home.
    far: int  # Seen from 2^far, all of that geometry is one point, to rounding.

    @property
    def eps(self) -> float:
        return 2.0**-self.mantissa

    @property
    def tiny(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def huge(self) -> float:
        return 2.0 ** (self.bias - 1)


SINGLE, DOUBLE = Format(ti.f32, ti.i32, 23, 127, 28, 56), Format(ti.f64, ti.i64, 52, 1023, 400, 480)


@inline
def real() -> Format:
    """The format of the kernel that is being compiled."""
    return SINGLE if impl.get_runtime().default_fp == ti.f32 else DOUBLE


@inline
def let(value: Any) -> Any:
    """A Taichi variable. A bare expression would be computed again wherever it is used."""
    return impl.expr_init(value)


@inline
class Bundle(SimpleNamespace):
    """Named variables and arrays, passed around by reference."""

    _data_oriented = BY_REFERENCE


def is_vector(value: Any) -> bool:
    return isinstance(value, ti.lang.expr.Expr) and value.is_tensor()


@inline
def lane(vector: Any, index: Any) -> Any:
    return impl.subscript(None, vector, index)


@inline
def at(array: Any, *index: Any) -> Any:
    """`array[index]`, which plain Python cannot write."""
    return impl.subscript(None, array, *index)


@inline
def put(target: Any, value: Any) -> None:
    """`target = value`, for a variable or an array element."""
    target._assign(value)


@inline
def vector(values: list[Any]) -> Any:
    return let(ti.lang.matrix.make_matrix(values))


@inline
def split(value: Any) -> list[Any]:
    value = let(value)
    return [lane(value, i) for i in range(value.n)]


@inline
def spread(value: Any, width: int) -> Any:
    return vector([let(value)] * width)


@inline
def lane_numbers(width: int) -> Any:
    return vector(list(range(width)))


@inline
def lanes_from(first: Any, width: int) -> Any:
    """Consecutive numbers, or a scalar for a width of one."""
    return let(first + lane_numbers(width)) if width > 1 else let(first)


@inline
def lanes_of(value: Any) -> list[Any]:
    return split(value) if is_vector(value) else [value]


@inline
def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a scalar-only operation to every lane; LLVM joins them up again."""
    return vector([function(x) for x in split(value)]) if is_vector(value) else let(function(value))


@inline
def where(mask: Any, a: Any, b: Any) -> Any:
    width = next((x.n for x in (mask, a, b) if is_vector(x)), 0)
    if width:
        mask, a, b = (x if is_vector(x) else spread(x, width) for x in (mask, a, b))
    return let(ti.select(mask, a, b))


@inline
def minimum(a: Any, b: Any) -> Any:
    """The minimum, or b if either is NaN. Unlike ti.min, this is one instruction."""
    a, b = let(a), let(b)
    return where(a < b, a, b)


@inline
def maximum(a: Any, b: Any) -> Any:
    """The maximum, or b if either is NaN."""
    a, b = let(a), let(b)
    return where(a > b, a, b)


@inline
def clamp(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


@inline
def magnitude(value: Any) -> Any:
    return each(ti.abs, value)


@inline
def root(value: Any) -> Any:
    return each(ti.sqrt, value)


@inline
def across(combine: Callable[[Any, Any], Any], value: Any) -> Any:
    """Reduce the lanes to a scalar, by halves."""
    parts = split(value)
    while len(parts) > 2:
        half = len(parts) // 2
        parts = split(combine(vector(parts[:half]), vector(parts[half:])))
    return let(combine(*parts))


@inline
def some(mask: Any) -> Any:
    """Whether any lane is true. Taichi cannot index a vector of booleans."""
    return let(reduce(operator.or_, [x != 0 for x in split(where(mask, 1, 0))]))


@inline
def add(a: Any, b: Any) -> Any:
    return a + b


@inline
def exponent(value: Any) -> Any:
    """The biased exponent."""
    form = real()
    return let(
        each(lambda x: ti.cast(ti.bit_cast(x, form.bits) >> form.mantissa, ti.i32), value)
        & (2 * form.bias + 1)
    )


@inline
def finite(value: Any) -> Any:
    """Read from the bits, because Taichi's comparisons do not see NaN."""
    return exponent(value) <= 2 * real().bias


@inline
def power_of_two(power: Any) -> Any:
    form = real()
    return each(lambda x: ti.bit_cast(ti.cast(x, form.bits) << form.mantissa, form.dtype), power + form.bias)


@inline
def power_to(target: int, size: Any) -> Any:
    """The power of two that brings `size` to about 2^target. Scaling by it rounds nothing."""
    bias = real().bias
    return clamp(target + bias - exponent(size), 1 - bias, bias - 1)


@inline
def order_key(value: Any) -> Any:
    """The top 32 bits of non-negative floats, which sort as the floats do."""
    if real() is SINGLE:
        return each(lambda x: ti.bit_cast(x, ti.i32), value)
    return each(lambda x: ti.cast(ti.bit_cast(x, ti.i64) >> 32, ti.i32), value)


@inline
def id_as_real(ids: Any) -> Any:
    """Integers in a form that a row of floats holds exactly."""
    return each(lambda x: ti.bit_cast(x, ti.f32) if real() is SINGLE else ti.cast(x, ti.f64), ids)


@inline
def real_as_id(row: Any) -> Any:
    return each(lambda x: ti.bit_cast(x, ti.i32) if real() is SINGLE else ti.cast(x, ti.i32), row)


@inline
class V3:
    """A 3-D vector whose coordinates are scalars or lanes. Scalars multiply from the right."""

    _data_oriented = BY_REFERENCE

    def __init__(self, x: Any, y: Any, z: Any) -> None:
        self.x, self.y, self.z = let(x), let(y), let(z)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y, self.z))

    def __getitem__(self, axis: int) -> Any:
        return (self.x, self.y, self.z)[axis]

    def __add__(self, other: "V3") -> "V3":
        return V3(*(a + b for a, b in zip(self, other)))

    def __sub__(self, other: "V3") -> "V3":
        return V3(*(a - b for a, b in zip(self, other)))

    def __mul__(self, factor: Any) -> "V3":
        factor = let(factor)
        return V3(*(a * factor for a in self))

    @inline
    def set(self, other: "V3") -> None:
        for a, b in zip(self, other):
            put(a, b)


@inline
def dot(a: V3, b: V3) -> Any:
    return let(a.x * b.x + a.y * b.y + a.z * b.z)


@inline
def cross(a: V3, b: V3) -> V3:
    return V3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)


@inline
def choose(mask: Any, a: V3, b: V3) -> V3:
    mask = let(mask)
    return V3(*(where(mask, x, y) for x, y in zip(a, b)))


@inline
def pairwise(combine: Callable[[Any, Any], Any], a: V3, b: V3) -> V3:
    return V3(*map(combine, a, b))


@inline
def largest(a: V3) -> Any:
    """The largest absolute coordinate."""
    return maximum(maximum(magnitude(a.x), magnitude(a.y)), magnitude(a.z))


@inline
def residue(a: V3) -> Any:
    """Zero if every coordinate is finite, else NaN."""
    return dot(a - a, V3(1.0, 1.0, 1.0))


@inline
def flat(array: Any, place: Any) -> Any:
    """An element of a 3-D array by its offset. Taichi would load the shape and multiply for each one."""
    if not impl.current_cfg().check_out_of_bound:
        return at(array, 0, 0, place)
    row = let(place // array.shape[2])
    return at(array, row // array.shape[1], row % array.shape[1], place % array.shape[2])


@inline
def cells(array: Any, slot: Any, row: Any, width: int) -> list[Any]:
    """The elements of a row, in an array of shape (slots, rows, width)."""
    first = let((slot * array.shape[1] + row) * width)
    return [flat(array, first + i) for i in range(width)]


@inline
def store(array: Any, slot: Any, row: Any, values: list[Any]) -> None:
    """Write a whole row."""
    for cell, value in zip(cells(array, slot, row, len(values)), let(values)):
        put(cell, value)


@inline
def read3(array: Any, slot: Any, row: Any) -> V3:
    return V3(*cells(array, slot, row, 3))


@inline
def write3(array: Any, slot: Any, row: Any, value: V3) -> None:
    for cell, x in zip(cells(array, slot, row, 3), value):
        put(cell, x)


@inline
def read_padded(array: Any, slot: Any, row: Any) -> V3:
    """A point of one to three dimensions, with zeros for the rest."""
    size, row = let(array.shape[2]), let(row)
    values = [let(at(array, slot, row, minimum(size - 1, axis) if axis else 0)) for axis in range(3)]
    return V3(values[0], where(size > 1, values[1], 0.0), where(size > 2, values[2], 0.0))
