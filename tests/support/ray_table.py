"""Rows of the transform table for rays, and their brute-force reference."""

import torch

import geomtaichi as gt


def raycast(origins, directions, verts, faces, least=0, most=torch.inf):
    """(point, distance, face, barycentric), from one linear system for each ray and face."""
    along = (directions / directions.square().sum(-1, keepdim=True).sqrt())[:, None]
    a, b, c = (verts.index_select(0, faces[:, k]) for k in range(3))
    columns = torch.broadcast_tensors(-along, b - a, c - a, origins[:, None] - a)

    def volume(i, j, k):
        x, y, z = columns[i], columns[j], columns[k]
        return (x * (y.roll(-1, -1) * z.roll(1, -1) - y.roll(1, -1) * z.roll(-1, -1))).sum(-1)

    t, u, v = (volume(*order) / volume(0, 1, 2) for order in ((3, 1, 2), (0, 3, 2), (0, 1, 3)))
    weights = torch.stack([1 - u - v, u, v], -1)
    t = t.where((weights >= 0).all(-1) & (t >= least) & (t <= most), torch.inf)
    face = t.argmin(1, keepdim=True)
    t, weights = t.gather(1, face), weights.take_along_dim(face[..., None], 1)[:, 0]
    return origins + t * along[:, 0], t[:, 0], face[:, 0].where(t[:, 0] < torch.inf, -1), weights


def tetrahedron():
    return torch.tensor([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


def inwards(cast):
    """From the points towards one inside the tetrahedron, along directions that depend on both."""

    def op(p, v):
        point, distance, _, weights = cast(p, 2 * (v.mean(0) - p) + 0.05 * p.flip(0).sin(), v)
        return torch.cat([point, distance[:, None], weights], -1)

    return op


RAYS = {
    "raycast": (
        inwards(lambda o, d, v: gt.raycast(o, d, v, tetrahedron())),
        inwards(lambda o, d, v: raycast(o, d, v, tetrahedron())),
    ),
    "MeshIndex.raycast": (
        lambda p, v: gt.MeshIndex(v, tetrahedron()).raycast(p[3], p - 0.3, max_distance=9.0).distance,
        lambda p, v: raycast(p[3:4], p - 0.3, v, tetrahedron())[1],
    ),
}
