"""Contact between triangles in rational arithmetic, by methods that share nothing with the kernels."""

from fractions import Fraction
from itertools import combinations


def rational(points):
    return [tuple(map(Fraction, point)) for point in points]


def solve(columns, target):
    """The weights that mix `columns` into `target`, or None unless there is exactly one such set."""
    rows = [[*(column[i] for column in columns), value] for i, value in enumerate(target)]
    for k in range(len(columns)):
        pivot = next((i for i in range(k, len(rows)) if rows[i][k]), None)
        if pivot is None:
            return None
        rows[k], rows[pivot] = rows[pivot], rows[k]
        top = rows[k]
        rows = [
            row if row is top or not row[k] else [x * top[k] - y * row[k] for x, y in zip(row, top)]
            for row in rows
        ]
    if any(row[-1] for row in rows[len(columns) :]):
        return None
    return [Fraction(row[-1]) / row[k] for k, row in enumerate(rows[: len(columns)])]


def subsets(points):
    return [subset for size in (1, 2, 3) for subset in combinations(points, size)]


def common_points(first, second):
    """Points of both hulls, among them every corner of their intersection."""
    for a in subsets(first):
        for b in subsets(second):
            columns = [(*p, 1, 0) for p in a] + [(*(-x for x in p), 0, 1) for p in b]
            weights = solve(columns, (0, 0, 0, 1, 1))
            if weights and min(weights) >= 0:
                yield tuple(sum(w * p[axis] for w, p in zip(weights, a)) for axis in range(3))


def meet(first, second):
    return any(common_points(first, second))


def collapsed(corners):
    return solve([(*p, 1) for p in corners], (*corners[0], 1)) is None


def meet_within_a_mesh(first, second):
    shared = list(set(first) & set(second))
    if shared and (collapsed(first) or collapsed(second)):
        return False
    return len(shared) == 3 or any(not meet([point], shared) for point in common_points(first, second))
