"""The costs, inside real theseus."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch

import geomtaichi as gt
from geomtaichi.autograd import operator
from geomtaichi_kernels.search.probe import Probe
from geomtaichi_kernels.tree import reuse
from tests.support import reference

th = pytest.importorskip("theseus")

from geomtaichi.theseus import (  # noqa: E402
    ForwardAutoDiffCost,
    PointMeshCost,
    RigidCloudCost,
    RigidMeshCost,
)

F64 = torch.float64
KINDS = ["mesh", "point", "plane", "free"]
RHO = {
    None: lambda t: t,
    "huber": lambda t: torch.where(t < 1, t, 2 * t.sqrt() - 1),
    "cauchy": lambda t: (1 + t).log(),
    "welsch": lambda t: 1 - (-t).exp(),
}


def close(actual, expected, tolerance=1e-11):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def blob(stretch=(1.0, 0.7, 0.5)):
    verts, faces = gt.ico_sphere(1, dtype=F64)
    return verts * verts.new_tensor(stretch) + 0.03 * torch.randn_like(verts), faces


def near(verts, faces, noise, batch=2, count=24):
    points = gt.sample_surface(verts.detach().expand(batch, -1, -1), faces, count).points
    return points + noise * torch.randn_like(points)


def some_pose(batch=2, size=0.03):
    return th.SE3.exp_map(size * torch.randn(batch, 6, dtype=F64))


def moved(pose, points):
    return points @ pose[..., :3].mT + pose[..., None, :, 3]


def index_for(kind, verts, faces):
    return gt.MeshIndex(verts, faces) if kind in ("mesh", "free") else gt.PointIndex(verts)


def cost_for(kind, pose, points, index, **options):
    if kind == "free":
        return PointMeshCost(moved(pose.tensor, points), index, **options)
    if kind == "plane":  # Any directions will do as normals.
        options.setdefault("target_normals", index.points.detach().roll(1, -1) + 0.5)
    return (RigidMeshCost if kind == "mesh" else RigidCloudCost)(pose, points, index, **options)


def objective_of(*costs):
    objective = th.Objective(dtype=costs[0].optim_var_at(0).dtype)
    for cost in costs:
        objective.add(cost)
    return objective


def layer_of(*costs, steps=4, optimizer=th.GaussNewton, vectorize=True):
    settings = {"max_iterations": steps, "abs_err_tolerance": 0, "rel_err_tolerance": 0}
    return th.TheseusLayer(optimizer(objective_of(*costs), **settings), vectorize=vectorize)


def same_linearization(actual, expected):
    close(actual.jacobians(), expected.jacobians())


def unplanned(backend, key, inputs, allocate, fill):
    """A replayed search could not be counted."""
    fill(results := allocate())
    return results


@pytest.fixture
def calls(monkeypatch):
    """The names of the searches ("find") and of the builds and refits ("keep") that have run."""
    seen = []
    keep, find = reuse.keep, Probe.run.__func__
    monkeypatch.setattr(operator, "planned", unplanned)
    monkeypatch.setattr(reuse, "keep", lambda *args: seen.append("keep") or keep(*args))
    monkeypatch.setattr(Probe, "run", classmethod(lambda *args: seen.append("find") or find(*args)))
    return seen


def test_theseus_is_imported_on_demand_and_missed_with_a_recipe():
    script = (
        "import sys, geomtaichi; assert 'theseus' not in sys.modules; "
        "sys.modules['theseus'] = None; import geomtaichi.theseus"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ImportError: geomtaichi.theseus needs theseus" in errors
    assert "--no-build-isolation theseus-ai" in errors


@pytest.mark.parametrize("robust", RHO)
@pytest.mark.parametrize("kind", KINDS)
def test_errors_match_brute_force_and_jacobians_match_autodiff(kind, robust):
    verts, faces = blob()
    pose, points, weights = some_pose(size=0.3), near(verts, faces, 0.1), torch.rand(2, 24, dtype=F64)
    scale = torch.tensor([[0.1], [0.25]], dtype=F64)
    options = {"robust": robust, "scale": scale} if robust else {}
    cost = cost_for(kind, pose, points, index_for(kind, verts, faces), weights=weights, **options)

    positions = moved(pose.tensor, points)
    distance, nearest = (x[..., 0] for x in reference.knn(positions, verts, 1))
    if kind == "plane":
        normals = torch.nn.functional.normalize(cost.target_normals[0][nearest], dim=-1)
        distance = reference.dot(positions - verts[nearest], normals)
    elif kind != "point":
        distance = reference.point_face(positions, verts, faces).sqrt()
    expected = (weights * scale) ** 2 * RHO[robust]((distance / scale) ** 2)
    close(cost.error().view(2, 24, -1).square().sum(-1), expected)

    (jacobian,), error = cost.jacobians()
    close(error, cost.error())
    assert error.shape == (2, cost.dim())
    variable = cost.optim_var_at(0)
    start = variable.copy()

    def error_at(tensor):
        variable.update(tensor)
        return cost.error()

    full = torch.func.jacrev(error_at)(start.tensor)[[0, 1], :, [0, 1]]
    close(jacobian, start.project(full, is_sparse=True))


@pytest.mark.parametrize("robust", ["huber", "cauchy", "welsch"])
@pytest.mark.parametrize("kind", KINDS)
def test_zero_distance_and_far_outliers_keep_gradients_finite(kind, robust):
    verts, faces = blob()
    points = torch.cat([verts[:5], 1e6 * verts[:2]]).requires_grad_()
    pose, index = th.SE3(dtype=F64), index_for(kind, verts, faces)
    (jacobian,), error = cost_for(kind, pose, points, index, robust=robust, scale=0.01).jacobians()
    (plain,), plain_error = cost_for(kind, pose, points, index).jacobians()
    close(jacobian[:, :5], plain[:, :5])
    gradient = torch.autograd.grad(jacobian.sum() + error.sum(), points)[0]
    assert gradient.isfinite().all()
    # At distance zero every penalty is the plain square, to the second order.
    close(gradient[:5], torch.autograd.grad(plain.sum() + plain_error.sum(), points)[0][:5], 1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_float32_in_any_unit(unit):
    verts, faces = blob()
    points = near(verts, faces, 0.1)
    results = []
    for size, dtype in (1, F64), (unit, torch.float32):
        index = gt.MeshIndex((size * verts).to(dtype), faces)
        cost = RigidMeshCost(th.SE3(dtype=dtype), size * points, index, robust="cauchy", scale=0.1 * size)
        (jacobian,), error = cost.jacobians()
        results.append([x.double() for x in (jacobian[..., :3], jacobian[..., 3:] / size, error / size)])
    close(*results, 1e-4)


def distance_to(verts, faces):
    def error(optim_vars, aux_vars):
        return gt.point_face_distance(moved(optim_vars[0].tensor, aux_vars[0].tensor), verts, faces)

    return error


def test_autodiff_costs_agree_with_the_analytic_one():
    verts, faces = blob()
    pose, points = some_pose(size=0.3), th.Variable(near(verts, faces, 0.1))
    analytic = RigidMeshCost(pose, points, gt.MeshIndex(verts, faces))
    for kind in th.AutoDiffCostFunction, ForwardAutoDiffCost:
        same_linearization(kind([pose], distance_to(verts, faces), 24, aux_vars=[points]), analytic)


def test_a_users_autodiff_cost_solves_for_free_points():
    verts, faces = blob()
    start = near(verts, faces, 0.1).flatten(1)

    def error(optim_vars, aux_vars):
        return gt.point_face_distance(optim_vars[0].tensor.unflatten(1, (24, 3)), verts, faces)

    points = th.Vector(tensor=start, name="points")
    theirs = th.AutoDiffCostFunction([points], error, 24, th.ScaleCostWeight(torch.ones(1, dtype=F64)))
    ours = PointMeshCost(points, gt.MeshIndex(verts, faces))
    same_linearization(ours, theirs)
    for cost in ours, theirs:
        layer_of(cost, optimizer=th.LevenbergMarquardt)({"points": start})
        assert reference.point_face(points.tensor.view(2, 24, 3), verts, faces).max() < 1e-9**2


@pytest.mark.parametrize("lie_methods", [False, True])
def test_forward_cost_with_several_variables(lie_methods, calls):
    verts, faces = blob()
    index = gt.MeshIndex(verts, faces)

    def error(optim_vars, aux_vars):
        first, second, size = optim_vars
        points = aux_vars[0].tensor * size.tensor[:, None]
        if lie_methods:
            return index.distance(moved(first.inverse().compose(second).tensor, points))
        return index.distance(moved(first.tensor, moved(second.tensor, points)))

    variables = [some_pose(size=0.3), some_pose(), th.Vector(tensor=torch.full((1, 3), 1.1, dtype=F64))]
    points = th.Variable(near(verts, faces, 0.1))
    cost = ForwardAutoDiffCost(variables, error, 24, aux_vars=[points]).copy()
    assert type(cost) is ForwardAutoDiffCost
    same_linearization(cost, th.AutoDiffCostFunction(variables, error, 24, aux_vars=[points]))
    calls.clear()
    cost.jacobians()
    assert calls == ["find"]
    cost.to(torch.float32)
    assert all(v.dtype == torch.float32 for v in [*cost.optim_vars, *cost.aux_vars, cost.weight.scale])


@pytest.mark.parametrize("kind", KINDS)
def test_one_search_for_each_linearization_and_one_tree_for_each_precision(kind, calls):
    verts, faces = blob()
    index = index_for(kind, verts.float(), faces)
    cost = cost_for(kind, some_pose(), near(verts, faces, 0.1), index, robust="huber", scale=0.1)
    calls.clear()
    for _ in range(3):
        assert cost.jacobians()[1].dtype == F64
    assert sorted(calls) == ["find", "find", "find", "keep"]


@pytest.mark.parametrize("kind", [*KINDS, "forward", "wrapped"])
def test_costs_that_differ_stay_apart_in_a_vectorised_layer(kind):
    (verts, faces), (other, _) = blob(), blob((0.5, 0.9, 0.8))
    points, pose = near(verts, faces, 0.05), some_pose()
    inner = "mesh" if kind == "wrapped" else kind
    first, second, both = (index_for(inner, v, faces) for v in (verts, other, torch.stack([verts, other])))
    settings = [
        (first, {}),
        (second, {}),
        (first, {"robust": "huber", "scale": 0.05}),
        (first, {"robust": "welsch", "scale": 0.05}),
        (first, {"robust": "welsch", "scale": 0.2, "cost_weight": 3}),
        (first, {"robust": "welsch", "scale": 0.3, "cost_weight": 0}),
        (first, {"target": other}),
        (both, {}),
        (both, {}),
    ]
    if kind == "forward":
        errors = distance_to(verts, faces), distance_to(other, faces)
        costs = [ForwardAutoDiffCost([pose.copy()], e, 24, aux_vars=[points]) for e in (*errors, errors[0])]
    else:
        costs = [cost_for(inner, pose.copy(), points, index, **options) for index, options in settings]
    if kind == "wrapped":
        radius = th.Variable(torch.full((1, 1), -4.0, dtype=F64))
        costs = [th.RobustCostFunction(cost, th.HuberLoss, radius) for cost in costs]
    for i, cost in enumerate(costs):
        cost.optim_var_at(0).name = f"x{i}"
    start = {cost.optim_var_at(0).name: cost.optim_var_at(0).tensor for cost in costs}
    solutions = [
        layer_of(*costs, steps=2, optimizer=th.LevenbergMarquardt, vectorize=on)(start, {"damping": 0.1})[0]
        for on in (False, True)
    ]
    close(*solutions)
    assert (solutions[1]["x0"] - solutions[1]["x1"]).abs().max() > 0.01


def test_costs_on_one_index_share_a_search(calls):
    verts, faces = blob()
    index = gt.MeshIndex(verts, faces)
    costs = [PointMeshCost(th.Point3(tensor=p[None]), index) for p in near(verts, faces, 0.1)[0]]
    objective = layer_of(*costs).objective
    calls.clear()
    objective.update()
    assert calls == ["find"]
    close(objective.error(), torch.cat([cost.error() for cost in costs], 1))


class Problem:
    """A noisy alignment, as a function from named tensors to one number."""

    def __init__(self, kind, noise, steps):
        verts, faces = blob()
        points = verts[:24] + noise * torch.randn(2, 24, 3, dtype=F64)
        if kind != "point" and kind != "plane":
            points = near(verts, faces, noise)
        self.inputs = {
            "points": points,
            "weights": 0.5 + torch.rand(2, 24, dtype=F64),
            "scale": torch.full((1, 1), 0.1, dtype=F64),
            "target": verts[None],
        }
        if kind == "plane":
            self.inputs["target_normals"] = torch.randn(1, len(verts), 3, dtype=F64)
        pose = some_pose(size=0.01)
        pose.name, self.start, self.probe = "pose", pose.tensor, torch.randn(2, 3, 4, dtype=F64)
        variables = {name: th.Variable(tensor, name=name) for name, tensor in self.inputs.items()}

        def error(optim_vars, aux_vars):
            points, weights, _, target = (variable.tensor for variable in aux_vars)
            pose = optim_vars[0].inverse().inverse() if kind == "lie" else optim_vars[0]
            return weights * gt.point_face_distance(moved(pose.tensor, points), target, faces)

        if kind in ("forward", "lie"):
            cost = ForwardAutoDiffCost([pose], error, 24, aux_vars=list(variables.values()))
            del self.inputs["scale"]
        else:
            cost = cost_for(kind, pose, index=index_for(kind, verts, faces), robust="cauchy", **variables)
        self.layer = layer_of(cost, steps=steps)

    def __call__(self, inputs, **options):
        return (self.layer({"pose": self.start, **inputs}, options)[0]["pose"] * self.probe).sum()

    def gradients(self, **options):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in self.inputs.items()}
        return dict(zip(leaves, torch.autograd.grad(self(leaves, **options), list(leaves.values()))))


def check_derivative(function, at, gradient):
    step = 1e-6 * torch.randn_like(at)
    with torch.no_grad():
        expected = (function(at + step) - function(at - step)) / 2e-6
    assert expected.abs() > 1e-5
    torch.testing.assert_close((gradient * step).sum() / 1e-6, expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("kind", ["mesh", "point", "plane", "forward", "lie"])
def test_unrolled_gradient_matches_finite_differences(kind):
    problem = Problem(kind, noise=0.04, steps=2)
    for name, gradient in problem.gradients().items():
        check_derivative(
            lambda x, name=name: problem({**problem.inputs, name: x}), problem.inputs[name], gradient
        )


@pytest.mark.parametrize("kind", ["mesh", "point", "plane", "forward"])
def test_all_backward_modes_agree(kind):
    # Implicit and DLM gradients leave out terms of the size of the residuals, so keep those small.
    # DLM is a finite difference, whose step must be far smaller still.
    problem = Problem(kind, noise=1e-4, steps=7)
    exact = problem.gradients(backward_mode="unroll")
    modes = {"truncated": {"backward_num_iterations": 3}, "implicit": {}, "dlm": {"dlm_epsilon": 1e-8}}
    for mode, options in modes.items():
        for name, gradient in problem.gradients(backward_mode=mode, **options).items():
            assert (gradient - exact[name]).norm() < 0.02 * exact[name].norm(), (mode, name)


def test_free_points_in_every_backward_mode():
    verts, faces = blob()
    anchors = near(verts, faces, 1e-3)[0]
    points, probe = th.Point3(tensor=anchors, name="x"), torch.randn_like(anchors)
    cost = PointMeshCost(points, gt.MeshIndex(verts, faces), target=th.Variable(verts[None], name="verts"))
    stay = th.Difference(points, th.Point3(tensor=anchors), th.ScaleCostWeight(torch.ones(1, dtype=F64)))
    layer = layer_of(cost, stay)

    def solve(target, **options):
        return (layer({"x": anchors, "verts": target}, options)[0]["x"] * probe).sum()

    leaf = verts[None].clone().requires_grad_()
    (exact,) = torch.autograd.grad(solve(leaf), leaf)
    check_derivative(solve, leaf, exact)
    for mode in "truncated", "implicit", "dlm":
        loss = solve(leaf, backward_mode=mode, backward_num_iterations=2, dlm_epsilon=1e-6)
        assert (torch.autograd.grad(loss, leaf)[0] - exact).norm() < 0.02 * exact.norm(), mode


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("kind", ["mesh", "point"])
def test_gradient_reaches_the_index_through_optimiser_steps(kind, dtype):
    verts, faces = blob()
    verts, points, start = verts.to(dtype).requires_grad_(), near(verts, faces, 0.04), some_pose().tensor
    weights = torch.ones(24, dtype=F64, requires_grad=True)

    def solver(verts, weights):
        pose = th.SE3(tensor=start, name="pose")
        layer = layer_of(
            cost_for(kind, pose, points, index_for(kind, verts, faces), weights=weights), steps=2
        )
        return lambda: layer({"pose": start})[0]["pose"].sum()

    solve, optimizer = solver(verts, weights), torch.optim.SGD([verts, weights], lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        solve().backward()
        now = verts.detach().double(), weights.detach()
        check_derivative(lambda x, now=now: solver(x, now[1])(), now[0], verts.grad)
        check_derivative(lambda x, now=now: solver(now[0], x)(), now[1], weights.grad)
        optimizer.step()


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_a_cost_follows_its_index(dtype):
    verts, faces = blob()
    points, verts = near(verts, faces, 0.1), verts.to(dtype)
    index = gt.MeshIndex(verts, faces)
    cost = RigidMeshCost(torch.eye(4, dtype=F64), points, index)
    with torch.inference_mode():
        cost.error()
    for change in (lambda: None, lambda: verts.data.mul_(2), lambda: index.refit(verts / 3)):
        change()
        cost.points.update(points.clone().requires_grad_())
        close(cost.error(), reference.point_face(points, index.verts.double(), faces).sqrt())


@pytest.mark.parametrize("kind", KINDS)
def test_copy_to_and_pickle(kind, device):
    verts, faces = blob()
    options = {"weights": torch.rand(24), "robust": "huber", "scale": 0.1, "cost_weight": 2}
    cost = cost_for(kind, some_pose(), near(verts, faces, 0.1), index_for(kind, verts, faces), **options)
    expected = cost.weighted_jacobians_error()
    (from_objective,) = objective_of(cost).copy()
    for other in cost.copy(), copy.deepcopy(cost), from_objective, pickle.loads(pickle.dumps(cost)):
        close(other.weighted_jacobians_error(), expected)
        other.to(torch.float32)
        (jacobian,), error = other.weighted_jacobians_error()
        assert jacobian.dtype == error.dtype == torch.float32
        close(([jacobian.double()], error.double()), expected, 1e-4)
    close(cost.weighted_jacobians_error(), expected, 0)


@pytest.mark.parametrize("kind", ["mesh", "point"])
def test_ragged_batches_and_non_finite_points(kind):
    verts, faces = blob()
    points, pose, keep = near(verts, faces, 0.1), some_pose(), torch.arange(24) < 20
    if kind == "mesh":
        index = gt.MeshIndex(verts, torch.stack([faces, faces.where(torch.arange(80)[:, None] < 30, -1)]))
        second = gt.MeshIndex(verts, faces[:30])
    else:
        index, second = gt.PointIndex(verts, lengths=torch.tensor([42, 30])), gt.PointIndex(verts[:30])
    (expected,), error = cost_for(kind, pose, points, second, weights=keep).jacobians()
    points[:, 20:] = math.nan
    (jacobian,), padded = cost_for(kind, pose, points, index, weights=keep).jacobians()
    close((jacobian[1], padded[1]), (expected[1], error[1]))
    assert (padded[0] - error[0]).abs().max() > 0.01
    assert cost_for(kind, pose, points, index).error().view(2, 24, -1)[:, 20:].isnan().all()


def test_an_empty_cloud_is_not_mistaken_for_the_origin():
    index = gt.PointIndex(torch.rand(5, 3), lengths=torch.tensor(0))
    assert RigidCloudCost(torch.eye(4), torch.rand(4, 3), index).error().isnan().all()


@pytest.mark.parametrize("kind", ["mesh", "plane"])
def test_the_scan_lands_on_the_dolphin_despite_outliers(kind):
    (verts, faces), scan = gt.samples.dolphin(), gt.samples.dolphin_scan()[::5]
    scan = torch.cat([scan, torch.rand(300, 3) * 2 - 1])
    options = {"target_normals": gt.vertex_normals(verts, faces)} if kind == "plane" else {}
    cost = cost_for(kind, th.SE3(), scan, index_for(kind, verts, faces), robust="welsch", scale=1, **options)
    layer = layer_of(cost, steps=8, optimizer=th.LevenbergMarquardt)
    with torch.no_grad():
        for scale in 0.2, 0.05, 0.01:
            layer({cost.scale.name: torch.full((1, 1), scale)}, {"adaptive_damping": True})
    close(cost.pose[0], gt.samples.dolphin_scan_pose()[:3], 5e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pose": th.SO3()}, "pose must be a th.SE3"),
        ({"pose": torch.eye(3)}, "pose must have shape"),
        ({"points": torch.ones(5, 2)}, "points must have shape"),
        ({"points": th.Variable(torch.ones(5, 3))}, r"points must have shape \(B, P, 3\)"),
        ({"points": th.Variable(torch.ones(1, 5, 3, dtype=F64))}, "points is torch.float64"),
        ({"weights": torch.ones(5, dtype=F64, requires_grad=True)}, "learnable tensor is not converted"),
        ({"weights": torch.ones(4)}, "weights must have shape"),
        ({"points": torch.ones(2, 5, 3), "weights": torch.ones(3, 5)}, "must broadcast"),
        ({"robust": "huber"}, "must be given together"),
        ({"scale": 0.1}, "must be given together"),
        ({"robust": "tukey", "scale": 0.1}, "robust must be one of"),
        ({"robust": "huber", "scale": 0}, "scale must be positive"),
        ({"target": torch.ones(7, 3)}, "target must have shape"),
        ({"cost_weight": "1"}, "cost_weight must be"),
        ({"mesh_index": torch.ones(5, 3)}, "mesh_index must be a geomtaichi.MeshIndex"),
        ({"batch": (2,)}, "batch of 2, so pose must"),
        ({"batch": (1, 1)}, "at most one batch axis"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    (verts, faces), changes = gt.ico_sphere(0), dict(changes)
    index = gt.MeshIndex(verts.expand(*changes.pop("batch", ()), -1, -1), faces)
    with pytest.raises((TypeError, ValueError), match=message):
        RigidMeshCost(**{"pose": th.SE3(), "points": torch.ones(5, 3), "mesh_index": index, **changes})
