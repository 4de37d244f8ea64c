"""The faults that wrapping Taichi kernels for torch is known for, and the cost of a transform."""

import warnings

import pytest
import torch
from torch import func

import geomtaichi as gt
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.launch import compiles, launches
from tests.support import scenes

# One point at distance 5 from its target, so the gradient is known exactly.
OPS = {
    "paired": lambda p, v: gt.point_distance(p, v[:1]),
    "knn": lambda p, v: gt.knn(p, v).distance,
    "face": lambda p, v: gt.point_face_distance(p, v, torch.tensor([[0, 1, 2]])),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def leaves():
    return torch.tensor([[-3.0, -4, 0]], requires_grad=True), torch.eye(3).index_fill(
        0, torch.tensor(0), 0
    ).requires_grad_()


def assert_gradient(got, factor):
    torch.testing.assert_close(got, factor * torch.tensor([-0.6, -0.8, 0]))


@each_op
def test_gradients_are_not_doubled_and_backward_is_reentrant(op, device):
    p, v = leaves()
    distance = op(p, v).sum()
    for times in 1, 2, 3:
        distance.backward(retain_graph=True)
        assert_gradient(p.grad[0], times)
        assert_gradient(v.grad[0], -times)


@each_op
def test_gradients_pass_through_intermediates_in_silence(op, device, capfd):
    p, v = leaves()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        middle = p * 2
        first, second = op(middle, v + 0), op(middle.flip(0), v)
        by_middle, by_point = torch.autograd.grad((first * second).sum(), (middle, p))
    assert_gradient(by_middle[0], 20)
    assert_gradient(by_point[0], 40)
    assert capfd.readouterr() == ("", "")


@each_op
def test_inputs_and_their_grad_are_left_alone(op, device):
    p, v = leaves()
    v.grad = torch.full_like(v, 7)
    torch.autograd.grad(op(p, v).sum(), (p, v))
    assert p.grad is None and v.grad.eq(7).all()
    assert all(torch.equal(x, y) and x._version == 0 for x, y in zip((p, v), leaves()))


@each_op
def test_a_change_before_backward_is_an_error(op, device):
    p, v = leaves()
    distance = op(p, v)
    v.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        distance.sum().backward()


def test_a_returned_index_may_be_edited_before_backward(device):
    p, v = leaves()
    found = gt.knn(p, v)
    found.index.fill_(10**9)
    assert_gradient(torch.autograd.grad(found.distance.sum(), v)[0][0], -1)


def test_launches_do_not_grow_with_vmap_and_a_shared_mesh_is_built_once(device, monkeypatch):
    from geomtaichi_kernels.tree import build

    trees, allocate = [], build.allocate
    monkeypatch.setattr(build, "allocate", lambda *a: trees.append(allocate(*a)) or trees[-1])
    verts, faces = scenes.sphere()

    def count(size):
        launches.clear()
        jacobian = func.jacrev(gt.point_face_distance, (0, 1))
        func.vmap(func.vmap(jacobian, (0, None, None)), (None, 0, None))(
            torch.randn(size, 4, 3), torch.stack([verts] * 2), faces
        )
        return dict(launches)

    assert count(2) == count(30)
    assert [info.shape[:-1].numel() for _, info in trees] == [2, 2]


def test_only_wanted_gradients_are_computed(device):
    p, v = leaves()
    launches.clear()
    OPS["face"](p, v.detach()).backward()
    assert launches["faces_adjoint"] == 1


def test_new_sizes_do_not_recompile(device):
    """A kernel has a variant for small inputs, and one each for sparse and dense queries."""

    def work(level, count, k):
        verts, faces = gt.ico_sphere(level, device=device)
        points = torch.randn(*count, 3, requires_grad=True)
        (
            gt.point_face_distance(points, verts, faces).sum() + gt.knn(points, verts, k).distance.sum()
        ).backward()

    work(0, (3,), 2)
    work(5, (500,), 2)
    work(5, (12_000,), 2)
    work(4, (12_000,), 2)
    work(4, (12_000,), 1 + 4 * 16)
    before = compiles.total()
    work(4, (3000,), 40)
    work(5, (700,), 70)
    work(1, (5, 2, 70), 7)
    assert compiles.total() == before


def everything(points, verts, faces):
    points, verts = points.clone().requires_grad_(), verts.clone().requires_grad_()
    found, near = gt.closest_point(points, verts, faces), gt.knn(points, verts, 3)
    loss = found.distance.sum() + found.point.square().sum() + near.distance.sum()
    return *found, *near, *torch.autograd.grad(loss, (points, verts))


def test_results_do_not_depend_on_the_number_of_threads():
    verts, faces = gt.ico_sphere(4)
    points, threads = torch.randn(3, 4000, 3), torch.get_num_threads()
    try:
        results = []
        for count in 1, 2, 2:
            torch.set_num_threads(count)
            results.append(everything(points, verts, faces))
            assert backend.active(points.device).threads == count
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*results))


def test_deterministic_mode_is_repeatable(device):
    verts, faces = gt.ico_sphere(1, device=device)
    points = torch.randn(2, 3000, 3)
    expected = everything(points, torch.stack([verts, verts * 2])[:, None], faces)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (
            everything(points, torch.stack([verts, verts * 2])[:, None], faces) for _ in range(2)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype, device):
    verts, faces = scenes.sphere()
    points = torch.randn(7, 3)

    def work():
        return *everything(points, verts, faces), func.hessian(
            lambda p: gt.point_face_distance(p, verts, faces).sum()
        )(points)

    with torch.autocast(device.type, dtype=dtype):
        got = work()
    torch.testing.assert_close(got, work())


@each_op
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_expanded_input_counts_once_for_each_copy(op, deterministic, device):
    p, v = leaves()
    torch.use_deterministic_algorithms(deterministic)
    try:
        op(p.detach().expand(4, 1, 3), v).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_gradient(v.grad[0], -4)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, shared: gt.point_distance(x, shared[0]),
        lambda x, shared: gt.point_distance(x[:, None], shared[:1]),
        lambda x, shared: gt.knn(x, shared[:1]).distance,
        lambda x, shared: gt.knn(shared[:1], x[:30_000], 30_000).distance,
        lambda x, shared: gt.knn(x.repeat(1, 2), shared[:1].repeat(1, 2)).distance / 2**0.5,
        lambda x, shared: gt.point_face_distance(x, shared, torch.tensor([[0, 1, 2]])),
        lambda x, shared: gt.face_point_distance(shared[:1], x, torch.zeros_like(x, dtype=torch.int64)),
    ],
    ids=["paired", "batch", "knn", "query", "knn-6d", "faces", "from-faces"],
)
def test_a_long_sum_of_gradients_does_not_drift(op, device):
    shared = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]], requires_grad=True)
    op(torch.tensor([-3.0, -4, 0]).repeat(300_000, 1), shared).mean().backward()
    torch.testing.assert_close(shared.grad[0], torch.tensor([0.6, 0.8, 0]), rtol=1e-6, atol=0)
