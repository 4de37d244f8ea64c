"""The one triangle routine, for lanes in the search and for scalars in the evaluation.

Both run the same operations, so the distance that is reported is the one that was compared. No term
is above the second degree, and no normal comes from the cross product of two near-parallel edges, so
slivers and tiny faces are as accurate as any other. Coordinates arrive scaled to about 2^home.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    choose,
    cross,
    dot,
    inline,
    let,
    magnitude,
    maximum,
    minimum,
    pairwise,
    real,
    root,
    where,
)

# What a triangle's part of a leaf holds: see `prepare`.
FIELDS = 17


@inline
def inverse(value: Any) -> Any:
    """1 / value, and zero where a length has vanished."""
    return where(value > real().tiny, 1.0 / value, 0.0)


@inline
def frame(base: V3, side: V3) -> Bundle:
    """Orthonormal axes for the triangle (0, base, side): `along` the base, `up` to the apex, `normal`.

    The apex is at `foot` along the base (as a fraction) and 1 / `per_height` above it. Axes that a
    collapsed triangle lacks are zero.
    """
    per_length = inverse(root(dot(base, base)))
    along = base * per_length
    reach = dot(side, along)
    rough = side - along * reach
    # The second pass removes what rounding left along the base. If that is most of it, there is no plane.
    rise = rough - along * dot(rough, along)
    height2 = dot(rise, rise)
    per_height = where(height2 * 4.0 > dot(rough, rough), inverse(root(height2)), 0.0)
    up = rise * per_height
    # Dividing makes the normal of an axis-aligned face exact, and with it the distance.
    normal = cross(along, up)
    size = maximum(root(dot(normal, normal)), 0.5)
    return Bundle(
        along=along,
        up=up,
        normal=V3(*(x / size for x in normal)),
        foot=let(reach * per_length),
        per_length=per_length,
        per_height=per_height,
    )


@inline
def segment(offset: V3, edge: V3) -> tuple[Any, V3]:
    """The parameter of the nearest point on the ray through `edge`, and the offset from that point."""
    t = maximum(dot(offset, edge) / maximum(dot(edge, edge), real().tiny), 0.0)
    return t, offset - edge * t


@inline
def prepare(p: V3, q: V3, r: V3) -> tuple[list[Any], Any]:
    """The FIELDS that `measure` reads, and by how many corners the triangle was rotated.

    It is rotated so that its longest edge is the base a-b, which puts the apex c above the base.
    """
    pq, qr, rp = (dot(edge, edge) for edge in (q - p, r - q, p - r))
    first, second = let(pq >= maximum(qr, rp)), let(qr >= rp)
    a, b, c = (choose(first, x, choose(second, y, z)) for x, y, z in ((p, q, r), (q, r, p), (r, p, q)))
    axes = frame(b - a, c - a)
    # Per unit of (point - c) . (b - a), the left and right edges drop by this fraction of the height.
    per_base2 = let(axes.per_length * axes.per_length)
    slopes = [let(per_base2 / maximum(run, real().eps)) for run in (axes.foot, 1.0 - axes.foot)]
    return [*a, *b, *c, *(axes.up * axes.per_height), *axes.normal, *slopes], where(
        first, 0, where(second, 1, 2)
    )


@inline
def measure(point: V3, fields: list[Any]) -> Bundle:
    """The squared `distance` to prepared triangles, and masks from which `feature` tells what is nearest.

    Under the base only the base can be nearest; above it, only the inside or the edge on the point's
    side of the apex. So each lane tests a single segment.
    """
    a, b, c, up, normal = (V3(*fields[i : i + 3]) for i in range(0, 15, 3))
    from_apex = point - c
    x, y, z = dot(from_apex, b - a), dot(from_apex, up), dot(from_apex, normal)
    left, below = let(x < 0.0), let(y <= -1.0)
    inside = let((y > -1.0) & (y + magnitude(x) * where(left, fields[15], fields[16]) < 0.0))
    from_a = let(left | below)
    start, end = choose(from_a, a, b), choose(below, b, c)
    t, offset = segment(point - start, end - start)
    offset = choose(t >= 1.0, point - end, offset)
    distance = where(inside, z * z, dot(offset, offset))
    return Bundle(distance=distance, inside=inside, from_a=from_a, below=below, t=t)


@inline
def feature(found: Bundle) -> Any:
    """The nearest part, as `first | second << 2` in rotated corners.

    Those are an edge's two ends, or a vertex twice. The inside is INSIDE.
    """
    start, end = where(found.from_a, 0, 1), where(found.below, 1, 2)
    first, second = where(found.t >= 1.0, end, start), where(found.t > 0.0, end, start)
    return where(found.inside, INSIDE, first | second << 2)


INSIDE = 3 << 2


@inline
def box_of(corners: list[V3]) -> tuple[V3, V3]:
    low = high = corners[0]
    for corner in corners[1:]:
        low, high = pairwise(minimum, low, corner), pairwise(maximum, high, corner)
    return low, high
