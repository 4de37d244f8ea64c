"""The one launcher. It goes round `Kernel.__call__`, which costs ten times as much, gives its
inputs a `.grad`, and is recorded by a user's `ti.ad.Tape`."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch

from geomtaichi_kernels.runtime import compiler, process
from geomtaichi_kernels.runtime.annotations import Array, Int
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.compiler import impl, ti
from geomtaichi_kernels.runtime.replay import Step

LIMIT = 2**31 - 1  # Taichi indexes with int32, and wraps silently.
TYPES = {torch.float32: ti.f32, torch.float64: ti.f64, torch.int32: ti.i32, torch.int64: ti.i64}

SECOND = 10**9

_SCALARS = {int, float, bool, type(None)}

# Launches and compilations so far, by kernel name.
launches: Counter[str] = Counter()
compiles: Counter[str] = Counter()


def check_size(shape: tuple[int, ...]) -> None:
    if prod(shape) > LIMIT:
        raise ValueError(
            f"this call needs an array of shape {tuple(shape)}, over the limit of 2^31 - 1 elements; "
            "split the points or the batch, or pass chunk_size to vmap or jacrev"
        )


class Compiled:
    """One variant of a kernel, and the arguments that its launch context holds."""

    def __init__(self, source: Any, binary: Any, parameters: list[tuple[Any, ...]]) -> None:
        self.source, self.binary, self.parameters = source, binary, parameters
        self.clear()

    def clear(self) -> None:
        self.context = self.source.make_launch_context()
        self.held: list[Any] = [None] * len(self.parameters)

    def bind(self, values: tuple[Any, ...]) -> None:
        """Setting an argument takes microseconds, and in a loop most are as they were: skip those."""
        wanted = [(v.data_ptr(), v.shape) if type(v) not in _SCALARS else v for v in values]
        if wanted == self.held:
            return
        held, context, self.held = self.held, self.context, [...] * len(wanted)  # Unknown, if interrupted.
        for place, value in enumerate(wanted):
            if value == held[place]:
                continue
            key, kind, dtype = self.parameters[place]
            if dtype is None:
                (context.set_arg_int if kind is Int else context.set_arg_float)(key, value)
            elif value is None:
                context.set_arg_external_array_with_shape(key, 0, 0, (0,) * kind.axes, 0)
            else:
                tensor, (address, shape) = values[place], value
                assert tensor.dtype is dtype and tensor.is_contiguous()
                context.set_arg_external_array_with_shape(
                    key, address, tensor.nbytes, _folded(shape, kind), 0
                )
        self.held = wanted


def _recorded(backend: Backend, name: str, compiled: Compiled, values: tuple[Any, ...]) -> Step:
    """A launch with a context of its own, in which only the addresses of the call's tensors change."""
    own, run = Compiled(compiled.source, compiled.binary, compiled.parameters), backend.program
    moving: list[list[Any]] = []
    own.bind(values)
    for value, (key, kind, _) in zip(values, own.parameters):
        if type(value) not in _SCALARS and (place := backend.recording.place(value)) is not None:
            moving.append([value.data_ptr(), place, key, value.nbytes, _folded(value.shape, kind)])

    def step(addresses: list[int]) -> None:
        for argument in moving:
            address, place, key, size, shape = argument
            if address != addresses[place]:
                argument[0] = None  # Unknown, if interrupted.
                own.context.set_arg_external_array_with_shape(key, addresses[place], size, shape, 0)
                argument[0] = addresses[place]
        launches[name] += 1
        run.launch_kernel(own.binary, own.context)

    return step


def launch(
    backend: Backend,
    kernel: Any,
    real: torch.dtype,
    statics: tuple[Any, ...],
    *values: Any,
    serial: bool = False,
) -> None:
    """Run `kernel(*statics, *values)`, in which `float` and float literals have the dtype `real`.

    Waking the CPU's pool takes longer than a small job, which should be `serial`: that variant of the kernel
    runs its loops over `task_count` on the calling thread.
    """
    threads = 1 if serial and not backend.cuda else backend.threads
    key = (kernel, real, backend.variant, threads, statics)
    compiled = backend.compiled.get(key)
    if compiled is None:
        compiled = backend.compiled[key] = _compile(backend, kernel._primal, real, threads, statics, values)
    if backend.recording:
        return backend.recording.add(partial(_recorded, backend, kernel.__name__, compiled, values))
    launches[kernel.__name__] += 1
    if backend.cuda:
        compiled.clear()  # A launch on the GPU uses up its context.
        compiled.bind(values)
        with _null_stream(values):
            backend.program.launch_kernel(compiled.binary, compiled.context)
    else:
        compiled.bind(values)
        backend.program.launch_kernel(compiled.binary, compiled.context)


def in_slices(backend: Backend, tasks: int, cost: int, run: Callable[[int, int], None]) -> None:
    """Call `run(first, count)` to cover all tasks, each of which takes `cost` nanoseconds at the very worst.

    A launch cannot be interrupted, so on the CPU each is kept under about a second, for Ctrl-C to act.
    """
    threads, first = backend.threads, 0
    rounds = tasks if backend.cuda else max(SECOND // max(cost, 1), 1)  # Each is a task for every thread.
    while 2 * (tasks - first) > 3 * rounds * threads:
        start = time.perf_counter()
        run(first, rounds * threads)
        first += rounds * threads
        rounds = max(int(rounds * min(0.3 / (time.perf_counter() - start), 16)), 1)
    run(first, tasks - first)


@lru_cache(maxsize=256)
def _folded(shape: tuple[int, ...], kind: Array) -> tuple[int, ...]:
    if kind.vector:
        return (prod(shape[:-1]),)
    keep = len(shape) - kind.axes + 1
    return (prod(shape[:keep]), *shape[keep:])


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
def _compile(
    backend: Backend, kernel: Any, real: torch.dtype, threads: int, statics: Any, values: tuple[Any, ...]
) -> Compiled:
    features: list[Any] = list(statics)
    parameters: list[tuple[Any, ...]] = []
    for kind, value in zip(compiler.annotations(kernel)[len(statics) :], values, strict=True):
        dtype = feature = None
        if isinstance(kind, Array):
            dtype = value.dtype if kind.given and value is not None else kind.of or real
            element = TYPES[dtype]
            if kind.vector:
                lanes = backend.variant.lanes(real) if value is None else value.shape[-1]
                element = ti.types.vector(lanes, element).tensor_type
            feature = compiler.array_type(element, kind.axes, kind.boundary)
        features.append(feature)
        parameters.append((compiler.argument_id(len(parameters)), kind, dtype))
    with _our_settings(backend, TYPES[real], threads), compiler.no_warnings():
        # Not the tensors themselves, which the compiler's cyclic garbage would keep alive.
        source, binary = compiler.build(kernel, (*statics, *[None] * len(values)), features)
    compiles[kernel.func.__name__] += 1
    return Compiled(source, binary, parameters)


@contextlib.contextmanager
def _our_settings(backend: Backend, real: Any, threads: int) -> Iterator[None]:
    """Compile the same code whatever the user passed to ti.init, and leave their settings alone."""
    config, runtime = backend.program.config(), impl.get_runtime()
    changes: list[tuple[Any, str, Any]] = [
        (config, "fast_math", False),
        (config, "default_fp", real),
        (config, "default_ip", ti.i32),
        (runtime, compiler.DEFAULT_FLOAT, real),
        (runtime, compiler.DEFAULT_INT, ti.i32),
        (runtime, "short_circuit_operators", True),
        (runtime, "unrolling_limit", 0),
        # Keep ti.Vector as LLVM vectors, so that they become SIMD registers.
        (config, "real_matrix_scalarize", backend.cuda),
        # LLVM does this work again, and much sooner.
        (config, "advanced_optimization", False),
        (config, "cfg_optimization", False),
        (config, "cache_loop_invariant_global_vars", False),
        (config, "make_thread_local", False),
        *((config, name, value) for name, value in (compiler.ONE_BY_ONE | compiler.WRAP_AROUND).items()),
        (config, "cpu_max_num_threads", threads),
        *compiler.QUICKER_TRACING,
    ]
    saved = [(owner, name, _copy(getattr(owner, name))) for owner, name, _ in changes]
    try:
        for owner, name, value in changes:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in saved:
            setattr(owner, name, value)


def _copy(setting: Any) -> Any:
    """A dtype read from the config is a reference into it, and would change along with it."""
    return next((t for t in (ti.f16, *TYPES.values()) if type(setting) is type(t) and setting == t), setting)
