"""Work does not grow with the threads, and no launch is long. Both are counted, and not timed."""

import os

import pytest
import torch

import geomtaichi as gt
from geomtaichi.solve.linear import Limits, Method
from geomtaichi_kernels.evaluate import rows
from geomtaichi_kernels.runtime import backend, launch, process
from geomtaichi_kernels.search import probe
from geomtaichi_kernels.sparse import solve
from tests.support.devices import USABLE_CORES
from tests.support.systems import mesh_problem


@pytest.mark.parametrize(("level", "least_tasks"), [(3, 40), (7, 3)])
def test_a_backward_pass_reads_each_row_a_few_times_on_any_number_of_threads(level, least_tasks, monkeypatch):
    plans, size = [], 10 * 4**level + 2
    many = type("Backend", (), {"threads": 128, "variant": backend.WIDE, "cuda": False})
    monkeypatch.setattr(rows, "launch", lambda *values, **_: plans.append(values[-3:-1]))
    hits, gradient = torch.empty(30_000, 4), torch.empty(size, 3)
    rows.launch_adjoint(many, None, (), (), [hits], gradient, False, 1)
    parts, owners = plans[0][0], -(-size // plans[0][1])
    assert owners <= 3 and parts * owners >= least_tasks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_in_parts_is_right_and_the_same_on_any_threads(dtype):
    (verts, faces), points = gt.ico_sphere(3, dtype=dtype), torch.randn(2, 9001, 3, dtype=dtype)
    verts = torch.stack([verts, 2 * verts]).requires_grad_()
    distance, threads, found = gt.point_face_distance(points, verts, faces), torch.get_num_threads(), []
    before = launch.launches["add_parts"]
    try:
        for count in 1, 16:
            torch.set_num_threads(count)
            found.append(torch.autograd.grad(distance.sum(), verts, retain_graph=True)[0])
    finally:
        torch.set_num_threads(threads)
    pieces = [
        torch.autograd.grad(gt.point_face_distance(x, verts, faces).sum(), verts)[0]
        for x in points.split(4000, 1)
    ]
    assert torch.equal(*found) and launch.launches["add_parts"] == before + 2
    torch.testing.assert_close(found[0], sum(pieces))


def test_no_more_threads_than_cores(monkeypatch):
    monkeypatch.setattr(process, "cores", USABLE_CORES)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4096)
    assert 1 <= backend.active(torch.device("cpu")).threads <= os.cpu_count()


def test_slow_searches_are_planned_as_slow(monkeypatch):
    (verts, faces), costs = gt.ico_sphere(2), []
    monkeypatch.setattr(probe, "in_slices", lambda _, tasks, cost, run: costs.append(cost) or run(0, tasks))
    soup = (verts[faces] + 0.01 * torch.randn(320, 3, 3)).view(-1, 3), torch.arange(960).view(-1, 3)
    gt.winding_number(verts[:1], verts, faces), gt.winding_number(verts[:1], *soup)
    gt.mesh_distance(verts + 3, faces[:1], verts, faces)
    assert min(costs[1:]) > 8 * costs[0]


def test_a_solve_in_several_launches_gives_the_same_bits(monkeypatch):
    _, system, levels = mesh_problem(2, 2, torch.float32)
    arguments = system.gradient(), torch.ones(1, 162, 3), Method(levels, Limits(1e-4, 500))
    expected, before = system.solve(*arguments), launch.launches["sparse_solve"]
    monkeypatch.setattr(solve, "SECOND", 1)
    assert torch.equal(system.solve(*arguments), expected) and launch.launches["sparse_solve"] > before + 10
