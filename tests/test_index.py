import copy
import io
import math
import pickle

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.runtime.launch import launches
from tests.support import scenes


def equal(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


def builds():
    return launches["build_wide"] + launches["fill_leaves"]


def test_an_index_is_built_once(device):
    verts, faces = scenes.sphere()
    points, batch = torch.randn(2, 3, 30, 3), torch.stack([verts, verts * 2, verts + 1])
    mesh, cloud = gt.MeshIndex(batch, faces), gt.PointIndex(batch, lengths=torch.tensor(100))
    before = builds()
    got = *mesh.closest_point(points), *cloud.knn(points, 3), torch.func.vmap(mesh.contains)(points)
    assert builds() == before
    expected = (
        *gt.closest_point(points, batch, faces),
        *gt.knn(points, batch[:, :100], 3),
        gt.contains(points, batch, faces),
    )
    assert equal(got, expected)


def step(verts):
    verts.grad = torch.randn_like(verts)
    torch.optim.SGD([verts], lr=0.3).step()


@pytest.mark.parametrize(
    "change", [step, lambda v: v.data.mul_(-3), lambda v: setattr(v, "data", torch.randn(200, 3))]
)
def test_an_index_follows_changes_in_place(change, device):
    verts, faces = scenes.sphere()
    points, verts = torch.randn(50, 3), verts.requires_grad_()
    mesh, cloud = gt.MeshIndex(verts, faces), gt.PointIndex(verts)
    for _ in range(2):
        mesh.signed_distance(points)
        change(verts)
        got = mesh.signed_distance(points), cloud.knn(points, 2).distance
        expected = gt.signed_distance(points, verts, faces), gt.knn(points, verts, 2).distance
        assert equal(got, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(a.sum() + b.sum(), verts) for a, b in (got, expected))
        )


def test_an_index_follows_its_integer_tensors_and_rebuilds_once(device):
    verts, faces = scenes.sphere()
    points, lengths = torch.randn(50, 3), torch.tensor(5)
    with torch.inference_mode():
        mesh, cloud = gt.MeshIndex(verts, faces), gt.PointIndex(verts, lengths=lengths)
    faces[30:] = -1
    lengths += 60
    expected = gt.signed_distance(points, verts, faces), gt.knn(points, verts[:65]).index
    before = builds()
    for _ in range(3):
        assert equal((mesh.signed_distance(points), cloud.knn(points).index), expected)
    assert builds() == before + 2
    faces[0, 0] = 10**6
    for attempt in mesh.refit, lambda: mesh.distance(points):
        with pytest.raises(ValueError, match="faces must lie in"):
            attempt()


@pytest.mark.parametrize(
    "move",
    [
        lambda v: v + 0.1 * v.sin(),
        torch.randn_like,
        lambda v: v * 1e20,
        lambda v: v * 1e-20,
        torch.Tensor.double,
    ],
)
def test_refit_is_exact_after_any_move(move, device):
    verts, faces = scenes.sphere()
    moved = move(verts).requires_grad_()
    points = (moved + 0.1 * moved.roll(1, 0)).detach()
    mesh, cloud = gt.MeshIndex(verts, faces), gt.PointIndex(verts)
    assert mesh.refit(moved) is mesh and cloud.refit(moved).points is moved
    assert equal(cloud.knn(points, 4), gt.knn(points, moved, 4))
    distances = mesh.distance(points), gt.point_face_distance(points, moved, faces)
    assert torch.equal(*distances)
    torch.testing.assert_close(*(torch.autograd.grad(distance.sum(), moved) for distance in distances))


def test_refit_into_and_out_of_nan(device):
    verts, faces = scenes.sphere()
    points, mesh = torch.randn(5, 3), gt.MeshIndex(verts, faces)
    assert mesh.refit(verts.index_fill(0, torch.tensor(100), math.nan)).distance(points).isnan().all()
    assert torch.equal(mesh.refit(verts).distance(points), gt.point_face_distance(points, verts, faces))
    with pytest.raises(ValueError, match=r"verts must have shape \(162, 3\)"):
        mesh.refit(verts[1:])
    assert mesh.verts is verts


def test_a_result_keeps_its_gradient_after_a_refit(device):
    verts, faces = scenes.sphere()
    points, mesh = torch.randn(9, 3, requires_grad=True), gt.MeshIndex(verts, faces)
    distance = mesh.distance(points)
    mesh.refit(verts * 3)
    expected = gt.point_face_distance(points, verts, faces)
    assert equal(*(torch.autograd.grad(d.sum(), points) for d in (distance, expected)))


def through_torch_save(index):
    file = io.BytesIO()
    torch.save(index, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save]
)
def test_copies_are_independent(clone, device):
    verts, faces = scenes.sphere()
    points, verts = torch.randn(20, 3), verts.requires_grad_() * 1
    mesh, cloud = gt.MeshIndex(verts, faces), gt.PointIndex(verts, lengths=torch.tensor(50))
    expected = mesh.distance(points), cloud.knn(points).index
    mesh, cloud = clone(mesh), clone(cloud)
    verts.data.zero_()
    assert equal((mesh.distance(points), cloud.knn(points).index), expected)


def test_to_and_mixed_precision(device):
    verts, faces = scenes.sphere()
    points, mesh = torch.randn(20, 3).double(), gt.MeshIndex(verts.requires_grad_(), faces)
    expected = gt.point_face_distance(points, verts.double(), faces)
    gradient = torch.autograd.grad(expected.sum(), verts)
    for dtype in torch.float32, torch.float64:
        index = mesh.to(device, dtype)
        assert index is mesh and index.dtype == dtype
        assert torch.equal(index.distance(points), expected)
        torch.testing.assert_close(torch.autograd.grad(index.distance(points).sum(), verts), gradient)
    assert mesh.to("cpu").faces.device.type == "cpu"


def test_high_dimensional_index(device):
    queries, points = torch.randn(5, 8), torch.randn(40, 8)
    assert equal(gt.PointIndex(points * 2).refit(points).knn(queries, 3), gt.knn(queries, points, 3))


def test_refit_inside_transforms_again_and_again(device):
    verts, faces = scenes.box()
    points, mesh = torch.randn(3, 3) - 2, gt.MeshIndex(verts, faces)
    expected = torch.func.hessian(lambda v: gt.point_face_distance(points, v, faces).sum())(verts)
    for _ in range(2):
        torch.testing.assert_close(
            torch.func.hessian(lambda v: mesh.refit(v).distance(points).sum())(verts), expected
        )
        mapped = torch.func.vmap(lambda v: mesh.refit(v).distance(points))(torch.stack([verts * 2, verts]))
        assert torch.equal(mesh.refit(verts).distance(points), mapped[1])


def test_a_shallow_copy_keeps_the_graph(device):
    verts = torch.randn(5, 3, requires_grad=True)
    distance = copy.copy(gt.PointIndex(verts * 2)).knn(torch.zeros(1, 3)).distance
    torch.testing.assert_close(torch.autograd.grad(distance.sum(), verts)[0].norm(), torch.tensor(2.0))


KINDS = {
    "mesh": (lambda x: gt.MeshIndex(x, scenes.box()[1], frozen=True), "verts", gt.MeshIndex.signed_distance),
    "cloud": (lambda x: gt.PointIndex(x, frozen=True), "points", lambda index, p: index.knn(p).distance),
}


PLAIN = {
    "mesh": lambda p, x: gt.signed_distance(p, x, scenes.box()[1]),
    "cloud": lambda p, x: gt.knn(p, x).distance,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_index_follows_only_a_refit(kind, device):
    (make, name, query), points, verts = KINDS[kind], torch.randn(30, 3) + 1, scenes.box()[0]
    index, expected = make(verts), PLAIN[kind](points, verts)
    verts += 1
    for same in index, copy.copy(index), pickle.loads(pickle.dumps(index)), copy.copy(index).double():
        getattr(same, name).mul_(3)
        torch.testing.assert_close(query(same, points).float(), expected)
    index, expected = index.refit(verts), PLAIN[kind](points, verts)
    verts += 1
    assert torch.equal(query(index.refit(), points), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_index_is_differentiable_in_the_original(kind):
    (make, _, query), points, verts = KINDS[kind], torch.randn(30, 3) + 1, scenes.box()[0].requires_grad_()
    index, expected = make(verts), torch.autograd.grad(PLAIN[kind](points, verts).sum(), verts)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(query(index, points).sum(), verts), expected)
