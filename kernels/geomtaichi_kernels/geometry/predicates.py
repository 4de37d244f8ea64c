"""Exact signs of determinants, for scalar coordinates of either precision and any finite size.

A float64 filter settles most of them (Shewchuk, "Adaptive precision floating-point arithmetic and fast
robust geometric predicates", 1997). The rest are summed in integers, not in his expansions: on CUDA,
Taichi fuses and simplifies float operations as it likes, which breaks those.

Every call is inlined and is slow to compile, so call from a loop rather than from several places.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    DOUBLE,
    V3,
    choose,
    cross,
    dot,
    inline,
    lane,
    let,
    magnitude,
    maximum,
    minimum,
    put,
    spread,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti

# A mantissa is three digits, so that the sum of 24 products of three fits int64 digit by digit.
BITS = 18
DIGIT = (1 << BITS) - 1
WINDOW = 16  # Digits that are summed at a time. Coordinates of similar size need one pass.
PRODUCT = 8  # Digits that a product of three mantissas adds to.


@inline
def orient3d(a: V3, b: V3, c: V3, d: V3) -> Any:
    """The sign, -1, 0 or 1, of ((b - a) x (c - a)) . (d - a): 1 if d is in front of the face a, b, c."""
    return orientation(a, b, c, d, 0)


@inline
def orient_along(a: V3, b: V3, c: V3, direction: V3) -> Any:
    """The sign of ((b - a) x (c - a)) . direction. Along an axis, this is the orientation in 2-D."""
    return orientation(a, b, c, direction, 1)


@inline
def orientation(a: V3, b: V3, c: V3, d: V3, is_direction: Any) -> Any:
    """`orient_along` if `is_direction`, which may be known only at run time, else `orient3d`."""
    a, b, c, d = (V3(*(ti.cast(x, ti.f64) for x in point)) for point in (a, b, c, d))
    is_direction = let(let(is_direction) != 0)
    sign, sure = _filter([(b, a), (c, a), (d, choose(is_direction, a - a, a))])
    return let(_settle(sign, sure, [*a, *b, *c, *d], where(is_direction, 18, 24)))


def _power(power: int) -> Any:
    """2^power in float64, which a literal in a float32 kernel cannot be."""
    return let(ti.bit_cast(ti.cast(power + DOUBLE.bias, ti.i64) << DOUBLE.mantissa, ti.f64))


def _filter(differences: list[tuple[V3, V3]]) -> tuple[Any, Any]:
    """The sign of the rounded determinant, and whether it is sure.

    A term is rounded at most eight times, and less if operations are fused. The floor on the sizes
    covers underflow, and leaves a bound of zero only if each term has a factor that is exactly zero.
    """
    floor = _power(-300)
    u, v, w = (head - tail for head, tail in differences)
    p, q, r = (
        V3(*(where(x == y, x - x, maximum(magnitude(x - y), floor)) for x, y in zip(head, tail)))
        for head, tail in differences
    )
    value = dot(cross(u, v), w)
    size = dot(V3(p.y * q.z + p.z * q.y, p.z * q.x + p.x * q.z, p.x * q.y + p.y * q.x), r)
    sure = let((magnitude(value) > size * (8 * DOUBLE.eps)) | (size <= 0.0))
    return where(value > 0.0, 1, where(value < 0.0, -1, 0)), sure


@inline
def _bits(values: list[Any]) -> Any:
    return vector([let(ti.bit_cast(x, ti.i64)) for x in values])


@inline
def _exponent(bits: Any) -> Any:
    return let(ti.cast(bits >> DOUBLE.mantissa, ti.i32) & 2047)


@inline
def _is_zero(bits: Any) -> Any:
    return let(bits << 1 == 0)


def _digits(bits: Any) -> list[Any]:
    top = (bits >> 2 * BITS & 0xFFFF) | ti.cast(where(_exponent(bits) > 0, 1 << 16, 0), ti.i64)
    return [let(bits & DIGIT), let(bits >> BITS & DIGIT), let(top)]


def _times(a: list[Any], b: list[Any]) -> list[Any]:
    places = range(len(a) + len(b) - 1)
    return [let(sum(x * b[k - i] for i, x in enumerate(a) if 0 <= k - i < len(b))) for k in places]


@inline
def _add_term(sums: Any, coordinates: Any, term: Any, lowest: Any, start: Any) -> None:
    """Add one product of det(b, c, d) + det(c, a, d) + det(a, b, d) + det(b, a, c) to the window that
    begins at digit `start`. Digits outside the window go to the spare last element of `sums`."""
    minor, i, odd = let(term // 6), let(term % 6 >> 1), let(term & 1)
    j = let((i + 1 + odd) % 3)
    points = [let(let(table) >> 4 * minor & 3) for table in (0x1021, 0x0102, 0x2333)]
    factors = [let(lane(coordinates, 3 * point + axis)) for point, axis in zip(points, (i, j, 3 - i - j))]
    offset = let(sum(maximum(_exponent(x) - lowest, 0) for x in factors))
    negative = let((factors[0] ^ factors[1] ^ factors[2] < 0) != (odd != 0))
    weight = let(ti.cast(where(negative, -1, 1) << offset % BITS, ti.i64))
    product = _times(_times(_digits(factors[0]), _digits(factors[1])), _digits(factors[2]))
    first = let(offset // BITS - start)
    for k, (own, below) in enumerate(zip([*product, 0], [0, *product])):
        place = where((first + k >= 0) & (first + k < WINDOW), first + k, WINDOW)
        put(lane(sums, place), lane(sums, place) + ((own & DIGIT) + (below >> BITS)) * weight)


@ti.func
def _settle(rounded: Int, sure: Static, values: Static, terms: Int):
    sign = rounded
    if not sure:
        coordinates, lowest, highest = _bits(values), 2047, 0
        for i in range(12):
            if not _is_zero(coordinates[i]):
                power = maximum(_exponent(coordinates[i]), 1)
                lowest, highest = minimum(lowest, power), maximum(highest, power)
        carry, rest, start = ti.i64(0), ti.i64(0), 0
        while start < 3 * (highest - lowest) // BITS + PRODUCT:
            sums = spread(ti.i64(0), WINDOW + 1)
            for term in range(terms):
                _add_term(sums, coordinates, term, lowest, start)
            for i in range(WINDOW):
                total = sums[i] + carry
                rest, carry = rest | (total & DIGIT), total >> BITS
            start += WINDOW
        sign = where(carry < 0, -1, where((carry | rest) != 0, 1, 0))
    return sign
