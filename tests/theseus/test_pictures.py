"""SilhouetteCost and ProjectionCost."""

import pytest
import torch

import geomtaichi as gt
from geomtaichi.theseus import LaplacianCost, MeshModel, ProjectionCost, SilhouetteCost, SparseSolver
from tests.support.costs import F64, close, layer_of, moved, th


def cameras(size):
    return [
        gt.Camera.look_at(torch.tensor(eye, dtype=F64), size=(size, size))
        for eye in ([0, -3.6, 0.5], [0.6, -0.5, 3.6])
    ]


def cost_of(kind, verts, faces, truth, camera):
    if kind == "silhouette":
        return SilhouetteCost(verts, faces, camera, gt.silhouette(truth, faces, camera))
    pixels = camera.project(truth[:5])[0].index_fill(0, torch.tensor([1]), torch.nan)
    return ProjectionCost(verts, torch.tensor([0, 1, 2, -1, 4]), camera, pixels)


@pytest.mark.parametrize("kind", ["silhouette", "projection"])
def test_jacobians_are_those_of_the_errors(kind):
    verts, faces = gt.ico_sphere(0, dtype=F64)
    start = th.Vector(tensor=(0.8 * verts + 0.05 * torch.randn(2, 12, 3, dtype=F64)).flatten(1))
    cost = cost_of(kind, start, faces, verts, cameras(16)[0])
    (jacobian,), errors = cost.jacobians()
    tensor, direction = start.tensor, torch.randn_like(start.tensor)
    ends = [start.update(tensor + step * direction) or cost.error() for step in (1e-7, -1e-7)]
    close((jacobian @ direction[..., None])[..., 0], (ends[0] - ends[1]) / 2e-7, 1e-6)
    assert errors.abs().max() > 0.5


def test_a_pose_from_two_binary_masks():
    verts, faces = gt.samples.dolphin(dtype=F64)
    diagonal, errors = (verts.amax(0) - verts.amin(0)).norm(), []
    masks = [(camera, gt.rasterize(verts, faces, camera).face >= 0) for camera in cameras(128)]
    for _ in range(8):
        shift, turn = torch.nn.functional.normalize(torch.randn(2, 1, 3, dtype=F64), dim=2)
        pose = th.SE3(
            tensor=torch.cat([th.SO3.exp_map(0.349 * turn).tensor, 0.08 * diagonal * shift[..., None]], 2)
        )
        model = MeshModel(lambda matrix: moved(matrix, verts), [pose])
        objective = th.Objective(dtype=F64)
        for camera, mask in masks:
            objective.add(SilhouetteCost(model, faces, camera, mask))
        with torch.no_grad():
            th.TheseusLayer(th.LevenbergMarquardt(objective, SparseSolver, max_iterations=20))()
        errors.append((model.verts()[0] - verts).norm(dim=1).mean() / diagonal)
    assert sum(error < 0.005 for error in errors) >= 7, errors


@pytest.mark.parametrize("kind", ["silhouette", "projection"])
def test_free_vertices_can_be_learned_through(kind):
    verts, faces = gt.ico_sphere(1, dtype=F64)
    size, free = (
        torch.tensor(0.9, dtype=F64, requires_grad=True),
        th.Vector(tensor=0.8 * verts.view(1, -1), name="verts"),
    )
    costs = [cost_of(kind, free, faces, size * verts, camera) for camera in cameras(32)]
    before = sum(cost.error().square().sum() for cost in costs)
    solution = layer_of([*costs, LaplacianCost(free, faces, 0.8 * verts)], steps=4)(
        None, {"backward_mode": "implicit"}
    )[0]
    assert sum(cost.error().square().sum() for cost in costs) < before / 4
    assert torch.autograd.grad((solution["verts"].view(-1, 3) * verts)[:5].sum(), size)[0] > 1
