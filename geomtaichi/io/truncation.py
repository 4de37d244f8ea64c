"""Signs that a text was cut within its last line. Whole files lack a final line break too, so these warn."""

import re

import numpy as np

from geomtaichi.io.geometry import NO_FACES, Request


def warn_if_cut(text: bytes, request: Request, faces: np.ndarray = NO_FACES) -> None:
    if not text.endswith(b"\n") and (_last_line_is_short(text) or (len(faces) and _last_index_is_cut(faces))):
        request.warn("it may be truncated within its last line; if it is whole, end it with a line break")


def _last_line_is_short(text: bytes) -> bool:
    """Whether the last line lacks fields or decimals that all the many lines before it have."""

    def layout(line: bytes) -> tuple[bytes, int, int]:
        fields = re.split(rb"[\s,;/]+", line.strip())
        return fields[0] * fields[0].isalpha(), len(fields), len(fields[-1].partition(b".")[2])

    *before, last = map(layout, text[-20_000:].split(b"\n")[1:][-200:] or [b""])
    if len(before) < 16 or any(line[:2] != (last[0], before[0][1]) for line in before):
        return False
    keyword, width, decimals = min(before)
    # Where the number of decimals varies, a whole line may have a few less than all the others.
    return last < (keyword, width, decimals if min(before) == max(before) else decimals - 3)


def _last_index_is_cut(faces: np.ndarray) -> bool:
    """Whether the last face would join its neighbours better with more digits on its last index."""
    a, b, c = faces[-1].tolist()
    near = faces[np.flatnonzero((faces[:-1] == a) | (faces[:-1] == b)) // 3]
    edges = set(zip(near.ravel().tolist(), np.roll(near, -1, 1).ravel().tolist()))
    free = {(start, end) for start, end in edges if (end, start) not in edges}

    def joins(corner: int) -> int:
        return ((corner, b) in free) + ((a, corner) in free)

    longer = [i for i, _ in edges if any(str(i + base).startswith(str(c + base)) for base in (0, 1))]
    return any(joins(corner) > joins(c) for corner in longer)
