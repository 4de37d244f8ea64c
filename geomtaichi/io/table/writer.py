"""A cloud as a table."""

import re
from collections.abc import Sequence

import numpy as np

from geomtaichi.io.attributes import COLOR, take_colors, take_numbers
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.text import format_rows


def _rows(geometry: Geometry, others: Sequence[np.ndarray], separator: str) -> str:
    forms = ["%r"] * 3 + ["%.9g" if values.dtype == np.float32 else "%s" for values in others]
    return format_rows([*geometry.verts.T, *others], separator.join(forms))


def write_xyz(geometry: Geometry) -> bytes:
    others = take_numbers(geometry)
    header = " ".join(["# x y z", *others]) + "\n" if others else ""
    return (header + _rows(geometry, [*others.values()], " ")).encode()


def write_csv(geometry: Geometry) -> bytes:
    def quoted(value: object) -> str:
        cell = str(value) if value == value else ""  # NaN was an empty cell.
        return '"{}"'.format(cell.replace('"', '""')) if re.search('[,"#\n]', cell) else cell

    others, geometry.attributes = geometry.attributes, {}
    names = [quoted(name + "_" * (name.lower() in ("x", "y", "z"))) for name in others]
    columns = [np.array([*map(quoted, v)], object) if v.dtype == object else v for v in others.values()]
    return (",".join(["x,y,z", *names]) + "\n" + _rows(geometry, columns, ",")).encode()


def write_pts(geometry: Geometry) -> bytes:
    """Leica's PTS: a count, and then x y z, intensity, and red green blue."""
    others = [geometry.attributes.pop("intensity")] if geometry.has(("intensity",)) else []
    others += [*take_colors(geometry, 255).T] if geometry.has(COLOR) else []
    return f"{len(geometry.verts)}\n{_rows(geometry, others, ' ')}".encode()
