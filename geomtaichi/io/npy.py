"""Clouds as NumPy arrays: one row to a point, or an image of points."""

import math
from io import BytesIO
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib.format import open_memmap

from geomtaichi.io.attributes import name_unnamed, narrowed, take_numbers, with_usual_names
from geomtaichi.io.columns import CHOOSE, WIDEST, asked_columns, listed, named_columns
from geomtaichi.io.geometry import Geometry, Request


def read(data: bytes, request: Request) -> Geometry:
    array = _read_array(request.path, data)
    if names := array.dtype.names:
        columns = [array[name].ravel() for name in names]
        axes = named_columns(names, range(len(names)))
        doubt = f"its fields do not settle the columns: {listed(names)}"
    else:
        rows, width = math.prod(array.shape[:-1]), array.shape[-1] if array.ndim else 0
        if width < 3 or array.ndim > 3 or rows == 0:
            raise ValueError(f"expected points of shape (P, 3) or (H, W, 3), got {array.shape}")
        # A wide array may hold a point in each column, or be a depth image.
        plain = width == 3 or (width <= WIDEST and not 3 <= len(array) < width)
        axes, doubt = [0, 1, 2] * plain, f"its shape {array.shape} does not show that each row is a point"
        columns = [*array.reshape(rows, width).T] if plain or request.columns else []
    if not (axes := asked_columns(request, names or (), len(columns)) or axes):
        raise ValueError(f"{doubt}; {CHOOSE}")
    count = len(columns[axes[0]]) if not names else array.size
    usable = {i: v for i, v in enumerate(columns) if v.dtype.kind in "iuf" and len(v) == count}
    if not usable.keys() >= set(axes):
        raise ValueError(f"expected real numbers, got {array.dtype}")
    verts = np.stack([usable.pop(i) for i in axes], 1)
    geometry = Geometry(verts.astype("f4" if np.can_cast(verts.dtype, "f4") else "f8", copy=False))
    if request.everything and names:
        geometry.attributes = with_usual_names({names[i]: values for i, values in usable.items()})
        geometry.unread = [name for i, name in enumerate(names) if i not in (*usable, *axes)]
    elif request.everything:
        geometry.attributes = name_unnamed({f"column_{i}": narrowed(values) for i, values in usable.items()})
    return geometry


def _read_array(path: Path, data: bytes) -> np.ndarray:
    """A view of the file's `data`. Mapping it gives the layout, and allocates nothing that it claims."""
    try:
        mapped = open_memmap(path, "r")
    except (ValueError, TypeError, SyntaxError, TokenError, LookupError, OverflowError) as error:
        raise ValueError(f"it is truncated, pickled or not a NumPy array ({error})") from None
    if mapped.offset + mapped.nbytes != len(data):
        raise ValueError(f"the file is damaged: it holds more than its shape {mapped.shape} calls for")
    return np.ndarray(mapped.shape, mapped.dtype, data, mapped.offset, mapped.strides)


def write(geometry: Geometry) -> bytes:
    """A plain array, with x, y and z as its first columns."""
    stream = BytesIO()
    np.save(stream, np.column_stack([geometry.verts, *take_numbers(geometry, long_integers=False).values()]))
    return stream.getvalue()
