"""Properties of a mesh, worked out without the package."""

from collections import Counter, defaultdict

import torch


def _runs(faces):
    return Counter((face[k], face[k - 2]) for face in faces.tolist() for k in range(3))


def edge_uses(faces):
    """How many faces each undirected edge has."""
    return Counter(tuple(sorted(run)) for run in _runs(faces).elements())


def euler(faces):
    return len(faces.unique()) - len(edge_uses(faces)) + len(faces)


def is_closed_manifold(faces):
    """Every edge is run once each way, and the faces round each vertex are one cycle."""
    runs, rings = _runs(faces), defaultdict(dict)
    if any(count != 1 or runs[b, a] != 1 for (a, b), count in runs.items()):
        return False
    for face in faces.tolist():
        for k in range(3):
            rings[face[k]][face[k - 2]] = face[k - 1]
    for ring in rings.values():
        at = next(iter(ring))
        while at in ring:
            at = ring.pop(at)
    return not any(rings.values())


def volume(verts, faces):
    return float(torch.linalg.det(verts.detach().double()[faces]).sum() / 6)


def least_angles(verts, faces):
    """Of each face, in degrees."""
    corners = verts.detach()[faces]
    cosines = torch.cosine_similarity(corners.roll(1, 1) - corners, corners.roll(-1, 1) - corners, -1, 1e-30)
    return cosines.amax(1).acos().rad2deg()
