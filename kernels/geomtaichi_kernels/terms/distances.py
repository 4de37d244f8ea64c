"""The distances that a search found, as terms of a total."""

from functools import partial
from typing import Any

from geomtaichi_kernels.dsl.lanes import INF, V3, let
from geomtaichi_kernels.evaluate.projection import Projection
from geomtaichi_kernels.terms.mesh import CORNERS, ROW, Local, apart, norm
from geomtaichi_kernels.terms.term import Into, Read, Term


def _to_point(squared: bool, cell: Any, query: V3, nearest: list[V3]) -> Local:
    value, derivative = norm(query - nearest[0], squared)
    return [value, 1.0], lambda g: apart(derivative * g)[::-1]


def _to_face(squared: bool, cell: list[Any], point: Any, corners: list[V3]) -> Local:
    found = Projection(cell[3], point if isinstance(point, V3) else point[0], corners, let(int(squared)))
    return [found.distance, 1.0], found.pull


def _plain_and_squared(local: Any, reads: list[Read], wide: bool) -> list[Term]:
    return [
        Term(partial(local, squared), reads, Into.TOTAL, missing=INF, crowded=True, wide=wide)
        for squared in (False, True)
    ]


TO_POINT = _plain_and_squared(_to_point, [ROW, CORNERS], False)
# A cell is a face's hit. From a face, a fifth column names the nearest point.
TO_FACE = _plain_and_squared(_to_face, [ROW, Read(3, slice(3))], True)
FROM_FACE = _plain_and_squared(_to_face, [Read(3, slice(4, 5)), Read(3, slice(3))], True)
