import copy
import pickle

import pytest
import torch

import geomtaichi as gt
from tests.support import scenes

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
    for same in index, copy.copy(index), pickle.loads(pickle.dumps(index)), index.to(torch.float64):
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
