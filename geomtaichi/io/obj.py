"""Wavefront OBJ. trimesh's reader splits, drops and reorders vertices, so it is not used."""

import re
import warnings

import numpy as np

from geomtaichi.io.polygons import triangulate
from geomtaichi.io.text import (
    CUT_SHORT,
    coordinates,
    decode,
    ends_mid_line,
    format_rows,
    numbers,
    split_rows,
)

# The format has no counts, but many writers put them in the opening comments.
_DECLARED = r"(?im)^#\s*(?:{})\s*[:=]\s*(\d+)\s*$"


def read(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    text = decode(data)
    vertex_rows, face_rows, defined = [], [], []
    rows = iter(split_rows(text))
    for number, fields in rows:
        keyword = fields[0].lower()
        # A backslash continues a line, unless it ends a comment or a name, as a Windows path may.
        while keyword in ("v", "f") and fields[-1].endswith("\\"):
            fields = [*" ".join(fields)[:-1].split(), *next(rows, (0, ()))[1]]
        if keyword == "v":
            vertex_rows.append((number, fields))
        elif keyword == "f":
            face_rows.append((number, tuple(field.partition("/")[0] for field in fields[1:])))
            defined.append(len(vertex_rows))
        elif not keyword[0].isalpha() or re.match(r"[vf][-,;.\d]", keyword):
            raise ValueError(f"line {number}: expected a keyword such as v or f, got {fields[0][:40]!r}")
    verts = coordinates(vertex_rows, first=1)
    sizes = np.array([len(fields) for _, fields in face_rows], np.int64)
    corners = numbers(face_rows, int)
    # A negative index counts back from the last vertex defined so far.
    corners += np.where(corners < 0, np.repeat(np.array(defined, np.int64), sizes), -1)
    faces = triangulate(verts, corners, sizes, ends_mid_line=ends_mid_line(text))
    _check_whole(text, len(verts), faces)
    return verts, faces


def _check_whole(text: str, count: int, faces: np.ndarray) -> None:
    opening = re.split(r"(?m)^\s*v\s", text[:10_000], maxsplit=1)[0]
    declared = None
    for name, spellings, found in (
        ("vertices", "vertices|vertex count", count),
        ("faces", "faces|face count", len(faces)),
    ):
        declared = re.search(_DECLARED.format(spellings), opening)
        if declared and found < int(declared[1]):
            raise ValueError(
                f"the file is truncated: it has {found} {name}, but a comment says {declared[0].strip()!r}; "
                "if you removed some on purpose, remove that comment too"
            )
    # With no count to go by, the only sign of a cut is that the faces stop before they reach every vertex.
    unused = count - len(np.unique(faces))
    if not declared and count > 100 and unused:
        if ends_mid_line(text):
            raise ValueError(CUT_SHORT)
        if count > unused > count / 20:
            warnings.warn(
                f"no face uses {unused} of the OBJ's {count} vertices; is it truncated?", stacklevel=6
            )


def write(verts: np.ndarray, faces: np.ndarray) -> bytes:
    counts = f"# Vertices: {len(verts)}\n# Faces: {len(faces)}\n"
    return (counts + format_rows(verts, "v ") + format_rows(faces + 1, "f ")).encode()
