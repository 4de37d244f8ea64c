import json
import math
from functools import partial

import pytest
import torch
from torch.func import grad, hessian, jacrev, vmap
from torch.testing import assert_close

from geomtaichi.losses.distances import chamfer_loss, point_mesh_loss
from geomtaichi.mesh.primitives import ico_sphere
from tests.support import DATA

CASES = json.loads((DATA / "cases.json").read_text())
FACES = ico_sphere(0).faces[:9]

# Both take (points, verts): for chamfer_loss the vertices are just a second cloud.
LOSSES = {"chamfer": chamfer_loss, "point_mesh": partial(point_mesh_loss, faces=FACES)}
both_losses = pytest.mark.parametrize("name", LOSSES)
OPTIONS = [{}, {"squared": False}, {"robust": "huber", "scale": 0.5, "trim": 0.2}, {"point_reduction": "max"}]


@pytest.fixture
def shapes():
    verts = ico_sphere(0, dtype=torch.float64).verts
    return torch.randn(7, 3, dtype=torch.float64), verts + 0.1 * torch.randn_like(verts)


def all_pairs(name, points, verts):
    """Squared distances from every point to every vertex, or to every face."""
    if name == "chamfer":
        return (points[:, None] - verts).square().sum(-1)
    start = verts[FACES]
    side, offset = start.roll(-1, 1) - start, points[:, None, None] - start
    along = ((offset * side).sum(-1) / side.square().sum(-1)).clamp(0, 1)
    to_rim = (offset - along[..., None] * side).square().sum(-1).amin(-1)
    normal = torch.linalg.cross(side[:, 0], side[:, 1])
    above = ((offset * torch.linalg.cross(normal[:, None], side)).sum(-1) > 0).all(-1)
    return torch.where(above, (offset[:, :, 0] * normal).sum(-1).square() / normal.square().sum(-1), to_rim)


def nearest(name, points, verts):
    pairs = all_pairs(name, points, verts)
    return pairs.amin(1), pairs.amin(0)


@pytest.mark.parametrize("case", [c for c in CASES if c["op"] == "chamfer"], ids=lambda case: case["name"])
def test_chamfer_cases(case):
    x, y = (torch.tensor(case[key], dtype=getattr(torch, case["dtype"])) for key in ("p1", "p2"))
    assert_close(chamfer_loss(x, y).item(), case["expected"], rtol=case["rtol"], atol=case["atol"])


@both_losses
def test_values_gradients_and_hessians_match_brute_force(name, shapes):
    def reference(points, verts):
        return sum(values.mean() for values in nearest(name, points, verts))

    for transform in (lambda f, _: f, jacrev, hessian):
        assert_close(transform(LOSSES[name], (0, 1))(*shapes), transform(reference, (0, 1))(*shapes))


@both_losses
def test_directions_and_reductions(name, shapes):
    loss, (there, back) = partial(LOSSES[name], *shapes), nearest(name, *shapes)
    forward, backward = ("x_to_y", "y_to_x") if name == "chamfer" else ("points_to_mesh", "mesh_to_points")
    assert_close(loss(direction=forward, squared=False), there.sqrt().mean())
    assert_close(loss(direction=backward, point_reduction="sum"), back.sum())
    assert_close(loss(point_reduction="max", squared=False), torch.cat([there, back]).max().sqrt())


@both_losses
def test_weights(name, shapes):
    there, back = nearest(name, *shapes)
    first, second = torch.rand_like(there).requires_grad_(), torch.arange(len(back)) % 2 == 0
    keys = ("x_weights", "y_weights") if name == "chamfer" else ("weights", "face_weights")
    loss = LOSSES[name](*shapes, **dict(zip(keys, (first, second))))
    expected = (first * there).sum() / first.sum() + back[second].mean()
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, first), torch.autograd.grad(expected, first))
    assert_close(LOSSES[name](*shapes, **{keys[0]: 0 * first}), back.mean())
    with pytest.raises(ValueError, match=f"{keys[0]} must not be negative"):
        vmap(lambda weights: LOSSES[name](*shapes, **{keys[0]: weights}))(torch.stack([first, -first]))


@pytest.mark.parametrize(
    ("robust", "near", "far"),
    [
        ("huber", 1, 20),
        ("cauchy", 4 * math.log(1.25), 4 * math.log(10)),
        ("welsch", 4 - 4 * math.exp(-0.25), 4 - 4 * math.exp(-9)),
    ],
)
def test_robust_penalties(robust, near, far):
    x, y = torch.tensor([[0.0], [1], [6]], requires_grad=True), torch.zeros(1, 1)
    loss = chamfer_loss(x, y, direction="x_to_y", robust=robust, scale=2.0, point_reduction="sum")
    assert_close(loss.item(), float(near + far), rtol=1e-6, atol=0)
    assert torch.autograd.grad(loss, x)[0][0] == 0


def test_trimming_drops_the_farthest_of_each_cloud_but_never_a_nan():
    x, y = torch.tensor([[1.0, 50, 2, 3, 90], [1, 2, 70, 80, 90]])[..., None], torch.zeros(1, 1)
    loss = partial(chamfer_loss, y=y, direction="x_to_y", squared=False, reduction="none")
    assert loss(x, x_lengths=torch.tensor([5, 3]), trim=0.4).tolist() == [2, 1.5]
    assert loss(x, trim=0.99).tolist() == [1, 1]
    x[0, 1] = torch.nan
    assert loss(x, trim=0.4).isnan().tolist() == [True, False]


@both_losses
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_ragged_batches_and_vmap_agree_with_a_loop(name, options, shapes):
    points, verts = (torch.stack([rows, rows.flip(1)]) for rows in shapes)
    points[1, 4:] = torch.nan
    lengths, faces = torch.tensor([7, 4]), torch.stack([FACES, FACES])
    faces[0, 5:] = -1

    def loss(points, verts, lengths, faces, **more):
        if name == "chamfer":
            return chamfer_loss(points, verts, x_lengths=lengths, **options, **more)
        return point_mesh_loss(points, verts, faces, lengths=lengths, **options, **more)

    batch = points, verts, lengths, faces
    items = [(points[0], verts[0], None, FACES[:5]), (points[1, :4], verts[1], None, FACES)]
    expected = torch.stack([loss(*item) for item in items])
    assert_close(loss(*batch, reduction="none"), expected)
    assert_close(vmap(loss)(*batch), expected)
    gradients = torch.stack([grad(loss, 1)(*item) for item in items])
    assert_close(vmap(jacrev(loss, 1))(*batch), gradients)
    assert_close(grad(loss, 1)(*batch), gradients / 2)
    assert (grad(loss)(*batch)[1, 4:] == 0).all()


@both_losses
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_losses_are_homogeneous(name, scale, shapes):
    points, verts = (rows.float() for rows in shapes)
    scaled = LOSSES[name](points * scale, verts * scale, robust="welsch", scale=scale)
    assert_close(
        scaled / scale**2, LOSSES[name](points, verts, robust="welsch", scale=1.0), rtol=1e-6, atol=0
    )


@both_losses
def test_empty_clouds_and_perfect_matches(name, shapes):
    points, verts = shapes
    one_way = "x_to_y" if name == "chamfer" else "points_to_mesh"
    assert LOSSES[name](points[:0], verts, direction=one_way) == 0
    assert LOSSES[name](points[:0], verts) == torch.inf
    assert LOSSES[name](points[:0], verts, robust="welsch", scale=1.0) == torch.inf
    assert grad(LOSSES[name])(verts.clone(), verts, squared=False).isfinite().all()


@both_losses
def test_losses_compile_without_graph_breaks(name, shapes):
    points, verts = shapes[0].requires_grad_(), shapes[1]
    loss = partial(LOSSES[name], **OPTIONS[2])
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: loss(*inputs), fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(points, verts), points)[0], grad(loss)(points, verts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"robust": "welsch"}, "robust and scale"),
        ({"robust": "huber", "scale": 0.0}, "scale must be positive"),
        ({"trim": 1.0}, "trim must lie in"),
        ({"direction": "forward"}, "direction must be one of"),
        ({"x_lengths": torch.tensor(8)}, r"x_lengths must lie in \[0, 7\]"),
        ({"y_weights": torch.ones(7)}, "y_weights must have shape"),
    ],
)
def test_bad_options_are_refused(options, message, shapes):
    with pytest.raises(ValueError, match=message):
        chamfer_loss(*shapes, **options)


def test_weights_must_broadcast_with_both_clouds(shapes):
    with pytest.raises(ValueError, match=r"weights has \(3,\), the geometry has \(2,\)"):
        chamfer_loss(shapes[0], shapes[1].expand(2, -1, -1), x_weights=torch.ones(3, 7))
