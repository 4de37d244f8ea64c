"""The user's process: its cores, forks, environment, folders and signals."""

import atexit
import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

forked = False  # OpenMP's threads are not copied by a fork, and a child that waited for them would hang.
_locks: list[Any] = []


def lock() -> Any:
    """A lock that is free in a forked child, whichever thread held it."""
    _locks.append(threading.RLock())
    return _locks[-1]


def _after_fork() -> None:
    global forked
    forked = True
    for each in _locks:
        each._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def cores() -> int:
    """How many threads can run at once: this process's cores, or fewer under a container's quota.

    More would only take turns, and a build's would spin while they wait for each other.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # Without a quota, the first word is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count


@contextlib.contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Set environment variables (None removes one), and put the user's back afterwards."""

    def assign(changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    saved = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(saved)


@cache
def spare_folder() -> str:
    return tempfile.mkdtemp(prefix="geomtaichi-")


@atexit.register  # Before the handler that writes the cache is registered, so that this runs after it.
def _remove_spare_folder(owner: int = os.getpid()) -> None:
    if spare_folder.cache_info().currsize and os.getpid() == owner:
        shutil.rmtree(spare_folder(), ignore_errors=True)


def writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def cache_home(name: str) -> str:
    """Taichi aborts if it finds no such folder, and crashes at exit if it cannot write there."""
    with contextlib.suppress(RuntimeError):  # For a user with no home, it raises or gives a relative path.
        folder = platformdirs.user_cache_path()
        if folder.is_absolute() and writable(folder / name):
            return str(folder)
    return spare_folder()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end, as Taichi cannot recover from one while it starts or compiles."""
    handler, pending = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
