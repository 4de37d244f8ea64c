"""What would make a GPU slow, counted on emulated PTX. docs/devices.md has the figures that `-s` prints."""

import pytest
import torch

import emulator
import geomtaichi as gt
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Limits, Method
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.regularizers import difference_jacobian
from geomtaichi.solve.residuals import Blocks
from geomtaichi.solve.system import PlacedBlocks, System
from geomtaichi_kernels.registration.step import advance
from geomtaichi_kernels.runtime import launch
from geomtaichi_kernels.search import probe, queues
from tests.support import reference as ref
from tests.support.recording import recorded

pytestmark = pytest.mark.emulated


def counted(name, work):
    """The recording of a second call, and its launches. Taichi makes two for each of our loops."""
    work()
    launches, syncs, downloads = counters = [emulator.variable(n) for n in ("launches", "syncs", "downloads")]
    for counter in counters:
        counter.value = 0
    with recorded() as recording:
        work()
    assert syncs.value == downloads.value == 0, "a launch must neither wait nor copy back"
    ops, sorts = recording.working, recording.ops["sort"]
    print(f"\n{name}: {ops} ops, {sorts} sorts, {launches.value} launches, {recording.syncs} syncs")
    return recording, launches.value


def surface(count):
    return gt.sample_surface(*gt.samples.dolphin(), count).points


def test_a_small_knn_builds_nothing():
    queries, points = surface(50), surface(5000)
    recording, launches = counted("knn, 5,000", lambda: gt.knn(queries, points))
    assert 0 < recording.working + launches <= 8 and recording.syncs == 0


def test_a_large_knn_has_few_ops_and_sorts():
    queries, points = surface(100_000), surface(100_000)
    recording, launches = counted("knn, 100,000", lambda: gt.knn(queries, points))
    assert recording.working + launches <= 40 and recording.ops["sort"] <= 3 and recording.syncs == 0
    expected = ref.knn(queries[:20], points, 1)
    torch.testing.assert_close(tuple(gt.knn(queries[:20], points)), expected)


def test_sorted_queries_share_cache_lines(monkeypatch):
    queries, index = surface(100_000), gt.PointIndex(surface(100_000))
    threads, lines, warps = map(emulator.variable, ("traced_threads", "lines", "warps"))

    def traced(*arguments, run=probe.launch, **options):
        threads.value, lines.value, warps.value = len(queries), 0, 0
        run(*arguments, **options)
        threads.value = 0

    def lines_per_warp(least_sorted):
        monkeypatch.setattr(queues, "LEAST_SORTED", least_sorted)
        index.knn(queries)
        return lines.value / warps.value

    monkeypatch.setattr(probe, "launch", traced)
    ordered, unordered = lines_per_warp(queues.LEAST_SORTED), lines_per_warp(2**31)
    print(f"\ncache lines for each warp: {ordered:.0f}, and {unordered:.0f} without sorting")
    assert ordered < unordered / 2


@pytest.mark.parametrize("work", ["points", "faces", "poses", "matching", "knn", "k=16", "64-D"])
def test_no_thread_is_long(work):
    threads, longest = map(emulator.variable, ("traced_threads", "longest"))
    points, mesh = surface(20_000), gt.samples.dolphin()
    sums, settings = torch.eye(8, dtype=torch.float64).view(1, 64).repeat(64, 2), torch.ones(64, 5).double()
    poses, basis = torch.eye(3, 4).double().repeat(64, 1, 1), torch.eye(7).double()
    features = torch.randn(5000, 64)
    threads.value, longest.value = 64 if work in ("poses", "matching") else 32_768, 0
    try:
        {
            "points": lambda: gt.PointIndex(points),
            "faces": lambda: gt.MeshIndex(*mesh),
            "poses": lambda: advance(sums, basis, poses, settings, torch.zeros(64, 4).double(), 0.1),
            "matching": lambda: gt.match_points(points[:64], points[64:128]),
            "knn": lambda: gt.knn(points[:100], points[-5000:]),
            "k=16": lambda: gt.knn(points[:100], points[-5000:], 16),
            "64-D": lambda: gt.knn(features[:100], features, 8),
        }[work]()
    finally:
        threads.value = 0
    print(f"\n{work}: at most {longest.value} global accesses in a thread")
    assert 0 < longest.value < 5000


def test_farthest_points_runs_no_torch_op_for_a_pick():
    points = surface(1000)
    few, many = (counted(f"farthest, k={k}", lambda k=k: gt.farthest_points(points, k)) for k in (3, 100))
    assert few[0].ops == many[0].ops and many[0].syncs == 0 and many[1] - few[1] <= 2 * 97


@pytest.mark.parametrize("multilevel", [False, True])
def test_an_iteration_of_conjugate_gradients_has_few_launches(multilevel):
    (verts, faces), started, totals = gt.ico_sphere(2), emulator.variable("launches"), []
    edges = gt.mesh_edges(faces)
    term = PlacedBlocks(Blocks(verts[None, edges[:, 1]], (difference_jacobian(*edges.T, verts.dtype),)))
    levels = levels_for(edges if multilevel else edges[:0], len(verts), verts.dtype)
    diagonal, depth = torch.eye(3, 6).sum(0).repeat(1, len(verts), 1), len(levels.bounds) - 1
    for iterations in 3, 8:
        system, started.value = System([term], len(verts), Memo()), 0
        system.solve(verts[None].cos(), diagonal, Method(levels, Limits(0, iterations), checked=False))
        totals.append(started.value)
    each = (totals[1] - totals[0]) / 5
    print(f"\nconjugate gradients on {depth} levels: {each} launches for each iteration")
    assert (depth > 1) == multilevel and 0 < each <= (7 + 2 * depth if multilevel else 8)


def test_a_kept_index_keeps_what_signs_need():
    verts, faces = gt.samples.dolphin()
    index, points = gt.MeshIndex(verts, faces[100:]), surface(2100) * 1.01
    assert counted("signed_distance on an index", lambda: index.signed_distance(points))[1] <= 6


def test_register_syncs_once_a_step():
    scan, index = gt.samples.dolphin_scan()[:300], gt.MeshIndex(*gt.samples.dolphin())
    totals = []
    for steps in 1, 4:
        launch.launches.clear()
        syncs = counted(f"register, steps={steps}", lambda n=steps: gt.register(scan, index, steps=n))[
            0
        ].syncs
        totals.append((launch.launches["pose_step"] / 2, syncs))
    (few, least), (many, most) = totals
    print(f"register: {(most - least) / (many - few):.1f} syncs for each step")
    assert many > few and most - least <= many - few


@pytest.mark.parametrize("checked", [False, True])
def test_fit_mesh_syncs_three_times_a_step_and_twice_for_a_check(checked):
    (verts, faces), totals = gt.ico_sphere(2), []
    for steps in 3, 9:
        with recorded() as recording:
            fit = gt.fit_mesh(
                verts, faces, verts * verts.cos(), faces, steps=steps, allow_intersections=not checked
            )
        totals.append((len(fit.history), recording.syncs))
    (few, least), (many, most) = totals
    print(f"\nfit_mesh: {(most - least) / (many - few):.1f} syncs for each step, {least} in {few} steps")
    assert many > few and most - least <= (3 + 2 * checked) * (many - few)
