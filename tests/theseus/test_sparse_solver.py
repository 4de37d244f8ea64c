"""Whole meshes in theseus. The dense solver, autodiff and finite differences are the references."""

import copy
import math
import pickle
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

import geomtaichi as gt
from geomtaichi.solve.targets.surface import Surface
from tests.support import reference

th = pytest.importorskip("theseus")

from geomtaichi.theseus import (  # noqa: E402
    ArapCost,
    ElementCost,
    LandmarkCost,
    LaplacianCost,
    MeshModel,
    PointMeshCost,
    RigidCloudCost,
    RigidMeshCost,
    ScanMeshCost,
    SparseSolver,
    hooks,
    linearization,
)
from tests.support.costs import (  # noqa: E402
    F64,
    KINDS,
    SOLVERS,
    Largest,
    Scene,
    check_against_autodiff,
    close,
    layer_of,
    moved,
    stretch,
)

DAMPING = 2**-10  # The dense solver rounds a number to float32.


def test_errors_against_their_definitions():
    scene = Scene()
    verts, rest, (first, second) = scene.start.view(2, -1, 3), scene.rest, scene.edges.T
    close(scene.cost("scan").error(), reference.point_face(scene.scan, verts, scene.faces).sqrt())
    joined = torch.zeros(42, 42, dtype=F64)
    joined[first, second] = joined[second, first] = 1
    laplacian = torch.eye(42) - joined / joined.sum(1, keepdim=True)
    close(scene.cost("laplacian").error(), (laplacian @ (verts - rest)).flatten(1))
    close(LaplacianCost(scene.verts, scene.faces).error(), (laplacian @ verts).flatten(1))
    close(scene.cost("landmarks").error(), (verts - 1.2 * rest)[:, scene.marked].flatten(1))
    close(scene.cost("element").error(), (verts[:, first] - verts[:, second]).norm(dim=-1) - scene.lengths)
    energy = 0
    for vertex, ring in enumerate(joined.bool()):
        now, before = verts[:, ring] - verts[:, vertex, None], rest[ring] - rest[vertex]
        u, _, vt = torch.linalg.svd(now.mT @ before)
        u[..., 2] *= torch.linalg.det(u @ vt)[:, None]
        energy += (now - before @ (u @ vt).mT).square().sum((1, 2))
    close(scene.cost("arap").error().square().sum(1), energy)


@pytest.mark.parametrize("robust", [None, "cauchy"])
@pytest.mark.parametrize("kind", KINDS)
def test_jacobians_match_autodiff(kind, robust):
    scene = Scene()
    rows = {"scan": 60, "landmarks": 3, "element": 120}.get(kind, 42)
    options = {"robust": robust, "scale": 0.05} if robust else {}
    check_against_autodiff(scene.cost(kind, weights=torch.rand(2, rows), **options))


def test_arap_with_fixed_rotations_has_the_same_gradient():
    scene = Scene()
    gradients = []
    for rotations in "exact", "fixed":
        (jacobian,), error = scene.cost("arap", rotations=rotations).jacobians()
        gradients.append(error[:, None] @ jacobian)
    close(*gradients)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (th.GaussNewton, {}),
        (th.Dogleg, {}),
        (th.LevenbergMarquardt, {"damping": 0.1}),
        (th.LevenbergMarquardt, {"adaptive_damping": True}),
        (th.LevenbergMarquardt, {"adaptive_damping": True, "ellipsoidal_damping": True, "damping": 0.5}),
    ],
)
@pytest.mark.parametrize("vectorize", [False, True])
def test_steps_equal_the_dense_solvers(optimizer, options, vectorize, device):
    scene = Scene()
    results = []
    for solver in SOLVERS:
        layer = layer_of([scene.cost(kind) for kind in KINDS], solver, 3, optimizer, vectorize)
        results.append(layer({"verts": scene.start}, dict(options))[0]["verts"])
    close(*results, 1e-9)
    assert (results[0] - scene.start).abs().max() > 0.05


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_float32_in_any_unit(unit, device):
    scene = Scene(2, 1, count=500)
    expected = layer_of(scene.usual(), th.CholeskyDenseSolver, 1)()[0]["verts"]
    verts, rest = th.Vector(tensor=(unit * scene.start).float(), name="verts"), unit * scene.rest
    costs = [
        PointMeshCost(verts, gt.MeshIndex(unit * scene.target, scene.index.faces)),
        ScanMeshCost(verts, scene.faces, unit * scene.scan),
        LaplacianCost(verts, scene.faces, rest),
    ]
    result = layer_of(costs, steps=1)()[0]["verts"]
    assert result.dtype == torch.float32
    assert (result / unit - expected).norm() < 0.01 * (expected - scene.start).norm()


def mixed(scene):
    """A mesh, a pose, a scale of one unknown, two priors, and every way of weighting a cost."""
    pose = th.SE3(tensor=th.SE3.exp_map(torch.full((2, 6), 0.05, dtype=F64)).tensor, name="pose")
    size = th.Vector(tensor=torch.ones(2, 1, dtype=F64), name="size")
    one, radius = (
        th.ScaleCostWeight(torch.ones(1, dtype=F64)),
        th.Variable(torch.full((1, 1), -5.0, dtype=F64)),
    )
    diagonal = th.DiagonalCostWeight(torch.linspace(0.5, 2, 126, dtype=F64)[None])

    def to_surface(corners, pose, size):
        return scene.index.distance(moved(pose, size * corners))

    return [
        th.Difference(size, th.Vector(tensor=size.tensor.clone()), one),
        th.Difference(pose, th.SE3(dtype=F64), one),
        th.Difference(scene.verts, th.Vector(tensor=scene.start), one),
        RigidMeshCost(pose, scene.scan, scene.index),
        ElementCost(scene.verts, torch.arange(42), to_surface, shared=[pose, size]),
        th.RobustCostFunction(scene.cost("scan"), th.HuberLoss, radius, flatten_dims=True),
        th.RobustCostFunction(scene.cost("arap", rotations="fixed"), th.WelschLoss, radius),
        scene.cost("laplacian", cost_weight=diagonal),
        scene.cost("laplacian", robust="huber", scale=0.02),
    ]


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_pose_a_prior_and_a_mesh_solve_together(vectorize, device):
    scene = Scene()
    layers = [layer_of(mixed(scene), solver, vectorize=vectorize) for solver in SOLVERS]
    close(*(layer({"verts": scene.start})[0] for layer in layers), 1e-9)
    ours, theirs = (layer.optimizer.linear_solver.linearization for layer in layers)
    v = torch.randn(2, ours.num_cols, dtype=F64)
    for read in lambda x: x.AtA, lambda x: x.Atb, lambda x: x.Av(v), lambda x: x.diagonal_scaling(v):
        close(read(ours), read(theirs), 1e-7)
    check_against_autodiff(mixed(scene)[4])


def test_many_small_variables_stay_sparse():
    scene = Scene(count=340, batch=1)
    costs = [PointMeshCost(th.Point3(tensor=1.1 * point[None]), scene.index) for point in scene.scan[0]]
    layer = layer_of(costs, steps=2)
    assert scene.index.distance(torch.cat(list(layer()[0].values()))).max() < 1e-4
    assert layer.optimizer.linear_solver.iterations == [1, 1]


class Learning:
    """A fit, as a function from named tensors to one number."""

    def __init__(self, solver, steps=3):
        torch.manual_seed(1)
        self.scene = scene = Scene()
        self.inputs = {
            "scan": scene.scan,
            "target": scene.target[None],
            "rest": scene.rest[None],
            "weights": 0.5 + torch.rand(2, 60, dtype=F64),
            "scale": torch.full((1, 1), 0.2, dtype=F64),
            "stiffness": torch.full((1, 1), 0.7, dtype=F64),
            "marks": 1.1 * scene.rest[None, scene.marked],
            "lengths": scene.lengths[None],
        }
        x = {name: th.Variable(tensor, name=name) for name, tensor in self.inputs.items()}
        verts, faces = scene.verts, scene.faces
        costs = [
            PointMeshCost(verts, scene.index, target=x["target"]),
            ScanMeshCost(verts, faces, x["scan"], weights=x["weights"], robust="cauchy", scale=x["scale"]),
            LaplacianCost(verts, faces, x["rest"], cost_weight=th.ScaleCostWeight(x["stiffness"])),
            ArapCost(verts, faces, x["rest"], cost_weight=0.3),
            LandmarkCost(verts, scene.marked, x["marks"]),
            ElementCost(verts, scene.edges, stretch, data=x["lengths"], cost_weight=0.3),
        ]
        self.layer, self.probe = layer_of(costs, solver, steps), torch.randn_like(scene.start)

    def __call__(self, inputs, **options):
        options = {"damping": DAMPING, **options}
        return (self.layer({"verts": self.scene.start, **inputs}, options)[0]["verts"] * self.probe).sum()

    def gradients(self, order=1, **options):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in self.inputs.items()}
        value = self(leaves, **options)
        for more in reversed(range(order)):
            gradients = torch.autograd.grad(value, list(leaves.values()), create_graph=more > 0)
            value = sum(gradient.square().sum() for gradient in gradients)
        return dict(zip(leaves, gradients))


@pytest.mark.parametrize(
    ("order", "options"),
    [
        (1, {"backward_mode": "unroll"}),
        (
            1,
            {
                "backward_mode": "unroll",
                "ellipsoidal_damping": True,
                "adaptive_damping": True,
                "damping": 0.3,
            },
        ),
        (1, {"backward_mode": "truncated", "backward_num_iterations": 2}),
        (1, {"backward_mode": "implicit"}),
        (1, {"backward_mode": "dlm"}),
        (2, {"backward_mode": "unroll"}),
        (2, {"backward_mode": "implicit"}),
    ],
)
def test_gradients_equal_the_dense_solvers(order, options, monkeypatch):
    monkeypatch.setattr(hooks, "SMALL", 0)
    ours, theirs = (Learning(solver).gradients(order, **options) for solver in SOLVERS)
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= 1e-8 * expected.norm(), name


def test_the_unrolled_gradient_matches_finite_differences(device):
    problem = Learning(SparseSolver, steps=2)
    for name, gradient in problem.gradients().items():
        at, step = problem.inputs[name], 1e-7 * torch.randn_like(gradient)
        with torch.no_grad():
            ahead, behind = (problem({**problem.inputs, name: at + sign * step}) for sign in (1, -1))
        torch.testing.assert_close((gradient * step).sum(), (ahead - behind) / 2, rtol=1e-4, atol=0)


def test_the_implicit_mode_keeps_no_larger_graph_for_more_steps():
    def nodes(steps):
        problem = Learning(SparseSolver, steps)
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in problem.inputs.items()}
        seen, front = set(), {problem(leaves, backward_mode="implicit").grad_fn}
        while front:
            seen |= front
            front = {node for last in front for node, _ in last.next_functions if node} - seen
        return len(seen)

    assert nodes(2) == nodes(6) > 100


@pytest.mark.parametrize("mode", ["unroll", "implicit", "dlm"])
def test_nothing_is_quadratic_in_the_vertices(mode):
    scene = Scene(4, 1, torch.float32, 3000)
    scan, radius = scene.scan.requires_grad_(), th.Variable(torch.zeros(1, 1))
    with Largest() as largest:
        robust = ScanMeshCost(scene.verts, scene.faces, th.Variable(scan, name="scan"))
        costs = [*map(scene.cost, KINDS), scene.cost("points")]
        layer = layer_of([*costs, th.RobustCostFunction(robust, th.HuberLoss, radius, True)], steps=2)
        layer({"verts": scene.start, "scan": scan}, {"backward_mode": mode})[0]["verts"].sum().backward()
    assert largest.size < 2562**2 / 2 and scan.grad.any()


def with_landmarks(level, dtype, weight, handles):
    """A step, its implicit gradient in the landmarks, and the iterations."""
    rest, faces = gt.ico_sphere(level, dtype=dtype)
    verts, marks = th.Vector(tensor=rest.view(1, -1).clone()), (rest + 0.3 * (9 * rest).sin())[handles]
    costs = (
        LaplacianCost(verts, faces, rest),
        LandmarkCost(verts, handles, marks.requires_grad_(), cost_weight=weight),
    )
    layer = layer_of(costs, steps=1, optimizer=th.GaussNewton)
    move = layer(None, {"backward_mode": "implicit"})[0][verts.name].view(-1, 3) - rest
    gradient = torch.autograd.grad((move * (1 + rest.cos())).sum(), marks)[0]
    return move, gradient, max(layer.optimizer.linear_solver.iterations)


@pytest.mark.parametrize("held", ["a few", "a half"])
@pytest.mark.parametrize("weight", [1e2, 1e6])
def test_stiff_landmarks_in_float32(weight, held):
    handles = (
        torch.randperm(642)[:8] if held == "a few" else (gt.ico_sphere(3).verts[:, 0] > 0).nonzero()[:, 0]
    )
    (step, gradient, iterations), truth = (
        with_landmarks(3, dtype, weight, handles) for dtype in (torch.float32, F64)
    )
    assert (step - truth[0]).norm() < 0.01 * truth[0].norm()
    assert (gradient - truth[1]).abs().max() < 1e-3 * truth[1].abs().max()
    assert iterations < 3 * with_landmarks(3, torch.float32, 1, handles)[2]


def chain(count, anchored=True):
    steps = th.SE3.exp_map(
        torch.arange(count)[:, None] * torch.tensor([0.1, 0, 0.02, 0, 0.01, 0.02], dtype=F64)
    )
    truth = [th.SE3(tensor=matrix) for matrix in steps.tensor.split(1)]
    poses = [pose.retract(0.05 * torch.randn(1, 6, dtype=F64)) for pose in truth]
    one, links = th.ScaleCostWeight(torch.ones(1, dtype=F64)), [*pairwise(range(count)), (0, count - 1)]
    costs = [th.Between(poses[i], poses[j], truth[i].between(truth[j]), one) for i, j in links]
    return costs + [th.Difference(poses[0], truth[0], one)] * anchored, poses, steps.tensor


@pytest.mark.parametrize("count", [20, 200])
def test_a_graph_of_poses_is_factorised(count):
    costs, poses, truth = chain(count)
    with torch.no_grad():
        layer_of(costs, steps=4, optimizer=th.GaussNewton, max_iterations=5)()
        close(torch.cat([pose.tensor for pose in poses]), truth, 1e-8)
        with pytest.warns(RuntimeWarning, match="singular"):
            layer_of(chain(count, anchored=False)[0], optimizer=th.GaussNewton)()


@pytest.mark.parametrize("order", [1, 2])
def test_a_factorisation_gives_the_dense_solvers_gradients(order, monkeypatch):
    monkeypatch.setattr(hooks, "SMALL", -1)
    monkeypatch.setattr(linearization, "_FEW", 1000)
    problems = [Learning(solver, steps=2) for solver in SOLVERS]
    close(*(problem.gradients(order) for problem in problems), 1e-7)
    assert set(problems[0].layer.optimizer.linear_solver.iterations) == {1}


def test_arap_is_linear_in_a_vertexs_valence():
    rim = torch.arange(1000)
    rest = torch.cat(
        [torch.stack([(rim / 159).cos(), (rim / 159).sin(), 0 * rim], 1), torch.tensor([[0, 0, 1.0]])]
    )
    verts, faces = (
        th.Vector(tensor=rest.view(1, -1).clone()),
        torch.stack([rim, rim.roll(-1), 0 * rim + 1000], 1),
    )
    with Largest() as largest, torch.no_grad():
        layer_of([ArapCost(verts, faces, rest), LandmarkCost(verts, torch.arange(1001), rest + 0.1)])()
    assert largest.size < 1000**2 / 2
    close(verts.tensor.view(-1, 3), rest + 0.1, 1e-4)


def test_nothing_changes_outside_our_objectives():
    scene = Scene()
    costs = mixed(scene)
    before = [set(vars(cost)) for cost in costs]
    layer_of(costs, steps=1)()
    assert [set(vars(cost)) for cost in costs] == before
    assert all(type(cost.weighted_jacobians_error()[0]) is list for cost in costs)
    assert all(cost.__module__ == type(cost).__module__ for cost in costs)
    other = layer_of(scene.usual(), th.CholeskyDenseSolver, steps=1)
    other({"verts": scene.start}, {"backward_mode": "dlm"})
    assert type(other._dlm_bwd_optimizer.linear_solver) is th.CholeskyDenseSolver


def test_iterations_hardly_grow_with_the_mesh():
    counts = []
    for level in 3, 5:
        scene = Scene(level, 1, torch.float32, 20 * 4**level)
        layer = layer_of(scene.usual(stiffness=4 ** (level - 2)), steps=1)
        layer()
        counts += layer.optimizer.linear_solver.iterations
    assert counts[1] < 2 * counts[0] < 100


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("fault", ["free translation", "free slide", "unused vertex", "nan", "slow"])
def test_failure_is_reported_as_theseus_does(fault, dtype, device):
    scene, options = Scene(2, dtype=dtype), {}
    costs, message = scene.usual(), "singular"
    if fault == "free translation":
        costs = [scene.cost("laplacian")]
    elif fault == "free slide":
        costs = [scene.cost("points")]
    elif fault == "unused vertex":
        scene.faces = scene.faces[(scene.faces != 0).all(1)]
        costs = [scene.cost("laplacian"), scene.cost("landmarks")]
    elif fault == "nan":
        scene.scan[1, 0, 0], message = math.nan, "item 1 is not finite"
    else:
        options, message = {"max_iterations": 3}, "did not converge"
    layer = layer_of(costs, optimizer=th.GaussNewton, **options)
    with torch.no_grad(), pytest.warns(RuntimeWarning, match=message):
        solution, info = layer()
    assert (info.status == th.NonlinearOptimizerStatus.FAIL).all()
    assert torch.equal(solution["verts"], scene.start)
    with pytest.raises(RuntimeError, match=message):
        layer()


@pytest.mark.parametrize("ellipsoidal", [False, True])
def test_a_singular_implicit_step_falls_back_to_a_damped_one(ellipsoidal):
    scene, gradients = Scene(), []
    for solver in SOLVERS:
        target = scene.target[None].clone().requires_grad_()
        layer = layer_of([scene.cost("points", target=target)], solver)
        options = {"backward_mode": "implicit", "damping": 0.25, "ellipsoidal_damping": ellipsoidal}
        layer({"verts": scene.start}, options)[0]["verts"].square().sum().backward()
        gradients.append(target.grad)
    assert (gradients[0] - gradients[1]).norm() < 1e-8 * gradients[1].norm()


def posed(rest, lie_methods=False):
    """A mesh whose upper half turns, with two blend shapes and a root pose."""
    shapes, share = torch.stack([rest.square(), rest.roll(1, 1)]), (3 * rest[:, 2:]).sigmoid()

    def model(root, joint, amounts, offset):
        verts = rest + torch.einsum("bk,kvc->bvc", amounts, shapes) + offset[:, None]
        joint = th.SO3(tensor=joint).inverse().inverse().tensor if lie_methods else joint
        return moved(root, verts.lerp(verts @ joint.mT, share))

    variables = [
        th.SE3(tensor=th.SE3.exp_map(torch.full((2, 6), 0.1, dtype=F64)).tensor, name="root"),
        th.SO3(tensor=th.SO3.exp_map(torch.full((2, 3), -0.2, dtype=F64)).tensor, name="joint"),
        th.Vector(tensor=torch.zeros(2, 2, dtype=F64), name="amounts"),
        th.Variable(torch.zeros(1, 3, dtype=F64), name="offset"),
    ]
    return variables, model


@pytest.mark.parametrize("lie_methods", [False, True])
def test_a_models_jacobian_matches_autodiff(lie_methods, device):
    scene = Scene()
    variables, model = posed(scene.rest, lie_methods)
    options = {"robust": "welsch", "scale": 0.3, "weights": torch.rand(60)}
    check_against_autodiff(ScanMeshCost(MeshModel(model, variables), scene.faces, scene.scan, **options))


@pytest.mark.parametrize("mode", ["unroll", "implicit", "dlm"])
def test_a_model_is_fitted_as_with_autodiff(mode):
    scene, results = Scene(), []
    for solver in SOLVERS:
        (*variables, offset), model = posed(scene.rest)
        inputs = {"scan": scene.scan.clone().requires_grad_(), "offset": offset.tensor.requires_grad_()}
        scan = th.Variable(inputs["scan"], name="scan")

        def error(optim_vars, aux_vars, model=model):
            verts = model(*(variable.tensor for variable in (*optim_vars, aux_vars[1])))
            return gt.point_face_distance(aux_vars[0].tensor, verts, scene.faces)

        cost = ScanMeshCost(MeshModel(model, [*variables, offset]), scene.faces, scan)
        if solver is not SparseSolver:
            one = th.ScaleCostWeight(torch.ones(1, dtype=F64))
            cost = th.AutoDiffCostFunction(variables, error, 60, one, [scan, offset])
        solution = layer_of([cost], solver, 2)(inputs, {"backward_mode": mode, "damping": 1.0})[0]
        loss = sum(tensor.sin().sum() for tensor in solution.values())
        results.append((solution, torch.autograd.grad(loss, list(inputs.values()))))
    close(*results, 1e-7)


@pytest.mark.parametrize("kind", ["scan", "points", "faces", "rigid"])
def test_pairs_are_dropped_by_angle_and_by_distance(kind):
    scene = Scene()
    verts, normals = scene.start.view(2, -1, 3), torch.randn(2, 60 if kind in ("scan", "rigid") else 42, 3)
    points, mesh = (
        (scene.scan, (verts, scene.faces)) if kind == "scan" else (verts, (scene.target, scene.index.faces))
    )
    options, pose = {"point_normals": normals}, th.SE3.exp_map(torch.full((2, 6), 0.2, dtype=F64))
    if kind == "faces":
        options, normals = {"faces": scene.faces}, gt.vertex_normals(verts, scene.faces)
    if kind == "rigid":
        points, normals = moved(pose.tensor, scene.scan), normals.double() @ pose.tensor[..., :3].mT

    def cost(**options):
        if kind == "rigid":
            return RigidMeshCost(pose, scene.scan, scene.index, **options)
        return scene.cost("scan" if kind == "scan" else "points", **options)

    found = gt.closest_point(points, *mesh)
    theirs = gt.face_normals(*mesh).expand(2, -1, -1)[torch.arange(2)[:, None], found.face]
    angles = torch.cosine_similarity(normals.double(), theirs, dim=-1).acos().rad2deg()
    angle, distance = float(angles.mean()), float(found.distance.mean())
    (whole,), _ = cost().jacobians()
    for limits, kept, otherwise in [
        ({**options, "max_angle": angle}, angles < angle, 0),
        (options, angles < 90, 0),
        ({"max_distance": distance}, found.distance < distance, distance),
        ({**options, "max_distance": distance}, (found.distance < distance) & (angles < 90), distance),
    ]:
        (jacobian,), error = cost(**limits).jacobians()
        close((jacobian, error), (whole * kept[..., None], found.distance.where(kept, otherwise)))


def test_a_cloud_drops_far_pairs():
    scene = Scene()
    cost = RigidCloudCost(th.SE3(dtype=F64), scene.scan, gt.PointIndex(scene.target), max_distance=0.1)
    expected = reference.knn(scene.scan, scene.target, 1)[0][..., 0].clamp(max=0.1)
    close(cost.error().view(2, -1, 3).norm(dim=-1), expected)
    close(cost.jacobians()[0][0].view(2, 60, -1).any(-1), expected < 0.1)


def test_padding_counts_for_nothing(device):
    scene = Scene()
    plain = layer_of([scene.cost(kind) for kind in ("scan", "laplacian", "landmarks", "element")])()[0]
    verts, nan = scene.verts, torch.full((2, 1, 3), math.nan, dtype=F64)
    faces, edges = (torch.cat([cells[:1] * 0 - 1, cells]) for cells in (scene.faces, scene.edges))
    marks = torch.cat([1.2 * scene.rest[scene.marked], nan[0]])
    costs = [
        ScanMeshCost(verts, faces, torch.cat([scene.scan, nan], 1), weights=torch.arange(61) < 60),
        LaplacianCost(verts, faces, scene.rest),
        LandmarkCost(verts, torch.tensor([[3, 17, 8, -1]] * 2), marks),
        ElementCost(verts, edges, stretch, data=torch.cat([nan[0, :, 0], scene.lengths])),
    ]
    close(layer_of(costs)({"verts": scene.start})[0], plain)


def test_an_elements_own_function(device):
    scene = Scene()
    sides = torch.randint(3, (80,))

    def error(corners, side, pull):
        middle = corners.mean(0, keepdim=True)
        corner = corners.gather(0, side.expand(1, 3))
        own = gt.point_face_distance(pull[None], corners, torch.tensor([[0, 1, 2]]))
        return torch.cat([scene.index.distance(middle), scene.index.closest_point(corner).point[0], own])

    cost = ElementCost(scene.verts, scene.faces, error, data=sides, shared=torch.tensor([2.0, 1, 0]))
    corners = scene.start.view(2, -1, 3)[:, scene.faces]
    close(cost.error().view(2, 80, 5)[..., 0], scene.index.distance(corners.mean(2)))
    check_against_autodiff(cost)


def test_a_step_searches_once_for_each_cost(monkeypatch):
    scene, searches = Scene(), []
    search = Surface.search
    monkeypatch.setattr(Surface, "search", lambda *args: searches.append(1) or search(*args))
    layer_of(scene.usual(), steps=5)()
    assert len(searches) == 2 * (2 + 5)
    cost = scene.cost("scan")
    cost.error()
    scene.scan.data *= 2  # This leaves no trace but the values.
    close(cost.jacobians()[1], scene.cost("scan").error())


@pytest.mark.parametrize("kind", KINDS)
def test_copy_to_pickle_and_inference_mode(kind):
    scene = Scene()
    cost = scene.cost(kind, robust="huber", scale=0.1, cost_weight=2)
    layer = layer_of([cost, *scene.usual()], steps=1)
    with torch.inference_mode():
        layer()
    start = scene.start.clone().requires_grad_()
    layer({"verts": start})[0]["verts"].sum().backward()
    assert start.grad.any()
    scene.verts.update(scene.start)
    (expected,), error = cost.weighted_jacobians_error()
    for other in cost.copy(), copy.deepcopy(cost), pickle.loads(pickle.dumps(cost)):
        other.to(torch.float32)
        (jacobian,), single = other.weighted_jacobians_error()
        assert jacobian.dtype == single.dtype == torch.float32
        close((jacobian.double(), single.double()), (expected, error), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: ScanMeshCost(th.SE3(), s.faces, s.scan), "verts must be a th.Point3"),
        (lambda s: ScanMeshCost(s.verts, s.faces + 1, s.scan), r"faces must lie in \[0, 41\]"),
        (lambda s: ScanMeshCost(s.verts, s.faces, s.scan, max_angle=30), "max_angle needs point_normals"),
        (lambda s: ScanMeshCost(s.verts, s.faces, s.scan, max_distance=-1), "max_distance must be above 0"),
        (lambda s: ScanMeshCost(MeshModel(abs, s.rest), s.faces, s.scan), "list of theseus variables"),
        (
            lambda s: ScanMeshCost(MeshModel(abs, [s.verts]), s.faces, s.scan),
            "result of model must have shape",
        ),
        (lambda s: LaplacianCost(s.verts, s.faces, s.rest[1:]), "rest must have shape"),
        (lambda s: ArapCost(s.verts, s.faces, s.rest, rotations="free"), "rotations must be one of"),
        (lambda s: LandmarkCost(s.verts, torch.tensor([42]), s.rest[:1]), "indices must lie in"),
        (lambda s: LandmarkCost(s.verts, s.marked.expand(3, -1), s.rest[:3]), "indices has a batch of 3"),
        (lambda s: ElementCost(s.verts, s.edges, abs), r"fn must return .* got shape \(2, 3\)"),
        (lambda s: ElementCost(s.verts, s.edges, stretch, data=s.lengths[1:]), r"data\[0\] must have a row"),
        (lambda s: layer_of(s.usual(), tolerance=0), "tolerance must be"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(Scene())


def test_an_untested_theseus_gets_a_warning():
    script = "import theseus; theseus.__version__ = '0.3.0'; import geomtaichi.theseus"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "tested with theseus 0.2.3" in done.stderr and "theseus 0.3.0 is installed" in done.stderr
