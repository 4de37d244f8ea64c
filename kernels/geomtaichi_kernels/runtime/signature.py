"""One variant of a kernel: all that its code depends on, and how Taichi compiles it."""

import contextlib
import importlib
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from geomtaichi_kernels.runtime import compiler
from geomtaichi_kernels.runtime.annotations import Array
from geomtaichi_kernels.runtime.compiler import impl, ti

TYPES = {torch.float32: ti.f32, torch.float64: ti.f64, torch.int32: ti.i32, torch.int64: ti.i64}


class Signature(NamedTuple):
    module: str
    name: str
    real: torch.dtype  # of `float` and of float literals
    statics: tuple[Any, ...]
    elements: tuple[Any, ...]  # For each other argument: an array's dtype and lanes, or None.

    @staticmethod
    def of(kernel: Any, real: torch.dtype, lanes: int, statics: Any, values: tuple[Any, ...]) -> "Signature":
        elements: list[Any] = []
        for kind, value in zip(compiler.annotations(kernel._primal)[len(statics) :], values, strict=True):
            if not isinstance(kind, Array):
                elements.append(None)
                continue
            dtype = value.dtype if kind.given and value is not None else kind.of or real
            elements.append((dtype, kind.vector and (lanes if value is None else value.shape[-1])))
        return Signature(kernel.__module__, kernel.__name__, real, statics, tuple(elements))

    def kernel(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)._primal

    def kinds(self) -> list[Any]:
        """The annotations of the arguments that are not static."""
        return compiler.annotations(self.kernel())[len(self.statics) :]

    def compile(self) -> tuple[Any, Any]:
        """In the running program: its intermediate form, which makes launch contexts, and its binary."""
        features: list[Any] = list(self.statics)
        for kind, element in zip(self.kinds(), self.elements):
            if element is not None:
                dtype, lanes = element
                element = ti.types.vector(lanes, TYPES[dtype]).tensor_type if lanes else TYPES[dtype]
                element = compiler.array_type(element, kind.axes, kind.boundary)
            features.append(element)
        with _our_settings(TYPES[self.real]), compiler.no_warnings():
            return compiler.build(self.kernel(), (*self.statics, *[None] * len(self.elements)), features)


@lru_cache(maxsize=1024)
def folded(shape: tuple[int, ...], kind: Array) -> tuple[int, ...]:
    """The shape that a kernel sees."""
    if kind.vector:
        return (prod(shape[:-1]),)
    keep = len(shape) - kind.axes + 1
    return (prod(shape[:keep]), *shape[keep:])


@contextlib.contextmanager
def _our_settings(real: Any) -> Iterator[None]:
    """Compile the same code whatever the user passed to ti.init, and leave their settings alone."""
    config, runtime = compiler.program().config(), impl.get_runtime()
    changes: list[tuple[Any, str, Any]] = [
        (config, "fast_math", False),
        (config, "default_fp", real),
        (config, "default_ip", ti.i32),
        (runtime, compiler.DEFAULT_FLOAT, real),
        (runtime, compiler.DEFAULT_INT, ti.i32),
        (runtime, "short_circuit_operators", True),
        (runtime, "unrolling_limit", 0),
        # Keep ti.Vector as LLVM vectors, so that they become SIMD registers.
        (config, "real_matrix_scalarize", config.arch == ti.cuda),
        # LLVM does this work again, and much sooner.
        (config, "advanced_optimization", False),
        (config, "cfg_optimization", False),
        (config, "cache_loop_invariant_global_vars", False),
        (config, "make_thread_local", False),
        *((config, name, value) for name, value in (compiler.ONE_BY_ONE | compiler.WRAP_AROUND).items()),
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
