import copy
import pickle

import pytest
import torch

import geomtaichi as gt
from tests.support import ray_table

th = pytest.importorskip("theseus")

from geomtaichi.theseus import DepthCost, LaplacianCost, MeshModel, SparseSolver  # noqa: E402
from tests.support.costs import check_against_autodiff, layer_of, moved  # noqa: E402


def scene(side=9):
    """An ellipsoid, a camera, and the depths that it measures: inf for the rays that miss."""
    verts, faces = gt.ico_sphere(2, dtype=torch.float64, device=torch.get_default_device())
    verts, across = verts * verts.new_tensor([1, 0.7, 0.5]), torch.linspace(-0.3, 0.31, side).double()
    eye, directions = verts.new_tensor([0.01, 0.02, 3]), torch.cartesian_prod(across, across, across[:1] * 3)
    return verts, faces, eye, directions, ray_table.raycast(eye[None], directions, verts, faces)[1]


@pytest.mark.parametrize("limit", [None, 0.05])
def test_errors_against_brute_force(limit, device):
    verts, faces, eye, directions, depths = scene()
    depths[40], shifted = torch.nan, verts + verts.new_tensor([0.2, 0, 0])
    expected = (ray_table.raycast(eye[None], directions, shifted, faces)[1] - depths)[depths.isfinite()]
    assert expected.isinf().any() and (expected < -0.05).any() and (expected.abs() < 0.05).any()
    expected = expected.where(expected.abs() < (limit or torch.inf), limit or 0)
    cost = DepthCost(shifted, faces, eye, directions, depths, max_distance=limit)
    for same in cost, cost.copy(), copy.deepcopy(cost), pickle.loads(pickle.dumps(cost)):
        torch.testing.assert_close(same.error()[0, depths.isfinite()], expected)
        assert not same.error()[0, ~depths.isfinite()].any()


@pytest.mark.parametrize("options", [{}, {"robust": "cauchy", "scale": 0.02, "max_distance": 0.1}])
@pytest.mark.parametrize("posed", [False, True])
def test_jacobians_match_autodiff(posed, options):
    verts, faces, eye, directions, depths = scene()
    start = verts + 0.02 * torch.randn(2, *verts.shape, dtype=verts.dtype)
    if posed:
        pose = th.SE3.exp_map(0.1 * torch.randn(2, 6, dtype=verts.dtype))
        start = MeshModel(lambda pose: moved(pose, verts), [pose])
    check_against_autodiff(DepthCost(start, faces, eye, directions, depths, **options))


def test_rows_of_weight_zero_may_hold_anything():
    verts, faces, eye, directions, depths = scene()
    weights = torch.ones_like(depths)
    directions[40], directions[41], weights[40:42] = 0, torch.nan, 0
    jacobians, error = DepthCost(verts * 1.1, faces, eye, directions, depths, weights=weights).jacobians()
    assert jacobians[0].isfinite().all() and error.isfinite().all() and error.any()


def test_a_pose_is_recovered(device):
    verts, faces, eye, directions, depths = scene(20)
    pose = th.SE3(tensor=th.SE3.exp_map(verts.new_tensor([[0.05, -0.04, 0.1, 0.05, 0.04, -0.08]])).tensor)
    cost = DepthCost(MeshModel(lambda pose: moved(pose, verts), [pose]), faces, eye, directions, depths)
    solution, _ = layer_of([cost], th.CholeskyDenseSolver, steps=10)({})
    torch.testing.assert_close(solution[pose.name][0], torch.eye(3, 4).double())


def test_a_sparse_fit_is_differentiable_in_the_depths():
    verts, faces, eye, directions, depths = scene()

    def fitted(offset, solver=SparseSolver):
        free = th.Vector(tensor=verts.reshape(1, -1) * 1.02, name="verts")
        costs = [DepthCost(free, faces, eye, directions, depths + offset), LaplacianCost(free, faces, verts)]
        layer = layer_of(costs, solver, steps=2, **({"tolerance": 1e-13} if solver is SparseSolver else {}))
        return layer({}, {"damping": 2**-7})[0]["verts"].square().sum()

    offset = verts.new_tensor(0.01, requires_grad=True)
    torch.testing.assert_close(fitted(offset), fitted(offset, th.CholeskyDenseSolver))
    with torch.no_grad():
        expected = (fitted(offset + 1e-6) - fitted(offset - 1e-6)) / 2e-6
    torch.testing.assert_close(torch.autograd.grad(fitted(offset), offset)[0], expected, rtol=1e-5, atol=0)


def test_bad_arguments_are_named():
    verts, faces, eye, directions, depths = scene()
    with pytest.raises(ValueError, match="directions must have shape"):
        DepthCost(verts, faces, eye, directions[1:], depths)
    with pytest.raises(ValueError, match="origins must have shape"):
        DepthCost(verts, faces, eye[1:], directions, depths)
