"""The losses, normals and samplers as rows of the transform table: `name: (ours, reference)`.

Both take 5 points and a tetrahedron's 4 vertices, in float64. The references share no code with the package.
"""

import torch

import geomtaichi as gt
from geomtaichi.compat.pytorch3d import loss as p3d
from geomtaichi.compat.pytorch3d.ops import sample_farthest_points
from geomtaichi.compat.pytorch3d.structures import Meshes, Pointclouds
from geomtaichi.mesh.sampling import place_on_faces
from tests.support import reference as ref

FACES = [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]
# Each edge, in the order of `mesh_edges`, and the two vertices opposite it.
HINGES = [[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2], [1, 2, 0, 3], [1, 3, 0, 2], [2, 3, 0, 1]]


def faces():
    return torch.tensor(FACES)


def columns(v, table):
    return [v.index_select(0, index) for index in torch.tensor(table).T]


def norm(x):
    return ref.dot(x, x).sqrt()


def unit(x):
    return x / norm(x)[..., None]


def hinges(v):
    """Each edge's vector, and the normals of its two faces, both wound along it."""
    a, b, c, d = columns(v, HINGES)
    return b - a, ref.cross(b - a, c - a), ref.cross(b - a, d - a)


def cotangents(v):
    a, b, *opposite = columns(v, HINGES)
    return sum(ref.dot(a - c, b - c) / norm(ref.cross(a - c, b - c)) for c in opposite)


def incidence():
    """(4, 6): 1 where an edge starts at a vertex, and -1 where it ends there."""
    start, end = columns(torch.eye(4, dtype=torch.float64), HINGES)[:2]
    return (start - end).T


def laplacian(v, weights):
    return (incidence() * weights) @ hinges(v)[0] / (incidence().abs() * weights).sum(1, keepdim=True)


def bend(v):
    _, left, right = hinges(v)
    return (1 + ref.dot(unit(left), unit(right))).mean()


def normals(p, v):
    by_vertex = [gt.vertex_normals(v * p[4], faces(), weighting=by) for by in ("area", "angle")]
    return torch.stack([gt.face_normals(v * p[4], faces()), *by_vertex])[:, 1:3]


def reference_normals(p, v):
    corners = torch.stack(columns(v * p[4], FACES), 1)
    forth, back = corners.roll(-1, 1) - corners, corners.roll(1, 1) - corners
    by_area = ref.cross(forth, back)
    by_angle = unit(by_area) * ref.dot(unit(forth), unit(back)).acos()[..., None]
    owner = (torch.arange(4)[:, None] == faces().flatten()).double()
    return unit(torch.stack([by_area[:, 0], *(owner @ x.reshape(12, 3) for x in (by_area, by_angle))]))[
        :, 1:3
    ]


def reference_arap(v, rest):
    """The rotations come from Newton's iteration for the polar decomposition."""
    after, before = hinges(v)[0], hinges(rest)[0]
    weights = incidence().abs() * cotangents(rest)
    turn = covariance = (weights[..., None] * after).mT @ before
    for _ in range(9):
        cofactors = ref.cross(turn.roll(-1, 1), turn.roll(1, 1))
        turn = (turn + cofactors / ref.dot(turn, cofactors)[..., None]) / 2
    squares = weights * (ref.dot(after, after) + ref.dot(before, before))
    return (squares.sum() - 2 * (turn * covariance).sum()) / weights.sum()


def weights_of(p):
    return p[:, 0].square() * torch.tensor([1, 1, 1, 0, 1])


def robust(p, v):
    trimmed = gt.chamfer_loss(p, v, x_weights=weights_of(p), robust="huber", scale=1.0, trim=0.25)
    options = {"squared": False, "robust": "cauchy", "scale": 0.7, "point_reduction": "max"}
    return torch.stack([trimmed, gt.point_mesh_loss(p, v, faces(), lengths=torch.tensor(4), **options)])


def reference_robust(p, v):
    def trimmed(d, w):
        w = w * (d < (d * (w > 0)).max())
        return (w * torch.where(d < 1, d * d, 2 * d - 1)).sum() / w.sum()

    there, back = ref.knn(p, v, 1)[0][:, 0], ref.knn(v, p, 1)[0][:, 0]
    worst = torch.cat([ref.point_face(p[:4], v, faces()), ref.face_point(p[:4], v, faces())]).max().sqrt()
    return torch.stack([trimmed(there, weights_of(p)) + trimmed(back, 1), 0.7 * (1 + worst / 0.7).log()])


def regularizers(p, v):
    return torch.stack(
        [
            gt.edge_loss(v, faces(), target_length=p[:2].flatten()),
            gt.laplacian_loss(v, faces()),
            gt.laplacian_loss(v, faces(), method="cotangent", squared=False),
            gt.normal_consistency_loss(v, faces()),
        ]
    )


def reference_regularizers(p, v):
    edge = (norm(hinges(v)[0]) - p[:2].flatten()).square().mean()
    uniform, cotangent = norm(laplacian(v, 1)), norm(laplacian(v, cotangents(v)))
    return torch.stack([edge, uniform.square().mean(), cotangent.mean(), bend(v)])


def samples(p, v):
    """A fixed draw, as the table compares values. The random draw is tested in test_sampling.py."""
    u, w = torch.tensor([[0.25, 0.64], [0.5, 0.25]], dtype=torch.float64)
    placed = place_on_faces(v, faces(), torch.tensor([3, 0]), u, w).points
    return torch.cat([placed, sample_farthest_points(p[None], K=2)[0][0]])


def reference_samples(p, v):
    barycentric = torch.tensor([[0, 0.5, 0.25, 0.25], [0.2, 0.2, 0.6, 0]], dtype=torch.float64)
    return torch.cat([barycentric @ v, p[:1], p[4:]])


def pytorch3d(p, v):
    mesh, cloud = Meshes([v], [faces()]), Pointclouds([p])
    return torch.stack(
        [
            *p3d.chamfer_distance(cloud.points_padded(), v[None], None, None, p[None] + 1, v[None] - 1),
            p3d.point_mesh_face_distance(mesh, cloud) + p3d.point_mesh_edge_distance(mesh, cloud),
            p3d.mesh_edge_loss(mesh, 0.5) + p3d.mesh_laplacian_smoothing(mesh),
            p3d.mesh_normal_consistency(mesh),
        ]
    )


def reference_pytorch3d(p, v):
    chamfer = turned = near = 0
    for x, y, shift in (p, v, 1), (v, p, -1):
        distance, index = ref.knn(x, y, 1)
        chamfer = chamfer + distance.square().mean()
        turned = (
            turned + 1 - ref.dot(unit(x + shift), unit(y.index_select(0, index[:, 0]) - shift)).abs().mean()
        )
    for cells in faces(), torch.tensor(HINGES)[:, [0, 1, 1]]:
        near = near + ref.point_face(p, v, cells).mean() + ref.face_point(p, v, cells).mean()
    smooth = (norm(hinges(v)[0]) - 0.5).square().mean() + norm(laplacian(v, 1)).mean()
    return torch.stack([chamfer, turned, near, smooth, bend(v)])


LOSSES = {
    "robust_losses": (robust, reference_robust),
    "regularizers": (regularizers, reference_regularizers),
    "arap_loss": (
        lambda p, v: gt.arap_loss(v + 0.3 * p[:4], v, faces(), method="cotangent"),
        lambda p, v: reference_arap(v + 0.3 * p[:4], v),
    ),
    "normals": (normals, reference_normals),
    "samples": (samples, reference_samples),
    "pytorch3d_losses": (pytorch3d, reference_pytorch3d),
}
