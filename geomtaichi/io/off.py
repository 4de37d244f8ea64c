"""Geomview's OFF. trimesh's reader returns a truncated file as a smaller mesh, so it is not used."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from geomtaichi.io.attributes import COLOR, NORMAL, UV, take_colors
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.polygons import triangulate
from geomtaichi.io.records import Property, Short, gather, read_records
from geomtaichi.io.text import all_numbers, as_text, format_rows
from geomtaichi.io.truncation import warn_if_cut

# The keyword is optional, and the counts may follow it with no space, as in ModelNet.
_KEYWORD = re.compile(rb"(?:\s|#[^\n]*\n)*(?:(?i:((?:ST)?C?N?4?)(?<!(?-i:n))OFF)|((?:ST)?C?N?4?)nOFF)?")
_FACE = [Property(np.dtype("f8"), np.dtype("f8"))]


def read(data: bytes, request: Request) -> Geometry:
    if re.search(rb"OFF[ \t]+BINARY", data[:100]):
        raise ValueError("binary OFF is not supported; save it as text")
    text = as_text(data)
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
    for rows, end in _vertex_rows(values, breaks, vertex_count, face_count, usual, coordinates):
        with suppress(Short):
            corners, sizes, colored = _read_faces(values, breaks, end, face_count)
            verts = rows[:, :3] / rows[:, 3:4] if "4" in flags else rows[:, :3].copy()
            break
    else:
        raise ValueError(
            f"the file is truncated or miscounted: its {len(breaks) - 1} lines of data do not hold the "
            f"{vertex_count} vertices and {face_count} faces that it declares"
        )
    geometry = Geometry(verts, triangulate(verts, corners, sizes, request))
    warn_if_cut(text, request, geometry.faces)
    if request.everything:
        geometry.unread += ["face colours"] * colored
        if rows.shape[1] - least in (0, 3, 4) and rows.size == end - start:
            _add_attributes(geometry, rows[:, coordinates:], flags, rows.shape[1] - least)
        else:
            geometry.unread.append("further numbers of vertices")
    return geometry


def _vertex_rows(
    values: np.ndarray, breaks: np.ndarray, count: int, faces: int, usual: list[int], coordinates: int
) -> Iterator[tuple[np.ndarray, int]]:
    """The ways to read the vertices, the likeliest first, each with where the faces would then start.

    Line breaks may fall anywhere. But where there is a line to each vertex, it shows how wide one is.
    """
    start, lines = breaks[0], np.diff(breaks[: count + 1])
    by_line = len(breaks) == count + faces + 1 and count > 0 and lines.min() >= coordinates
    for width in [lines[0]] if by_line and lines.min() == lines.max() else usual:
        if (end := int(start) + count * int(width)) <= len(values):
            yield values[start:end].reshape(-1, width), end
    if by_line:
        yield values[breaks[:count, None] + np.arange(coordinates)], breaks[count]


def _read_faces(
    values: np.ndarray, breaks: np.ndarray, start: int, count: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The corners and sizes of the faces that fill `values` from `start` on, and whether any has a colour."""
    body, breaks = values.data.cast("B"), breaks[np.searchsorted(breaks, start) :]
    with suppress(Short):
        if len(breaks) == count + 1 and breaks[0] == start:
            # A colour runs from a face's last corner to the end of its line.
            spare = np.diff(breaks) - 1 - values[breaks[:-1]]
            if (spare >= 0).all() and spare.any():
                ((corners, sizes),), _ = gather(body, 8 * breaks[:-1], _FACE)
                assert sizes is not None
                return corners, sizes, True
    ((corners, sizes),), end = read_records(body, 8 * start, count, _FACE)
    if end != len(body) or sizes is None:
        raise Short
    return corners, sizes, False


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
    return f"{flags}OFF\n{len(verts)} {len(faces)} 0\n{rows}".encode()
