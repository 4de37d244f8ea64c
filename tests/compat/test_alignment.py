import pickle

import pytest
import torch
from torch.testing import assert_close

from geomtaichi.compat.pytorch3d import ops
from geomtaichi.compat.pytorch3d.structures import Pointclouds


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def transforms(count, size, angle=1.0):
    skew = angle * randn(count, size, size)
    return (skew - skew.mT).matrix_exp(), angle * randn(count, size), (0.3 * angle * randn(count)).exp()


def moved(x, turn, shift, size):
    return size[:, None, None] * x @ turn + shift[:, None]


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("mirrored", [False, True])
def test_alignment_recovers_a_transform(size, mirrored):
    x, (turn, shift, scale), weights = randn(4, 20, size), transforms(4, size), randn(4, 20).abs()
    turn[:2, 0] *= -1 if mirrored else 1
    y = moved(x, turn, shift, scale)
    y[:, 0], weights[:, 0] = 99, 0
    assert_close(
        tuple(ops.corresponding_points_alignment(x, y, weights, True, mirrored)), (turn, shift, scale)
    )
    rigid = ops.corresponding_points_alignment(x, y, weights)
    assert_close((rigid.R.det(), rigid.s), (torch.ones_like(scale),) * 2)


def test_weights_count_as_in_pytorch3d():
    x, y, weights = randn(1, 9, 3), randn(1, 9, 3), randn(1, 9, 1).abs()
    a, b = (weights * (z - (weights * z).sum(1) / weights.sum()) for z in (x, y))
    left, _, right = torch.linalg.svd(a.mT @ b)
    assert_close(ops.corresponding_points_alignment(x, y, weights[..., 0], False, True).R, left @ right)


def test_alignment_is_differentiable_on_a_cube():
    fixed = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 3).double()[None]
    cube = fixed.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: ops.corresponding_points_alignment(x, fixed, None, True), cube)


def test_icp_on_a_ragged_batch(device):
    x, truth = randn(2, 60, 3), transforms(2, 3, 0.03)
    y = moved(x, *truth)
    source, target = Pointclouds([x[0, :50], x[1, :30]]), Pointclouds([y[0], y[1, :45]])
    found = ops.iterative_closest_point(source, target, estimate_scale=True)
    assert found.converged and found.rmse.max() < 1e-12 and found.t_history[-1] is found.RTs
    assert_close(tuple(pickle.loads(pickle.dumps(found)).RTs), truth)
    assert_close(found.Xt.points_list(), [y[0, :50], y[1, :30]])


def test_icp_steps_are_nearest_points_then_alignment():
    x, y, start = randn(1, 30, 3), randn(1, 40, 3), ops.SimilarityTransform(*transforms(1, 3))
    nearest = y[:, torch.cdist(moved(x, *start), y)[0].argmin(1)]
    found = ops.iterative_closest_point(x, y, start, max_iterations=1)
    assert not found.converged and len(found.t_history) == 1
    assert_close(found.RTs, ops.corresponding_points_alignment(x, nearest))
    assert_close(found.rmse, (found.Xt - nearest).square().sum(-1).mean(1).sqrt())


def test_normals_point_to_their_neighbours(device):
    sphere = torch.nn.functional.normalize(randn(2000, 3))
    normals = ops.estimate_pointcloud_normals(Pointclouds([sphere, 5 * sphere[:1500]]))
    assert (normals[0] * sphere).sum(-1).max() < -0.99 and not normals[1, 1500:].any()
    assert (normals[1, :1500] * sphere[:1500]).sum(-1).max() < -0.99


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.corresponding_points_alignment(x, x[:, :5]), "same number"),
        (lambda x: ops.corresponding_points_alignment(x, x, [x[0, :5, 0]]), "number of weights"),
        (lambda x: ops.corresponding_points_alignment(x, x, x[:, :5, 0]), "first two dimensions"),
        (lambda x: ops.iterative_closest_point(x, x[..., :2]), "same number"),
        (lambda x: ops.iterative_closest_point(x, x, transforms(2, 3)), "init_transform"),
        (lambda x: ops.estimate_pointcloud_normals(x, 9), "neighborhood_size"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(1, 9, 3))


def test_local_frames_are_the_neighbourhoods_principal_axes():
    points = torch.randn(2, 40, 3, dtype=torch.float64)
    variances, frames = ops.estimate_pointcloud_local_coord_frames(points, 9)
    near = points[torch.arange(2)[:, None, None], torch.cdist(points, points).topk(9, largest=False).indices]
    near = near - near.mean(2, keepdim=True)
    values, vectors = torch.linalg.eigh(near.mT @ near / 9)
    torch.testing.assert_close(
        (variances, (frames * vectors).sum(2).abs()), (values, torch.ones_like(values))
    )
    clouds = Pointclouds(points)
    torch.testing.assert_close(clouds.estimate_normals(9, assign_to_self=True), frames[..., 0])
    torch.testing.assert_close(clouds.normals_padded(), frames[..., 0])
