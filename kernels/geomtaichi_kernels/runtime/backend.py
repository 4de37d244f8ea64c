"""Taichi's one program per process: when we start it, on which back end, and how kernels are shaped."""

import atexit
import contextlib
import ctypes
import io
import os
import sys
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from geomtaichi_kernels.runtime import cache, compiler, pool, process
from geomtaichi_kernels.runtime.compiler import impl, ti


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

GPU_MEMORY = "cuda"  # The type of the tensors that a GPU works on in place. The emulator changes it.

# Compiling is not thread-safe, and a launch holds the interpreter lock anyway.
lock = threading.RLock()


class Backend:
    """What we know about one Taichi program. A `ti.init` or `ti.reset` makes it obsolete."""

    def __init__(self, program: Any, ours: bool) -> None:
        arch = program.config().arch
        if arch not in (ti.cpu, ti.cuda):
            raise RuntimeError(
                f"Taichi is running on {arch.name}, but geomtaichi needs ti.cpu or ti.cuda; "
                "pass one of them to ti.init"
            )
        self.program = program
        self.ours = ours
        self.cuda = arch == ti.cuda
        self.pool = program.config().cpu_max_num_threads
        self.variant = NARROW if self.cuda else WIDE
        self.threads = 0
        self.compiled: dict[tuple[Any, ...], Any] = {}
        self.plans: dict[Any, Any] = {}  # These two are replay.py's.
        self.recording: Any = None
        ti.sync()  # Otherwise the first launch has to come from the thread that called ti.init.

    def copies(self, tensor: torch.Tensor) -> bool:
        """Whether Taichi copies this tensor to the GPU for each launch, and back afterwards."""
        return self.cuda and tensor.device.type != GPU_MEMORY

    def replaceable(self) -> bool:
        """Whether we started this program and the user has put nothing in it."""
        runtime = impl.get_runtime()
        return (
            self.ours
            and not runtime.global_vars
            and impl.root.empty
            and self.program.get_snode_tree_size() <= 1
            and all(
                k.func.__module__.startswith(__name__.split(".")[0])
                for k in runtime.kernels
                if compiler.variants(k)
            )
        )


_backend: Backend | None = None
_forked = False
# Tests set this to run the GPU's shape of the kernels on the CPU.
forced_variant: Variant | None = None


def active(device: torch.device) -> Backend:
    """The back end on which to run tensors of this device, started if need be. Hold `lock`."""
    global _backend
    if _forked:
        raise RuntimeError(
            "geomtaichi cannot run in a process forked after Taichi started, as its threads are not "
            "copied. Use the 'spawn' start method, for example DataLoader(multiprocessing_context='spawn')"
        )
    cuda = device.type != "cpu" and _check_gpu(device)
    program, threads = compiler.program(), min(torch.get_num_threads(), pool.cores())
    if program is None:
        _start(cuda)
    elif _backend is None or _backend.program is not program:
        _backend = Backend(program, ours=False)
    assert _backend is not None
    if not _backend.cuda and (cuda or threads > _backend.pool):
        if _backend.replaceable():
            _start(cuda)
        elif cuda:
            raise RuntimeError(
                f"got a tensor on {device}, but Taichi is running on the CPU; call ti.init(ti.cuda) "
                "instead, or set GEOMTAICHI_BACKEND=cuda if you never call ti.init"
            )
    threads = min(threads, _backend.pool)
    if threads != _backend.threads:
        _backend.threads = threads
        pool.spread(threads)
    _backend.variant = forced_variant or (NARROW if _backend.cuda else WIDE)
    return _backend


def reaches(tensor: torch.Tensor) -> bool:
    """Whether this process can launch kernels on the tensor's device."""
    return not _forked and (tensor.is_cpu or (tensor.is_cuda and tensor.device.index == 0))


def running() -> bool:
    return compiler.program() is not None


def _check_gpu(device: torch.device) -> bool:
    if device.type != "cuda":
        raise ValueError(f"tensors must be on the CPU or a CUDA device, got {device}")
    if device.index != 0:
        raise ValueError(
            f"got a tensor on {device}, but Taichi can use only the first visible GPU; run one process "
            f"per GPU, with CUDA_VISIBLE_DEVICES set so that its GPU is cuda:0"
        )
    return True


@process.uninterrupted()
def _start(cuda: bool) -> None:
    global _backend
    choice = os.environ.get("GEOMTAICHI_BACKEND", "auto")
    if choice not in ("auto", "cpu", "cuda"):
        raise ValueError(f"GEOMTAICHI_BACKEND must be auto, cpu or cuda; got {choice!r}")
    if cuda and choice == "cpu":
        raise RuntimeError("got a CUDA tensor, but GEOMTAICHI_BACKEND=cpu; unset it or move the tensor")
    cuda = cuda or choice == "cuda"
    folder = cache.usable_folder()
    flushing = _flushes_denormals()
    variables = compiler.environment(ARCH=None, CPU_MAX_NUM_THREADS=None, OFFLINE_CACHE_FILE_PATH=None)
    try:
        with (
            variables,
            pool.naming_new_threads(),
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            warnings.simplefilter("ignore", DeprecationWarning)
            ti.init(
                ti.cuda if cuda else ti.cpu,
                enable_fallback=False,
                cpu_max_num_threads=min(torch.get_num_threads(), pool.cores()),
                offline_cache_file_path=folder,
                max_block_dim=128,  # Taichi keeps a random state for every GPU thread it might run.
            )
        _backend = Backend(compiler.program(), ours=True)
    except BaseException as error:
        ti.reset()  # A half-made program would fail every later call.
        if not (cuda and isinstance(error, RuntimeError)):
            raise
        raise RuntimeError(f"Taichi could not start on CUDA: {_why_no_cuda(error)}") from error
    finally:
        torch.set_flush_denormal(flushing)  # ti.init turns it on, which changes torch's results.


def _why_no_cuda(error: RuntimeError) -> str:
    def loads(name: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name))
        return False

    if sys.platform != "linux" or loads("libcuda.so"):
        return f"{str(error).strip()}. Check with nvidia-smi that a GPU is visible and has free memory"
    if loads("libcuda.so.1"):
        return "it needs the name libcuda.so; link that to libcuda.so.1 in a folder on LD_LIBRARY_PATH"
    return "no NVIDIA driver was found"


def _flushes_denormals() -> bool:
    smallest = 5e-324
    return smallest * 2 == 0


@atexit.register
def _save_cache() -> None:
    """Taichi writes its disk cache when its program ends, and our operators keep that alive too long."""
    if not _forked and compiler.program() is not None:
        with lock, compiler.environment(), compiler.no_warnings():
            ti.reset()


def _after_fork() -> None:
    global _forked
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    _forked = compiler.program() is not None
    if _forked:  # Destroying it at exit would wait for threads that this process does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiler.program()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
