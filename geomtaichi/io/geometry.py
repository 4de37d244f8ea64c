"""What readers are asked for, and what they hand to writers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

NO_FACES = np.zeros((0, 3), np.int64)

Names = tuple[str, ...]
Columns = Sequence[str | int]


@dataclass
class Request:
    """How to read one file."""

    path: Path
    columns: Columns | None = None  # Those of a table that hold x, y and z.
    everything: bool = False  # Whether more than positions and faces is wanted.
    lacking: list[str] | None = None  # If given, a lack of `columns` is noted here, and is no error.
    warnings: list[str] = field(default_factory=list)
    simplified: set[str] = field(default_factory=set)  # For `Geometry.simplified`.

    def lack(self, message: str) -> None:
        if self.lacking is None:
            raise ValueError(message)
        self.lacking.append(message)

    def warn(self, message: str) -> None:
        """Note a slip. It is reported once, and only if the file loads."""
        if message not in self.warnings:
            self.warnings.append(message)


class Indexed(NamedTuple):
    """Values that belong to the corners of faces, so that one vertex can have several."""

    values: np.ndarray  # (N, D)
    rows: np.ndarray  # (F, 3), into `values`; -1 for none


@dataclass
class Geometry:
    """A file's contents. All but `verts` and `faces` is filled only for `Request.everything`.

    A writer removes the attributes, corner values and statements that it stores. What is left was lost.
    """

    verts: np.ndarray  # (V, 3), float32 or float64
    faces: np.ndarray = field(default_factory=lambda: NO_FACES)  # (F, 3) int64; F = 0 for a cloud
    attributes: dict[str, np.ndarray] = field(default_factory=dict)  # (V,) each; see attributes.py
    corners: dict[Names, Indexed] = field(default_factory=dict)  # OBJ's texture coordinates and normals
    statements: list[tuple[int, str]] = field(default_factory=list)  # OBJ's usemtl and so on, by next face
    unread: list[str] = field(default_factory=list)  # What else the file holds, in words.
    simplified: set[str] = field(default_factory=set)  # The same, where losing it in a copy needs no warning.
    typed: dict[str, np.ndarray] = field(default_factory=dict)  # The text of a table's attributes, (V,) each
    las_header: Any = None  # laspy's, which has the coordinate system

    def has(self, names: Names) -> bool:
        """Whether all these attributes are there, as numbers."""
        return all(name in self.attributes and self.attributes[name].dtype != object for name in names)

    def take(self, names: Names) -> np.ndarray:
        """Remove these attributes, and return them as (V, len(names))."""
        return np.stack([self.attributes.pop(name) for name in names], 1)


@contextmanager
def skipping_damage(unread: list[str]) -> Iterator[None]:
    """Around the reading of further values, as a damaged texture coordinate need not stop the work."""
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        unread.append(f"other values ({error})")
