"""PLY. trimesh is not used: it refuses binary files that mix triangles and quads, returns truncated text as
a smaller mesh, and writes only float32."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from geomtaichi.io.attributes import restore_byte_colors, take_numbers, with_usual_names
from geomtaichi.io.geometry import NO_FACES, Geometry, Request
from geomtaichi.io.polygons import checked_corners, strip_triangles, triangulate
from geomtaichi.io.precision import fits_float32
from geomtaichi.io.records import Body, Property, Short, Values, gather, read_records
from geomtaichi.io.text import all_numbers, as_text, decoded, is_wide

_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_NAMES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint"}
_NAMES |= {"f4": "float", "f8": "double"}
_CODES = {name: code for code, name in _NAMES.items()} | {np.dtype(c).name: c for c in [*_NAMES, "i8", "u8"]}
_CORNERS = ("vertex_indices", "vertex_index")
_END = re.compile(rb"(?i)[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r)")

Table = dict[str, Values]


class _Element(NamedTuple):
    length: int
    properties: dict[str, Property]  # By their names in lower case.
    spellings: dict[str, str]


def read(data: bytes, request: Request) -> Geometry:
    data = as_text(data) if is_wide(data) else data
    if not (end := _END.search(data)):
        raise ValueError("it has no end_header line, so it is truncated or not a PLY file")
    order, elements = _read_header(decoded(data[: end.start()]))
    if order is None:
        if data[end.end() :].translate(None, b"0123456789+-.eEnNaAiIfF \t\r\n"):
            raise ValueError("its header has no format line, so its byte order is unknown")
        request.warn("its header has no format line; it is read as text")
    if order:
        # Where lines end in \r alone, a \n after the last one is data.
        start = end.end() - (end[1] == b"\r\n" and b"\n" not in data[: end.start(1)])
        tables = _read_stream(data, start, elements, order)
    else:
        tables = _read_text(as_text(data), len(as_text(data[: end.end()])), elements, request)

    vertex = tables.get("vertex", {})
    if not all(axis in vertex and vertex[axis].sizes is None for axis in "xyz"):
        raise ValueError("it has no vertices with properties x, y and z")
    axes = [vertex.pop(axis).items for axis in "xyz"]
    verts = np.empty((len(axes[0]), 3), np.result_type(np.float32, *axes))
    verts[:, 0], verts[:, 1], verts[:, 2] = axes
    geometry = Geometry(verts, _faces(verts, tables, elements, request))
    if request.everything:
        _add_the_rest(geometry, tables, elements)
        geometry.unread += ["texture"] * (b"TextureFile" in data[: end.start()])
    return geometry


def _read_header(header: str) -> tuple[str | None, dict[str, _Element]]:
    """The byte order, which is "" for text, and the elements."""
    order, elements = None, {}
    for number, line in enumerate(header.split("\n"), 1):
        keyword, *fields = line.lower().split() or [""]
        try:
            if keyword == "format":
                order = _ORDERS[fields[0]]
            elif keyword == "element":
                if fields[0] in elements or int(fields[1]) < 0:
                    raise ValueError
                element = elements[fields[0]] = _Element(int(fields[1]), {}, {})
            elif keyword == "property":
                kinds = fields[2:0:-1] if fields[0] == "list" else fields[:1]
                spelling = " ".join(line.split()[2 * len(kinds) :])
                if not spelling or spelling.lower() in (*"xyz", *_CORNERS) & element.properties.keys():
                    raise ValueError
                name = spelling.lower()
                while name in element.properties:
                    name, spelling = name + "_", spelling + "_"
                element.properties[name] = Property(*(np.dtype(_CODES[kind]) for kind in kinds))
                element.spellings[name] = spelling
        except (LookupError, TypeError, UnboundLocalError, ValueError):
            raise ValueError(f"line {number}: cannot read the header line {line.strip()[:80]!r}") from None
    return order, elements


def _layout(element: _Element, order: str) -> list[Property]:
    """The properties as they are stored. Text is read as binary too, once all its numbers are float64."""

    def stored(dtype: np.dtype) -> np.dtype:
        return dtype.newbyteorder("<" if order == "<" else ">") if order else np.dtype(np.float64)

    return [
        Property(stored(dtype), None if size_dtype is None else stored(size_dtype))
        for dtype, size_dtype in element.properties.values()
    ]


def _read_stream(body: Body, at: int, elements: dict[str, _Element], order: str) -> dict[str, Table]:
    tables = {}
    for name, element in elements.items():
        try:
            values, at = read_records(body, at, element.length, _layout(element, order))
        except Short:
            raise ValueError(
                f"the file is truncated or damaged: it lacks some of the {element.length} "
                f"{name} records that its header declares"
            ) from None
        tables[name] = dict(zip(element.properties, values))
    if at < len(body) and (not order or bytes(body[at:]).strip()):
        raise ValueError("it holds more data than its header declares")
    return tables


def _read_text(text: bytes, start: int, elements: dict[str, _Element], request: Request) -> dict[str, Table]:
    values, widths = all_numbers(text, start)
    body = values.view(np.uint8).data
    if len(widths) != sum(element.length for element in elements.values() if element.properties):
        return _read_stream(body, 0, elements, "")
    # With a line to each record, one that is too long or too short cannot shift the others.
    breaks, tables = 8 * np.append(0, widths.cumsum()), {}
    for name, element in elements.items():
        if element.properties:
            tables[name] = _read_lines(body, breaks[: element.length + 1], name, element, request)
            breaks = breaks[element.length :]
    return tables


def _read_lines(body: Body, breaks: np.ndarray, name: str, element: _Element, request: Request) -> Table:
    layout = _layout(element, "")
    with suppress(Short):
        values, ends = gather(body, breaks[:-1], layout)
        if np.array_equal(ends, breaks[1:]):
            return dict(zip(element.properties, values))
    with suppress(Short):
        if (first := next(iter(element.properties))) in _CORNERS:
            values, ends = gather(body, breaks[:-1], layout[:1])
            if (ends <= breaks[1:]).all():
                request.warn("after their corners, its faces hold other values than its header declares")
                return {first: values[0]}
    widths = np.diff(breaks) // 8
    if [*element.properties][:3] == [*"xyz"] and 3 <= widths.min() == widths.max():
        request.warn("after x, y and z, its vertices hold other values than its header declares")
        return dict(zip("xyz", gather(body, breaks[:-1], [Property(np.dtype("f8"))] * 3)[0]))
    raise ValueError(
        f"the file is truncated or damaged: its {name} lines do not hold the values that its header declares"
    )


def _faces(
    verts: np.ndarray, tables: dict[str, Table], elements: dict[str, _Element], request: Request
) -> np.ndarray:
    parts = []
    for name in "face", "tristrips":
        if name not in tables or elements[name].length == 0:
            continue
        corners, sizes = tables[name].pop(min(tables[name].keys() & _CORNERS, default=""), (None, None))
        if corners is None or sizes is None:
            raise ValueError(f"its {name} records have no list named vertex_indices")
        if name == "face":
            parts.append(triangulate(verts, corners, sizes, request))
            continue
        # Both -1 and the end of a list close a strip.
        corners = corners.ravel()
        kept = corners != -1
        ends = np.union1d(sizes.astype(np.int64).cumsum(), np.flatnonzero(~kept))
        sizes = np.diff(np.append(0, kept.cumsum())[ends], prepend=0)
        parts.append(strip_triangles(checked_corners(corners[kept], sizes, len(verts)), sizes))
    return np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else NO_FACES


def _add_the_rest(geometry: Geometry, tables: dict[str, Table], elements: dict[str, _Element]) -> None:
    for kind, table in tables.items():
        _, properties, spellings = elements[kind]
        for name, (items, sizes) in table.items():
            if kind == "vertex" and sizes is None:
                declared = items.astype(properties[name].dtype)
                fits = declared.dtype.kind == "f" or np.array_equal(declared, items)
                geometry.attributes[spellings[name]] = declared if fits else items
            elif items.size:
                geometry.unread.append(f"{kind} {name}" if kind in ("vertex", "face") else f"{kind} records")
    geometry.attributes = with_usual_names(geometry.attributes)


def write(geometry: Geometry) -> bytes:
    verts, faces = geometry.verts, geometry.faces
    restore_byte_colors(geometry)
    columns = dict(zip("xyz", verts.astype("f4" if fits_float32(verts) else "f8").T))
    columns |= take_numbers(geometry, long_integers=False)
    codes = {name: values.dtype.str[1:] for name, values in columns.items()}
    codes = {name: code if code in _NAMES else "f8" for name, code in codes.items()}
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(verts)}"]
    header += [f"property {_NAMES[code]} {name}" for name, code in codes.items()]
    if len(faces):
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    points = np.rec.fromarrays([*columns.values()], [(name, "<" + code) for name, code in codes.items()])
    records = np.empty(len(faces), [("size", "u1"), ("corners", "<i4", 3)])
    records["size"], records["corners"] = 3, faces
    return "\n".join([*header, "end_header\n"]).encode() + points.tobytes() + records.tobytes()
