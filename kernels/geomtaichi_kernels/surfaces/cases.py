"""The 256 cases of marching cubes, derived from one rule: on each face of a cell, every run of high corners
is cut off by a segment of its own. Two cells see their shared face alike, so their surfaces join.

Corner n of a cell is at (n >> 2, n >> 1 & 1, n & 1). An edge is its two corners, the lower number first.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from math import dist, inf

Edge = tuple[int, int]
Triangles = list[tuple[Edge, Edge, Edge]]
MOST = 5  # Triangles in a cell.


def _faces() -> Iterator[list[int]]:
    """The corners of each face, anticlockwise from outside."""
    for out, u, v in (4, 2, 1), (2, 1, 4), (1, 4, 2):
        yield [0, v, u + v, u]
        yield [out, out + u, out + u + v, out + v]


def _loops(low: int) -> Iterator[list[Edge]]:
    """The closed chains of crossed edges, where the bits of `low` are the corners under the level."""
    following = {}
    for face in _faces():
        sides = [(a, b) for a, b in pairwise(face + face[:1]) if (low >> a ^ low >> b) & 1]
        for rising, falling in pairwise(sides + sides[:1]):
            if low >> rising[0] & 1:
                following[min(falling), max(falling)] = min(rising), max(rising)
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield loop


def _diagonal(a: Edge, b: Edge) -> float:
    """Its length. One that lies in a face is ruled out: the next cell might draw it too."""
    if any({*a, *b} <= {*face} for face in _faces()):
        return inf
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


@cache
def table() -> list[list[int]]:
    """For each case: its number of triangles, then for each corner 4 * the edge's start + its axis."""
    rows = []
    for low in range(256):
        edges = [
            edge for loop in _loops(low) for corners in _triangulated(tuple(loop))[1] for edge in corners
        ]
        codes = [4 * a + (4, 2, 1).index(b - a) for a, b in edges]
        rows.append([len(codes) // 3, *codes, *[0] * (3 * MOST - len(codes))])
    return rows
