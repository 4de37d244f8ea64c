"""Autocast and TF32 change no result, of any public call or cost."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import geomtaichi as gt
from tests.support.calls import CALLS, scene, with_backward

aten = torch.ops.aten


class NoTF32(TorchDispatchMode):
    """Fails at a product whose factors a GPU could round to 10 bits."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (
            op.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
            and args[-1].dtype == torch.float32
        ):
            assert not any((x.contiguous().view(torch.int32) & 0x1FFF).any() for x in args[-2:])
        return op(*args, **(kwargs or {}))


def assert_unmoved(call):
    results = []
    for setting in nullcontext(), torch.autocast("cpu", torch.bfloat16), NoTF32():
        torch.manual_seed(0)
        with setting:
            results.append(call())
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0, equal_nan=True)


def test_a_plain_product_is_noticed():
    with pytest.raises(AssertionError), NoTF32():
        torch.rand(3, 3) @ torch.rand(3, 3)


@pytest.mark.parametrize("name", CALLS)
def test_public_calls(name):
    inputs = scene("cpu")
    assert_unmoved(lambda: with_backward(name, *inputs))


def test_costs_and_their_solve():
    th = pytest.importorskip("theseus")
    from geomtaichi import theseus as ours

    (rest, faces), points = gt.ico_sphere(1), torch.randn(40, 3).requires_grad_()
    poses = [th.SE3.rand(1) for _ in range(2)]
    turn, offsets = th.SO3.rand(1), th.Vector(tensor=0.05 * torch.randn(1, 126))
    mesh, cloud = gt.MeshIndex(rest, faces), gt.PointIndex(rest)
    model = ours.MeshModel(
        lambda m, x: ((rest + x.view(-1, 42, 3))[:, :, None] * m[:, None]).sum(-1), [turn], offsets
    )
    robust, moving = {"robust": "cauchy", "scale": 0.3}, {"target_pose": poses[1]}
    camera = gt.Camera.look_at(torch.tensor([3.0, 2, 1]), size=(16, 16))
    costs = [
        ours.RigidMeshCost(poses[0], points, mesh, point_normals=points, **moving),
        ours.RigidCloudCost(
            poses[0], points, cloud, target_normals=rest, point_normals=points, **moving, **robust
        ),
        ours.ScanMeshCost(model, faces, points),
        ours.PointMeshCost(model, mesh),
        ours.DepthCost(model, faces, torch.zeros(3), points, torch.ones(40)),
        ours.LaplacianCost(model, faces, **robust),
        ours.ArapCost(model, faces, 1.1 * rest, **robust),
        ours.LandmarkCost(model, faces[0], points[:3]),
        ours.ProjectionCost(model, faces[0], camera, 8 + points[:3, :2]),
        ours.SilhouetteCost(model, faces, camera, gt.silhouette(0.8 * rest, faces, camera)),
        ours.ElementCost(model, faces, lambda x, m: (x * m[:, :3]).sum(1), shared=[poses[0]]),
        ours.CollisionCost(model, faces, rest + 0.8, faces, margin=0.1),
        ours.SelfCollisionCost(model, faces, margin=0.1),
        ours.ForwardAutoDiffCost(
            [poses[0]], lambda optim_vars, **_: optim_vars[0].tensor.flatten(1).sin(), 12
        ),
    ]
    assert {type(cost).__name__ for cost in costs} == {name for name in ours.__all__ if "Cost" in name}
    objective = th.Objective()
    for cost in costs:
        objective.add(cost)
    objective.update()
    solver = ours.SparseSolver(objective)

    def call():
        solver.linearization.linearize()
        step = solver.solve(0.1)
        derived = (
            solver.linearization.AtA,
            solver.linearization.Av(step),
            torch.autograd.grad(step.sum(), points),
        )
        return [cost.jacobians() for cost in costs], step, derived

    assert_unmoved(call)
