"""`estimate_normals` and `voxel_downsample` as rows of the transform table: `name: (ours, reference)`."""

import torch

import geomtaichi as gt
import reference as ref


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


CLOUDS = {
    "estimate_normals": (
        lambda p, v: gt.estimate_normals(torch.cat([p, v]), 5, viewpoint=9 * v[3]),
        lambda p, v: reference_normals(torch.cat([p, v]), 9 * v[3], 5),
    ),
    "voxel_downsample": (
        lambda p, v: voxel_means(torch.cat([p, v]) + 0.25),
        lambda p, v: reference_voxel_means(torch.cat([p, v]) + 0.25),
    ),
}
