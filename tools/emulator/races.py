"""The conflicts between a launch's threads that the driver has seen, and those that do no harm."""

import ctypes
import re

KINDS = "read", "write", "atomic"

# (kernel, one access, the other access): why no order of the two can change a result.
HARMLESS = {
    ("collapse_cheapest", "write", "write"): "two collapses wake the neighbour that they share alike",
    ("farthest_step", "read", "atomic"): "an old maximum is lower, and costs only a needless atomic",
    ("fill_leaves", "write", "write"): "every leaf that is unfit sets the same flag",
    ("sparse_solve", "write", "write"): "every singular block sets the same status",
    ("search_tree", "read", "atomic"): "an old count of pairs only delays the end of a call that will raise",
}

_seen: set[tuple[str, str, str]] = set()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_int)
def note(entry: bytes, first: int, second: int) -> None:
    _seen.add((re.sub(r"_c\d+_\d+_kernel.*", "", entry.decode()), KINDS[first], KINDS[second]))


def take_unlisted() -> set[tuple[str, str, str]]:
    """The conflicts since the last call that HARMLESS does not explain."""
    unlisted = _seen - HARMLESS.keys()
    _seen.clear()
    return unlisted
