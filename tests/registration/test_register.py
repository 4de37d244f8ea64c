import math

import pytest
import torch

import geomtaichi as gt
from geomtaichi.core.robust import PENALTIES, robust_weight
from geomtaichi.registration.descent import Problem


def pose(degrees, shift=0.05, size=1.0):
    axis = torch.nn.functional.normalize(torch.randn(1, 3, dtype=torch.float64))
    skew = torch.linalg.cross(torch.eye(3, dtype=torch.float64), axis.expand(3, 3))
    matrix = torch.eye(4, dtype=torch.float64)
    matrix[:3, :3] = size * (math.radians(degrees) * skew).matrix_exp()
    matrix[:3, 3] = shift * torch.randn(3)
    return matrix


def apply(transform, points):
    return (points.double() @ transform[:3, :3].double().T + transform[:3, 3]).to(points.dtype)


def degrees_between(a, b):
    a, b = (x[:3, :3].double() / x[:3, :3].double().det() ** (1 / 3) for x in (a, b))
    return math.degrees(2 * ((a - b).norm() / 8**0.5).clamp(max=1).asin())


def half_scan(mesh, truth, count=700, outliers=300, noise=0.0):
    """The inliers come first."""
    points = gt.sample_surface(*mesh, 2 * count).points
    points = points[points[:, 1].argsort()[:count]] + noise * torch.randn(count, 3)
    stray = 1.2 * mesh.verts.amax(0) * (2 * torch.rand(outliers, 3) - 1)
    return apply(truth.inverse(), torch.cat([points, stray]))


@pytest.fixture(scope="module")
def dolphin():
    return gt.samples.dolphin()


def test_noisy_half_scan_with_outliers(device):
    dolphin, truth = gt.samples.dolphin(), pose(20)
    scan = half_scan(dolphin, truth, 3500, 1500, noise=0.001)
    result = gt.register(scan, *dolphin)
    assert degrees_between(result.transform, truth) < 0.05
    assert result.converged and result.transform.device == device and result.transform.dtype == torch.float32
    assert 0.0009 < result.error < 0.0011
    assert result.inliers[:3500].float().mean() > 0.98 and result.inliers[3500:].float().mean() < 0.03
    torch.testing.assert_close(result.points, apply(result.transform, scan))
    torch.testing.assert_close(result.distance, gt.point_face_distance(result.points, *dolphin))


def test_sample_scan_and_repeatability(dolphin):
    state = torch.get_rng_state()
    first, second = (gt.register(gt.samples.dolphin_scan(), *dolphin).transform for _ in range(2))
    assert degrees_between(first, gt.samples.dolphin_scan_pose()) < 0.1
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("unit", "offset", "dtype", "tolerance"),
    [(1e-6, 0, torch.float32, 1e-4), (1e6, 1e7, torch.float32, 1e-4), (1, 1e7, torch.float64, 1e-6)],
)
def test_any_unit_and_offset(dolphin, unit, offset, dtype, tolerance):
    truth = pose(20)
    scan = half_scan(dolphin, truth, outliers=0).to(dtype)
    result = gt.register(unit * scan + offset, unit * dolphin.verts.to(dtype) + offset, dolphin.faces)
    assert result.points.dtype == dtype
    assert ((result.points - offset) / unit - apply(truth, scan)).abs().max() < tolerance


def test_a_distant_scan_comes_over(dolphin):
    truth = pose(10, shift=100)
    result = gt.register(apply(truth.inverse(), dolphin.verts[::4]), *dolphin)
    assert result.converged and degrees_between(result.transform, truth) < 0.01
    # float32 coordinates near 100 are rounded to about 1e-5.
    assert (result.points - dolphin.verts[::4]).abs().max() < 1e-4


def test_cloud_target(dolphin):
    truth = pose(20)
    result = gt.register(half_scan(dolphin, truth, 2000), gt.sample_surface(*dolphin, 20_000).points)
    assert result.converged and degrees_between(result.transform, truth) < 0.1


@pytest.mark.parametrize(("size", "starts"), [(0.8, 1), (1.25, 1), (1000, 32)])
def test_similarity(dolphin, size, starts):
    truth = pose(15, size=size)
    result = gt.register(half_scan(dolphin, truth), *dolphin, similarity=True, starts=starts)
    assert (result.transform - truth).abs().max() < 1e-3 * size


def test_many_starts_find_any_orientation(dolphin):
    truths = [pose(degrees, shift=3) for degrees in range(90, 181, 10)]
    result = gt.register(torch.stack([half_scan(dolphin, truth) for truth in truths]), *dolphin, starts=64)
    assert sum(degrees_between(*pair) < 0.05 for pair in zip(result.transform, truths)) >= 9


def test_starts_are_searched_as_one_batch(dolphin, monkeypatch):
    sizes, pair = [], Problem.pair
    monkeypatch.setattr(Problem, "pair", lambda *given: sizes.append(len(given[3])) or pair(*given))
    gt.register(half_scan(dolphin, pose(20)), *dolphin, starts=100, steps=3)
    assert len(sizes) < 100 and max(sizes) == 100


def test_initial_pose_and_a_wrong_one(dolphin):
    truth = torch.diag(torch.tensor([-1.0, 1, -1, 1])).double()
    scan = half_scan(dolphin, truth, outliers=0)
    assert not gt.register(scan, *dolphin).converged
    result = gt.register(scan, *dolphin, initial=(pose(10) @ truth).float())
    assert result.converged and degrees_between(result.transform, truth) < 0.01


def test_too_few_steps_are_reported(dolphin):
    assert not gt.register(half_scan(dolphin, pose(20)), *dolphin, steps=1).converged


def test_scale_sets_where_outliers_begin(dolphin):
    truth = pose(10)
    scan = half_scan(dolphin, truth)
    result = gt.register(100 * scan, 100 * dolphin.verts, dolphin.faces, scale=2.0)
    assert result.converged and degrees_between(result.transform, truth) < 0.2
    distance = 100 * gt.point_face_distance(apply(truth, scan), *dolphin)
    assert result.inliers[distance < 1.8].all() and not result.inliers[distance > 2.2].any()


@pytest.mark.parametrize("cloud", [False, True])
def test_ragged_batch_equals_its_items(dolphin, cloud):
    scans = torch.stack([half_scan(dolphin, pose(degrees), noise=0.002) for degrees in (5, 25)])
    weights = torch.ones(2, 1000)
    scans[1, 800:], weights[1, 800:] = torch.nan, 0
    verts, faces = torch.stack([dolphin.verts, dolphin.verts + 0.03]), dolphin.faces.repeat(2, 1, 1)
    if cloud:
        verts[1, 3900:] = torch.nan
        together = gt.register(scans, verts, weights=weights, target_lengths=torch.tensor([4000, 3900]))
        targets = (verts[0],), (verts[1, :3900],)
    else:
        faces[1, 7900:] = -1
        together = gt.register(scans, verts, faces, weights=weights)
        targets = (verts[0], faces[0]), (verts[1], faces[1, :7900])
    for i, scan in enumerate([scans[0], scans[1, :800]]):
        torch.testing.assert_close(together.transform[i], gt.register(scan, *targets[i]).transform)
    assert together.converged.all() and not together.inliers[1, 800:].any()


def test_leading_dimensions_broadcast(dolphin):
    truth = pose(10)
    verts, initial = dolphin.verts.expand(2, 1, -1, -1), torch.eye(4).expand(3, 4, 4)
    scan = half_scan(dolphin, truth, 300, 0)
    result = gt.register(scan, verts, dolphin.faces, initial=initial)
    assert result.points.shape == (2, 3, 300, 3) and result.error.shape == (2, 3)
    assert (result.transform - truth).abs().max() < 1e-4
    assert gt.register(scan.expand(0, -1, -1), *dolphin).transform.shape == (0, 4, 4)


def test_a_plane_does_not_slide():
    square = torch.tensor([[-2.0, -2, 0], [2, -2, 0], [2, 2, 0], [-2, 2, 0]])
    points = torch.cat([torch.rand(100, 2), torch.full((100, 1), 0.3)], 1)
    result = gt.register(points, square, torch.tensor([[0, 1, 2], [0, 2, 3]]))
    torch.testing.assert_close(result.points, points * torch.tensor([1, 1, 0]))


def test_no_gradient_is_pretended(dolphin):
    scan = gt.samples.dolphin_scan()[:200].requires_grad_()
    plain = gt.register(scan, *dolphin).transform
    with torch.autocast("cpu"):
        assert torch.equal(gt.register(scan, *dolphin).transform, plain) and not plain.requires_grad
    with pytest.raises(RuntimeError, match="transform"):
        torch.func.vmap(lambda x: gt.register(x, *dolphin).error)(scan[None])


@pytest.mark.parametrize("name", PENALTIES)
def test_weights_are_the_derivatives_of_the_penalties(name):
    x = torch.linspace(0.1, 3, 9, dtype=torch.float64)[:, None].requires_grad_()
    loss = gt.chamfer_loss(x, x.new_zeros(1, 1), direction="x_to_y", robust=name, scale=1.0)
    torch.testing.assert_close(torch.autograd.grad(9 * loss, x)[0], 2 * x * robust_weight(name, x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(0, 3)}, "points is empty"),
        ({"points": torch.ones(5, 3) / 3}, "points has no extent"),
        ({"points": torch.full((5, 3), torch.nan)}, "points must be finite"),
        ({"points": torch.zeros(5, 2)}, "points must have shape"),
        ({"verts": torch.full((12, 3), torch.inf)}, "verts must be finite"),
        ({"faces": torch.zeros(0, 3, dtype=torch.long)}, "no face"),
        ({"faces": torch.tensor([[0, 1, 12]])}, "faces must lie in"),
        ({"verts": torch.zeros(0, 3), "faces": None}, "verts is empty"),
        ({"weights": -torch.ones(12)}, "not negative"),
        ({"weights": torch.zeros(12)}, "points is empty"),
        ({"initial": torch.diag(torch.tensor([-1.0, 1, 1, 1]))}, "initial must be a rotation"),
        ({"initial": torch.eye(4) + torch.eye(4).roll(3, 0) * torch.eye(4)[0]}, "last row"),
        ({"target_lengths": torch.tensor(3)}, "is for clouds"),
        ({"starts": 0}, "starts must be at least 1"),
        ({"scale": 0.0}, "scale must be positive"),
    ],
)
def test_bad_input(change, message):
    verts, faces = gt.ico_sphere()
    with pytest.raises(ValueError, match=message):
        gt.register(**{"points": verts, "verts": verts, "faces": faces, **change})
