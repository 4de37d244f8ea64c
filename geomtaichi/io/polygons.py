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
    request.simplified.add("polygons")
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
    places = np.stack([starts.repeat(counts), second, second + 1], 1)
    for size in np.flatnonzero(np.bincount(sizes)[4:]) + 4:
        group = np.flatnonzero(sizes == size)
        rings = axes.take(corners.take(starts[group] + np.arange(size)[:, None]), 1)  # (3, size, N)
        spokes = rings[:, 1:] - rings[:, :1]
        u, v = spokes[:, :-1], spokes[:, 1:]
        normals = np.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)])
        totals = normals.sum(1)
        # A fan with a triangle that faces backwards spills out of its polygon.
        concave = np.flatnonzero((np.einsum("atn,an->tn", normals, totals) < 0).any(0))
        if size == 4:
            quads = group[concave, None]
            places[first[quads] + [0, 1]] = starts[quads, None] + [[1, 2, 3], [1, 3, 0]]
            continue
        for i, polygon in zip(concave, group[concave]):
            ears = _clip_ears(rings[..., i], totals[:, i])[: size - 2]
            own = places[first[polygon] :][: size - 2]
            own[: len(ears)] = starts[polygon] + ears
            own[len(ears) :] = -1  # A polygon that touches itself has fewer.
    return places if places.min() >= 0 else places[places[:, 0] >= 0]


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
