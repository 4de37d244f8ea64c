"""The PTX emulator refuses what it does not know, really reorders threads, and finds races."""

import subprocess
import sys

import pytest
import torch

import emulator
import geomtaichi as gt
from emulator.translate import Unknown, statement
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Ints1, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch


@pytest.mark.parametrize(
    "line",
    [
        "bar.sync 0;",
        "add.sat.s32 %r1, %r2, %r3;",
        "add.rz.f32 %f1, %f2, %f3;",
        "ld.shared.u32 %r1, [%rd1];",
        "mov.u32 %r1, %laneid;",
        "setp.lt.and.s32 %p1, %r1, %r2, %p2;",
        ".shared .b8 tile[64];",
    ],
)
def test_unknown_ptx_is_an_error(line):
    with pytest.raises(Unknown):
        statement(line)


@pytest.mark.emulated
def test_shuffled_threads_change_an_atomic_sum_but_not_a_search():
    queries, points = torch.randn(3000, 3), torch.randn(20, 3)
    setting, results = emulator.variable("shuffled"), []
    before = setting.value
    for setting.value in 0, 0, 1:
        gradient = torch.func.grad(lambda p: gt.knn(queries, p).distance.sum())(points)
        results.append((gt.PointIndex(points).knn(queries, 3).index, gradient))
    setting.value = before
    (index, gradient), (_, again), (shuffled_index, shuffled_gradient) = results
    assert torch.equal(index, shuffled_index) and torch.equal(gradient, again)
    assert not torch.equal(gradient, shuffled_gradient)


@ti.kernel
def racy(kind: Static, values: Ints1):
    for i in range(values.shape[0] - 1):
        if ti.static(kind == "own"):
            values[i] = values[i] + 1
        elif ti.static(kind == "neighbour"):
            values[i] = values[i + 1]
        elif ti.static(kind == "same"):
            values[0] = i
        elif ti.static(kind == "sum"):
            ti.atomic_add(values[0], i)
        else:
            ti.atomic_add(values[i], values[i + 1])


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("own", []),
        ("sum", []),
        ("neighbour", [("read", "write")]),
        ("same", [("write", "write")]),
        ("peek", [("read", "atomic")]),
    ],
)
def test_races_are_found(kind, expected):
    values = torch.zeros(100, dtype=torch.int32)
    with backend.active(values.device) as active:
        launch(active, racy, torch.float32, (kind,), values)
    assert emulator.races.take_unlisted() == {("racy", *pair) for pair in expected}


@pytest.mark.emulated
def test_the_gpu_report_at_tiny_sizes(tmp_path):
    script, report = emulator.HERE.parent / "gpu_report.py", tmp_path / "report.md"
    arguments = "tests/ops/test_cases.py", "--counts", "40", "20", "--out", report
    subprocess.run([sys.executable, script, *arguments], check=True, capture_output=True)
    text = report.read_text()
    assert text.startswith("# Emulated PTX") and " passed" in text
    assert "| 20: knn, k=16 |" in text and "stopped" not in text and "differ" not in text
