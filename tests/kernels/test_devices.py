"""Which devices are taken, and the ordering of streams: with stand-ins here, and for real on a GPU."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.runtime import backend, compiler, cuda, launch
from tests.support import reference as ref
from tests.support.devices import NO_GPU

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def test_another_gpu_or_device_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"cuda:1.*CUDA_VISIBLE_DEVICES"):
        backend.active(torch.device("cuda", 1))
    with pytest.raises(ValueError, match="CPU or a CUDA device, got mps"):
        backend.active(torch.device("mps"))


def test_a_cuda_tensor_never_runs_on_the_users_cpu_program(monkeypatch):
    theirs = SimpleNamespace(config=lambda: SimpleNamespace(arch=compiler.ti.cpu))
    monkeypatch.setattr(compiler, "program", lambda: theirs)
    with pytest.raises(RuntimeError, match=r"ti\.init\(ti\.cuda\)"), backend.active(GPU):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_there_is_no_silent_fallback_to_the_cpu():
    with pytest.raises(RuntimeError, match="could not start on CUDA"), backend.active(GPU):
        pass
    assert gt.point_distance(torch.ones(4), torch.zeros(4)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this library")
@pytest.mark.parametrize(
    ("present", "cause"),
    [((), "no NVIDIA driver"), (("libcuda.so.1",), "link that to"), (("libcuda.so",), "out of memory")],
)
def test_a_failure_to_start_names_its_cause(present, cause, monkeypatch):
    def load(name):
        if name not in present:
            raise OSError(name)
        return name

    monkeypatch.setattr(cuda.ctypes, "CDLL", load)
    assert cause in cuda._why_no_cuda(RuntimeError("out of memory"))


def test_no_kernel_multiplies_by_zero_to_find_nan():
    """The CUDA compiler removes that product."""
    sources = Path(backend.__file__).parent.parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"\* 0\.0\b|\b0\.0 \*", path.read_text())] == []


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="needs torch 2.8")
def test_cuda_graphs_are_told_to_leave_out_every_operator():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("geomtaichi::")]
    operators = [getattr(torch.ops.geomtaichi, name.split("::")[1]).default for name in names]
    assert len(operators) > 10 and all(torch.Tag.cudagraph_unsafe in op.tags for op in operators)


@NO_GPU
@pytest.mark.cuda
def test_reduce_overhead():
    verts, faces = gt.ico_sphere(2, device=GPU)
    loss = lambda p: gt.point_face_distance(p.sin(), verts, faces).cos().sum()  # noqa: E731
    compiled = torch.compile(loss, mode="reduce-overhead")
    for _ in range(4):
        points = torch.randn(100, 3, device=GPU, requires_grad=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(f(points), points)[0].clone() for f in (compiled, loss))
        )


def test_an_index_outlives_a_change_of_kernels_without_rebuilding_each_time(monkeypatch):
    (verts, faces), points = gt.ico_sphere(2), torch.randn(50, 3)
    index = gt.MeshIndex(verts, faces)
    monkeypatch.setattr(backend, "cpu_variant", backend.NARROW)
    for scale in 1, 2:
        index.distance(points)
        verts.mul_(scale)
        index.distance(points)
        launch.launches.clear()
        torch.testing.assert_close(index.distance(points), ref.point_face(points, verts, faces).sqrt())
        assert set(launch.launches) == {"search_tree", "faces_forward"}


def test_a_side_stream_and_the_null_stream_wait_for_each_other(monkeypatch):
    events = []
    side, null = (
        SimpleNamespace(wait_stream=lambda _, n=name: events.append(f"{n} waits"))
        for name in ("side", "null")
    )
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: side)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: null)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with cuda._null_stream([SimpleNamespace(is_cuda=True), 3]):
        events.append("launch")
    assert events == ["null waits", "launch", "side waits"]


@NO_GPU
@pytest.mark.cuda
def test_on_a_side_stream():
    points, cloud = torch.randn(500, 3, device=GPU), torch.randn(2000, 3, device=GPU)
    gt.knn(points, cloud, 4)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        moved = points + 1
        got = gt.knn(moved, cloud, 4).distance * 2
    torch.cuda.synchronize()
    torch.testing.assert_close(got, ref.knn(points + 1, cloud, 4)[0] * 2)


@NO_GPU
@pytest.mark.cuda
def test_cpu_and_cuda_tensors_side_by_side():
    (verts, faces), points = gt.ico_sphere(2), torch.randn(100, 3)
    index = gt.MeshIndex(verts, faces)
    expected = gt.signed_distance(points.cuda(), verts.cuda(), faces.cuda())
    torch.testing.assert_close(index.signed_distance(points), expected.cpu())
    torch.testing.assert_close(index.to(GPU).signed_distance(points.cuda()), expected)
