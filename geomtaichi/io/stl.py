"""STL, which lists each triangle's own three corners."""

import numpy as np
import torch

from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.precision import fits_float32
from geomtaichi.io.text import as_text, blocks, is_wide

_HEADER = 84  # Bytes, of which the last four count the facets.
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("color", "<u2")])


def read(data: bytes, request: Request) -> Geometry:
    count = int.from_bytes(data[80:_HEADER], "little")
    # Binary files may start with "solid" too, but only they have zero bytes.
    is_binary = len(data) == _HEADER + _FACET.itemsize * count or (
        b"\0" in data[:200] and not (is_wide(data) and b"\0\0\0\0" not in data)
    )
    if not is_binary:
        return Geometry(*_weld(_read_text(as_text(data))))
    facets = _read_binary(data, count, request)
    colored = request.everything and facets["color"].any()
    return Geometry(*_weld(facets["corners"]), unread=["face colours"] if colored else [])


def _read_binary(data: bytes, count: int, request: Request) -> np.ndarray:
    size = _HEADER + _FACET.itemsize * count
    held, rest = divmod(len(data) - _HEADER, _FACET.itemsize)
    padded = held >= count and (held == count or not data[size:].strip(b"\0"))
    if not padded:
        if rest or held <= 0:
            raise ValueError(
                f"the file is truncated or miscounted: its header calls for {size} bytes, not {len(data)}"
            )
        # Only one cut in fifty would leave a whole number of facets.
        doubt = "; is it truncated?" if held < count else ""
        request.warn(f"its header counts {count} triangles, but it holds {held}, which are read{doubt}")
        count = held
    return np.frombuffer(data, _FACET, count, _HEADER)


def _read_text(text: bytes) -> np.ndarray:
    """trimesh would skip a solid that is cut short, and misread one with "vertex" in its name."""
    parts, facets, last = [], 0, ""
    for block in blocks(text):
        vertex, facet = block.starting_with("vertex", "facet")
        parts.append(block.after_keyword(vertex, 3))
        facets += int(facet.sum())
        if len(block.first):
            last = "".join(map(block.word, range(block.first[-1], len(block.starts))[:2]))
    if not last.lower().startswith("endsolid"):
        raise ValueError("it does not end with endsolid, so it is truncated or not an STL file")
    corners = np.concatenate(parts)
    if len(corners) != 3 * facets:
        raise ValueError(f"its {facets} facets have {len(corners)} vertices, not three each")
    return corners


def _weld(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Vertices and faces in which equal corners are one, numbered by first use."""
    points = torch.as_tensor((corners + 0).reshape(-1, 3), device="cpu")
    firsts, rows = numbered(first_equal(points))
    return points[firsts].numpy(), rows.view(-1, 3).numpy()


def write(geometry: Geometry) -> bytes:
    from trimesh import Trimesh
    from trimesh.exchange.stl import export_stl, export_stl_ascii

    mesh = Trimesh(geometry.verts, geometry.faces, process=False)
    # The binary form holds only float32; the text form holds every digit.
    return export_stl(mesh) if fits_float32(geometry.verts) else export_stl_ascii(mesh).encode()
