"""Launching a kernel on either device."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch

from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.replay import Recording, Step
from geomtaichi_kernels.runtime.signature import Signature

LIMIT = 2**31 - 1  # Taichi indexes with int32, and wraps silently.

SECOND = 10**9


# Launches so far, and variants compiled or loaded, by kernel name.
launches: Counter[str] = Counter()
compiles: Counter[str] = Counter()


def check_size(shape: tuple[int, ...]) -> None:
    if prod(shape) > LIMIT:
        raise ValueError(
            f"this call needs an array of shape {tuple(shape)}, over the limit of 2^31 - 1 elements; "
            "split the points or the batch, or pass chunk_size to vmap or jacrev"
        )


def launch(
    backend: Backend,
    kernel: Any,
    real: torch.dtype,
    statics: tuple[Any, ...],
    *values: Any,
    serial: bool = False,
) -> None:
    """Run `kernel(*statics, *values)`, in which `float` and float literals have the dtype `real`.

    On the CPU, a `serial` launch takes its tasks in turn on the calling thread. That is for a job that is
    too small to repay waking other threads.
    """
    key, name = (kernel, real, backend.variant, statics), kernel.__name__
    compiled = backend.launcher.compiled.get(key)
    if compiled is None:
        signature = Signature.of(kernel, real, backend.variant.lanes(real), statics, values)
        compiled = backend.launcher.compiled[key] = backend.launcher.Kernel(signature)
        compiles[name] += 1
    threads = 1 if serial else backend.threads
    if backend.recording:
        return backend.recording.add(partial(_recorded, backend.recording, name, compiled, values, threads))
    launches[name] += 1
    compiled(values, threads)


def _recorded(recording: Recording, name: str, compiled: Any, values: tuple[Any, ...], threads: int) -> Step:
    """A launch in which only the addresses of the call's tensors change."""
    places = {i: recording.place(value) for i, value in enumerate(values) if isinstance(value, torch.Tensor)}
    run = compiled.bound(values, threads, {i: place for i, place in places.items() if place is not None})

    def step(addresses: list[int]) -> None:
        launches[name] += 1
        run(addresses)

    return step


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
