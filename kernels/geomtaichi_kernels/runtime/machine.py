"""This machine's processor and torch's threads, as the CPU's code needs to know them."""

import ctypes
import sys
from typing import Any

import llvmlite.binding as llvm
import torch

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

CPU, FEATURES = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def target() -> Any:
    kind = llvm.Target.from_default_triple()
    return kind.create_target_machine(CPU, FEATURES, opt=3, reloc="pic", codemodel="small")


def _pool() -> dict[str, int]:
    """The function that runs work on torch's threads. Before 2.10 torch has none, but its OpenMP does."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    for name in "torch_parallel_for", "GOMP_parallel":
        if hasattr(library, name):
            return {name: ctypes.c_void_p.from_buffer(getattr(library, name)).value or 0}
    return {}


POOL = _pool()
