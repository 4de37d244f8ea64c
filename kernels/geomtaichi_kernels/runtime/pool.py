"""Keep the threads of a Taichi program that we started on different cores.

The caller is still running when it wakes them, so Linux often queues two on one core, and takes
longer to part them than a launch of a few milliseconds lasts.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_NAME = "geomtaichi-pool"


@contextlib.contextmanager
def naming_new_threads() -> Iterator[None]:
    """Threads inherit their creator's name, which tells ours from any that the user starts meanwhile."""
    own, saved = Path("/proc/thread-self/comm"), None
    with contextlib.suppress(OSError):
        saved = own.read_bytes().rstrip(b"\n")
        own.write_text(_NAME)
    try:
        yield
    finally:
        if saved is not None:
            with contextlib.suppress(OSError):
                own.write_bytes(saved)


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


def spread(groups: int) -> None:
    """Split the caller's cores into `groups` disjoint sets, and pin consecutive threads to different sets."""
    with contextlib.suppress(OSError):
        tasks = Path("/proc/self/task").iterdir()
        ours = sorted(int(task.name) for task in tasks if (task / "comm").read_text().strip() == _NAME)
        cores = sorted(os.sched_getaffinity(0))
        for number, thread in enumerate(ours):
            os.sched_setaffinity(thread, cores[number % groups :: groups] or cores)
