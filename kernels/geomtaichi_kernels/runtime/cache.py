"""Object files on disk. Any of them may be missing or damaged, which costs only a compilation."""

import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
from pathlib import Path

import llvmlite
import platformdirs
import torch

from geomtaichi_kernels.runtime import compiler, machine

_KEEP_SECONDS = 30 * 24 * 3600  # Other builds' folders are removed when nothing was added for so long.


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


def _build() -> str:
    """Stands for all that every kernel's code depends on. Home folders are shared between machines."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    tools = compiler.NAME, compiler.ti.__version__, llvmlite.__version__, machine.llvm.llvm_version_info
    host = machine.llvm.get_process_triple(), machine.CPU, machine.FEATURES, *machine.POOL
    capability = torch.backends.cpu.get_cpu_capability()
    return _digest(repr((tools, host, capability, sys.flags.optimize)).encode(), *sources).hex()[:32]


BUILD = _build()


def folder() -> Path:
    home = os.environ.get("GEOMTAICHI_CACHE") or platformdirs.user_cache_path() / "geomtaichi"
    if not Path(home).is_absolute() and "GEOMTAICHI_CACHE" not in os.environ:
        raise RuntimeError("this user has no home")
    return Path(home, f"cpu-{BUILD}")


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written it. On Windows, that holds for all of the user's folders."""
    others = stat.S_IWGRP | stat.S_IWOTH
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & others)


def read(request: bytes) -> bytes | None:
    """A file is the digest of its request and its code, and then that code."""
    with contextlib.suppress(OSError, RuntimeError), open(folder() / _digest(request).hex(), "rb") as file:
        if _is_private(folder().stat()) and _is_private(os.fstat(file.fileno())):
            digest, image = file.read(32), file.read()
            return image if digest == _digest(BUILD.encode(), request, image) else None
    return None


def write(request: bytes, image: bytes) -> bytes:
    with contextlib.suppress(OSError, RuntimeError):
        if not (ours := folder()).exists():
            ours.mkdir(0o700, parents=True, exist_ok=True)
            for other in ours.parent.glob("cpu-" + "[0-9a-f]" * len(BUILD)):
                if time.time() - other.stat().st_mtime > _KEEP_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)
        if _is_private(ours.stat()):
            with tempfile.NamedTemporaryFile(dir=ours, delete=False) as file:
                file.write(_digest(BUILD.encode(), request, image) + image)
            os.replace(file.name, ours / _digest(request).hex())
    return image
