"""STL, which lists each triangle's own three corners."""

from io import BytesIO

import numpy as np

from geomtaichi.io.precision import fits_float32
from geomtaichi.io.text import coordinates, decode, split_rows

_HEADER, _FACET = 84, 50  # Sizes in bytes, in a binary file.


def read(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    # Binary files may start with "solid" too, but only they have a zero as the top byte of the count.
    size = _HEADER + _FACET * int.from_bytes(data[80:_HEADER], "little")
    is_binary = len(data) == size or (b"\0" in data[:200] and data[:2] not in (b"\xff\xfe", b"\xfe\xff"))
    corners = _read_binary(data, size) if is_binary else _read_text(decode(data))
    # Weld equal corners (adding zero makes -0 equal to 0), and number them by first use.
    keys = np.ascontiguousarray(corners + 0.0).view("V24").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return corners[np.sort(first)], first.argsort().argsort()[inverse].reshape(-1, 3)


def _read_binary(data: bytes, size: int) -> np.ndarray:
    from trimesh.exchange.stl import load_stl_binary

    if not 0 <= len(data) - size < _FACET:
        raise ValueError(
            f"the file is truncated or miscounted: its header calls for {size} bytes, but it has {len(data)}"
        )
    return np.array(load_stl_binary(BytesIO(data[:size])).get("vertices", ()), np.float64).reshape(-1, 3)


def _read_text(text: str) -> np.ndarray:
    """trimesh would skip a solid that is cut short, and misread one with "vertex" in its name."""
    rows = split_rows(text.lower())
    if not rows or not "".join(rows[-1][1]).startswith("endsolid"):
        raise ValueError("it does not end with endsolid, so it is truncated or not an STL file")
    corners = coordinates([row for row in rows if row[1][0] == "vertex"], first=1)
    facets = sum(fields[0] == "facet" for _, fields in rows)
    if len(corners) != 3 * facets:
        raise ValueError(f"its {facets} facets have {len(corners)} vertices, not three each")
    return corners


def write(verts: np.ndarray, faces: np.ndarray) -> bytes:
    from trimesh import Trimesh
    from trimesh.exchange.stl import export_stl, export_stl_ascii

    mesh = Trimesh(verts, faces, process=False)
    # The binary form holds only float32; the text form holds every digit.
    return export_stl(mesh) if fits_float32(verts) else export_stl_ascii(mesh).encode()
