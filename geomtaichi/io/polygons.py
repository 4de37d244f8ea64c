"""Polygons as files list them: all their `corners` in one flat array, and the `sizes` that split it."""

import numpy as np

from geomtaichi.io.text import CUT_SHORT

NO_FACES = np.zeros((0, 3), np.int64)


def triangulate(
    verts: np.ndarray, corners: np.ndarray, sizes: np.ndarray, *, ends_mid_line: bool = False
) -> np.ndarray:
    """Triangles (F, 3) in the polygons' order and winding. Convex polygons become fans."""
    if len(sizes) == 0:
        return NO_FACES
    if sizes.min() < 3:
        raise ValueError(f"face {sizes.argmin() + 1} has only {sizes.min()} corners; is the file truncated?")
    starts = sizes.cumsum() - sizes
    missing = (corners < 0) | (corners >= len(verts)) | (corners != corners.round())
    if missing.any():
        face = np.searchsorted(starts, missing.argmax(), side="right")
        raise ValueError(f"face {face} uses a vertex that is not among the file's {len(verts)}")
    corners = corners.astype(np.int64)
    owner = np.arange(len(sizes)).repeat(sizes - 2)
    second = np.arange(len(owner)) + 2 * owner + 1
    faces = corners[np.stack([starts[owner], second, second + 1], 1)]
    if ends_mid_line and _last_index_is_cut(faces):
        raise ValueError(CUT_SHORT)
    if sizes.max() > 3 and np.isfinite(verts).all():
        first = starts - 2 * np.arange(len(sizes))
        normals = np.cross(verts[faces[:, 1]] - verts[faces[:, 0]], verts[faces[:, 2]] - verts[faces[:, 0]])
        total = np.add.reduceat(normals, first)
        # A fan with a triangle that faces backwards spills out of its polygon.
        for i in np.unique(owner[(normals * total[owner]).sum(1) < 0]):
            ring = corners[starts[i] : starts[i] + sizes[i]]
            faces[first[i] : first[i] + sizes[i] - 2] = ring[_clip_ears(verts[ring], total[i])]
    return faces


def _last_index_is_cut(faces: np.ndarray) -> bool:
    """Whether the last face would join its neighbours better with more digits on its last index."""
    a, b, c = faces[-1].tolist()
    near = faces[:-1][np.isin(faces[:-1], (a, b)).any(1)]
    edges = set(zip(near.ravel().tolist(), np.roll(near, -1, 1).ravel().tolist()))
    free = {(start, end) for start, end in edges if (end, start) not in edges}

    def joins(corner: int) -> int:
        return ((corner, b) in free) + ((a, corner) in free)

    longer = [i for i, _ in edges if any(str(i + base).startswith(str(c + base)) for base in (0, 1))]
    return any(joins(corner) > joins(c) for corner in longer)


def _clip_ears(points: np.ndarray, normal: np.ndarray) -> list[list[int]]:
    """Triangles of a concave polygon, as positions in its ring of `points`."""
    ring, triangles = list(range(len(points))), []
    tried = 0
    while len(ring) > 2:
        ear = points[ring[:3]]
        # The side of each of the ear's edges on which each point lies: positive is inwards.
        sides = np.cross(ear[[1, 2, 0]] - ear, points[ring][:, None] - ear) @ normal
        is_corner = (points[ring][:, None] == ear).all(2).any(1)
        # A polygon that crosses itself may have no ear; then any corner will do.
        if (sides[2, 0] > 0 and not ((sides >= 0).all(1) & ~is_corner).any()) or tried == len(ring):
            triangles.append(ring[:3])
            del ring[1]
            tried = 0
        else:
            ring.append(ring.pop(0))
            tried += 1
    return triangles
