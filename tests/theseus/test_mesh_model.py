"""A model in place of a mesh's vertices, against autodiff, finite differences and the dense solver."""

import pickle

import pytest
import torch

import geomtaichi as gt
from tests.support.costs import F64, KINDS, SOLVERS, Largest, Scene, close, layer_of, moved, th

from geomtaichi.theseus import (  # isort: skip
    CollisionCost,
    DepthCost,
    ElementCost,
    LandmarkCost,
    LaplacianCost,
    MeshModel,
    SelfCollisionCost,
)


class Bent:
    calls = 0

    def __init__(self, rest):
        self.rest = rest

    def __call__(self, pose, amounts, offsets=None):
        self.calls += 1
        verts = (
            self.rest
            + amounts[:, :1, None] * self.rest.square()
            + amounts[:, 1:, None] * self.rest.roll(1, 1)
        )
        return moved(pose, verts if offsets is None else verts + offsets.view_as(verts).sin())


def modelled(scene, offsets=True):
    """Make the scene's costs take a model."""
    like = scene.start
    pose = th.SE3(tensor=th.SE3.exp_map(like.new_full((len(like), 6), 0.05)).tensor, name="pose")
    amounts = th.Vector(tensor=0.1 * torch.rand_like(like[:, :2]), name="amounts")
    free = th.Vector(tensor=like - scene.rest.flatten(), name="offsets") if offsets else None
    scene.verts = MeshModel(Bent(scene.rest), [pose, amounts], free)
    return scene.verts


def cost_of(scene, kind):
    model, faces, pose = scene.verts, scene.faces, scene.verts.variables[0]
    beside = MeshModel(Bent(scene.rest + scene.rest.new_tensor([1.5, 0.1, 0.2])), model.variables)
    others = {
        "depth": lambda: DepthCost(model, faces, torch.zeros(3), scene.scan, scene.scan.norm(dim=-1)),
        "obstacle": lambda: CollisionCost(model, faces, scene.rest + 0.9, faces, margin=0.1),
        "two models": lambda: CollisionCost(model, faces, beside, faces),
        "self": lambda: SelfCollisionCost(
            model, torch.cat([faces, torch.tensor([[0, 20, 30], [5, 25, 35]])])
        ),
        "shared": lambda: ElementCost(model, scene.edges, lambda x, m: moved(m, x)[0] - x[1], shared=[pose]),
    }
    return others[kind]() if kind in others else scene.cost(kind, robust="cauchy", scale=0.3)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "depth", "obstacle", "two models", "self", "shared"])
def test_jacobians_match_finite_differences(kind, offsets):
    scene = Scene()
    modelled(scene, offsets)
    cost = cost_of(scene, kind)
    jacobians, error = cost.jacobians()
    assert len(jacobians) == 2 + offsets and error.any() and jacobians[1].any()
    for variable, jacobian in zip(cost.optim_vars, jacobians, strict=True):
        start, step, errors = variable.copy(), 1e-6 * torch.randn(2, variable.dof(), dtype=F64), []
        for sign in 1, -1, 0:
            variable.update(start.retract(sign * step).tensor)
            errors.append(cost.error())
        close((jacobian @ step[..., None])[..., 0], (errors[0] - errors[1]) / 2, 1e-12)


def priors(model, faces):
    count = model.offsets.dof() // 3
    small = LandmarkCost(model.offsets, torch.arange(count), torch.zeros(count, 3), cost_weight=0.2)
    return [small, LaplacianCost(model.offsets, faces)]


@pytest.mark.parametrize("mode", ["unroll", "implicit", "dlm"])
def test_steps_and_gradients_equal_the_dense_solvers(mode, device):
    results = []
    for solver in SOLVERS:
        torch.manual_seed(0)
        scene = Scene()
        model, scan = modelled(scene), scene.scan.requires_grad_()
        scene.scan = th.Variable(scan, name="scan")
        layer = layer_of([*map(scene.cost, KINDS), *priors(model, scene.faces)], solver, steps=2)
        options = {"backward_mode": mode, "damping": 0.25, "ellipsoidal_damping": True}
        solution = layer({"scan": scan}, options)[0]
        results.append((solution, torch.autograd.grad(sum(x.sin().sum() for x in solution.values()), scan)))
    close(*results, 1e-7)


def test_costs_share_one_evaluation():
    counts = []
    for kinds in KINDS[:1], KINDS:
        scene = Scene()
        model = modelled(scene)
        layer = layer_of([*map(scene.cost, kinds), *priors(model, scene.faces)])
        model.fn.calls = 0
        layer()
        counts.append(model.fn.calls)
    assert counts[0] == counts[1] > 0


def test_a_change_to_the_function_is_seen():
    scene = Scene()
    model = modelled(scene)
    cost = scene.cost("landmarks")
    cost.error()
    model.fn.rest = 2 * scene.rest
    close(cost.error(), (model.verts() - 1.2 * scene.rest)[:, scene.marked].flatten(1))
    for other in cost.copy(), pickle.loads(pickle.dumps(cost)):
        close(other.jacobians(), cost.jacobians())


def test_memory_is_linear_in_the_vertices():
    scene = Scene(4, 1, torch.float32, 3000)
    model = modelled(scene)
    with Largest() as largest, torch.no_grad():
        layer_of([*map(scene.cost, ["scan", "arap"]), *priors(model, scene.faces)], steps=2)()
    assert largest.size < 2562**2 / 2
    before, after = (gt.point_face_distance(scene.scan, x, scene.faces) for x in (scene.rest, model.verts()))
    assert after.mean() < before.mean()


def test_offsets_must_be_each_vertexs_own():
    rest, offsets = gt.ico_sphere(1).verts, th.Vector(126)
    with pytest.raises(ValueError, match="its own offset only"):
        MeshModel(lambda x: rest + x.view(-1, 42, 3).roll(1, 1), [], offsets)
    with pytest.raises(ValueError, match="each of the model's 41 vertices"):
        MeshModel(lambda x: (rest + x.view(-1, 42, 3))[:, 1:], [], offsets)
