"""A cloud as a table."""

import re
from collections.abc import Sequence

import numpy as np

from geomtaichi.io.attributes import COLOR, take_colors, take_numbers
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.text import encoded, format_rows, marked


def _rows(geometry: Geometry, others: Sequence[np.ndarray], separator: str) -> str:
    forms = ["%r"] * 3 + ["%.9g" if values.dtype == np.float32 else "%s" for values in others]
    return marked(format_rows([*geometry.verts.T, *others], separator.join(forms)))


def _as_typed(geometry: Geometry, name: str, values: np.ndarray) -> np.ndarray:
    """A column of numbers as it was typed, as far as cells between spaces allow."""
    if name not in geometry.typed:
        return values
    return np.array([cell.strip().replace(",", ".") or "nan" for cell in geometry.typed[name]], object)


def write_xyz(geometry: Geometry) -> bytes:
    names = [name for name, values in geometry.attributes.items() if values.dtype.kind in "iuf"]
    others = take_numbers(geometry)
    columns = [_as_typed(geometry, name, values) for name, values in zip(names, others.values())]
    header = " ".join(["# x y z", *others]) + "\n" if others else ""
    return encoded(header + _rows(geometry, columns, " "))


def write_csv(geometry: Geometry) -> bytes:
    def quoted(cell: str) -> str:
        return '"{}"'.format(cell.replace('"', '""')) if re.search('[,"#\n]', cell) else cell

    others, geometry.attributes = geometry.attributes | geometry.typed, {}
    names = [quoted(name + "_" * (name.lower() in ("x", "y", "z"))) for name in others]
    columns = [np.array([*map(quoted, v)], object) if v.dtype == object else v for v in others.values()]
    return encoded(",".join(["x,y,z", *names]) + "\n" + _rows(geometry, columns, ","))


def write_pts(geometry: Geometry) -> bytes:
    """Leica's PTS: a count, and then x y z, intensity, and red green blue."""
    others = []
    if geometry.has(("intensity",)):
        others.append(_as_typed(geometry, "intensity", geometry.attributes.pop("intensity")))
    others += [*take_colors(geometry, 255).T] if geometry.has(COLOR) else []
    return f"{len(geometry.verts)}\n{_rows(geometry, others, ' ')}".encode()
