"""One mesh or cloud as a glTF file."""

import base64
import json
import struct
import warnings
from typing import Any

import numpy as np

from geomtaichi.io.attributes import COLOR, NORMAL, UV, take_colors, take_numbers
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.gltf.asset import COMPONENTS, WIDTHS
from geomtaichi.io.precision import fits_float32, rounding_error


def write(geometry: Geometry, *, binary: bool) -> bytes:
    verts = geometry.verts
    node: dict[str, Any] = {"mesh": 0}
    if not fits_float32(verts):
        # Vertices are float32, but a node's transform is text, and keeps a far origin in full.
        centre = verts.min(0) / 2 + verts.max(0) / 2
        verts, node["translation"] = verts - centre, centre.tolist()
        if (error := rounding_error(verts)) == np.inf:
            raise ValueError("glTF holds only float32, and these coordinates are too large for it")
        if error:
            warnings.warn(
                f"glTF holds only float32, which moves coordinates by up to {error:.2g}; "
                "save as PLY or OBJ to keep every digit, or pass float32 vertices",
                stacklevel=4,
            )
    arrays = {"POSITION": verts, **_take_attributes(geometry)}
    arrays = {name: np.ascontiguousarray(values, "<f4") for name, values in arrays.items()}
    primitive: dict[str, Any] = {"attributes": {name: i for i, name in enumerate(arrays)}, "mode": 0}
    if len(geometry.faces):
        primitive |= {"indices": len(arrays), "mode": 4}
        arrays["indices"] = geometry.faces.astype("<u4").reshape(-1, 1)

    codes, types = ({value: key for key, value in table.items()} for table in (COMPONENTS, WIDTHS))
    views: list[dict[str, Any]] = []
    accessors: list[dict[str, Any]] = []
    size = 0
    for i, values in enumerate(arrays.values()):
        views.append({"buffer": 0, "byteOffset": size, "byteLength": values.nbytes})
        kind = {"componentType": codes[values.dtype.str], "type": types[values.shape[1]]}
        accessors.append({"bufferView": i, "count": len(values), **kind})
        size += values.nbytes
    accessors[0] |= {"min": arrays["POSITION"].min(0).tolist(), "max": arrays["POSITION"].max(0).tolist()}
    data = b"".join(values.tobytes() for values in arrays.values())
    buffer: dict[str, Any] = {"byteLength": size}
    if not binary:
        buffer["uri"] = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    document = {
        "asset": {"version": "2.0", "generator": "geomtaichi"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [node],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [buffer],
    }
    text = json.dumps(document).encode()
    if not binary:
        return text
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + size, len(text), b"JSON")
    return head + text + struct.pack("<I4s", size, b"BIN") + data


def _take_attributes(geometry: Geometry) -> dict[str, np.ndarray]:
    arrays = {}
    if geometry.has(NORMAL):  # They must have unit length.
        normals = np.nan_to_num(geometry.take(NORMAL).astype(np.float64))
        normals[~normals.any(1), 2] = 1
        arrays["NORMAL"] = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    if geometry.has(COLOR):
        arrays["COLOR_0"] = take_colors(geometry, 1)
        if geometry.has(("alpha",)):
            arrays["COLOR_0"] = np.hstack([arrays["COLOR_0"], take_colors(geometry, 1, ("alpha",))])
    if geometry.has(UV):
        arrays["TEXCOORD_0"] = geometry.take(UV) * (1, -1) + (0, 1)
    for name, values in take_numbers(geometry, long_integers=False).items():
        slack = 1e-6 * np.ptp(values) if values.dtype.kind == "f" else 0
        if np.allclose(values.astype(np.float32), values, rtol=0, atol=slack):
            arrays[f"_{name.upper()}"] = values[:, None]
        else:  # Such as a time of day, which float32 would blur.
            geometry.attributes[name] = values
    return arrays
