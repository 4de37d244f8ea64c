"""PLY. trimesh is not used: it refuses binary files that mix triangles and quads, returns truncated text as
a smaller mesh, and writes only float32."""

import re
from typing import NamedTuple

import numpy as np

from geomtaichi.io.polygons import NO_FACES, triangulate
from geomtaichi.io.precision import fits_float32
from geomtaichi.io.text import decode, ends_mid_line, numbers, split_rows

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
}
_TYPES |= {"double": "f8"} | {np.dtype(code).name: code for code in [*_TYPES.values(), "i8", "u8", "f8"]}


class _Property(NamedTuple):
    dtype: np.dtype
    size_dtype: np.dtype | None  # Set for a list.


class _Element(NamedTuple):
    name: str
    length: int
    properties: dict[str, _Property]


def read(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    # Latin-1 keeps one character for each byte, so an offset in the text holds for a binary body too.
    text = data.decode("latin-1")
    if text.startswith(("\xff\xfe", "\xfe\xff")):
        text = decode(data)
    end = re.search(r"(?i)(?<=[\r\n])[ \t]*end_header[ \t]*(\r\n|\n|\r)", text)
    if not end:
        raise ValueError("it has no end_header line, so it is truncated or not a PLY file")
    is_text, elements = _read_header(decode(text[: end.end()].encode("latin-1", "replace")))
    body = data[end.end() :]
    if is_text:
        text = decode(data)
        rows = split_rows(text)
        last = next(i for i, (_, fields) in enumerate(rows) if fields[0].lower() == "end_header")
        body = numbers(rows[last + 1 :]).tobytes()

    offset, tables = 0, {}
    for element in elements:
        tables[element.name], offset = _read_element(element, body, offset)
    if offset < len(body) and (is_text or body[offset:].strip()):
        raise ValueError("it holds more data than its header declares")
    vertex, face = tables.get("vertex", {}), tables.get("face", {})
    if not all(axis in vertex for axis in "xyz"):
        raise ValueError("it has no vertices with properties x, y and z")
    verts = np.stack([vertex[axis][0] for axis in "xyz"], 1).astype(np.float64)
    if tables.get("tristrips"):
        raise ValueError("triangle strips are not supported; save it again with plain faces")
    if not face:
        return verts, NO_FACES
    polygons = face.get("vertex_indices") or face.get("vertex_index")
    if not polygons:
        raise ValueError("its faces have no property vertex_indices")
    return verts, triangulate(verts, *polygons, ends_mid_line=is_text and ends_mid_line(text))


def _read_header(header: str) -> tuple[bool, list[_Element]]:
    def dtype(name: str) -> np.dtype:
        # A text body is read as binary too, once all its numbers are float64.
        return np.dtype("f8" if order == "=" else order + _TYPES[name])

    order = ""
    elements: list[_Element] = []
    for number, fields in split_rows(header.lower()):
        try:
            if fields[0] == "format":
                order = _ORDERS[fields[1]]
            elif fields[0] == "element":
                elements.append(_Element(fields[1], int(fields[2]), {}))
            elif fields[0] == "property":
                size_dtype = dtype(fields[2]) if fields[1] == "list" else None
                elements[-1].properties[fields[-1]] = _Property(dtype(fields[-2]), size_dtype)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"line {number}: cannot read the header line {' '.join(fields)!r}") from None
    return order == "=", elements


def _read_element(
    element: _Element, body: bytes, start: int
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], int]:
    """For each property, all its values and their number in each record; and the offset after them."""
    runs: list[np.ndarray] = []
    left, look_ahead = element.length, element.length
    # Records whose lists have the same sizes are read in one go. Usually that is all of them.
    while left > 0 and element.properties:
        record = _record_at(element, body, start)
        count = min(left, look_ahead, (len(body) - start) // record.itemsize)
        run = np.frombuffer(body, record, count, start)
        for name, (_, size_dtype) in element.properties.items():
            if size_dtype is not None:
                changed = run[f"{name} size"] != run[f"{name} size"][0]
                run = run[: changed.argmax()] if changed.any() else run
        runs.append(run)
        start, left, look_ahead = start + run.nbytes, left - len(run), 2 * len(run) + 16
    lengths = [len(run) for run in runs]
    return {
        name: (
            np.concatenate([run[name].ravel() for run in runs]),
            np.repeat([run[name].shape[1] for run in runs], lengths),
        )
        for name in element.properties
        if runs
    }, start


def _record_at(element: _Element, body: bytes, offset: int) -> np.dtype:
    """The layout of the record at `offset`, which must lie within the body."""
    fields: list[tuple] = []
    for name, (dtype, size_dtype) in element.properties.items():
        size = 1
        if size_dtype is not None:
            fields.append((f"{name} size", size_dtype))
            if offset + size_dtype.itemsize <= len(body):
                size = np.frombuffer(body, size_dtype, 1, offset).item()
            offset += size_dtype.itemsize
        if not 0 <= size * dtype.itemsize <= len(body) - offset or size % 1:
            raise ValueError(
                f"the file is truncated or damaged: it lacks some of the {element.length} "
                f"{element.name} records that its header declares"
            )
        fields.append((name, dtype, (int(size),)))
        offset += int(size) * dtype.itemsize
    return np.dtype(fields)


def write(verts: np.ndarray, faces: np.ndarray) -> bytes:
    name, dtype = ("float", "<f4") if fits_float32(verts) else ("double", "<f8")
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(verts)}"]
    header += [f"property {name} {axis}" for axis in "xyz"]
    if len(faces):
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    records = np.empty(len(faces), [("size", "u1"), ("corners", "<i4", 3)])
    records["size"], records["corners"] = 3, faces
    return "\n".join([*header, "end_header\n"]).encode() + verts.astype(dtype).tobytes() + records.tobytes()
