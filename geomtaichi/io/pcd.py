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
_CHANNELS = ("blue", "green", "red", "alpha")  # The bytes of a packed colour, from the lowest.
_LZF_RATIO = 100  # LZF cannot expand its input by more.


def read(data: bytes, request: Request) -> Geometry:
    data = as_text(data) if wide_encoding(data) else data
    if not (end := _DATA.search(data)):
        raise ValueError("it has no DATA line, so it is truncated or not a PCD file")
    lines = [line.split() for line in as_text(data[: end.end()]).decode(errors="replace").split("\n")]
    header = {words[0].upper(): words[1:] for words in lines if words}
    try:
        points = _read_points(header, data, end.end())
    except (LookupError, TypeError, RuntimeError, OverflowError, struct.error) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None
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
    if [*map(float, header.get("VIEWPOINT", ()))] not in ([], [0, 0, 0, 1, 0, 0, 0]):
        geometry.unread.append("viewpoint")
    return geometry


def _read_points(header: dict[str, list[str]], data: bytes, start: int) -> np.ndarray:
    from pypcd4 import MetaData, PointCloud

    # Older versions leave out what is usual.
    fields = header["FIELDS"] = header.get("FIELDS") or header["COLUMNS"]
    header = {
        key: [value] * len(fields) for key, value in [("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1")]
    } | header
    grid = int(header.get("WIDTH", ["0"])[0]) * int(header.get("HEIGHT", ["1"])[0])
    count, encoding = int(header.get("POINTS", [grid])[0]), header["DATA"][0].lower()
    width = sum(map(int, header["COUNT"]))
    if count <= 0:
        raise ValueError("it has no vertices")
    short = ValueError(f"the file is truncated or damaged: it does not hold the {count} points it declares")
    if width * count > (len(data) - start) * _LZF_RATIO or width > 10_000:
        raise short
    lines = [" ".join([key, *header[key]]) for key in ("FIELDS", "SIZE", "TYPE", "COUNT")]
    lines += [f"WIDTH {count}", f"POINTS {count}", f"DATA {encoding}"]
    record = MetaData.parse_header(lines).build_dtype()
    size, held = record.itemsize * count, len(data) - start
    if encoding == "ascii":  # pypcd4 takes nothing but single spaces between numbers.
        values, _ = all_numbers(as_text(data), len(as_text(data[:start])))
        if len(values) != count * len(record):
            raise short
        columns = dict(zip(record.names, values.reshape(count, -1).T))
        for name, values in columns.items():
            # A packed colour is written as an integer, whatever its type is said to be, or as its float.
            packed = name.lower() in ("rgb", "rgba") and (values == values.round()).all()
            if name.lower() not in ("x", "y", "z"):
                columns[name] = (
                    values.astype(np.int64).astype("u4") if packed else values.astype(record[name])
                )
        return np.rec.fromarrays([*columns.values()], [(name, v.dtype) for name, v in columns.items()])
    if encoding != "binary":
        packed_size, unpacked_size = struct.unpack_from("<II", data, start)
        held = size * (unpacked_size == size <= packed_size * _LZF_RATIO and packed_size + 8 <= held)
    if held < size:
        raise short
    if encoding == "binary" and len(data[start + size :].strip(b"\0\r\n")) >= record.itemsize:
        raise ValueError(f"it holds more than the {count} points that it declares")
    return PointCloud.from_fileobj(BytesIO("\n".join([*lines, ""]).encode() + data[start:])).pc_data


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
