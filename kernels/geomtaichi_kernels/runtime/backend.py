"""Where a launch runs, and in which of the kernels' two shapes."""

import threading
from dataclasses import dataclass
from typing import Any

import torch

from geomtaichi_kernels.runtime import cuda, native, process


@dataclass(frozen=True, eq=False)
class Variant:
    """The compile-time choice between the CPU's and the GPU's form of the same kernels."""

    wide: bool  # Few tasks in vector code, or one scalar thread for each query.
    lanes32: int
    lanes64: int

    def lanes(self, dtype: torch.dtype) -> int:
        """Children of a node, and primitives in a leaf."""
        return self.lanes32 if dtype == torch.float32 else self.lanes64


WIDE = Variant(True, 16, 8)
NARROW = Variant(False, 4, 4)

# For tests: the shape of the CPU's kernels, and whether CPU tensors stand for CUDA ones, on an emulator.
cpu_variant = WIDE
emulated = False


class Backend:
    """What one Python thread launches on one device with. Launch inside a `with` on it."""

    def __init__(self, on_gpu: bool) -> None:
        self.cuda = on_gpu
        self.launcher: Any = cuda if on_gpu else native
        self.variant = NARROW
        self.threads = 1
        self.scratch: dict[Any, torch.Tensor] = {}  # Buffers that any launch may overwrite.
        self.plans: dict[Any, Any] = {}  # These two are replay.py's.
        self.recording: Any = None

    def __enter__(self) -> "Backend":
        if self.cuda:
            cuda.enter()
        return self

    def __exit__(self, *_: Any) -> None:
        if self.cuda:
            cuda.lock.release()


class _OwnBackends(threading.local):
    def __init__(self) -> None:
        self.cpu, self.gpu = Backend(False), Backend(True)


_own = _OwnBackends()


def active(device: torch.device) -> Backend:
    """This thread's back end for tensors of this device."""
    if device.type == "cpu" and not emulated:
        backend = _own.cpu
        backend.variant = cpu_variant
        backend.threads = 1 if process.forked else min(torch.get_num_threads(), process.cores())
        return backend
    if not emulated and device.type != "cuda":
        raise ValueError(f"tensors must be on the CPU or a CUDA device, got {device}")
    if device.index:
        raise ValueError(
            f"got a tensor on {device}, but Taichi can use only the first visible GPU; run one process "
            f"per GPU, with CUDA_VISIBLE_DEVICES set so that its GPU is cuda:0"
        )
    return _own.gpu


def reaches(tensor: torch.Tensor) -> bool:
    """Whether kernels can run on the tensor's device."""
    return tensor.is_cpu or (tensor.is_cuda and tensor.device.index == 0)
