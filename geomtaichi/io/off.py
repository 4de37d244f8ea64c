"""OFF. trimesh's reader returns a truncated file as a smaller mesh, so it is not used."""

import re

import numpy as np

from geomtaichi.io.polygons import triangulate
from geomtaichi.io.text import coordinates, decode, ends_mid_line, format_rows, numbers, split_rows


def read(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    text = decode(data)
    # The keyword is optional, and the counts may follow it with no space, as in ModelNet.
    rows = split_rows(re.sub(r"(?i)\A((?:\s|#.*\n)*)(?:ST)?C?N?OFF", r"\1", text))
    if not rows or len(rows[0][1]) < 2 or not all(field.isdigit() for field in rows[0][1]):
        raise ValueError("expected a text file that starts with OFF and the numbers of vertices and faces")
    vertex_count, face_count = map(int, rows[0][1][:2])
    if len(rows) - 1 != vertex_count + face_count:
        raise ValueError(
            f"the file is truncated or miscounted: it declares {vertex_count} vertices and {face_count} "
            f"faces, but has {len(rows) - 1} lines of data"
        )
    verts, face_rows = coordinates(rows[1 : 1 + vertex_count]), rows[1 + vertex_count :]
    sizes = numbers([(number, fields[:1]) for number, fields in face_rows], int)
    for (number, fields), size in zip(face_rows, sizes):
        if len(fields) <= size:
            raise ValueError(f"line {number} has fewer than its {size} corners; is the file truncated?")
    corners = numbers([(number, fields[1 : 1 + n]) for (number, fields), n in zip(face_rows, sizes)], int)
    return verts, triangulate(verts, corners, sizes, ends_mid_line=ends_mid_line(text))


def write(verts: np.ndarray, faces: np.ndarray) -> bytes:
    return f"OFF\n{len(verts)} {len(faces)} 0\n{format_rows(verts)}{format_rows(faces, '3 ')}".encode()
