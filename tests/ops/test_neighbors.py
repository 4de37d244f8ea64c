import math

import pytest
import torch

import geomtaichi as gt
from geomtaichi.ops.neighbors import first_within
from geomtaichi_kernels.search import queues, scan
from tests.support import reference as ref


@pytest.fixture(autouse=True, params=["small", "large"])
def size_class(request, monkeypatch):
    """A GPU has one search for small clouds, and another with sorted queries for large ones."""
    if request.param == "large":
        monkeypatch.setattr(scan, "MOST_POINTS", -1)
        monkeypatch.setattr(queues, "LEAST_SORTED", 1)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("k", [1, 2, 16, 17, 70])
@pytest.mark.parametrize("dimensions", [1, 2, 3, 4, 33])
def test_lattices_with_duplicates_give_exact_ties(dimensions, k, norm, device):
    queries, points = (torch.randint(-4, 5, (count, dimensions)).float() for count in (71, 700))
    distance, index = ref.knn(queries, points, k, norm)
    found = gt.knn(queries, points, k, norm=norm)
    assert torch.equal(found.index, index)
    torch.testing.assert_close(found.distance, distance, rtol=2e-7, atol=0)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 5000), (1e30, 0), (1e-30, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dimensions", [3, 6])
def test_any_scale(dimensions, dtype, scale, shift, device):
    queries, points = ((torch.randn(count, dimensions, dtype=dtype) + shift) * scale for count in (50, 3000))
    found = gt.knn(queries, points, 5)
    rtol = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        found.distance.double(), ref.knn(queries.double(), points.double(), 5)[0], rtol=rtol, atol=0
    )
    assert torch.equal(gt.point_distance(queries[:, None], points[found.index]), found.distance)


@pytest.mark.parametrize("dimensions", [3, 5])
def test_one_far_outlier_or_query_spoils_nothing(dimensions, device):
    queries, points = torch.randn(20, dimensions), torch.randn(200, dimensions)
    queries[0] = 1e30
    for points[0] in 0, -1e20:
        expected = ref.knn(queries.double(), points.double(), 3)[0]
        torch.testing.assert_close(gt.knn(queries, points, 3).distance.double(), expected, rtol=5e-7, atol=0)
    origin = torch.zeros(1, dimensions)
    assert [gt.knn(origin + 1, origin, radius=r).index.item() for r in (1, 3)] == [-1, 0]


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("dimensions", [3, 5])
def test_radius_includes_a_reported_distance(dimensions, norm, device):
    queries, points = torch.randn(30, dimensions), torch.randn(300, dimensions)
    full = gt.knn(queries, points, 20, norm=norm)
    for radius in [0.0, *full.distance[:, 7].tolist()]:
        found, within = gt.knn(queries, points, 20, radius=radius, norm=norm), full.distance <= radius
        assert torch.equal(found.index, full.index.where(within, -1))
        assert torch.equal(found.distance, full.distance.where(within, math.inf))


@pytest.mark.parametrize("dimensions", [2, 3, 5])
def test_ragged_batches_broadcast(dimensions, device):
    queries, points = torch.randn(2, 1, 9, dimensions), torch.randn(4, 600, dimensions)
    lengths = torch.tensor([600, 3, 0, 77])
    points[torch.arange(600) >= lengths[:, None]] = math.nan
    found = gt.knn(queries.requires_grad_(), points.requires_grad_(), 5, lengths=lengths)
    total = 0
    for j, length in enumerate(lengths):
        distance, index = ref.knn(queries[:, 0], points[j, :length], 5)
        assert torch.equal(found.index[:, j, :, :length], index)
        assert (
            found.index[:, j, :, length:].eq(-1).all() and found.distance[:, j, :, length:].isposinf().all()
        )
        total = total + distance.sum()
    got = torch.autograd.grad(found.distance.sum(), (queries, points))
    torch.testing.assert_close(got, torch.autograd.grad(total, (queries, points)))


def test_k_as_large_as_the_cloud(device):
    queries, points = torch.randn(3, 3).double(), torch.randn(1000, 3).double()
    assert torch.equal(gt.knn(queries, points, 1000).index, ref.knn(queries, points, 1000)[1])


@pytest.mark.parametrize("dimensions", [3, 4])
def test_first_within_is_strict_and_in_index_order(dimensions, device):
    queries, points = (torch.randint(-5, 6, (count, dimensions)).float() for count in (40, 500))
    inside = (queries[:, None] - points).square().sum(-1) < 9
    first = (~inside).argsort(dim=1, stable=True)[:, :9]
    assert torch.equal(first_within(queries, points, 9, 3.0).index, first.where(inside.gather(1, first), -1))


@pytest.mark.parametrize("norm", [1, 2])
def test_the_gradient_at_distance_zero_is_zero(norm, device):
    points = torch.randn(10, 3)
    assert not torch.func.jacrev(lambda q: gt.knn(q, points, norm=norm).distance)(points).any()
    assert not torch.func.jacfwd(gt.point_distance)(points, points.clone()).any()
    hessian = torch.func.hessian(lambda q: gt.knn(q, points, squared=True).distance.sum())(points[:1])
    assert torch.equal(hessian.view(3, 3), 2 * torch.eye(3))


@pytest.mark.parametrize(
    "shapes", [[(3,), (3,)], [(5, 1), (1,)], [(2, 1, 7), (4, 7)], [(3, 1, 4, 2), (2, 1, 2)], [(0, 3), (3,)]]
)
def test_point_distance_broadcasts(shapes, device):
    x, y = (torch.randn(shape, requires_grad=True) for shape in shapes)
    got, expected = gt.point_distance(x, y), (x - y).norm(dim=-1)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        torch.autograd.grad(got.sum(), (x, y)), torch.autograd.grad(expected.sum(), (x, y))
    )


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_point_distance_whose_square_is_out_of_range(size, device):
    gradient, distance = torch.func.grad_and_value(gt.point_distance)(
        torch.tensor([3.0, 4]) * size, torch.zeros(2)
    )
    torch.testing.assert_close((distance / size, gradient), (torch.tensor(5.0), torch.tensor([0.6, 0.8])))


def farthest(points, k, start):
    chosen = [start] if len(points) else []
    while len(chosen) < min(k, len(points)):
        gaps = (points[:, None] - points[chosen]).square().sum(-1).amin(1)
        gaps[chosen] = -1
        chosen.append(int(gaps.argmax()))
    return chosen + [-1] * (k - len(chosen))


@pytest.mark.parametrize("dimensions", [1, 3, 7])
def test_farthest_points(dimensions, device):
    points = torch.randint(-6, 7, (4, 90, dimensions)).float()
    lengths, start = torch.tensor([90, 5, 0, 33]), torch.tensor([0, 4, 0, 20])
    got = gt.farthest_points(points * 2.0**-70, 25, lengths=lengths, start=start)
    assert got.tolist() == [farthest(p[:n], 25, int(s)) for p, n, s in zip(points, lengths, start)]
    assert gt.farthest_points(points[0], 4, start=3).tolist() == farthest(points[0], 4, 3)
    with pytest.raises(ValueError, match="start must index"):
        gt.farthest_points(points, 4, start=90)
    points[0, 5] = math.inf
    assert gt.farthest_points(points[0], 2).tolist() == [-1, -1]
