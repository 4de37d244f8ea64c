"""Calls that are planned once for each shape must follow the values of every later call."""

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.runtime import backend, replay
from geomtaichi_kernels.search.probe import Probe
from tests.support import reference as ref

ROUNDS = 5


@pytest.fixture
def plans():
    found = backend.active(torch.device("cpu")).plans
    found.clear()
    return found


def recordings(plans):
    return sum(isinstance(plan, replay.Recording) for plan in plans.values())


@pytest.mark.parametrize("batch", [(), (3,)])
def test_values_and_gradients_follow_new_tensors(plans, batch):
    (rest, faces), results = gt.ico_sphere(1, dtype=torch.float64), []
    for _ in range(ROUNDS):
        points = torch.randn(40, 3, dtype=torch.float64, requires_grad=True)
        verts = (rest + 0.1 * torch.randn(*batch, *rest.shape)).requires_grad_()
        for squares in (
            gt.point_face_distance(points, verts, faces, squared=True),
            ref.point_face(points.expand(*batch, -1, -1), verts, faces),
        ):
            results.append((squares, *torch.autograd.grad(squares.sum(), (points, verts))))
    assert recordings(plans) == len(plans) == 3  # The search, the evaluation and the adjoint.
    torch.testing.assert_close(results[::2], results[1::2])  # Nor was an earlier result written over.


def test_a_replay_plans_nothing(plans, monkeypatch):
    searches, search = [], Probe.search.__func__
    monkeypatch.setattr(Probe, "search", classmethod(lambda *args: searches.append(1) or search(*args)))
    for _ in range(ROUNDS):
        gt.knn(torch.rand(30, 3), torch.rand(50, 3), 4)
    assert len(searches) == 2


def test_one_tensor_as_both_inputs_is_another_call(plans):
    for same in [True] * 3 + [False] * 3 + [True]:
        points = torch.rand(1100, 3)
        queries = points if same else torch.rand(1100, 3)
        torch.testing.assert_close(tuple(gt.knn(queries, points, 2)), ref.knn(queries, points, 2))
    assert recordings(plans) == 4


def test_an_expanded_input_is_not_a_broadcast_one(plans):
    """The kernels read the same memory for both, but their gradients differ in shape."""
    (rest, faces), points = gt.ico_sphere(1, dtype=torch.float64), torch.randn(3, 40, 3, dtype=torch.float64)
    for size in [1] * 3 + [3] * 3 + [1]:
        verts = rest.expand(size, -1, -1).requires_grad_()
        got, expected = (
            torch.autograd.grad(squares.sum(), verts)
            for squares in (
                gt.point_face_distance(points, verts, faces, squared=True),
                ref.point_face(points, verts.expand(3, -1, -1), faces),
            )
        )
        torch.testing.assert_close(got, expected)


def test_bad_faces_still_raise_and_lose_nothing(plans):
    (verts, faces), points = gt.ico_sphere(1), torch.randn(40, 3)
    *_, expected = (gt.point_face_distance(points, verts, faces) for _ in range(ROUNDS))
    with pytest.raises(ValueError, match="faces must lie in"):
        gt.point_face_distance(points, verts, faces + 1)
    assert torch.equal(gt.point_face_distance(points, verts, faces), expected)


def test_work_in_torch_is_never_replayed(plans):
    for _ in range(ROUNDS):
        queries, points = torch.rand(2, 30, 8)
        torch.testing.assert_close(tuple(gt.knn(queries, points, 2)), ref.knn(queries, points, 2))
    assert (recordings(plans), len(plans)) == (1, 2)


def test_memory_is_bounded(plans):
    for count in range(1, 2 * replay.MOST_CALLS):
        gt.knn(torch.rand(count, 3), torch.rand(5, 3))
    assert len(plans) == replay.MOST_CALLS
    plans.clear()
    for _ in range(ROUNDS):
        gt.knn(torch.rand(5, 3), torch.rand(100_000, 3))
    assert (recordings(plans), len(plans)) == (1, 2)  # The tree is too large to keep.
