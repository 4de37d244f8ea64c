"""Runs the PTX that Taichi emits on the host, behind Taichi's real CUDA launcher. It is not a GPU.

`driver.c` stands in for libcuda.so. It has `translate.py` turn each module into C, and runs a launch's
threads one after another. Host memory plays the part of device memory. `races.h` finds the accesses
that would conflict if they ran at once.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from emulator import races

HERE = Path(__file__).resolve().parent
ORDERS = "ascending", "shuffled"


def environment(folder: Path) -> dict[str, str]:
    """Build the driver in `folder`, and return the environment of a process that is to use it."""
    version = hashlib.sha256(b"".join((HERE / name).read_bytes() for name in ("translate.py", "prelude.h")))
    built = folder / version.hexdigest()[:16]
    built.mkdir(parents=True, exist_ok=True)
    driver = folder / f"libcuda.so.{os.getpid()}"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", HERE / "driver.c", "-ldl", "-o", driver], check=True)
    driver.replace(folder / "libcuda.so")
    return os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "EMULATOR_MODULES": str(built),
        "EMULATOR_TRANSLATE": shlex.join([sys.executable, "-S", str(HERE / "translate.py")]),
        "TI_OFFLINE_CACHE_FILE_PATH": str(folder / "cache"),
        "TI_SKIP_VERSION_CHECK": "ON",
    }


def running() -> bool:
    return "EMULATOR_MODULES" in os.environ


def variable(name: str) -> ctypes.c_long:
    """One of the driver's counters or settings."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so"), f"emulator_{name}")


def attach(order: str = "shuffled") -> None:
    """In a process with that environment: have the package treat CPU tensors as it would CUDA tensors."""
    from geomtaichi_kernels.runtime import backend

    backend.emulated = True
    variable("shuffled").value = order == "shuffled"
    variable("on_conflict").value = ctypes.cast(races.note, ctypes.c_void_p).value
