"""Every op under every transform, against the same transform of a brute-force reference."""

import shutil
from functools import partial

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

import geomtaichi as gt
from tests.support import reference as ref
from tests.support.op_table import (
    OPS,
    faces,
    scene,
)
from tests.support.ray_table import RAYS
from tests.support.surface_table import SURFACES
from tests.support.transforms import (
    RECORDERS,
    TRANSFORMS,
    backward,
    direction,
    scalar,
    variants,
)

PLAIN_TORCH = {"regularizers", "normals", "interpolate", "blurred_layers"}


# torch's own linearize, forward mode and compiler warn about themselves.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Attempted to insert a get_attr", "ignore::DeprecationWarning", "ignore:.*LeafSpec"
)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-10)


def test_the_scene_has_every_region():
    weights = ref.closest_point(*scene(), faces())[3]
    assert (weights > 0).sum(-1).tolist() == [1, 2, 3, 3, 3]


# These reach every kernel. The other transforms differ from them only in torch.
FIRST_ORDER = {"value", "backward", "jvp", "jacrev", "jacfwd", "nested_vmap", "grad_vmap"}
USUAL = {"value", "backward", "jvp", "jacrev", "hessian", "nested_vmap"}
# One op for each Function. The rest use the same ones, so only `make test-all` gives them every transform.
FAMILIES = {
    "point_distance",
    "knn",
    "closest_point",
    "regularizers",
    "raycast",
    "mesh_distance-edges",
    "estimate_normals",
}


def marks(op, transform=None):
    once = [] if transform in FIRST_ORDER else [pytest.mark.one_back_end]
    return once + ([] if op in FAMILIES or transform in USUAL else [pytest.mark.exhaustive])


def test_the_families_are_in_the_table():
    assert OPS.keys() >= FAMILIES


@pytest.mark.parametrize(
    ("op", "transform"), [pytest.param(op, name, marks=marks(op, name)) for op in OPS for name in TRANSFORMS]
)
def test_transform(op, transform, device):
    ours, reference = OPS[op]
    if transform == "linearize":  # Tracing the reference takes seconds, and jvp is the same thing.
        p, v = scene()
        pushed = [func.jvp(reference, (p, v), t)[1] for t in [(direction(p), direction(v)), (p, -v)]]
        expected = reference(p, v), *pushed
    else:
        expected = TRANSFORMS[transform](reference, *scene())
    assert_same(TRANSFORMS[transform](ours, *scene()), expected)


@pytest.mark.one_back_end
@pytest.mark.parametrize("op", OPS)
def test_against_finite_differences(op, device, on_cuda):
    inputs = [x.requires_grad_() for x in scene()]
    options = {"check_batched_grad": True, "nondet_tol": 1e-12 if on_cuda else 0.0}
    assert torch.autograd.gradcheck(
        OPS[op][0], inputs, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(
        OPS[op][0], inputs, check_fwd_over_rev=True, fast_mode=True, **options
    )


@pytest.mark.one_back_end
@pytest.mark.parametrize("op", OPS)
def test_compile(op, device):
    ours, reference = OPS[op]
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*scene()), reference(*scene()))
    assert_same(backward(compiled, *scene()), backward(reference, *scene()))


# An op of each family. The rest add only plain torch, over which inductor takes minutes.
COMPILED = [
    "point_distance",
    "knn",
    "closest_point",
    "point_mesh_loss",
    "regularizers",
    "isosurface",
    *list(RAYS)[:1],
]
INDUCTOR = [COMPILED, *(pytest.param(list(OPS)[i::3], marks=pytest.mark.exhaustive) for i in range(3))]


@pytest.mark.slow
@pytest.mark.one_back_end
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.parametrize("names", INDUCTOR)
def test_inductor(names, device):
    """Many ops in each graph, since most of inductor's time is the start of the C++ compiler."""
    chosen = [OPS[name] for name in names]
    ours, reference = (
        lambda p, v, side=side: torch.cat([op[side](p, v).flatten() for op in chosen]) for side in (0, 1)
    )
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True)
    p, v = (x.requires_grad_() for x in scene())
    assert_same(compiled(p, v), reference(p, v))
    assert_same(backward(compiled, *scene()), backward(reference, *scene()))


@pytest.mark.parametrize(
    ("op", "recorder"),
    [
        pytest.param(op, recorder, marks=[pytest.mark.exhaustive] * bool((i + j) % len(RECORDERS)))
        for i, op in enumerate(OPS)
        for j, recorder in enumerate(RECORDERS)
    ],
)
def test_a_recorded_graph_has_the_derivatives(op, recorder):
    ours, reference = OPS[op]
    graph = RECORDERS[recorder](ours, *(x * 0.7 + 0.1 for x in scene()))
    for name in "value", "backward", "double_backward", "jvp", "dual", "vmap_jacrev":
        assert_same(TRANSFORMS[name](graph, *scene()), TRANSFORMS[name](reference, *scene()))


@pytest.mark.parametrize("op", ["knn", "closest_point"])
def test_recorded_derivatives_have_derivatives_too(op):
    def derivatives(f):
        return lambda p, v: func.grad(scalar(f))(p, v).sum() + func.jvp(f, (p, v), (p * p, v * v))[1].sum()

    ours, reference = map(derivatives, OPS[op])
    assert_same(backward(make_fx(ours)(*scene()), *scene()), backward(reference, *scene()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("op", OPS)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_is_right_or_refused_by_name(op):
    if op in PLAIN_TORCH:
        traced = torch.jit.trace(lambda p, v: OPS[op][0](p, v), scene())
        assert_same(backward(traced, *scene()), backward(OPS[op][1], *scene()))
        return
    with pytest.raises(RuntimeError, match=r"geomtaichi does not work under torch\.jit\.trace"):
        torch.jit.trace(lambda p, v: OPS[op][0](p, v), scene())


def torch_compiles_jvp_through(function):
    compiled = torch.compile(lambda x: func.jvp(function, (x,), (x,)), fullgraph=True, backend="aot_eager")
    try:
        compiled(torch.ones(3))
    except (AssertionError, torch._dynamo.exc.UserError):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_jvp_inside_compile(op):
    if "collision" in op and not torch_compiles_jvp_through(lambda x: x * x.nonzero().sum()):
        pytest.skip("this torch fails on its own `nonzero` there")
    # Up to 2.13, torch cannot trace the tangent of a result whose size depends on the data.
    whole = op not in (*SURFACES, "silhouettes") or torch_compiles_jvp_through(lambda x: x[x > 0].sum())
    ours, reference = (partial(TRANSFORMS["jvp"], f) for f in OPS[op])
    torch.compiler.reset()
    assert_same(torch.compile(ours, fullgraph=whole, backend="aot_eager")(*scene()), reference(*scene()))


def test_new_options_and_index_sizes_stay_under_the_recompile_limit():
    def work(points, k, radius):
        return gt.PointIndex(points).knn(points[:5], k, radius=radius).distance

    torch.compiler.reset()
    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for i in range(12):
        points, k, radius = torch.randn(20 + i**4, 3, dtype=torch.float64), 2 + i, 0.5 + 0.1 * i
        expected = ref.knn(points[:5], points, k)[0]
        assert_same(compiled(points, k, radius), expected.where(expected <= radius, torch.inf))


@pytest.mark.one_back_end
def test_compile_with_changing_sizes_and_an_outside_index(device):
    verts, cells = gt.ico_sphere(1, dtype=torch.float64, device=device)
    index = gt.MeshIndex(verts, cells)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda p: index.distance(p) + gt.knn(p, verts).distance[:, 0], fullgraph=True, backend="aot_eager"
    )
    for count in 5, 9, 30:
        points = torch.randn(count, 3, dtype=torch.float64)
        verts.mul_(1.2)
        assert_same(
            compiled(points), ref.point_face(points, verts, cells).sqrt() + ref.knn(points, verts, 1)[0][:, 0]
        )


def test_vmap_over_integer_arguments(device):
    p, v = scene()
    subsets, lengths = torch.stack([faces()[:2], faces()[2:]]), torch.tensor([1, 4, 2])
    got = func.vmap(func.jacrev(gt.point_face_distance, 1), (None, None, 0))(p, v, subsets)
    assert_same(
        got, torch.stack([func.jacrev(lambda v, f=f: ref.point_face(p, v, f).sqrt())(v) for f in subsets])
    )
    got = func.vmap(lambda n: gt.knn(p, v, lengths=n).distance)(lengths)
    assert_same(got, torch.stack([ref.knn(p, v[:n], 1)[0] for n in lengths]))


def test_ops_without_derivatives_map_too(device):
    p, v = scene()
    points = variants(p, 3)
    for op in lambda p: gt.contains(p, v, faces()), lambda p: gt.farthest_points(p, 3):
        assert torch.equal(func.vmap(op)(points), torch.stack([op(x) for x in points]))
        assert torch.equal(torch.compile(op, fullgraph=True, backend="aot_eager")(p), op(p))


@pytest.mark.one_back_end
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
def test_transforms_inside_compile(transform, device):
    ours, reference = (transform(scalar(f)) for f in OPS["point_face_distance"])
    torch.compiler.reset()
    assert_same(torch.compile(ours, fullgraph=True, backend="aot_eager")(*scene()), reference(*scene()))
