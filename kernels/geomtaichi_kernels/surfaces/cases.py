"""The cases of marching cubes, derived from one rule: on each face of a cell, every run of high corners is
cut off by a segment of its own. Where that is ambiguous, the face may join its high corners and cut off the
low ones instead. Two cells see their shared face alike, so their surfaces join.

Corner n of a cell is at (n >> 2, n >> 1 & 1, n & 1). An edge is its two corners, the lower number first.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product
from math import dist, inf

Edge = tuple[int, int]
Triangles = list[tuple[Edge, Edge, Edge]]
MOST = 10  # Triangles in a cell.
COUNT, DOUBTS, VARIANTS, CODES = range(4)  # The columns of the table.
_IN_FACE = 100  # The cost of a diagonal that lies in a face: more than that of all others.

# The corners of each face, anticlockwise from outside.
FACES = [
    face
    for out, u, v in ((4, 2, 1), (2, 1, 4), (1, 4, 2))
    for face in ([0, v, u + v, u], [out, out + u, out + u + v, out + v])
]


def _crossed(low: int, face: list[int]) -> list[Edge]:
    return [(a, b) for a, b in pairwise(face + face[:1]) if (low >> a ^ low >> b) & 1]


def _loops(low: int, joined: list[int]) -> Iterator[list[Edge]]:
    """The closed chains of crossed edges, where the bits of `low` are the corners under the level."""
    following = {}
    for number, face in enumerate(FACES):
        sides = _crossed(low, face)
        for place, rising in enumerate(sides):
            if low >> rising[0] & 1:
                falling = sides[(place + (-1 if number in joined else 1)) % len(sides)]
                following[min(falling), max(falling)] = min(rising), max(rising)
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield loop


@cache
def _diagonal(a: Edge, b: Edge) -> float:
    """Its length. Some loops need one that lies in a face, which the next cell must not draw too. So one
    cell may join that face's adjacent edges, and the other its opposite ones."""
    for number, face in enumerate(FACES):
        if {*a, *b} <= {*face}:
            return _IN_FACE if bool({*a} & {*b}) == number % 2 else inf
    return dist(*([(p >> n & 1) + (q >> n & 1) for n in range(3)] for p, q in (a, b)))


@cache
def _triangulated(loop: tuple[Edge, ...]) -> tuple[float, Triangles]:
    """The least total length of diagonals, and those triangles."""
    options = []
    for apex in range(1, len(loop) - 1):
        length, triangles = 0.0, [(loop[0], loop[apex], loop[-1])]
        for part in loop[: apex + 1], loop[apex:]:
            if len(part) > 2:
                inner, more = _triangulated(part)
                length, triangles = length + inner + _diagonal(part[0], part[-1]), triangles + more
        options.append((length, triangles))
    return min(options)


def _row(low: int, joined: list[int]) -> list[int]:
    edges = [edge for loop in _loops(low, joined) for face in _triangulated(tuple(loop))[1] for edge in face]
    codes = [4 * a + (4, 2, 1).index(b - a) for a, b in edges]
    return [len(codes) // 3, 0, 0, *codes, *[0] * (3 * MOST - len(codes))]


@cache
def table() -> list[list[int]]:
    """A row has its COUNT of triangles, and from CODES on, 4 * the edge's start + its axis for each corner.

    The first 256 rows join no high corners. Their DOUBTS have a bit for each ambiguous face, and their
    VARIANTS the first of the rows for each choice of those, counted in binary.
    """
    rows = [_row(low, []) for low in range(256)]
    for low in range(256):
        if doubts := [number for number, face in enumerate(FACES) if len(_crossed(low, face)) == 4]:
            rows[low][DOUBTS], rows[low][VARIANTS] = sum(1 << number for number in doubts), len(rows)
            for choice in product((0, 1), repeat=len(doubts)):
                rows.append(_row(low, [number for number, join in zip(doubts, choice) if join]))
    return rows
