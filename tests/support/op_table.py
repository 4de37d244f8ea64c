"""Every differentiable op on a small scene, beside a brute-force reference."""

import torch

import geomtaichi as gt
from tests.support import reference as ref
from tests.support.cloud_table import CLOUDS
from tests.support.contact_table import CONTACTS
from tests.support.image_table import IMAGES
from tests.support.loss_table import LOSSES
from tests.support.ray_table import RAYS
from tests.support.surface_table import SURFACES


def scene():
    """A tetrahedron, and points nearest to a vertex, an edge, and a face from outside and inside."""
    verts = torch.tensor([[0, 0, 0], [2, 0.1, 0], [0.2, 1.7, 0.1], [0.1, 0.3, 1.9]], dtype=torch.float64)
    points = [
        [-0.5, -0.6, -0.4],
        [1.1, -0.7, -0.5],
        [0.53, 0.61, -0.8],
        [0.45, 0.52, 0.2],
        [1.23, 1.17, 1.02],
    ]
    return torch.tensor(points, dtype=torch.float64), verts


def faces():
    return torch.tensor([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


def edges():
    return torch.tensor([[0, 1], [1, 2], [2, 0], [3, 1]])


def segments():
    return edges()[:, [0, 1, 1]]


def joined(found, face, corners):
    """Weights go by vertex, as faces that share the nearest edge number their corners differently."""
    point, distance, _, barycentric = found
    by_vertex = (barycentric[..., None] * (corners[face][..., None] == torch.arange(4))).sum(-2)
    return torch.cat([point, distance[:, None], by_vertex], -1)


def closest(search):
    def op(p, v):
        found = search(p, v, faces())
        return joined(found, found[2], faces())

    return op


def blocks(p, v):
    found = gt.point_face_jacobian(p, v, faces())
    owner = found.corners[..., None, None] == torch.arange(4)[:, None]
    return torch.cat([found.d_points, (found.d_corners[:, :, None] * owner).sum(1).flatten(1)], -1)


def reference_blocks(p, v):
    point, distance, face, weights = ref.closest_point(p, v, faces())
    direction = (p - point) / distance[:, None]
    by_vertex = joined((point, distance, face, weights), face, faces())[:, 4:]
    return torch.cat([direction, (-by_vertex[..., None] * direction[:, None]).flatten(1)], -1)


def widen(x):
    return torch.cat([x, x[:, :2] * x[:, 1:]], -1)


OPS = {
    "point_distance": (
        lambda p, v: gt.point_distance(p[:4], v),
        lambda p, v: (p[:4] - v).square().sum(-1).sqrt(),
    ),
    "point_distance-broadcast": (
        lambda p, v: gt.point_distance(p[:, None], v, squared=True),
        lambda p, v: (p[:, None] - v).square().sum(-1),
    ),
    "knn": (lambda p, v: gt.knn(p, v, 2).distance, lambda p, v: ref.knn(p, v, 2)[0]),
    "knn-manhattan": (
        lambda p, v: gt.knn(p, v, 3, norm=1, squared=True).distance,
        lambda p, v: ref.knn(p, v, 3, 1)[0].square(),
    ),
    "knn-5d": (
        lambda p, v: gt.knn(widen(p), widen(v), 2).distance,
        lambda p, v: ref.knn(widen(p), widen(v), 2)[0],
    ),
    "PointIndex": (
        lambda p, v: gt.PointIndex(v, lengths=torch.tensor(3)).knn(p, squared=True).distance,
        lambda p, v: ref.knn(p, v[:3], 1)[0].square(),
    ),
    "closest_point": (closest(gt.closest_point), closest(ref.closest_point)),
    "point_face_distance": (
        lambda p, v: gt.point_face_distance(p, v, faces()),
        lambda p, v: ref.point_face(p, v, faces()).sqrt(),
    ),
    "MeshIndex": (
        lambda p, v: gt.MeshIndex(v * 1.1, faces()).refit(v).distance(p, squared=True),
        lambda p, v: ref.point_face(p, v, faces()),
    ),
    "signed_distance": (
        lambda p, v: gt.signed_distance(p, v, faces()),
        lambda p, v: ref.signed_distance(p, v, faces()),
    ),
    "face_point_distance": (
        lambda p, v: gt.face_point_distance(p, v, faces()),
        lambda p, v: ref.face_point(p, v, faces()).sqrt(),
    ),
    "point_edge_distance": (
        lambda p, v: gt.point_edge_distance(p, v, edges()),
        lambda p, v: ref.point_face(p, v, segments()).sqrt(),
    ),
    "edge_point_distance": (
        lambda p, v: gt.edge_point_distance(p, v, edges(), squared=True),
        lambda p, v: ref.face_point(p, v, segments()),
    ),
    "point_face_jacobian": (blocks, reference_blocks),
    "chamfer_loss": (
        gt.chamfer_loss,
        lambda p, v: ref.knn(p, v, 1)[0].square().mean() + ref.knn(v, p, 1)[0].square().mean(),
    ),
    "point_mesh_loss": (
        lambda p, v: gt.point_mesh_loss(p, v, faces()),
        lambda p, v: ref.point_face(p, v, faces()).mean() + ref.face_point(p, v, faces()).mean(),
    ),
}


OPS |= LOSSES | RAYS | CONTACTS | CLOUDS | SURFACES | IMAGES
