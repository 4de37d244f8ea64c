"""Generalised ICP, and scans that both move."""

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.tree import reuse
from tests.support.costs import F64, SOLVERS, check_against_autodiff, close, layer_of, moved, th

from geomtaichi.theseus import RigidCloudCost, RigidMeshCost  # isort: skip


def pose(batch=2, size=0.2, name=None):
    return th.SE3(tensor=th.SE3.exp_map(size * torch.randn(batch, 6, dtype=F64)).tensor, name=name)


def clouds():
    """Two, each followed by normals of any length and sign."""
    return [torch.randn(2, count, 3, dtype=F64) for count in (30, 30, 50, 50)]


def test_plane_to_plane_is_the_mahalanobis_distance(device):
    (points, own, cloud, normals), ours, theirs = clouds(), pose(), pose()
    weights, others = torch.rand(2, 30, dtype=F64), torch.rand(2, 50, dtype=F64)
    cost = RigidCloudCost(
        ours, points, gt.PointIndex(cloud), target_normals=normals, point_normals=own, weights=weights,
        target_weights=others, target_pose=theirs,
    )  # fmt: skip
    here, there = moved(ours.tensor, points), moved(theirs.tensor, cloud)
    nearest = torch.arange(2)[:, None], torch.cdist(here, there).argmin(-1)
    axes = own @ ours.tensor[..., :3].mT, (normals @ theirs.tensor[..., :3].mT)[nearest]
    discs = [
        torch.eye(3) - 0.999 * n[..., None] * n[..., None, :] / n.square().sum(-1)[..., None, None]
        for n in axes
    ]
    offset = here - there[nearest]
    squares = 0.002 * (offset * torch.linalg.solve(sum(discs), offset)).sum(-1)
    close(cost.error().view(2, 30, 3).square().sum(-1), squares * (weights * others[nearest]).square())


@pytest.mark.parametrize("kind", ["mesh", "points", "plane", "planes"])
def test_jacobians_in_both_poses(kind):
    points, own, cloud, normals = clouds()
    options = {"target_pose": pose(), "robust": "cauchy", "scale": 0.1, "weights": torch.rand(30)}
    if kind == "mesh":
        cost = RigidMeshCost(pose(), points, gt.MeshIndex(*gt.ico_sphere(1)), **options)
    else:
        given = {"points": {}, "plane": {"target_normals": normals}}.get(
            kind, {"target_normals": normals, "point_normals": own}
        )
        cost = RigidCloudCost(
            pose(), points, gt.PointIndex(cloud), target_weights=torch.rand(50), **given, **options
        )
    check_against_autodiff(cost)


def test_a_matrix_as_the_targets_pose_stays_put():
    (points, _, cloud, _), ours, theirs = clouds(), pose(), pose()
    costs = [
        RigidCloudCost(ours, points, gt.PointIndex(cloud), target_pose=x)
        for x in (theirs, theirs.to_matrix())
    ]
    assert [len(list(cost.optim_vars)) for cost in costs] == [2, 1]
    close(costs[0].jacobians()[0][0], costs[1].jacobians()[0][0])
    with pytest.raises(ValueError, match="the same variable"):
        RigidCloudCost(ours, points, gt.PointIndex(cloud), target_pose=ours)
    with pytest.raises(ValueError, match="point_normals needs"):
        RigidCloudCost(ours, points, gt.PointIndex(cloud), point_normals=points)


@pytest.mark.parametrize("solver", SOLVERS)
def test_gradients_through_the_solve_match_finite_differences(solver):
    start = pose().tensor

    def solved(points, own, cloud, normals, weights, others):
        cost = RigidCloudCost(
            th.SE3(tensor=start, name="pose"), points, gt.PointIndex(cloud), target_normals=normals,
            point_normals=own, weights=weights, target_weights=others,
        )  # fmt: skip
        return layer_of([cost], solver, steps=2)()[0]["pose"]

    inputs = [x.requires_grad_() for x in (*clouds(), *(1 + torch.rand(2, n, dtype=F64) for n in (30, 50)))]
    assert torch.autograd.gradcheck(solved, inputs, fast_mode=True)


def test_a_ring_of_scans_is_aligned_with_no_new_tree(monkeypatch):
    verts, faces = gt.samples.dolphin(dtype=F64)
    truth, poses, scans = [pose(1, 1) for _ in range(4)], [], []
    for place, true in enumerate(truth):
        points, face, _ = gt.sample_surface(verts, faces, 1500)
        scans.append(
            (moved(true.inverse().tensor, points), gt.face_normals(verts, faces)[face] @ true.tensor[..., :3])
        )
        poses.append(pose(1, 0.02 * (place > 0)).compose(true))
    costs = [th.Difference(poses[0], truth[0], th.ScaleCostWeight(torch.ones(1, dtype=F64)))]
    for i in range(4):
        (points, own), (cloud, normals) = scans[i], scans[i - 1]
        index = gt.PointIndex(cloud, frozen=True)
        costs.append(
            RigidCloudCost(
                poses[i], points, index, target_normals=normals, point_normals=own, target_pose=poses[i - 1]
            )
        )
    monkeypatch.setattr(reuse, "keep", lambda *_: pytest.fail("a tree was built"))
    with torch.no_grad():
        layer_of(costs, steps=10)()
    for found, true, (points, _) in zip(poses, truth, scans):
        assert (moved(found.tensor, points) - moved(true.tensor, points)).norm(dim=-1).mean() < 0.002
