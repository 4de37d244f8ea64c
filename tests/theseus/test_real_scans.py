"""The solver and the rigid costs on inputs as scanners give them."""

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.runtime import launch
from tests.support.costs import F64, moved, th

from geomtaichi.theseus import LandmarkCost, LaplacianCost, MeshModel, RigidCloudCost, SparseSolver  # isort: skip


def pair():
    ball, faces = gt.ico_sphere(3, dtype=F64)
    return [gt.sample_surface(ball * torch.tensor([10, 6, 3]), faces, n).points for n in (4000, 2000)]


def solved(cost, optimizer=th.LevenbergMarquardt, steps=20, **options):
    objective = th.Objective(dtype=cost[0].optim_var_at(0).dtype)
    for each in cost:
        objective.add(each)
    with torch.no_grad():
        return th.TheseusLayer(optimizer(objective, SparseSolver, max_iterations=steps))(None, options)[0]


@pytest.mark.parametrize("options", [{}, {"adaptive_damping": True, "ellipsoidal_damping": True}], ids=str)
@pytest.mark.parametrize("both", [False, True])
def test_map_coordinates(options, both):
    (cloud, scan), origin = pair(), torch.tensor([432_100.0, 5_432_100.0, 50.0], dtype=F64)
    turn = th.SO3.exp_map(torch.tensor([[0.04, -0.05, 0.06]], dtype=F64)).tensor[0]
    start, poses = scan @ turn + 0.2 + origin, [th.SE3(name=name, dtype=F64) for name in "pq"]
    cost = RigidCloudCost(
        poses[0], start, gt.PointIndex(cloud + origin), target_normals=gt.estimate_normals(cloud),
        target_pose=poses[1] if both else None,
    )  # fmt: skip
    solved([cost], **options)
    assert (moved(poses[0].tensor, start) - moved(poses[1].tensor, scan + origin)).norm(dim=-1).mean() < 0.02


def test_pairs_with_a_missing_normal_are_left_out():
    (cloud, scan), pose = pair(), th.SE3(dtype=F64)
    normals = {"target_normals": gt.estimate_normals(cloud), "point_normals": gt.estimate_normals(scan)}
    for values in normals.values():
        values[::50] = torch.nan
    solved([RigidCloudCost(pose, scan - 0.3, gt.PointIndex(cloud), **normals)])
    assert (pose.tensor[0, :, 3] - 0.3).norm() < 0.02


@pytest.mark.parametrize("weight", [1.0, 100.0])
def test_a_float32_step_is_within_a_hundredth(weight):
    verts, faces = gt.samples.dolphin()
    torch.manual_seed(1)
    rows = torch.randperm(len(verts))[:4]
    places = verts[rows] + 0.1 * torch.randn(4, 3)

    def step(rest):
        x = th.Vector(tensor=rest.view(1, -1).clone(), name="x")
        costs = LaplacianCost(x, faces, rest), LandmarkCost(x, rows, places.to(rest), cost_weight=weight)
        return solved(costs, th.GaussNewton, 1)["x"].view(-1, 3) - rest

    exact = step(verts.double())
    assert (step(verts) - exact).norm() < 0.01 * exact.norm()


def test_a_model_sorts_a_steady_pattern_once():
    verts, faces = gt.ico_sphere(1)
    size = th.Vector(tensor=torch.ones(1, 3))
    cost, counts = LaplacianCost(MeshModel(lambda x: verts * x[:, None], [size]), faces), []
    for _ in range(2):
        launch.launches.clear()
        cost.jacobians()
        counts.append(launch.launches["sparse_sort"])
    assert counts[0] > 0 == counts[1]
