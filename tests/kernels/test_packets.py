"""The CPU's paths for large inputs give just what its paths for small ones do."""

import math
from types import SimpleNamespace

import pytest
import torch

import geomtaichi as gt
from geomtaichi.ops.neighbors import nearest_both_ways
from geomtaichi_kernels.runtime import backend, launch
from geomtaichi_kernels.search import candidates, farthest, schedule
from geomtaichi_kernels.tree import build
from tests.support import reference as ref
from tests.support import scenes

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_same_alone(monkeypatch, work):
    monkeypatch.setattr(schedule, "dense", lambda *_: False)
    alone = work()
    monkeypatch.setattr(schedule, "dense", lambda *_: True)
    for fits in False, True:  # Whichever processor this is.
        monkeypatch.setattr(schedule, "ROW_FITS_REGISTER", fits)
        packed = work()
        torch.testing.assert_close(tuple(packed), tuple(alone), rtol=0, atol=0, equal_nan=True)
    return packed


def spoil(queries):
    queries[..., 3, 0], queries[..., 40, 1], queries[..., 41, :] = math.nan, math.inf, 1e30
    return queries


@DTYPES
@pytest.mark.parametrize(
    ("k", "norm", "radius"), [(1, 2, None), (1, 1, 1.0), (5, 2, 2.0), (16, 1, None), (30, 2, None)]
)
def test_neighbors_on_a_lattice_with_repeats(dtype, k, norm, radius, monkeypatch):
    queries = spoil(torch.randint(-12, 13, (2, 1, 1003, 3)).to(dtype) / 2)
    points, lengths = torch.randint(-5, 6, (3, 3000, 3)).to(dtype), torch.tensor([3000, 0, 9])
    found = assert_same_alone(
        monkeypatch, lambda: gt.knn(queries, points, k, lengths=lengths, radius=radius, norm=norm)
    )
    distance, index = ref.knn(queries[0, 0, 50:250], points[0], k, norm)
    assert torch.equal(found.index[0, 0, 50:250], index.where(distance <= (radius or math.inf), -1))


@DTYPES
@pytest.mark.parametrize(
    "mesh", [scenes.sphere, scenes.duplicates, scenes.lattice, scenes.collapsed, gt.samples.dolphin]
)
def test_faces_from_on_near_and_far(dtype, mesh, monkeypatch):
    verts, faces = mesh()
    verts = verts.to(dtype)
    corners = verts[faces[torch.randint(len(faces), (700,))]]
    on = torch.cat([corners[:, 0], corners[:, :2].mean(1), corners.mean(1)])
    queries = spoil(torch.cat([on + size * torch.randn_like(on) for size in (0, 1e-7, 1e-3, 1)]))
    found = assert_same_alone(monkeypatch, lambda: gt.closest_point(queries, verts, faces))
    expected = ref.point_face(queries[-50:].double(), verts.double(), faces).sqrt()
    torch.testing.assert_close(found.distance[-50:].double(), expected, rtol=1e-5, atol=1e-6)


def test_signs_in_packets(monkeypatch):
    (verts, faces), queries = gt.ico_sphere(2), spoil(torch.randn(1500, 3))
    assert_same_alone(monkeypatch, lambda: [gt.signed_distance(queries, verts, faces)])


def test_a_cloud_against_itself_is_ordered_once():
    points = torch.randn(3000, 3)
    launch.launches.clear()
    assert torch.equal(gt.knn(points, points).index[:, 0], torch.arange(3000))
    assert launch.launches["build_wide"] == 1


CLOUDS = {
    "uniform": lambda n: torch.rand(n, 3),
    "stray": lambda n: torch.rand(n, 3) * torch.where(torch.rand(n, 1) < 0.05, 1e20, 1),
    "clusters": lambda n: torch.randn(n, 3) * 1e-4 + torch.randn(7, 3)[torch.randint(7, (n,))],
    "repeats": lambda n: torch.randint(3, (n, 3)).float(),
}


@pytest.mark.parametrize("count", [1, 33, 8193, 40_000])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_the_order_is_a_permutation_whatever_the_threads(cloud, count, monkeypatch):
    points, active, orders = CLOUDS[cloud](count), backend.active(torch.device("cpu")), []
    for threads in active.threads, 1:
        monkeypatch.setattr(active, "threads", threads)
        orders.append(build.in_order(active, points)[:count, 3].view(torch.int32))
    assert torch.equal(*orders) and torch.equal(orders[0].sort().values, torch.arange(count).int())


@pytest.mark.parametrize("cloud", ["uniform", "stray", "clusters"])
def test_leaves_are_compact(cloud):
    points = CLOUDS[cloud](32_768)
    leaves = build.in_order(backend.active(points.device), points)[:32_768, :3].view(-1, 16, 3)
    spacing = gt.knn(leaves[:, 0], points, 16).distance[:, -1]
    assert ((leaves.amax(1) - leaves.amin(1)).amax(1) / spacing).median() < 2.5


@DTYPES
@pytest.mark.parametrize("k", [513, 1500, 4001])
def test_a_large_k_is_buffered(dtype, k, device):
    assert candidates.keeping(k) == candidates.BUFFERED
    queries, points = (torch.randint(-9, 10, (count, 3)).to(dtype) for count in (3, 4000))
    distance, index = ref.knn(queries, points, k)
    assert torch.equal(gt.knn(queries, points, k).index[:, :4000], index)
    assert torch.equal(gt.knn(queries, points, k, radius=6).index[:, :4000], index.where(distance <= 6, -1))


@DTYPES
@pytest.mark.parametrize("dimensions", [2, 3])
def test_pruned_farthest_points_are_those_of_brute_force(dtype, dimensions, monkeypatch):
    points = torch.cat([torch.randint(-6, 7, (3, 5000, dimensions)), torch.randn(1, 5000, dimensions)]).to(
        dtype
    )
    options = {"lengths": torch.tensor([5000, 0, 70, 4999]), "start": torch.tensor([7, 0, 69, 0])}
    pruned = gt.farthest_points(points, 400, **options)
    monkeypatch.setattr(farthest, "LEAST_PRUNED", math.inf)
    assert torch.equal(pruned, gt.farthest_points(points, 400, **options))


@pytest.mark.parametrize("norm", [1, 2])
def test_both_gradients_in_one_pass(norm):
    queries, points = (torch.randn(2, count, 3, dtype=torch.float64) for count in (2500, 200))
    weights = torch.randn(2, 2500, 9, dtype=torch.float64)
    launch.launches.clear()
    got, expected = (
        torch.func.grad(lambda q, p, knn=knn: (knn(q, p, 9, norm=norm)[0] * weights).sum(), (0, 1))(
            queries, points
        )
        for knn in (gt.knn, ref.knn)
    )
    assert (launch.launches["neighbors_adjoints"], launch.launches["neighbors_adjoint"]) == (1, 0)
    torch.testing.assert_close(got, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("kernel", "work"),
    [
        ("search_tree", lambda x: gt.knn(x[:1100], x, 3).index),
        ("search_tree", lambda x: gt.knn(x[:900], x, 3).index),
        ("search_all", lambda x: gt.knn(x[:99].repeat(1, 2), x.repeat(1, 2), 3).index),
        ("farthest_wide", lambda x: gt.farthest_points(x, 20)),
        ("farthest_pruned", lambda x: gt.farthest_points(x, 90)),
    ],
)
def test_a_long_call_is_cut_into_launches_and_can_be_interrupted(kernel, work, monkeypatch):
    points = torch.randn(3000, 3)
    expected = work(points)
    for module in "runtime.launch", "search.schedule", "search.brute":
        monkeypatch.setattr(f"geomtaichi_kernels.{module}.SECOND", 100)
    launch.launches.clear()
    assert torch.equal(work(points), expected) and launch.launches[kernel] > 1

    def clock():  # It is read between launches, where Python would raise this.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launch, "time", SimpleNamespace(perf_counter=clock))
        work(points)
    assert torch.equal(work(points), expected)


def test_repeated_points_tie_without_a_visit_to_each():
    """The bound of a box of repeats has to equal their distance to the last bit."""
    (verts, faces), points = gt.ico_sphere(2), torch.randn(4000, 3) + 9
    points[5::3] = torch.tensor([0.3, -1.7, 0.9])
    expected = ref.face_point(points[5:6].double(), verts.double(), faces).sqrt()
    distance = gt.face_point_distance(points.requires_grad_(), verts, faces)
    torch.testing.assert_close(distance, expected.float())
    assert torch.autograd.grad(distance.sum(), points)[0].any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("norm", [1, 2])
def test_both_ways_orders_each_cloud_once(norm):
    x, y = spoil(torch.randn(2, 1, 1500, 3))[:, 0], torch.randn(2000, 3)
    x[1] = torch.randn(1500, 3)
    launch.launches.clear()
    got = [way.neighbors(False) for way in nearest_both_ways(x, y, None, None, norm)]
    assert launch.launches["build_wide"] == 2
    expected = gt.knn(x, y, norm=norm), gt.knn(y, x, norm=norm)
    torch.testing.assert_close(got, list(expected), rtol=0, atol=0, equal_nan=True)
