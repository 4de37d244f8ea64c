"""Taichi, or its fork Quadrants. All that differs between the two is here.

It is imported without its banner, its version check or its need for a home folder.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from geomtaichi_kernels.runtime import process


def chosen() -> str:
    """The compiler that GEOMTAICHI_COMPILER names, or else the first that is installed."""
    known, wanted = ("taichi", "quadrants"), os.environ.get("GEOMTAICHI_COMPILER")
    if not wanted:
        return next(filter(importlib.util.find_spec, known), known[0])
    if wanted not in known:
        raise ValueError(f"GEOMTAICHI_COMPILER must be taichi or quadrants; got {wanted!r}")
    if not importlib.util.find_spec(wanted):
        package = "taichi" if wanted == "taichi" else "'geomtaichi[quadrants]', on Python 3.12 or later"
        raise ImportError(f"GEOMTAICHI_COMPILER is {wanted}, which is not installed; pip install {package}")
    return wanted


NAME = chosen()
FORK = NAME == "quadrants"
PREFIX = "QD" if FORK else "TI"


def environment(**settings: str | None) -> contextlib.AbstractContextManager[None]:
    """The variables under which it prints nothing and contacts no host, and more of its own settings."""
    variables = {f"{PREFIX}_{name}": value for name, value in settings.items()}
    variables |= {f"ENABLE_{NAME.upper()}_HEADER_PRINT": "0", "TI_SKIP_VERSION_CHECK": "ON"}
    return process.environment(XDG_CACHE_HOME=process.cache_home(NAME), **variables)


if NAME not in sys.modules:
    _level = os.environ.get(f"{PREFIX}_LOG_LEVEL")
    # In a notebook, it logs a line at the level "info" as it is imported.
    with environment(LOG_LEVEL=_level or "warn"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Newer Pythons warn about its escapes and locale calls.
        importlib.import_module(NAME).set_logging_level(_level or "info")

ti: Any = importlib.import_module(NAME)
impl: Any = ti.lang.impl
DEFAULT_FLOAT, DEFAULT_INT = ("_default_fp", "_default_ip") if FORK else ("default_fp", "default_ip")
# An object with `_data_oriented` is not copied in a kernel. The fork lets one be made there if it is false.
BY_REFERENCE = not FORK

# A CPU loop stays one call that runs its iterations, and is not split among a fixed number of threads.
ONE_BY_ONE = (
    {"cpu_work_scheduling": ti.CPUWorkScheduling.FIXED_SIZE, "cpu_fixed_block_dim": 1}
    if FORK
    else {"make_cpu_multithreading_loop": False, "cpu_block_dim_adaptive": False, "default_cpu_block_dim": 1}
)
# Our hashes overflow on purpose, which debug mode reports. For the fork, see `_without_debug`.
WRAP_AROUND: dict[str, Any] = {} if FORK else {"debug": False}


def _position(context: Any, node: Any) -> str:
    return f'File "{context.file}", line {node.lineno + context.lineno_offset}:\n'


# Taichi's front end runs even for a cached kernel. Up to a third of its time would go on quoting each
# expression's source, in case of an error, and on finding a function's source again for each call.
QUICKER_TRACING = [] if FORK else [
    (ti.lang.ast.ASTTransformerContext, "get_pos_info", _position),
    (ti.lang.kernel_impl, "getsourcefile", inspect.getfile),
    (ti.lang.kernel_impl, "getsourcelines", functools.cache(inspect.getsourcelines)),
]  # fmt: skip


def start(arch: Any, **options: Any) -> None:
    """`ti.init`, in silence, on just that back end, and with the floating-point mode put back."""
    smallest = 5e-324
    flushing = smallest * 2 == 0
    try:
        with (
            environment(ARCH=None, OFFLINE_CACHE_FILE_PATH=None),
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            warnings.simplefilter("ignore", DeprecationWarning)
            ti.init(arch, enable_fallback=False, cpu_max_num_threads=1, **options)
    finally:
        torch.set_flush_denormal(flushing)  # ti.init turns it on, which changes torch's results.


def program() -> Any:
    """The running program, or None before `ti.init`."""
    return impl.pyquadrants._prog if FORK else impl.pytaichi.prog


def variants(kernel: Any) -> dict[Any, Any]:
    return kernel._materialized_kernels if FORK else kernel.compiled_kernels


def annotations(kernel: Any) -> list[Any]:
    return [argument.annotation for argument in (kernel._declared_arg_metas if FORK else kernel.arguments)]


def argument_id(place: int) -> Any:
    return place if FORK else (place,)


def array_type(element: Any, axes: int, boundary: Any) -> tuple[Any, ...]:
    return (element, axes, False, boundary, None) if FORK else (element, axes, False, boundary)


def build(kernel: Any, arguments: tuple[Any, ...], types: list[Any]) -> tuple[Any, Any]:
    """A new variant of a kernel: its intermediate form, which makes launch contexts, and its binary."""
    key, running = (kernel.func, len(variants(kernel)), kernel.autodiff_mode), program()
    if FORK:
        kernel._current_launch.runtime_arg_metas = kernel._declared_arg_metas
        kernel._current_launch.runtime_template_slot_locations = kernel._declared_template_slot_locations
        kernel.raise_on_templated_floats = False
    kernel.materialize(key, arguments, types)
    source = variants(kernel)[key]
    binary = running.compile_kernel(_without_debug(running.config()), running.get_device_caps(), source)
    return source, binary.compiled_kernel_data if FORK else binary


def _without_debug(config: Any) -> Any:
    """The fork's debug mode cannot be turned off, so copy its other settings, bounds checks among them."""
    if not (FORK and config.debug):
        return config
    copy = type(config)()
    for name, setting in vars(type(config)).items():
        if isinstance(setting, property) and setting.fset:
            setattr(copy, name, getattr(config, name))
    return copy


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """It warns when another process is using the disk cache, which costs only a compilation."""
    level = next((name for name in ("trace", "debug", "info", "warn") if ti.is_logging_effective(name)), None)
    if level not in ("info", "warn"):
        yield
        return
    ti.set_logging_level("error")
    try:
        yield
    finally:
        ti.set_logging_level(level)
