"""The Point Cloud Library's PCD, through pypcd4, which trusts the sizes that a file states."""

import re
import struct
from io import BytesIO
from typing import Any

import numpy as np

from geomtaichi.io.attributes import COLOR, take_colors, take_numbers, with_usual_names
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.precision import fits_float32
from geomtaichi.io.text import all_numbers, as_text, check_last_line, decoded, format_rows, is_wide, marked

_DATA = re.compile(rb"(?i)[\r\n][ \t]*DATA[ \t]+(\w+)[ \t]*(\r\n|\n|\r)")
# Any but the usual one.
_VIEWPOINT = re.compile(rb"(?i)\bVIEWPOINT\s+(?!\s|(0(\.0*)?\s+){3}1(\.0*)?(\s+0(\.0*)?){3}\s)")
_CHANNELS = ("blue", "green", "red", "alpha")  # The bytes of a packed colour, from the lowest.
_LZF_RATIO = 100  # LZF cannot expand its input by more.


def read(data: bytes, request: Request) -> Geometry:
    data = as_text(data) if is_wide(data) else data
    if not (end := _DATA.search(data)):
        raise ValueError("it has no DATA line, so it is truncated or not a PCD file")
    header = _read_header(decoded(data[: end.end()]))
    body = data[end.end() :]
    if header.data == "ascii":
        check_last_line(body := as_text(body))
    points = _read_points(header, body)
    names = {name.lower(): name for name in points.dtype.names or ()}
    if not names.keys() >= set("xyz"):
        raise ValueError(f"it has no fields x, y and z, only {' '.join(header.fields)}")
    verts = np.stack([points[names.pop(axis)] for axis in "xyz"], 1)
    geometry = Geometry(verts.astype(np.result_type(np.float32, verts), copy=False))
    if not request.everything:
        return geometry
    seen = np.isfinite(verts).all(1)
    for plain, name in names.items():
        if plain in ("rgb", "rgba") and header.data == "ascii" and np.isnan(points[name][seen]).any():
            geometry.unread.append(
                "colours"
            )  # As floats, some opaque colours are NaN, whose text has no bits.
        elif plain in ("rgb", "rgba") and points.dtype[name].itemsize == 4:
            channels = dict(zip(_CHANNELS, points[name].copy().view(np.uint8).reshape(-1, 4).T))
            geometry.attributes |= {key: channels[key] for key in (*COLOR, "alpha")[: len(plain)]}
        elif re.search(r"__\d{4}$", name) and header.data == "binary_compressed":
            geometry.unread.append(name[:-6])  # pypcd4 shuffles the fields that hold several numbers.
        elif not name.startswith("#"):  # Its names for padding.
            geometry.attributes[name] = points[name]
    geometry.attributes = with_usual_names(geometry.attributes)
    if _VIEWPOINT.search(data, 0, end.end()):
        geometry.unread.append("viewpoint")
    return geometry


def _read_header(text: str) -> Any:
    from pypcd4 import MetaData

    given = {words[0].upper(): words[1:] for line in text.split("\n") if len(words := line.split()) > 1}
    given.pop("VIEWPOINT", None)
    fields = given.setdefault("FIELDS", given.get("COLUMNS", []))
    # Older versions leave out what is usual.
    usual = {"SIZE": "4" * len(fields), "TYPE": "F" * len(fields), "COUNT": "1" * len(fields)}
    header = {
        **usual,
        "WIDTH": "0",
        "HEIGHT": "1",
        **given,
        "VERSION": [".7"],
        "DATA": [given["DATA"][0].lower()],
    }
    try:
        header.setdefault("POINTS", [str(int(header["WIDTH"][0]) * int(header["HEIGHT"][0]))])
        found = MetaData.parse_header([" ".join([key, *words]) for key, words in header.items()])
    except (LookupError, ValueError) as error:
        raise ValueError(f"cannot read its header: {' '.join(str(error).split())[:200]}") from None
    if len({*map(len, (fields, found.fields, found.size, found.type, found.count))}) > 1:
        raise ValueError("its header has unequal numbers of fields, sizes, types and counts")
    return found


def _read_points(header: Any, body: bytes) -> np.ndarray:
    from pypcd4 import PointCloud

    count, held = header.points, len(body)
    short = ValueError(f"the file is truncated or damaged: it does not hold the {count} points it declares")
    if not 0 < sum(header.count) * count <= held * _LZF_RATIO:
        raise short
    try:
        record = header.build_dtype()
        if header.data == "ascii":  # pypcd4 takes nothing but single spaces, and rounds to float32.
            values, widths = all_numbers(body, 0)
            if len(widths) != count or (widths != len(record)).any():
                raise short
            return _typed(values.reshape(count, -1), record, body)
        size = record.itemsize * count
        if header.data != "binary" and struct.unpack_from("<I", body, 4)[0] != size:
            raise short
        points = PointCloud.from_fileobj(BytesIO(header.compose_header().encode() + body)).pc_data
    except (ValueError, TypeError, LookupError, RuntimeError, struct.error):
        raise short from None
    if len(points) != count:
        raise short
    if header.data == "binary" and len(body[size:].strip(b"\0\r\n")) >= record.itemsize:
        raise ValueError(f"it holds more than the {count} points that it declares")
    return points


def _typed(rows: np.ndarray, record: np.dtype, text: bytes) -> np.ndarray:
    """Rows of text as records. Coordinates keep every digit."""
    columns = dict(zip(record.names or (), rows.T))
    for i, (name, values) in enumerate(columns.items()):
        # A packed colour is written as an integer, whatever its type is said to be, or as its float.
        if name.lower() in ("rgb", "rgba") and (values == values.round().clip(-(2**31), 2**32)).all():
            columns[name] = values.astype(np.int64).astype(np.uint32)
        elif record[name].kind in "iu" and abs(values).max() >= 2**53:  # float64 has rounded them.
            columns[name] = np.loadtxt(BytesIO(text), record[name], usecols=i, ndmin=1)
        elif name.lower() not in ("x", "y", "z"):
            columns[name] = values.astype(record[name])
    return np.rec.fromarrays([*columns.values()], [(name, v.dtype) for name, v in columns.items()])


def write(geometry: Geometry) -> bytes:
    from pypcd4 import Encoding, PointCloud

    binary = fits_float32(geometry.verts)  # Open3D reads binary float64 as zeros.
    columns = dict(zip("xyz", geometry.verts.astype("f4" if binary else "f8").T))
    if geometry.has(COLOR):
        channels = np.zeros((len(geometry.verts), 4), np.uint8)
        channels[:, 2::-1] = take_colors(geometry, 255)
        if geometry.has(("alpha",)):
            channels[:, 3:] = take_colors(geometry, 255, ("alpha",))
            columns["rgba"] = channels.view("<u4")[:, 0]
        else:
            columns["rgb"] = channels.view("<f4" if binary else "<u4")[:, 0]
    spelling = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}
    for name, values in take_numbers(geometry).items():
        # PCL's point types have normals and intensities only in float32.
        dtype = "f4" if name in (*spelling, "intensity") or values.dtype == "f2" else values.dtype.str[1:]
        columns[spelling.get(name, name + "_" * (name in columns))] = values.astype(dtype)
    cloud = PointCloud.from_points([*columns.values()], [*columns], [v.dtype for v in columns.values()])
    if binary:
        cloud.save(stream := BytesIO())
        return stream.getvalue()
    cloud.metadata.data = Encoding.ASCII  # pypcd4's own text has too few digits.
    rows = format_rows([*columns.values()], " ".join(["%r"] * len(columns)))
    return (cloud.metadata.compose_header() + marked(rows)).encode()
