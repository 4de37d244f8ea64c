"""Functions of clouds as rows of the transform table: `name: (ours, reference)`."""

from itertools import permutations

import torch

import geomtaichi as gt
from tests.support import reference as ref


def reference_normals(points, viewpoint, k):
    """`eigh` has no derivative here: two rounds of Rayleigh quotient iteration give the first eight."""
    rows = ref.knn(points.detach(), points.detach(), k)[1]
    near = points.index_select(0, rows.flatten()).unflatten(0, (-1, k))
    near = near - near.mean(1, keepdim=True)
    covariance = (near[..., None] * near[..., None, :]).sum(1)
    normals = torch.linalg.eigh(covariance.detach()).eigenvectors[..., 0]
    for _ in range(2):
        least = ref.dot(normals, ref.dot(covariance, normals[:, None]))
        shifted = covariance - least[:, None, None] * torch.eye(3)
        normals = ref.dot(torch.linalg.cross(shifted.roll(-1, 1), shifted.roll(1, 1)), normals[:, None])
        normals = normals / ref.dot(normals, normals).sqrt()[:, None]
    return normals * ref.dot(normals, viewpoint - points).detach().sign()[:, None]


def voxel_means(points):
    """For each point, so that the shape does not depend on the data."""
    voxels = gt.voxel_downsample(points, 1.0)
    return voxels.points.index_select(0, voxels.voxel)


def reference_voxel_means(points):
    cells = points.detach().floor()
    together = (cells[:, None] == cells).all(-1, keepdim=True)
    return (together * points).sum(1) / together.sum(1)


def reference_matching(x, y):
    """By trying every permutation."""
    orders = torch.tensor(list(permutations(range(len(x)))))
    distances = (x - y.index_select(0, orders.flatten()).view(-1, *x.shape)).square().sum(-1).sqrt()
    return distances.index_select(0, distances.sum(1).argmin()[None])[0]


def reference_scores(a, b):
    there, back = (ref.knn(x, y, 1)[0][:, 0] for x, y in ((a, b), (b, a)))
    means = ((there**power).mean() + (back**power).mean() for power in (1, 2))
    return torch.stack([*(mean / 2 for mean in means), there.amax().maximum(back.amax())])


CLOUDS = {
    "match_points": (
        lambda p, v: gt.match_points(p[:4], v, tolerance=0).distance,
        lambda p, v: reference_matching(p[:4], v),
    ),
    "compare": (lambda p, v: torch.stack(gt.compare(p, v)[:3]), reference_scores),
    "estimate_normals": (
        lambda p, v: gt.estimate_normals(torch.cat([p, v]), 5, viewpoint=9 * v[3]),
        lambda p, v: reference_normals(torch.cat([p, v]), 9 * v[3], 5),
    ),
    "voxel_downsample": (
        lambda p, v: voxel_means(torch.cat([p, v]) + 0.25),
        lambda p, v: reference_voxel_means(torch.cat([p, v]) + 0.25),
    ),
}
