import pytest
import torch
from torch.testing import assert_close

import geomtaichi as gt


def by_eigh(points, k):
    near = points[torch.cdist(points.detach(), points.detach()).topk(k, largest=False).indices]
    near = near - near.mean(1, keepdim=True)
    return torch.linalg.eigh(near.mT @ near).eigenvectors[..., 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_normals_and_their_derivatives_match_eigh(device, dtype, tolerance):
    points = torch.nn.functional.normalize(torch.randn(200, 3)).to(dtype)
    weights = torch.randn_like(points)

    def reference(x):
        normals = by_eigh(x, 9)
        return normals * (normals * x).sum(-1, keepdim=True).sign()

    def everything(f, x, w):
        return f(x), torch.func.vjp(f, x)[1](w)[0] / 100, torch.func.jvp(f, (x,), (w,))[1] / 100

    got = everything(lambda x: gt.estimate_normals(x, 9), points, weights)
    expected = everything(reference, points.double(), weights.double())
    assert_close(got, expected, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("unit", [2.0**-100, 2.0**100])
def test_any_scale(unit):
    points = torch.randn(50, 3)
    assert torch.equal(gt.estimate_normals(points * unit), gt.estimate_normals(points))
    assert torch.equal(gt.voxel_downsample(points * unit, unit)[0], gt.voxel_downsample(points, 1)[0] * unit)


def test_a_flat_grid_has_one_side_and_finite_derivatives():
    turn = torch.linalg.qr(torch.randn(3, 3)).Q
    grid = torch.cartesian_prod(torch.arange(9.0), torch.arange(9.0), torch.ones(1)) @ turn
    normals = gt.estimate_normals(grid, 9)
    assert_close(normals, (turn[2] * (normals[0] @ turn[2]).sign()).expand(81, 3))
    for side in -1, 1:
        assert_close(gt.estimate_normals(grid, viewpoint=9 * side * turn[2]), side * turn[2].expand(81, 3))
    assert torch.func.hessian(lambda x: gt.estimate_normals(x, 9)[40, 0])(grid).isfinite().all()


def test_normals_of_lines_repeats_and_tiny_clouds():
    line = (torch.arange(20.0)[:, None] * torch.tensor([1.0, 2, 2])).requires_grad_()
    normals = gt.estimate_normals(line)
    assert (normals @ line[1]).abs().max() < 1e-5 and torch.autograd.grad(normals.sum(), line)[0].norm() < 1
    for points in torch.ones(5, 3), torch.ones(1, 3), torch.ones(0, 3):
        assert_close(gt.estimate_normals(points).norm(dim=-1), torch.ones(len(points)))


def test_padded_and_broken_clouds(device):
    points = torch.randn(3, 30, 3)
    points[1:, 20:] = torch.nan
    normals = gt.estimate_normals(points.requires_grad_(), 6, lengths=torch.tensor([30, 20, 30]))
    assert torch.equal(normals[0], gt.estimate_normals(points[0], 6))
    assert torch.equal(normals[1, :20], gt.estimate_normals(points[1, :20], 6))
    assert not normals[1, 20:].any() and normals[2, 20:].isnan().all()
    torch.testing.assert_close(normals[2, :20], gt.estimate_normals(points[2, :20], 6))
    assert torch.autograd.grad(normals[:2].sum(), points)[0].isfinite().all()


@pytest.mark.parametrize("far", [1.0, 1e12])
def test_voxels_match_unique(device, far):
    points = torch.randn(2, 300, 3, dtype=torch.float64)
    points[0, 0], points[1, 200:] = far, torch.nan
    voxels = gt.voxel_downsample(points, 0.7)
    for item, cloud in enumerate([points[0], points[1, :200]]):
        cells, which = (cloud / 0.7).floor().unique(dim=0, return_inverse=True)
        means = torch.stack([cloud[which == cell].mean(0) for cell in range(len(cells))])
        assert voxels.lengths[item] == len(cells) and torch.equal(voxels.voxel[item, : len(cloud)], which)
        assert_close(voxels.points[item, : len(cells)], means)
        assert_close(gt.voxel_downsample(cloud, 0.7).points, means)
    assert (voxels.voxel[1, 200:] == -1).all() and not voxels.points[1, voxels.lengths[1] :].any()
    assert_close(torch.vmap(lambda x: gt.voxel_downsample(x, 0.7))(points), voxels)


def test_no_voxels():
    for points in torch.zeros(0, 3), torch.full((4, 3), torch.inf):
        assert gt.voxel_downsample(points, 1).points.shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gt.estimate_normals(x, 2), ValueError, "k must be at least 3"),
        (lambda x: gt.estimate_normals(x[:, :2]), ValueError, "points must have shape"),
        (lambda x: gt.estimate_normals(x, viewpoint=x[0, :2]), ValueError, "viewpoint must have shape"),
        (lambda x: gt.estimate_normals(x, lengths=torch.tensor(9)), ValueError, "lengths must lie in"),
        (lambda x: gt.voxel_downsample(x, 0), ValueError, "size must be positive"),
        (lambda x: gt.voxel_downsample(x, "1"), TypeError, "size must be a number"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(5, 3))


def test_a_missing_pixel_costs_only_its_own_normal(device):
    points = gt.ico_sphere(2).verts + 0.01 * torch.randn(162, 3)
    holed = torch.cat([points[:50], torch.tensor([[torch.nan, 0, 0], [0, torch.inf, 0]]), points[50:]])
    normals, good = gt.estimate_normals(holed.requires_grad_()), holed.isfinite().all(1)
    torch.testing.assert_close(normals[good], gt.estimate_normals(points))
    assert (
        normals[~good].isnan().all() and torch.autograd.grad(normals[good].sum(), holed)[0].isfinite().all()
    )
