"""The terms of the as-rigid-as-possible energy. A matrix is nine values, row by row."""

from functools import reduce
from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    DOUBLE,
    V3,
    Bundle,
    choose,
    cross,
    dot,
    inline,
    let,
    magnitude,
    maximum,
    real,
    root,
    where,
)
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.runtime.annotations import Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.terms.mesh import CORNERS, NUMBER, SIZES, Local, apart, mix
from geomtaichi_kernels.terms.shapes import Polar
from geomtaichi_kernels.terms.term import Into, Read, Term


def _rows(matrix: list[Any]) -> list[V3]:
    return [V3(*matrix[i : i + 3]) for i in (0, 3, 6)]


def _times(rows: list[V3], vector: V3) -> V3:
    return V3(*(dot(row, vector) for row in rows))


def _covariance(cell: Any, ends: list[V3], rest_ends: list[V3], weight: Any, sizes: list[Any]) -> Local:
    span, rest, weight = ends[1] - ends[0], rest_ends[1] - rest_ends[0], 1.0 if weight is None else weight
    scales = [inverse(size) for size in sizes]
    rests = [rest * scale for scale in scales]

    def pull(g: list[Any]) -> Any:
        of_span = _times(_rows(g[0]), rests[0]) + _times(_rows(g[1]), rests[1])
        of_rest = mix([mix(_rows(matrix), span) for matrix in g], scales)
        return [apart(of_span * weight), apart(of_rest * weight), dot(of_span, span)]

    return [[scaled * x for x in span * weight] for scaled in rests], pull


def _strain(cell: Any, ends: list[V3], rest_ends: list[V3], weight: Any, rotations: list[Any]) -> Local:
    """The rotations are optimal, so the first derivative may hold them fixed."""
    span, rest, weight = (
        ends[1] - ends[0],
        rest_ends[1] - rest_ends[0],
        let(1.0 if weight is None else weight),
    )
    turns = [_rows(rotation) for rotation in rotations]
    errors = [span - _times(turn, rest) for turn in turns]
    energy = where(weight != 0.0, 0.5 * (dot(errors[0], errors[0]) + dot(errors[1], errors[1])), 0.0)

    def pull(g: Any) -> Any:
        of_rest = (mix(turns[0], errors[0]) + mix(turns[1], errors[1])) * (g * weight)
        return [apart((errors[0] + errors[1]) * (g * weight)), apart(of_rest)[::-1], g * energy]

    return [weight * energy, 1.0], pull


def _heading(x: Any, y: Any) -> tuple[Any, Any]:
    """The cosine and the sine of atan2(y, x)."""
    per_size = inverse(maximum(magnitude(x), magnitude(y)))
    x, y = where(per_size > 0.0, x * per_size, 1.0), let(y * per_size)
    per_length = let(1.0 / root(x * x + y * y))
    return let(x * per_length), let(y * per_length)


@inline
def _turn(columns: list[V3], right: list[V3], i: int, j: int) -> None:
    """Make two columns orthogonal, with the longer one first."""
    p, q = columns[i], columns[j]
    x, y = _heading(dot(p - q, p + q), 2.0 * dot(p, q))
    x, y = where(x >= 0.0, 1.0 + x, y), where(x >= 0.0, y, 1.0 - x)  # Half of that angle.
    per_length = let(1.0 / root(x * x + y * y))
    cos, sin = let(x * per_length), let(y * per_length)
    for vectors in columns, right:
        a, b = vectors[i] * cos + vectors[j] * sin, vectors[j] * cos - vectors[i] * sin
        vectors[i].set(a)
        vectors[j].set(b)


@ti.func
def _sweep(matrices: Static):
    for _ in range(5 if ti.static(real() == DOUBLE) else 4):
        for i, j in ti.static(((0, 1), (0, 2), (1, 2))):
            _turn(matrices.columns, matrices.right, i, j)


def _rotation(cell: Any, matrix: list[Any]) -> Local:
    """A one-sided Jacobi SVD (Hestenes, 1958): turning the columns of S and I leaves U diag(s), V."""
    per_size = inverse(reduce(maximum, map(magnitude, matrix)))
    zero = let(per_size - per_size)
    right = [V3(*(zero + float(i == j) for i in range(3))) for j in range(3)]
    columns = [choose(per_size > 0.0, V3(*matrix[j::3]) * per_size, right[j]) for j in range(3)]
    _sweep(Bundle(columns=columns, right=right))
    # The second column may be zero or rounding noise, so it only picks an angle in a frame round the first,
    # from Duff et al., "Building an Orthonormal Basis, Revisited", JCGT 2017.
    first = x, y, z = Polar(columns[0]).unit
    sign = where(z < 0.0, -1.0, 1.0)
    lean = let(-1.0 / (sign + z))
    east = V3(1.0 + sign * x * x * lean, sign * x * y * lean, 0.0 - sign * x)
    plane = [east, cross(first, east)]
    second = mix(plane, _heading(*(dot(columns[1], axis) for axis in plane)))
    right = [axis * (1.5 - 0.5 * dot(axis, axis)) for axis in right]  # Each turn has rounded their lengths.
    return [mix(right, row) for row in zip(first, second, cross(first, second))], None


COVARIANCE = Term(_covariance, [CORNERS, CORNERS, NUMBER, SIZES], Into.CORNERS, 9)
ROTATION = Term(_rotation, [Read(9)], Into.ROWS, 9, wide=True)
STRAIN = Term(_strain, [CORNERS, CORNERS, NUMBER, Read(9, slice(None))], Into.TOTAL)
