"""The folder in which Taichi keeps compiled kernels."""

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

from geomtaichi_kernels.runtime import process
from geomtaichi_kernels.runtime.compiler import KERNEL_SUFFIX, LISTING, NAME, PREFIX

_HEADER, _DIGEST = 24, 64  # A kernel's file is a header, its contents, and their SHA-256 in hexadecimal.


def usable_folder() -> str:
    """A writable folder, without damaged files or the lock that a killed process may have left."""
    folder = Path(
        os.environ.get(f"{PREFIX}_OFFLINE_CACHE_FILE_PATH")
        or Path(process.cache_home(NAME), NAME, "geomtaichi")
    )
    if not process.writable(folder):
        return process.spare_folder()
    listing = folder / LISTING
    lock = listing.with_suffix(".lock")
    with contextlib.suppress(OSError):
        if lock.exists() and time.time() - lock.stat().st_mtime > 60:
            lock.unlink()
        # Taichi never rewrites a kernel that its listing names, so one damaged file spoils the listing.
        if not lock.exists() and listing.exists() and not _intact(listing):
            for path in listing, *listing.parent.glob(f"*.{KERNEL_SUFFIX}"):
                path.unlink(missing_ok=True)
    return str(folder)


def _intact(listing: Path) -> bool:
    data = listing.read_bytes()
    names = {name.decode() for name in re.findall(rb"T[0-9a-f]{64}", data)}
    whole = len(data) > 8 and int.from_bytes(data[:8], "little") == len(data) and bool(names)
    return whole and all(_matches_digest(listing.with_name(f"{name}.{KERNEL_SUFFIX}")) for name in names)


def _matches_digest(path: Path) -> bool:
    data = path.read_bytes() if path.is_file() else b""
    digest = hashlib.sha256(memoryview(data)[_HEADER:-_DIGEST]).hexdigest().encode()
    return data.startswith(KERNEL_SUFFIX.upper().encode()) and data[-_DIGEST:] == digest
