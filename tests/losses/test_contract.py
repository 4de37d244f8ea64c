"""Losses, normals and samplers at any scale, with data left out, and compiled with changing sizes."""

import decimal
import itertools
from functools import partial

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, jvp, vjp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import geomtaichi as gt
from geomtaichi.compat.pytorch3d import loss as p3d
from geomtaichi.compat.pytorch3d.ops import sample_farthest_points, sample_points_from_meshes
from geomtaichi.compat.pytorch3d.structures import Meshes, Pointclouds

FACES = gt.ico_sphere(0).faces
PENALTIES = ["huber", "cauchy", "welsch"]
BAD = [torch.nan, torch.inf, 3e38]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def scene(dtype=torch.float32):
    verts = gt.ico_sphere(0, dtype=dtype).verts
    return torch.randn(12, 3, dtype=dtype), verts + 0.1 * torch.randn_like(verts)


def mesh(verts):
    return Meshes([verts], [FACES])


def seeded(draw, *args):
    torch.manual_seed(1)
    return draw(*args)


# Functions of points, vertices and the unit of length, and the power of that unit in their value.
SCALED = {
    "face_normals": (lambda p, v, s: gt.face_normals(v, FACES), 0),
    "by area": (lambda p, v, s: gt.vertex_normals(v, FACES), 0),
    "by angle": (lambda p, v, s: gt.vertex_normals(v, FACES, weighting="angle"), 0),
    "consistency": (lambda p, v, s: gt.normal_consistency_loss(v, FACES), 0),
    "cotangent": (lambda p, v, s: gt.laplacian_loss(v, FACES, method="cotangent", squared=False), 1),
    "uniform": (lambda p, v, s: gt.laplacian_loss(v, FACES), 2),
    "edge": (lambda p, v, s: gt.edge_loss(v, FACES), 2),
    "edge target": (lambda p, v, s: gt.edge_loss(v, FACES, target_length=0.5 * s), 2),
    "cotangent squared": (lambda p, v, s: gt.laplacian_loss(v, FACES, method="cotangent"), 2),
    "arap": (lambda p, v, s: gt.arap_loss(v + p / 4, v.detach(), FACES, method="cotangent"), 2),
    "samples": (lambda p, v, s: seeded(gt.sample_surface, v, FACES, 9).points, 1),
    "pytorch3d samples": (lambda p, v, s: seeded(sample_points_from_meshes, mesh(v), 9), 1),
    "pytorch3d cot": (lambda p, v, s: p3d.mesh_laplacian_smoothing(mesh(v), "cot"), 1),
    "pytorch3d cotcurv": (lambda p, v, s: p3d.mesh_laplacian_smoothing(mesh(v), "cotcurv"), -1),
    "chamfer": (lambda p, v, s: gt.chamfer_loss(p, v, x_weights=torch.arange(12)), 2),
    "huber": (lambda p, v, s: gt.chamfer_loss(p, v, robust="huber", scale=s, trim=0.2), 2),
    "cauchy": (lambda p, v, s: gt.point_mesh_loss(p, v, FACES, robust="cauchy", scale=s), 2),
    "welsch": (lambda p, v, s: gt.chamfer_loss(p, v, robust="welsch", scale=s, squared=False), 1),
}


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize(("dtype", "far", "near"), [(torch.float32, 80, 54), (torch.float64, 600, 490)])
@pytest.mark.parametrize("sign", [-1, 1])
def test_any_scale(name, dtype, far, near, sign):
    # These three promise a gradient only where their own value is in range.
    exponent = near if name in ("edge target", "cotangent squared", "arap") else far
    (function, power), inputs, s = SCALED[name], scene(dtype), 2.0 ** (sign * exponent)
    value, pull = vjp(lambda p, v: function(p, v, 1.0), *inputs)
    scaled, scaled_pull = vjp(lambda p, v: function(p, v, s), *(x * s for x in inputs))
    if power == 2 and exponent == far:
        assert scaled == (0 if sign < 0 else torch.inf)
    else:
        assert_close(scaled / s**power, value)
    assert jvp(lambda v: function(inputs[0], v, 1.0), inputs[1:], inputs[:1])[1].dtype == dtype
    if power >= 0:
        cotangent = torch.randn_like(value)
        assert_close([g / s ** (power - 1) for g in scaled_pull(cotangent)], list(pull(cotangent)))


@pytest.mark.parametrize("weighting", ["area", "angle"])
def test_normals_of_parts_of_very_different_sizes(weighting):
    verts = scene()[1]
    parts = torch.cat([verts * 2.0**-100, verts * 2.0**100]), torch.cat([FACES, FACES + 12])
    expected = gt.vertex_normals(verts, FACES, weighting=weighting).repeat(2, 1)
    assert torch.equal(gt.vertex_normals(*parts, weighting=weighting), expected)


def exact_penalty(robust, d, s):
    """The squared loss and its derivative, in decimal arithmetic."""
    with decimal.localcontext(prec=1400):
        d, s = decimal.Decimal(d), decimal.Decimal(s)
        t = (d / s) ** 2
        if robust == "huber":
            return (d * d, 2 * d) if t <= 1 else (2 * s * d - s * s, 2 * s)
        if robust == "cauchy":
            return s * s * (1 + t).ln(), 2 * d / (1 + t)
        fade = (-min(t, decimal.Decimal(9999))).exp()
        return s * s * (1 - fade), 2 * d * fade


@pytest.mark.parametrize("robust", PENALTIES)
@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 2.0**100), (torch.float64, 2.0**800)])
def test_robust_penalties_for_any_distance_and_scale(robust, dtype, huge):
    sizes = [1 / huge, huge**-0.45, 1.0, huge**0.45, huge]
    for d, s in itertools.product([1.5 * size for size in sizes], sizes):
        x = torch.tensor([[d]], dtype=dtype, requires_grad=True)
        loss = gt.chamfer_loss(x, x.new_zeros(1, 1), direction="x_to_y", robust=robust, scale=s)
        got = torch.stack([loss, torch.autograd.grad(loss, x)[0][0, 0]])
        expected = torch.tensor([float(x) for x in exact_penalty(robust, d, s)], dtype=dtype)
        info = torch.finfo(dtype)
        assert_close(got, expected, rtol=8 * info.eps, atol=info.tiny, msg=lambda m: f"{d=} {s=} {m}")  # noqa: B023


@pytest.mark.parametrize("robust", PENALTIES)
def test_robust_second_derivatives_at_a_match_and_at_a_tiny_scale(robust):
    def second(x, scale):
        loss = partial(gt.chamfer_loss, y=x.new_zeros(1, 1), direction="x_to_y", robust=robust, scale=scale)
        return jacfwd(grad(loss))(x)

    x = torch.tensor([[0.0], [0.5], [2]])
    assert_close(second(x, 1.0)[0, 0, 0, 0], torch.tensor(2 / 3))
    assert_close(second(x * 2.0**-50, 2.0**-50), second(x, 1.0))


def derivatives(loss, *inputs):
    """The value, the gradients, a directional derivative, and second derivatives in both modes."""
    every, ones = tuple(range(len(inputs))), tuple(map(torch.ones_like, inputs))
    (gradients, forward), pull = jvp(grad(loss, every), inputs, ones), vjp(grad(loss, every), *inputs)[1]
    return [*jvp(loss, inputs, ones), *gradients, *forward, *pull(ones)]


OPTIONS = [
    {},
    {"robust": "huber", "scale": 0.5, "trim": 0.3},
    {"robust": "cauchy", "scale": 0.5, "point_reduction": "sum", "squared": False},
    {"robust": "welsch", "scale": 0.5, "point_reduction": "max"},
]


def distance_loss(name, options, p, v, w, **more):
    if name == "chamfer":
        return gt.chamfer_loss(p, v, x_weights=w, **options, **more)
    return gt.point_mesh_loss(p, v, FACES, weights=w, **options, **more)


@pytest.mark.parametrize("name", ["chamfer", "point_mesh"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_points_of_weight_zero_are_as_if_absent(name, options):
    (points, verts), weights = scene(), torch.rand(12)
    loss = partial(distance_loss, name, options)
    expected = derivatives(loss, points[3:], verts, weights[3:])
    points[:3, 0], weights[:3] = torch.tensor([*BAD[:2], -torch.inf]), 0
    for got, wanted in zip(derivatives(loss, points, verts, weights), expected):
        if got.shape != wanted.shape:
            wanted = torch.cat([torch.zeros_like(got[:3]), wanted])
        assert_close(got, wanted)


@pytest.mark.parametrize("name", ["chamfer", "point_mesh"])
@pytest.mark.parametrize("robust", [None, *PENALTIES])
def test_a_trimmed_point_is_as_if_absent(name, robust):
    (points, verts), weights = scene(), torch.rand(12)
    options = {"robust": robust, "scale": robust and 0.5}
    loss = partial(
        distance_loss, name, options, direction="x_to_y" if name == "chamfer" else "points_to_mesh"
    )
    expected = derivatives(loss, points[1:], verts, weights[1:])
    points[0] = 1e37
    for got, wanted in zip(derivatives(partial(loss, trim=0.1), points, verts, weights), expected):
        assert_close(got, wanted if got.shape == wanted.shape else torch.cat([0 * wanted[:1], wanted]))


def test_a_finite_point_of_weight_zero_is_a_target_and_does_not_use_up_trim():
    x, y = torch.tensor([[1.0], [2], [3], [50], [60], [70]]), torch.tensor([[0.0], [71]])
    weights = torch.tensor([1.0, 1, 1, 1, 0, 0])
    loss = partial(gt.chamfer_loss, x, squared=False)
    assert loss(y, x_weights=weights, direction="y_to_x") == 1
    assert loss(y[:1], x_weights=weights, direction="x_to_y", trim=0.25) == 2
    gradient = grad(lambda w: loss(y[:1], x_weights=w, direction="x_to_y", point_reduction="sum"))(weights)
    assert torch.equal(gradient, x[:, 0])
    assert gt.chamfer_loss(x * torch.nan, y, x_weights=0 * weights) == torch.inf


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_faces_of_weight_zero_with_a_nan_are_as_if_absent(options):
    (points, verts), kept = scene(), (FACES != 0).all(1)

    def loss(faces, weights, p, v):
        return gt.point_mesh_loss(p, v, faces, face_weights=weights, **options)

    expected = derivatives(partial(loss, FACES[kept], None), points, verts)
    verts[0, 0] = torch.nan
    assert_close(derivatives(partial(loss, FACES, kept), points, verts), expected)


def pytorch3d_chamfer(p, v, w):
    return sum(p3d.chamfer_distance(p, v, None, None, p + 1, v + 1, w[:, 0], batch_reduction=None))


# Functions of points (2, 12, 3), vertices (2, 12, 3) and weights (2, 12), with one value for each item.
BATCHED = {
    **{
        f"{name} {options}": partial(distance_loss, name, options, reduction="none")
        for name, options in zip(["chamfer", "point_mesh"] * 2, OPTIONS)
    },
    "edge": lambda p, v, w: gt.edge_loss(v, FACES, target_length=w[:, :1], reduction="none"),
    "laplacian": lambda p, v, w: gt.laplacian_loss(v, FACES, method="cotangent", reduction="none"),
    "consistency": lambda p, v, w: gt.normal_consistency_loss(v, FACES, reduction="none"),
    "arap": lambda p, v, w: gt.arap_loss(v + p / 4, v, FACES, method="cotangent", reduction="none"),
    "pytorch3d chamfer": pytorch3d_chamfer,
}


@pytest.mark.parametrize("name", BATCHED)
def test_another_batch_item_reaches_nothing(name):
    inputs = [x.repeat(2, 1, 1) for x in scene()] + [torch.rand(2, 12)]
    first = partial(derivatives, lambda *inputs: BATCHED[name](*inputs)[0])
    expected = first(*inputs)
    for place, bad in (0, torch.inf), (2, torch.nan), (1, 1e25), (1, torch.nan):
        spoiled = [x.clone() for x in inputs]
        spoiled[place][1, 0] = bad
        assert_close(first(*spoiled), expected)
    assert BATCHED[name](*spoiled)[1].isnan()
    assert any(g.isnan().any() for g in jacrev(lambda *x: BATCHED[name](*x)[1], (0, 1))(*spoiled))


def test_a_pytorch3d_item_of_weight_zero_is_as_if_absent():
    def loss(weights, p, v):
        return sum(p3d.chamfer_distance(p, v, None, None, p + 1, v + 1, weights))

    points, verts = (x.repeat(2, 1, 1) for x in scene())
    expected = derivatives(partial(loss, torch.tensor([2.0, 0])), points, verts)
    points[1, 0] = torch.nan
    assert_close(derivatives(partial(loss, torch.tensor([2.0, 0])), points, verts), expected)


# Functions of points (B, P, 3), a mesh (B, V, 3) and (F, 3), lengths of its edges, a fraction and a count.
COMPILED = {
    "chamfer": lambda p, v, f, e, x, n: gt.chamfer_loss(
        p, v, x_weights=p[..., 0].abs(), robust="huber", scale=x, trim=x / 2
    ),
    "point_mesh": lambda p, v, f, e, x, n: gt.point_mesh_loss(
        p, v, f, face_weights=f[:, 0], robust="cauchy", scale=x, trim=x, squared=False
    ),
    "edge": lambda p, v, f, e, x, n: (
        gt.edge_loss(v, f, target_length=x) + gt.edge_loss(v, f, target_length=e)
    ),
    "smooth": lambda p, v, f, e, x, n: (
        gt.laplacian_loss(v, f, method="cotangent") + gt.normal_consistency_loss(v, f)
    ),
    "arap": lambda p, v, f, e, x, n: gt.arap_loss(v * v.exp(), v, f),
    "normals": lambda p, v, f, e, x, n: gt.vertex_normals(v, f) + gt.vertex_normals(v, f, weighting="angle"),
    "samples": lambda p, v, f, e, x, n: gt.sample_surface(v, f, n).points,
    "pytorch3d chamfer": lambda p, v, f, e, x, n: pytorch3d_chamfer(p, v, p[..., 0].abs()),
    "pytorch3d farthest": lambda p, v, f, e, x, n: sample_farthest_points(p, K=n)[0],
    "pytorch3d meshes": lambda p, v, f, e, x, n: pytorch3d_meshes(
        Meshes(v, f.expand(v.shape[0], -1, -1)), p, x
    ),
}


def pytorch3d_meshes(meshes, points, target):
    near = p3d.point_mesh_face_distance(meshes, Pointclouds(points))
    return near + p3d.mesh_edge_loss(meshes, target) + p3d.mesh_laplacian_smoothing(meshes, "cotcurv")


def changing(step):
    verts, faces = gt.ico_sphere(1)
    verts, faces = torch.cat([verts, torch.randn(step, 3)]), faces[step:]
    verts = verts + 0.05 * torch.randn(step + 4, *verts.shape)
    lengths = torch.rand(len(gt.mesh_edges(faces)))
    return torch.randn(step + 4, 20 + step, 3), verts, faces, lengths, 0.1 + step / 20, 7 + step


@pytest.mark.parametrize("name", COMPILED)
def test_compile_with_changing_sizes_and_options(name):
    torch.compiler.reset()
    compiled = torch.compile(COMPILED[name], fullgraph=True, backend="aot_eager")
    for inputs in [changing(step) for step in range(10)]:
        assert_close(seeded(compiled, *inputs), seeded(COMPILED[name], *inputs))


def test_pytorch3d_samples_compile_with_changing_sizes():
    def draw(verts, faces, count):
        return sample_points_from_meshes(Meshes(verts, faces), count)

    torch.compiler.reset()
    compiled = torch.compile(draw, fullgraph=True, backend="aot_eager")
    for _, verts, faces, _, _, count in map(changing, range(10)):
        faces = faces.repeat(len(verts), 1, 1)
        faces[0] = -1
        points = compiled(verts, faces, count)
        assert points.shape == (len(verts), count, 3) and (points[0] == 0).all()
        assert gt.point_face_distance(points, verts, faces)[1:].max() < 1e-6


def test_sampling_takes_no_running_sum_of_floats():
    summed = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "cumsum" in str(op):
                summed.append(args[0].dtype)
            return op(*args, **kwargs or {})

    with Record():
        gt.sample_surface(scene()[1], FACES, 5)
    assert summed == [torch.int64]
