"""Every op under every transform, against the same transform of a brute-force reference."""

import shutil
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import geomtaichi as gt
import reference as ref
from cloud_table import CLOUDS
from contact_table import CONTACTS
from loss_table import LOSSES
from ray_table import RAYS
from surface_table import SURFACES


def scene():
    """A tetrahedron, and points nearest to a vertex, an edge, and a face from outside and inside."""
    verts = torch.tensor([[0, 0, 0], [2, 0.1, 0], [0.2, 1.7, 0.1], [0.1, 0.3, 1.9]], dtype=torch.float64)
    points = [
        [-0.5, -0.6, -0.4],
        [1.1, -0.7, -0.5],
        [0.53, 0.61, -0.8],
        [0.45, 0.52, 0.2],
        [1.23, 1.17, 1.02],
    ]
    return torch.tensor(points, dtype=torch.float64), verts


def faces():
    return torch.tensor([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


def edges():
    return torch.tensor([[0, 1], [1, 2], [2, 0], [3, 1]])


def segments():
    return edges()[:, [0, 1, 1]]


def joined(found, face, corners):
    """Weights go by vertex, as faces that share the nearest edge number their corners differently."""
    point, distance, _, barycentric = found
    by_vertex = (barycentric[..., None] * (corners[face][..., None] == torch.arange(4))).sum(-2)
    return torch.cat([point, distance[:, None], by_vertex], -1)


def closest(search):
    def op(p, v):
        found = search(p, v, faces())
        return joined(found, found[2], faces())

    return op


def blocks(p, v):
    found = gt.point_face_jacobian(p, v, faces())
    owner = found.corners[..., None, None] == torch.arange(4)[:, None]
    return torch.cat([found.d_points, (found.d_corners[:, :, None] * owner).sum(1).flatten(1)], -1)


def reference_blocks(p, v):
    point, distance, face, weights = ref.closest_point(p, v, faces())
    direction = (p - point) / distance[:, None]
    by_vertex = joined((point, distance, face, weights), face, faces())[:, 4:]
    return torch.cat([direction, (-by_vertex[..., None] * direction[:, None]).flatten(1)], -1)


def widen(x):
    return torch.cat([x, x[:, :2] * x[:, 1:]], -1)


OPS = {
    "point_distance": (
        lambda p, v: gt.point_distance(p[:4], v),
        lambda p, v: (p[:4] - v).square().sum(-1).sqrt(),
    ),
    "point_distance-broadcast": (
        lambda p, v: gt.point_distance(p[:, None], v, squared=True),
        lambda p, v: (p[:, None] - v).square().sum(-1),
    ),
    "knn": (lambda p, v: gt.knn(p, v, 2).distance, lambda p, v: ref.knn(p, v, 2)[0]),
    "knn-manhattan": (
        lambda p, v: gt.knn(p, v, 3, norm=1, squared=True).distance,
        lambda p, v: ref.knn(p, v, 3, 1)[0].square(),
    ),
    "knn-5d": (
        lambda p, v: gt.knn(widen(p), widen(v), 2).distance,
        lambda p, v: ref.knn(widen(p), widen(v), 2)[0],
    ),
    "PointIndex": (
        lambda p, v: gt.PointIndex(v, lengths=torch.tensor(3)).knn(p, squared=True).distance,
        lambda p, v: ref.knn(p, v[:3], 1)[0].square(),
    ),
    "closest_point": (closest(gt.closest_point), closest(ref.closest_point)),
    "point_face_distance": (
        lambda p, v: gt.point_face_distance(p, v, faces()),
        lambda p, v: ref.point_face(p, v, faces()).sqrt(),
    ),
    "MeshIndex": (
        lambda p, v: gt.MeshIndex(v * 1.1, faces()).refit(v).distance(p, squared=True),
        lambda p, v: ref.point_face(p, v, faces()),
    ),
    "signed_distance": (
        lambda p, v: gt.signed_distance(p, v, faces()),
        lambda p, v: ref.signed_distance(p, v, faces()),
    ),
    "face_point_distance": (
        lambda p, v: gt.face_point_distance(p, v, faces()),
        lambda p, v: ref.face_point(p, v, faces()).sqrt(),
    ),
    "point_edge_distance": (
        lambda p, v: gt.point_edge_distance(p, v, edges()),
        lambda p, v: ref.point_face(p, v, segments()).sqrt(),
    ),
    "edge_point_distance": (
        lambda p, v: gt.edge_point_distance(p, v, edges(), squared=True),
        lambda p, v: ref.face_point(p, v, segments()),
    ),
    "point_face_jacobian": (blocks, reference_blocks),
    "chamfer_loss": (
        gt.chamfer_loss,
        lambda p, v: ref.knn(p, v, 1)[0].square().mean() + ref.knn(v, p, 1)[0].square().mean(),
    ),
    "point_mesh_loss": (
        lambda p, v: gt.point_mesh_loss(p, v, faces()),
        lambda p, v: ref.point_face(p, v, faces()).mean() + ref.face_point(p, v, faces()).mean(),
    ),
}
OPS |= LOSSES | RAYS | CONTACTS | CLOUDS | SURFACES
PLAIN_TORCH = {"regularizers", "normals"}

BOTH = (0, 1)


def scalar(f):
    return lambda p, v: f(p, v).sin().sum()


def direction(x):
    return torch.arange(x.numel(), dtype=x.dtype).view(x.shape).cos()


def variants(x, *sizes):
    """Slightly different copies, along new leading axes."""
    x = x.expand(*sizes, *x.shape)
    return x + 0.01 * direction(x)


def backward(f, p, v):
    p, v = p.requires_grad_(), v.requires_grad_()
    scalar(f)(p, v).backward()
    return p.grad, v.grad


def double_backward(f, p, v):
    p, v = p.requires_grad_(), v.requires_grad_()
    gradients = torch.autograd.grad(scalar(f)(p, v), (p, v), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in gradients), (p, v))


def vjp(f, p, v):
    y, pull = func.vjp(f, p, v)
    return y, pull(direction(y))


def linearize(f, p, v):
    y, push = func.linearize(f, p, v)
    return y, push(direction(p), direction(v)), push(p, -v)


def dual(f, p, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(p, forward_ad.make_dual(v, direction(v)))))


def inference(f, p, v):
    with torch.inference_mode():
        return f(p.clone(), v.clone())


def nested_vmap(f, p, v):
    points, verts = variants(p, 2), variants(v, 3)
    return (
        func.vmap(func.vmap(f, (0, None)), (None, 0))(points, verts),
        func.vmap(func.vmap(f, (None, 2)), (1, None))(points.movedim(0, 1), verts.movedim(0, 2)),
        func.vmap(func.vmap(f, (1, 0)), (3, None))(variants(p, 3, 2).permute(2, 0, 3, 1), verts),
    )


def second_order(outer, inner):
    def run(f, p, v):
        def two_sums(p, v):  # The cost grows with the square of the number of outputs.
            y = f(p, v)
            return torch.stack([y.sum(), (y * direction(y)).sum()])

        return outer(inner(two_sums, BOTH), BOTH)(p, v)

    return run


def checkpointed(reentrant):
    return lambda f, p, v: backward(lambda p, v: checkpoint(f, p, v, use_reentrant=reentrant), p, v)


class Wrapped(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, p, v):
        return self.f(p, v)


# Each records a graph of an op. The graph must then have the op's derivatives.
RECORDERS = {
    "export": lambda f, p, v: torch.export.export(Wrapped(f), (p, v)).module(),
    "export_decomposed": lambda f, p, v: (
        torch.export.export(Wrapped(f), (p, v)).run_decompositions().module()
    ),
    "make_fx": lambda f, p, v: make_fx(lambda p, v: f(p, v))(p, v),
}

TRANSFORMS = {
    "value": lambda f, p, v: f(p, v),
    "backward": backward,
    "double_backward": double_backward,
    "grad": lambda f, p, v: func.grad(scalar(f), BOTH)(p, v),
    "vjp": vjp,
    "jvp": lambda f, p, v: func.jvp(f, (p, v), (direction(p), direction(v))),
    "jacrev": lambda f, p, v: (func.jacrev(f, BOTH)(p, v), func.jacrev(f, 1)(p, v)),
    "jacfwd": lambda f, p, v: (func.jacfwd(f, BOTH)(p, v), func.jacfwd(f, 0)(p, v)),
    "hessian": lambda f, p, v: func.hessian(scalar(f), BOTH)(p, v),
    "linearize": linearize,
    "nested_vmap": nested_vmap,
    "vmap_jacrev": lambda f, p, v: [
        func.vmap(func.jacrev(f, BOTH), dims)(*args)
        for dims, args in [((0, None), (variants(p, 2), v)), ((None, 0), (p, variants(v, 2)))]
    ],
    "grad_vmap": lambda f, p, v: func.grad(scalar(func.vmap(f, (0, None))), BOTH)(variants(p, 3), v),
    "rev_rev": second_order(func.jacrev, func.jacrev),
    "rev_fwd": second_order(func.jacrev, func.jacfwd),
    "fwd_rev": second_order(func.jacfwd, func.jacrev),
    "fwd_fwd": second_order(func.jacfwd, func.jacfwd),
    "third_order": lambda f, p, v: func.jacfwd(func.jacrev(func.grad(scalar(f), 1)), 1)(p, v),
    "dual": dual,
    "functional_jacobian": lambda f, p, v: [
        functional.jacobian(f, (p, v), vectorize=True, strategy=s) for s in ("reverse-mode", "forward-mode")
    ],
    "functional_hessian": lambda f, p, v: [
        functional.hessian(scalar(f), (p, v), vectorize=True, outer_jacobian_strategy=s)
        for s in ("reverse-mode", "forward-mode")
    ],
    "checkpoint": checkpointed(False),
    "checkpoint_reentrant": checkpointed(True),
    "inference_mode": inference,
}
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


@pytest.mark.parametrize(
    "transform",
    [
        name if name in FIRST_ORDER else pytest.param(name, marks=pytest.mark.one_back_end)
        for name in TRANSFORMS
    ],
)
@pytest.mark.parametrize("op", OPS)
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
    whole = op not in SURFACES or torch_compiles_jvp_through(lambda x: x[x > 0].sum())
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
