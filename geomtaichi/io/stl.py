"""STL, which lists each triangle's own three corners."""

import numpy as np

from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.precision import fits_float32
from geomtaichi.io.text import as_text, blocks, wide_encoding

_HEADER = 84  # Bytes, of which the last four count the facets.
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("color", "<u2")])
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, for Knuth's multiplicative hash.


def read(data: bytes, request: Request) -> Geometry:
    count = int.from_bytes(data[80:_HEADER], "little")
    # Binary files may start with "solid" too, but only they have zero bytes.
    is_binary = len(data) == _HEADER + _FACET.itemsize * count or (
        b"\0" in data[:200] and not (wide_encoding(data) and b"\0\0\0\0" not in data)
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
    corners = (corners + 0).reshape(-1, 3)  # Adding zero makes -0 equal to 0.
    words, count = corners.view(np.uint32).T, len(corners)
    # Sorting plain integers is many times as fast as `np.unique` on rows: a hash above, the row below.
    keys, bits = np.zeros(count, np.uint64), np.uint64(count.bit_length())
    for word in words:
        keys ^= word
        keys *= _MIXER
        keys ^= keys >> np.uint64(32)
    keys <<= bits
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    rows = (keys & np.uint64(2 ** int(bits) - 1)).view(np.int64)
    keys >>= bits
    heads = np.flatnonzero(np.append(count > 0, keys[1:] != keys[:-1]))
    first = keys.view(np.int64)
    first[rows] = rows[heads].repeat(np.diff(heads, append=count))
    del rows
    # The few corners that only share a hash with their first are sorted out exactly.
    others = np.flatnonzero(np.any([word[first] != word for word in words], 0))
    _, earliest, inverse = np.unique(words.T[others], return_index=True, return_inverse=True, axis=0)
    first[others] = others[earliest][inverse.ravel()]
    is_first = first == np.arange(count)
    return corners[is_first], (is_first.cumsum() - 1)[first].reshape(-1, 3)


def write(geometry: Geometry) -> bytes:
    from trimesh import Trimesh
    from trimesh.exchange.stl import export_stl, export_stl_ascii

    mesh = Trimesh(geometry.verts, geometry.faces, process=False)
    # The binary form holds only float32; the text form holds every digit.
    return export_stl(mesh) if fits_float32(geometry.verts) else export_stl_ascii(mesh).encode()
