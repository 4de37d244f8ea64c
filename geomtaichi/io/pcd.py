"""The Point Cloud Library's PCD, through pypcd4, which trusts the sizes that a file states."""

import re
import struct
from io import BytesIO

import numpy as np

from geomtaichi.io.attributes import COLOR, take_colors, take_numbers, with_usual_names
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.precision import fits_float32
from geomtaichi.io.text import all_numbers, as_text, wide_encoding

_DATA = re.compile(rb"(?i)[\r\n][ \t]*DATA[ \t]+(\w+)[ \t]*(\r\n|\n|\r)")
_HEADER = {"FIELDS": r"[\w.-]+", "SIZE": "[1248]", "TYPE": "[FUI]", "COUNT": r"[1-9]\d{0,3}"}
_HEADER |= dict.fromkeys(["WIDTH", "HEIGHT", "POINTS"], r"\d{1,18}") | {"DATA": "ascii|binary(_compressed)?"}
_CHANNELS = ("blue", "green", "red", "alpha")  # The bytes of a packed colour, from the lowest.
_LZF_RATIO = 100  # LZF cannot expand its input by more.


def read(data: bytes, request: Request) -> Geometry:
    data = as_text(data) if wide_encoding(data) else data
    if not (end := _DATA.search(data)):
        raise ValueError("it has no DATA line, so it is truncated or not a PCD file")
    header = _read_header(as_text(data[: end.end()]).decode(errors="replace"))
    points = _read_points(header, data, end.end())
    names = {name.lower(): name for name in points.dtype.names or ()}
    if not names.keys() >= set("xyz"):
        raise ValueError(f"it has no fields x, y and z, only {' '.join(header['FIELDS'])}")
    verts = np.stack([points[names.pop(axis)] for axis in "xyz"], 1)
    geometry = Geometry(verts.astype(np.result_type(np.float32, verts), copy=False))
    if not request.everything:
        return geometry
    for plain, name in names.items():
        if plain in ("rgb", "rgba") and points.dtype[name].itemsize == 4:
            channels = dict(zip(_CHANNELS, points[name].copy().view(np.uint8).reshape(-1, 4).T))
            geometry.attributes |= {key: channels[key] for key in (*COLOR, "alpha")[: len(plain)]}
        elif re.search(r"__\d{4}$", name) and header["DATA"] == ["binary_compressed"]:
            geometry.unread.append(name[:-6])  # pypcd4 shuffles the fields that hold several numbers.
        elif not name.startswith("#"):  # Its names for padding.
            geometry.attributes[name] = points[name]
    geometry.attributes = with_usual_names(geometry.attributes)
    if not re.fullmatch(r"(0 ){3}1( 0){3}", re.sub(r"\.0*\b", "", " ".join(header["VIEWPOINT"]))):
        geometry.unread.append("viewpoint")
    return geometry


def _read_header(text: str) -> dict[str, list[str]]:
    lines = [line.split() for line in text.split("\n")]
    header = {words[0].upper(): words[1:] for words in lines if words}
    header["DATA"] = [header["DATA"][0].lower()]
    # Older versions leave out what is usual.
    fields = header.setdefault("FIELDS", header.get("COLUMNS", []))
    usual = {"SIZE": ["4"] * len(fields), "TYPE": ["F"] * len(fields), "COUNT": ["1"] * len(fields)}
    header = usual | {"WIDTH": ["0"], "HEIGHT": ["1"], "VIEWPOINT": [*"0001000"]} | header
    for key, pattern in _HEADER.items():
        words = header.get(key, ["0"])
        count = len(fields) if key in ("FIELDS", *usual) else 1
        if not (len(words) == count > 0 and all(re.fullmatch(pattern, word, re.ASCII) for word in words)):
            raise ValueError(f"cannot read the header line {' '.join([key, *words])[:80]!r}")
    header.setdefault("POINTS", [str(int(header["WIDTH"][0]) * int(header["HEIGHT"][0]))])
    return header


def _read_points(header: dict[str, list[str]], data: bytes, start: int) -> np.ndarray:
    from pypcd4 import MetaData, PointCloud

    count, (encoding,), held = int(header["POINTS"][0]), header["DATA"], len(data) - start
    if count == 0:
        raise ValueError("it has no vertices")
    short = ValueError(f"the file is truncated or damaged: it does not hold the {count} points it declares")
    if sum(map(int, header["COUNT"])) * count > held * _LZF_RATIO:
        raise short
    lines = [" ".join([key, *header[key]]) for key in ("FIELDS", "SIZE", "TYPE", "COUNT")]
    lines += [f"WIDTH {count}", f"POINTS {count}", f"DATA {encoding}"]
    try:
        record = MetaData.parse_header(lines).build_dtype()
    except (LookupError, ValueError):
        raise ValueError(f"its fields repeat, or have unknown types: {'; '.join(lines[:3])[:200]}") from None
    size = record.itemsize * count
    if encoding == "ascii":  # pypcd4 takes nothing but single spaces between numbers.
        values, widths = all_numbers(as_text(data), len(as_text(data[:start])))
        if len(widths) != count or (widths != len(record)).any():
            raise short
        return _typed(values.reshape(count, -1), record)
    if encoding == "binary" and len(data[start + size :].strip(b"\0\r\n")) >= record.itemsize:
        raise ValueError(f"it holds more than the {count} points that it declares")
    if encoding == "binary_compressed":
        packed, unpacked = struct.unpack("<II", data[start : start + 8].ljust(8))
        held = size * (unpacked == size <= packed * _LZF_RATIO and packed + 8 <= held)
    if held < size:
        raise short
    try:
        return PointCloud.from_fileobj(BytesIO("\n".join([*lines, ""]).encode() + data[start:])).pc_data
    except (ValueError, TypeError, RuntimeError):
        raise short from None


def _typed(rows: np.ndarray, record: np.dtype) -> np.ndarray:
    """Rows of text as records. Coordinates keep every digit."""
    columns = dict(zip(record.names or (), rows.T))
    for name, values in columns.items():
        # A packed colour is written as an integer, whatever its type is said to be, or as its float.
        if name.lower() in ("rgb", "rgba") and (values == values.round()).all():
            columns[name] = values.astype(np.int64).astype(np.uint32)
        elif name.lower() not in ("x", "y", "z"):
            columns[name] = values.astype(record[name])
    return np.rec.fromarrays([*columns.values()], [(name, v.dtype) for name, v in columns.items()])


def write(geometry: Geometry) -> bytes:
    from pypcd4 import PointCloud

    columns = dict(zip("xyz", geometry.verts.astype("f4" if fits_float32(geometry.verts) else "f8").T))
    if geometry.has(COLOR):
        channels = np.zeros((len(geometry.verts), 4), np.uint8)
        channels[:, 2::-1] = take_colors(geometry, 255)
        if geometry.has(("alpha",)):
            channels[:, 3:] = take_colors(geometry, 255, ("alpha",))
            columns["rgba"] = channels.view("<u4")[:, 0]
        else:
            columns["rgb"] = channels.view("<f4")[:, 0]
    spelling = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}
    for name, values in take_numbers(geometry).items():
        # PCL's point types have normals and intensities only in float32.
        dtype = "f4" if name in (*spelling, "intensity") or values.dtype == "f2" else values.dtype.str[1:]
        columns[spelling.get(name, name + "_" * (name in columns))] = values.astype(dtype)
    stream = BytesIO()
    types = [values.dtype for values in columns.values()]
    PointCloud.from_points([*columns.values()], [*columns], types).save(stream)
    return stream.getvalue()
