"""The CPU's launcher: its cache, its reading of Taichi's IR, and its threads."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.runtime import cache, lowering, machine, native
from tests.support import reference as ref


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("GEOMTAICHI_CACHE", str(tmp_path / "kernels"))
    cache.write(b"request", b"code")
    (path,) = cache.folder().iterdir()
    return path


def test_an_entry_serves_only_its_own_request(entry):
    cache.write(b"other", b"other code")
    assert (cache.read(b"request"), cache.read(b"unknown")) == (b"code", None)
    next(path for path in cache.folder().iterdir() if path != entry).replace(entry)
    assert cache.read(b"request") is None


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:-1] + b"?", lambda x: x + b"?"]
)
def test_a_damaged_entry_is_written_again(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read(b"request") is None
    cache.write(b"request", b"code")
    assert cache.read(b"request") == b"code" and list(cache.folder().iterdir()) == [entry]


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="Windows has no such owners")
@pytest.mark.parametrize("fault", ["folder", "file", "owner"])
def test_code_that_another_user_could_have_written_is_not_loaded(entry, fault, monkeypatch):
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        (entry if fault == "file" else entry.parent).chmod(0o777)
    assert cache.read(b"request") is None


def test_an_unwritable_folder_costs_only_the_cache(entry, monkeypatch):
    monkeypatch.setenv("GEOMTAICHI_CACHE", str(entry / "under a file"))
    assert cache.write(b"request", b"code") == b"code" and cache.read(b"request") is None


@pytest.mark.parametrize("name", ["CPU", "FEATURES", "POOL"])
def test_another_machine_has_other_entries(name, monkeypatch):
    assert cache._build() == cache.BUILD
    monkeypatch.setattr(machine, name, "other")
    assert cache._build() != cache.BUILD


def test_only_old_builds_are_removed(entry, monkeypatch):
    old, theirs = entry.parent.with_name("cpu-" + "0" * 32), entry.parent.with_name("cpu-notes")
    for folder in old, theirs:
        folder.mkdir()
        os.utime(folder, (0, 0))
    monkeypatch.setattr(cache, "BUILD", "1" * 32)
    cache.write(b"request", b"code")
    assert (old.exists(), theirs.exists(), entry.exists()) == (False, True, True)


STAGE = """
%struct.RuntimeContext = type { ptr, ptr }
declare i32 @min_i32(i32, i32)
define void @k_kernel_0_serial(ptr %context) {
  %at = getelementptr %struct.RuntimeContext, ptr %context, i32 0, i32 0
  %all = load ptr, ptr %at
  %second = getelementptr { { { i32 }, ptr }, i32 }, ptr %all, i32 0, i32 1
  %x = load i32, ptr %second
  %y = call i32 @min_i32(i32 %x, i32 1)
  ret void
}
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("{ i32 }, ptr }", "{ i32 }, ptr, ptr }", "the arguments {"),
        ("%context, i32 0, i32 0", "%context, i32 0, i32 1", "the context's first field"),
        ("min_i32", "rand_i32", "no call to rand_i32"),
        ("_kernel_0_", "_", "a stage"),
    ],
)
def test_ir_of_another_form_is_refused(old, new, expected):
    assert lowering.object_file([STAGE], ["0P1iP", "i"])
    with pytest.raises(RuntimeError, match=f"cannot read the IR.*{expected}"):
        lowering.object_file([STAGE.replace(old, new)], ["0P1iP", "i"])


def test_python_runs_during_a_launch():
    """This thread ticks whenever it has the interpreter. The other notes its count round one long launch."""
    points, ticks, during = torch.randn(4000, 64), [0], []

    def watch(frame, event, _):
        if frame.f_code.co_name == "__call__" and frame.f_code.co_filename.endswith("native.py"):
            during.append(ticks[0]) if event in ("call", "return") else None

    def search():
        gt.knn(points, points)
        sys.setprofile(watch)
        gt.knn(points.flip(0)[1:], points)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=search)
    sys.setswitchinterval(100)  # So that the other thread keeps the interpreter unless it gives it up.
    try:
        thread.start()
        while thread.is_alive():
            ticks[0] += 1
            time.sleep(1e-4)
    finally:
        sys.setswitchinterval(interval)
    assert any(after > before for before, after in zip(during[::2], during[1::2]))


def test_threads_share_an_index_that_is_out_of_date():
    verts, faces = gt.ico_sphere(3)
    index, clouds = gt.MeshIndex(verts, faces[9:]), torch.randn(6, 50, 3)
    with ThreadPoolExecutor(6) as pool:
        for _ in range(10):
            verts *= 1.01
            expected = gt.signed_distance(clouds, verts, faces[9:])
            assert torch.equal(torch.stack([*pool.map(index.signed_distance, clouds)]), expected)


def test_threads_replay_the_same_call_side_by_side():
    clouds = torch.rand(200, 2, 400, 3)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack([*pool.map(lambda pair: gt.knn(*pair, 3).index, clouds)])
    assert torch.equal(found, gt.knn(clouds[:, 0], clouds[:, 1], 3).index)
    assert torch.equal(found[0], ref.knn(*clouds[0], 3)[1])


def test_a_kernel_compiles_twice_in_one_helper(monkeypatch):
    monkeypatch.setattr(cache, "read", lambda _: None)
    for size in 4, 9:
        monkeypatch.setattr(native, "compiled", {})
        assert gt.point_distance(torch.ones(size), torch.zeros(size)) == size**0.5
