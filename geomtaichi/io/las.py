"""LAS and LAZ, through laspy, which trusts the sizes that a file states."""

import math
import struct
from io import BytesIO
from typing import Any

import numpy as np

from geomtaichi.io.attributes import COLOR, fits_float64, take_colors, take_numbers, with_usual_names
from geomtaichi.io.geometry import Geometry, Request

_CHUNK = 1 << 17  # Points read at a time, so that memory grows only with what is really there.
_RECORD_HEADER = 54  # Bytes, of a variable-length record.
_SYSTEM = "coordinate system"
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # In a compressed chunk, by point format.


def read(data: bytes, request: Request) -> Geometry:
    if data[:4] != b"LASF":
        raise ValueError("it does not start with LASF, so it is not a LAS or LAZ point cloud")
    try:
        return _read(data, request)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"the file is truncated or damaged: {cause}") from None


def _read(data: bytes, request: Request) -> Geometry:
    import laspy

    start, records = struct.unpack_from("<II", data, 96)
    if not records * _RECORD_HEADER <= start <= len(data):
        raise ValueError("its header calls for more than it holds")
    with laspy.open(BytesIO(data), read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as reader:
        header = reader.header
        if header.point_count == 0:
            return Geometry(np.zeros((0, 3)))
        held = (len(data) - start) // header.point_format.size
        if header.point_count > (_compressed_points(data, header) if header.are_points_compressed else held):
            raise ValueError(f"it lacks some of its {header.point_count} points")
        names = [*header.point_format.dimension_names][3:] if request.everything else []
        chunks = [
            (np.stack([chunk.x, chunk.y, chunk.z], 1), [np.array(chunk[name]) for name in names])
            for chunk in reader.chunk_iterator(_CHUNK)
        ]
    if request.everything and header.number_of_evlrs:
        if header.start_of_first_evlr + header.number_of_evlrs * _RECORD_HEADER > len(data):
            raise ValueError("it lacks the records that follow its points")
        header.read_evlrs(BytesIO(data))
    geometry = Geometry(np.concatenate([verts for verts, _ in chunks]), las_header=header)
    columns = {name: np.concatenate([others[i] for _, others in chunks]) for i, name in enumerate(names)}
    # A point format has fixed fields, and those that a scanner does not fill are zero.
    filled = {name for name, values in columns.items() if values.any()}
    filled |= {*header.point_format.extra_dimension_names, *COLOR * bool(filled.intersection(COLOR))}
    for name, values in columns.items():
        if name in filled:
            parts = {name: values} if values.ndim == 1 else {f"{name}_{i}": v for i, v in enumerate(values.T)}
            geometry.attributes |= parts
    geometry.attributes = with_usual_names(geometry.attributes)
    geometry.unread += [_SYSTEM] * bool(_coordinate_system(header))
    if any(
        record.user_id not in ("LASF_Projection", "laszip encoded")
        and not isinstance(record, laspy.vlrs.known.ExtraBytesVlr)
        for record in _records(header)
    ):
        request.simplified.add("further records")
    return geometry


def _records(header: Any) -> list[Any]:
    return [*header.vlrs, *(header.evlrs or ())]


def _coordinate_system(header: Any) -> list[Any]:
    return [record for record in _records(header) if record.user_id == "LASF_Projection"]


def _compressed_points(data: bytes, header: Any) -> int:
    """The most points that a LAZ file can hold. lazrs aborts the process on an absurd table of chunks."""
    import lazrs

    (table,) = struct.unpack_from("<q", data, header.offset_to_point_data)
    (table,) = struct.unpack("<q", data[-8:]) if table == -1 else (table,)  # It was written to a stream.
    if not 0 < table <= len(data) - 8 or struct.unpack_from("<I", data, table + 4)[0] > len(data):
        return 0
    stream = BytesIO(data)
    stream.seek(header.offset_to_point_data)
    layout = lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data)
    chunks = lazrs.read_chunk_table(stream, layout)
    if layout.item_size() != header.point_format.size:
        return 0
    at = header.offset_to_point_data + 8
    if header.point_format.id in _LAYERS:
        # A chunk is a first point, a count, and its layers' sizes, which lazrs allocates unseen.
        layers = _LAYERS[header.point_format.id] + header.point_format.num_extra_bytes
        head = struct.Struct(f"<{layout.item_size() + 4}x{layers}I")
        for _ in range(sum(points > 0 for points, _ in chunks)):
            at += head.size + sum(head.unpack_from(data, at)) if at + head.size <= len(data) else len(data)
    return sum(points for points, _ in chunks) if at <= len(data) else 0


def write(geometry: Geometry, *, compress: bool) -> bytes:
    import laspy

    columns = {}
    if geometry.has(COLOR):
        kept = geometry.attributes["red"].dtype == np.uint16
        columns = dict(zip(COLOR, (geometry.take(COLOR) if kept else take_colors(geometry, 65535)).T))
    columns |= take_numbers(geometry)

    def own_fields(point_format: int) -> list[str]:
        fields = laspy.PointFormat(point_format).dimensions
        return [field.name for field in fields if field.name in columns and _fits(columns[field.name], field)]

    # The older formats state a coordinate system in another way than the newer, so a source keeps its kind.
    source, older, newer = geometry.las_header, (0, 1, 2, 3), (6, 7, 8)
    formats = older + newer if source is None else older if source.point_format.id < 6 else newer
    point_format = max(formats, key=lambda number: len(own_fields(number)))
    own = own_fields(point_format)
    recent = point_format in newer or (source is not None and source.version.minor >= 4)
    header = laspy.LasHeader(point_format=point_format, version="1.4" if recent else "1.2")
    if source is not None:
        header.vlrs.extend(_coordinate_system(source))
        header.global_encoding.wkt = source.global_encoding.wkt
        header.global_encoding.gps_time_type = source.global_encoding.gps_time_type
        header.file_source_id = source.file_source_id
        geometry.unread = [name for name in geometry.unread if name != _SYSTEM]
    taken = {*header.point_format.dimension_names}
    columns = {name + "_" * (name in taken and name not in own): values for name, values in columns.items()}
    header.add_extra_dims(
        [
            laspy.ExtraBytesParams(name, "f4" if values.dtype == "f2" else values.dtype.str[1:])
            for name, values in columns.items()
            if name not in own
        ]
    )
    # Coordinates are 32-bit integers, times a scale, plus an offset. Take the finest power of ten that fits.
    verts = geometry.verts
    reach = float(np.ptp(verts / 2, axis=0).max()) or float(np.abs(verts).max()) or 1
    scale = 10.0 ** math.ceil(math.log10(reach / 2e9))
    header.scales = np.full(3, scale)
    header.offsets = ((verts.min(0) / 2 + verts.max(0) / 2) / (1e6 * scale)).round() * (1e6 * scale)
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = verts.T
    for name, values in columns.items():
        cloud[name] = values.astype(np.asarray(cloud[name]).dtype)
    if "return_number" not in own:  # Returns count from 1.
        cloud.return_number = np.ones(len(verts), np.uint8)
    if "number_of_returns" not in own:
        cloud.number_of_returns = np.maximum(cloud.return_number, 1)
    stream = BytesIO()
    cloud.write(stream, do_compress=compress)
    return stream.getvalue()


def _fits(values: np.ndarray, field: Any) -> bool:
    if field.dtype is not None and field.dtype.kind == "f":
        return fits_float64(values)
    return bool((values == values.round()).all() and field.min <= values.min() and values.max() <= field.max)
