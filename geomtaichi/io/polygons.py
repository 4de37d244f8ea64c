"""Polygons as files list them: all their `corners` in one flat array, and the `sizes` that split it."""

import numpy as np

from geomtaichi.io.geometry import Request

_BATCH = 1 << 14  # Polygons. The arrays that describe a batch stay in the cache.


def spans(starts: np.ndarray, sizes: np.ndarray, step: int = 1) -> np.ndarray:
    """`sizes[i]` numbers from each `starts[i]` on, in one flat array."""
    numbers = (starts - step * (sizes.cumsum() - sizes)).repeat(sizes)
    numbers += np.arange(0, step * len(numbers), step)
    return numbers


def checked_corners(corners: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """The corners as flat int64, if each is one of `count` vertices."""
    indices = corners.astype(np.int64, copy=False).ravel()
    exact = corners.dtype.kind != "f" or np.array_equal(indices, corners.ravel())
    if len(indices) and not (exact and indices.view(np.uint64).max() < count):
        missing = (indices < 0) | (indices >= count) | (indices != corners.ravel())
        face = np.searchsorted(sizes.cumsum(), missing.argmax(), side="right") + 1
        raise ValueError(f"face {face} uses a vertex that is not among the file's {count}")
    return indices


def triangulate(verts: np.ndarray, corners: np.ndarray, sizes: np.ndarray, request: Request) -> np.ndarray:
    """Triangles (F, 3) in the polygons' order and winding."""
    corners = checked_corners(corners, sizes, len(verts))
    return corners[triangle_corners(verts, corners, sizes, request)].reshape(-1, 3)


def triangle_corners(
    verts: np.ndarray, corners: np.ndarray, sizes: np.ndarray, request: Request
) -> np.ndarray | slice:
    """Where in `corners` the triangles' corners are. Convex polygons become fans."""
    if (sizes == 3).all():
        return slice(None)
    sizes = sizes.astype(np.int64, copy=False)
    starts = sizes.cumsum() - sizes
    if (few := sizes < 3).any():
        request.warn(
            f"left out {few.sum()} of its faces for having under three corners, first face {few.argmax() + 1}"
        )
        starts, sizes = starts[~few], sizes[~few]
    # At unit size, products of four lengths stay in range.
    axes = np.ascontiguousarray(verts.T, np.float64) / np.abs(verts).max(initial=1e-300)
    places, done = np.empty(((sizes - 2).sum(), 3), np.int64), 0
    for i in range(0, len(sizes), _BATCH):
        batch = _split(axes, corners, starts[i : i + _BATCH], sizes[i : i + _BATCH])
        places[done : done + len(batch)] = batch
        done += len(batch)
    return places[:done]


def _split(axes: np.ndarray, corners: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    counts = sizes - 2
    first, second = counts.cumsum() - counts, spans(starts + 1, counts)
    places = np.stack([starts.repeat(counts), second, second + 1])
    a, b, c = (axes.take(corners[row], 1) for row in places)
    u, v = b - a, c - a
    normals = np.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)])
    totals = np.add.reduceat(normals, first, 1)
    # A fan with a triangle that faces backwards spills out of its polygon.
    concave = np.logical_or.reduceat((normals * totals.repeat(counts, 1)).sum(0) < 0, first)
    places, quads = places.T, concave & (sizes == 4)
    places[first[quads]] = starts[quads, None] + [1, 2, 3]
    places[first[quads] + 1] = starts[quads, None] + [1, 3, 0]
    used = np.ones(len(places), bool)
    for i in np.flatnonzero(concave & ~quads):
        ears = _clip_ears(axes[:, corners[starts[i] : starts[i] + sizes[i]]], totals[:, i])[: counts[i]]
        places[first[i] : first[i] + len(ears)] = starts[i] + ears
        used[first[i] + len(ears) : first[i] + counts[i]] = False
    return places if used.all() else places[used]


def _clip_ears(ring: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Triangles of the concave polygon `ring` (3, N), as positions in it, by Mapbox's earcut."""
    from mapbox_earcut import triangulate_float64

    # Seen from this side the ring runs anticlockwise, as earcut's triangles do.
    up, count = np.abs(normal).argmax(), ring.shape[1]
    flat = ring[[up - 2, up - 1] if normal[up] > 0 else [up - 1, up - 2]].T
    ears = triangulate_float64(np.ascontiguousarray(flat), np.array([count], np.uint32))
    used = np.zeros(count, bool)
    used[ears] = True
    triangles = ears.astype(np.int64).reshape(-1, 3)
    if used.all() or not used.any():
        return triangles
    # earcut may skip a corner on a straight side. A flat triangle keeps the neighbours joined to it.
    kept, skipped = np.flatnonzero(used), np.flatnonzero(~used)
    before = kept[np.searchsorted(kept, skipped) - 1]
    return np.concatenate([triangles, np.stack([before, skipped, (skipped + 1) % count], 1)])


def strip_triangles(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The triangles (F, 3) of strips, less those that repeat a vertex only to join two strips."""
    counts = np.maximum(sizes - 2, 0)
    first, odd = spans(sizes.cumsum() - sizes, counts), spans(np.zeros_like(counts), counts) % 2
    a, b, c = corners[first], corners[first + 1 + odd], corners[first + 2 - odd]
    return np.stack([a, b, c], 1)[(a != b) & (b != c) & (c != a)]
