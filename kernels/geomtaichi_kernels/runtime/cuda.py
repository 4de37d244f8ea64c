"""The GPU's launcher, on the process's one Taichi program. It goes round `Kernel.__call__`, which costs ten
times as much, gives its inputs a `.grad`, and is recorded by a user's `ti.ad.Tape`."""

import atexit
import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from geomtaichi_kernels.runtime import compiler, process
from geomtaichi_kernels.runtime.annotations import Int
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.signature import Signature, folded

compiled: dict[Any, "Kernel"] = {}
lock = process.lock()  # Compiling is not thread-safe, and a launch holds the interpreter lock anyway.
_program: Any = None  # That for which the kernels were compiled. A `ti.init` or `ti.reset` replaces it.
_STALE_SECONDS = 60


def enter() -> None:
    """Take the lock, with Taichi running on CUDA."""
    global _program
    lock.acquire()
    try:
        if compiler.program() is None:
            _start()
        if compiler.program() is not _program:
            if (arch := compiler.program().config().arch) != ti.cuda:
                raise RuntimeError(
                    f"got a CUDA tensor, but your Taichi program runs on {arch.name}; call ti.init(ti.cuda)"
                )
            ti.sync()  # Otherwise the first launch has to come from the thread that called ti.init.
            compiled.clear()
            _program = compiler.program()
    except BaseException:
        lock.release()
        raise


class Kernel:
    def __init__(self, signature: Signature) -> None:
        self.kinds, self.elements = signature.kinds(), signature.elements
        with process.uninterrupted():
            self.source, self.binary = signature.compile()

    def __call__(self, values: tuple[Any, ...], threads: int) -> None:
        context = self.source.make_launch_context()
        for place, (kind, element, value) in enumerate(zip(self.kinds, self.elements, values)):
            key = compiler.argument_id(place)
            if element is None:
                (context.set_arg_int if kind is Int else context.set_arg_float)(key, value)
            elif value is None:
                context.set_arg_external_array_with_shape(key, 0, 0, (0,) * kind.axes, 0)
            else:
                assert value.dtype is element[0] and value.is_contiguous()
                shape = folded(value.shape, kind)
                context.set_arg_external_array_with_shape(key, value.data_ptr(), value.nbytes, shape, 0)
        with _null_stream(values):
            _program.launch_kernel(self.binary, context)


@contextlib.contextmanager
def _null_stream(values: tuple[Any, ...]) -> Iterator[None]:
    """Taichi launches on the null stream. If torch is on another, each waits for the other."""
    if not any(getattr(value, "is_cuda", False) for value in values):
        yield
        return
    current, null = torch.cuda.current_stream(0), torch.cuda.default_stream(0)
    if current == null:
        yield
        return
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "geomtaichi cannot be captured in a CUDA graph: Taichi launches on the null stream"
        )
    null.wait_stream(current)
    yield
    current.wait_stream(null)


@process.uninterrupted()
def _start() -> None:
    try:
        # Taichi keeps a random state for every GPU thread it might run.
        compiler.start(ti.cuda, offline_cache_file_path=_cache_folder(), max_block_dim=128)
    except BaseException as error:
        ti.reset()  # A half-made program would fail every later call.
        if not isinstance(error, RuntimeError):
            raise
        raise RuntimeError(f"Taichi could not start on CUDA: {_why_no_cuda(error)}") from error


def _cache_folder() -> str:
    """A writable folder for Taichi's own cache, without the lock that a killed process may have left."""
    chosen = os.environ.get(f"{compiler.PREFIX}_OFFLINE_CACHE_FILE_PATH")
    folder = Path(chosen or Path(process.cache_home(compiler.NAME), compiler.NAME, "geomtaichi"))
    if not process.writable(folder):
        return process.spare_folder()
    with contextlib.suppress(OSError):
        for path in folder.rglob("*.lock"):
            if time.time() - path.stat().st_mtime > _STALE_SECONDS:
                path.unlink()
    return str(folder)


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


@atexit.register
def _save_cache() -> None:
    """Taichi writes its disk cache when its program ends, and our operators keep that alive too long."""
    if _program is not None and _program is compiler.program():
        if process.forked:  # Destroying it would wait for threads that this process does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_program))
            return
        with lock, compiler.environment(), compiler.no_warnings():
            ti.reset()
