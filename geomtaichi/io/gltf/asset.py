"""A glTF file's JSON, and the arrays that its accessors describe."""

import base64
import json
import posixpath
import re
import struct
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from geomtaichi.io.geometry import Request
from geomtaichi.io.text import decoded

COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}

_FOLLOWED = {"KHR_mesh_quantization", "EXT_mesh_gpu_instancing", "KHR_node_visibility", "MSFT_lod"}
_NO_GEOMETRY = re.compile(
    r"[A-Z0-9]+_(materials?|textures?|lights?|techniques?|shaders?|blend|packing|xmp|animation|audio)(_.*)?"
)
# These move vertices, but writers do not always list them as required.
_REFUSED = {"CESIUM_RTC", "WEB3D_quantized_attributes"}


def natural(value: Any, what: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**53 or value % 1:
        raise ValueError(f"{what} must be a whole number that is not negative, got {value!r:.40}")
    return int(value)


class Asset:
    def __init__(self, data: bytes, request: Request) -> None:
        self.folder = request.path.parent
        self.chunk: memoryview | None = None
        self.buffers: dict[int, memoryview] = {}
        text = self._unpack(data).rstrip(b"\0") if data[:4] == b"glTF" else data
        try:
            self.json = json.loads(decoded(text))
        except ValueError as error:
            raise ValueError(f"it is damaged, or not a GLB or glTF file ({error})") from None
        self._check_supported()

    def _unpack(self, data: bytes) -> bytes:
        """The JSON of a GLB file. Its binary chunk is kept."""
        version, size = struct.unpack_from("<II", data.ljust(12), 4)
        if len(data) < max(size, 20):
            raise ValueError(f"the file is truncated: its header calls for more than its {len(data)} bytes")
        if version != 2:
            raise ValueError(f"it is GLB version {version}, and only version 2 is supported")
        chunks: dict[bytes, memoryview] = {}
        at = 12
        while at + 8 <= size and len(chunks) < 3 and b"BIN" not in chunks:
            length, kind = struct.unpack_from("<I4s", data, at)
            at += 8 + length
            if at > len(data):
                raise ValueError(f"the file is truncated: a chunk calls for more than its {len(data)} bytes")
            chunks.setdefault(kind.rstrip(b"\0"), memoryview(data)[at - length : at])
        self.chunk = chunks.get(b"BIN")
        return bytes(chunks.get(b"JSON", b""))

    def _check_supported(self) -> None:
        used = {*self.json.get("extensionsUsed", ()), *self.json.get("extensions", ())}
        for name in [*self.json.get("extensionsRequired", ()), *sorted(used & _REFUSED)]:
            if name.endswith("_compression"):
                raise ValueError(f"it is compressed with {name}; export it again without compression")
            if name not in _FOLLOWED and not _NO_GEOMETRY.fullmatch(name):
                raise ValueError(f"it needs the extension {name}, which is not supported")
        about = self.json.get("asset", {})
        version, least = str(about.get("version", "2.0")), str(about.get("minVersion", "2.0"))
        if version.partition(".")[0] != "2" or least != "2.0":
            raise ValueError(f"it is glTF {version}, and only 2.0 is supported")

    def item(self, kind: str, index: Any) -> Any:
        items = self.json.get(kind, [])
        if natural(index, f"an index into {kind}") >= len(items):
            raise ValueError(f"it refers to {kind}[{index}], but has only {len(items)}")
        return items[int(index)]

    def array(self, index: Any, *types: str, count: int | None = None) -> np.ndarray:
        """An accessor's values as (N, width). It must be of one of these types, and of any `count` given."""
        accessor = self.item("accessors", index)
        length = natural(accessor["count"], "an accessor's count")
        if accessor["type"] not in types or count not in (None, length):
            wanted = f"{'' if count is None else count} {' or '.join(types)}".strip()
            raise ValueError(f"accessor {index} holds {length} {accessor['type']}, where {wanted} is needed")
        dtype, width = self._dtype(accessor), WIDTHS[accessor["type"]]
        sparse = accessor.get("sparse")
        if sparse is not None:
            changed = natural(sparse["count"], "a sparse count")
            rows = self._view(sparse["indices"], changed, 1, self._dtype(sparse["indices"]))[:, 0]
            if rows.dtype.kind != "u" or rows.max(initial=0) >= length:
                raise ValueError(f"the sparse indices of accessor {index} are not among its {length} rows")
        if "bufferView" in accessor:
            values = self._view(accessor, length, width, dtype)
        elif count is not None or (sparse is not None and length <= max(16 * changed, 1 << 16)):
            values = np.zeros((length, width), dtype)
        else:
            blamed = [name for name in self.json.get("extensionsUsed", ()) if name.endswith("_compression")]
            cause = f"; it may be compressed with {blamed[0]}" if blamed else ""
            raise ValueError(f"accessor {index} claims {length} values, but has no data for them{cause}")
        if sparse is not None:
            values = values.copy()
            values[rows] = self._view(sparse["values"], changed, width, dtype)
        if accessor.get("normalized") and dtype.kind != "f":
            return np.maximum(values / np.iinfo(dtype).max, -1)
        return values

    def _dtype(self, accessor: Any) -> np.dtype:
        if accessor["componentType"] not in COMPONENTS:
            raise ValueError(f"the componentType {accessor['componentType']} is not in glTF 2.0")
        return np.dtype(COMPONENTS[accessor["componentType"]])

    def _view(self, source: Any, count: int, width: int, dtype: np.dtype) -> np.ndarray:
        view = self.item("bufferViews", source["bufferView"])
        buffer, size = self._buffer(view["buffer"]), width * dtype.itemsize
        start, length, stride = (
            natural(view.get(k, 0), k) for k in ("byteOffset", "byteLength", "byteStride")
        )
        offset, stride = natural(source.get("byteOffset", 0), "byteOffset"), stride or size
        if stride < size or start + length > len(buffer) or offset + (count - 1) * stride + size > length:
            raise ValueError(
                f"the file is truncated or damaged: buffer view {source['bufferView']} "
                f"does not hold the {count} values that are claimed"
            )
        return np.ndarray((count, width), dtype, buffer, start + offset, (stride, dtype.itemsize))

    def _buffer(self, index: Any) -> memoryview:
        buffer = self.item("buffers", index)
        if index not in self.buffers:
            if "uri" in buffer:
                self.buffers[index] = memoryview(self._resolve(buffer["uri"]))
            elif index == 0 and self.chunk is not None:
                self.buffers[index] = self.chunk
            else:
                raise ValueError(f"buffer {index} has no data")
        if (size := natural(buffer.get("byteLength", 0), "byteLength")) > len(self.buffers[index]):
            raise ValueError(f"buffer {index} is truncated: it has fewer than its {size} bytes")
        return self.buffers[index]

    def _resolve(self, uri: str) -> bytes:
        if uri[:5].lower() == "data:":
            kind, _, data = uri.partition(",")
            raw = unquote_to_bytes(data)
            try:
                return base64.b64decode(raw + b"==") if kind.lower().endswith(";base64") else raw
            except ValueError:
                raise ValueError("an embedded buffer is truncated, or is not base64") from None
        name = posixpath.normpath(unquote(uri).replace("\\", "/"))
        if ":" in name or name.split("/")[0] in ("", ".."):
            raise ValueError(
                f"its buffer {uri[:200]!r} is not read: it must be embedded, or lie in the file's folder"
            )
        try:
            if (path := self.folder / name).is_file():
                return path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read its buffer {name[:200]!r}: {error.strerror}") from None
        raise ValueError(f"its buffer {name[:200]!r} is not beside it")
