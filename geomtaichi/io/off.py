"""Geomview's OFF. trimesh's reader returns a truncated file as a smaller mesh, so it is not used."""

import re
from typing import Any

import numpy as np

from geomtaichi.io.attributes import COLOR, NORMAL, UV, take_colors
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.polygons import triangulate
from geomtaichi.io.records import Property, Short, gather, read_records
from geomtaichi.io.text import all_numbers, as_text, check_last_line, format_rows, marked

# The keyword is optional, and the counts may follow it with no space, as in ModelNet.
_KEYWORD = re.compile(rb"(?:\s|#[^\n]*\n)*(?:(?i:((?:ST)?C?N?4?)(?<!(?-i:n))OFF)|((?:ST)?C?N?4?)nOFF)?")
_FACE = [Property(np.dtype("f8"), np.dtype("f8"))]


def read(data: bytes, request: Request) -> Geometry:
    if re.search(rb"OFF[ \t]+BINARY", data[:100]):
        raise ValueError("binary OFF is not supported; save it as text")
    text = as_text(data)
    check_last_line(text)
    keyword = _KEYWORD.match(text)
    assert keyword
    flags = (keyword[1] or keyword[2] or b"").decode().upper()
    values, widths = all_numbers(text, keyword.end())
    if keyword[2] is not None and values[:1].tolist() != [3]:
        raise ValueError("its vertices do not have three dimensions")
    start = 2 if keyword[2] is None else 3
    counts = values[start - 2 : start].tolist()
    if len(counts) < 2 or not all(count >= 0 and count.is_integer() for count in counts):
        raise ValueError("expected a text file that starts with OFF and the numbers of vertices and faces")
    vertex_count, face_count = map(int, counts)
    breaks = np.append(0, widths.cumsum())
    # Some writers leave out the number of edges, and a few list the edges after the faces.
    if start not in breaks[:4] or start + 1 in breaks[:5]:
        lines = np.diff(breaks[breaks > start])
        if len(lines) and values[start] == len(lines) - vertex_count - face_count > 0:
            breaks = breaks[: len(breaks) - np.count_nonzero(lines[-int(values[start]) :] == 2)]
        start += 1
    values, breaks = values[: breaks[-1]], np.append(start, breaks[breaks > start])

    coordinates = 3 + ("4" in flags)
    least = coordinates + 3 * ("N" in flags) + 2 * ("ST" in flags)
    usual = [least + 4, least + 3] if "C" in flags else [least]
    try:
        rows, end = _vertex_rows(values, breaks, vertex_count, face_count, usual, coordinates)
        corners, sizes, colored = _read_faces(values, breaks, end, face_count)
    except Short:
        raise ValueError(
            f"the file is truncated or miscounted: its {len(breaks) - 1} lines of data do not hold the "
            f"{vertex_count} vertices and {face_count} faces that it declares"
        ) from None
    verts = rows[:, :3] / rows[:, 3:4] if "4" in flags else rows[:, :3].copy()
    geometry = Geometry(verts, triangulate(verts, corners, sizes, request))
    if request.everything:
        geometry.unread += ["face colours"] * colored
        if rows.shape[1] - least in (0, 3, 4) and rows.size == end - start:
            _add_attributes(geometry, rows[:, coordinates:], flags, rows.shape[1] - least)
        else:
            geometry.unread.append("further numbers of vertices")
    return geometry


def _vertex_rows(
    values: np.ndarray, breaks: np.ndarray, count: int, faces: int, usual: list[int], coordinates: int
) -> tuple[np.ndarray, int]:
    """The vertices, and where the faces start. Line breaks may fall anywhere, unless each record has one."""
    start, lines = int(breaks[0]), np.diff(breaks[: count + 1])
    by_line = len(breaks) == count + faces + 1 and count > 0 and lines.min() >= coordinates
    if by_line and lines.min() < lines.max():
        return values[breaks[:count, None] + np.arange(coordinates)], breaks[count]
    width = int(lines[0]) if len(lines) and (by_line or lines[0] in usual) else usual[0]
    if (end := start + count * width) > len(values):
        raise Short
    return values[start:end].reshape(-1, width), end


def _read_faces(values: np.ndarray, breaks: np.ndarray, start: int, count: int) -> tuple[Any, Any, bool]:
    """The corners and sizes of the faces that fill `values` from `start` on, and whether any has a colour."""
    body, breaks = values.data.cast("B"), breaks[np.searchsorted(breaks, start) :]
    if len(breaks) == count + 1 and breaks[0] == start:
        spare = np.diff(breaks) - 1 - values[breaks[:-1]]  # A colour runs to the end of its face's line.
        if (spare >= 0).all() and spare.any():
            return *gather(body, 8 * breaks[:-1], _FACE)[0][0], True
    (faces,), end = read_records(body, 8 * start, count, _FACE)
    if end != len(body):
        raise Short
    return *faces, False


def _add_attributes(geometry: Geometry, rows: np.ndarray, flags: str, spare: int) -> None:
    names = [*NORMAL * ("N" in flags), *(*COLOR, "alpha")[:spare], *UV * ("ST" in flags)]
    geometry.attributes = dict(zip(names, rows.T))


def write(geometry: Geometry) -> bytes:
    verts, faces = geometry.verts, geometry.faces
    flags, columns = "", [*verts.T]
    if geometry.has(NORMAL):
        flags, columns = "N", [*columns, *geometry.take(NORMAL).T]
    if geometry.has(COLOR):
        opaque = np.full((len(verts), 1), 255)
        alpha = take_colors(geometry, 255, ("alpha",)) if geometry.has(("alpha",)) else opaque
        columns += [*take_colors(geometry, 255).T, *alpha.T]
        flags = "C" + flags
    if geometry.has(UV):
        flags, columns = "ST" + flags, [*columns, *geometry.take(UV).T]
    rows = format_rows(columns, " ".join(["%r"] * len(columns))) + format_rows([*faces.T], "3 %d %d %d")
    return f"{flags}OFF\n{len(verts)} {len(faces)} 0\n{marked(rows)}".encode()
