"""The table of formats.

A reader takes a file's bytes and returns float64 vertices (V, 3) and int64 faces (F, 3), with F = 0 for a
cloud. A writer does the reverse. Both raise ValueError, and leave it to the caller to name the file.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geomtaichi.io import glb, obj, off, ply, stl, table


class Format(NamedTuple):
    read: Callable[[bytes], tuple[np.ndarray, np.ndarray]]
    write: Callable[[np.ndarray, np.ndarray], bytes]
    holds: tuple[str, ...] = ("mesh", "cloud")


_FORMATS = {
    ".obj": Format(obj.read, obj.write),
    ".ply": Format(ply.read, ply.write),
    ".stl": Format(stl.read, stl.write, ("mesh",)),
    ".off": Format(off.read, off.write),
    ".glb": Format(glb.read, glb.write),
    ".xyz": Format(table.read, partial(table.write, header="", separator=" "), ("cloud",)),
    ".csv": Format(table.read, partial(table.write, header="x,y,z\n", separator=","), ("cloud",)),
}


def format_of(path: str | os.PathLike[str], holding: str | None = None) -> Format:
    """The format that the extension names. With `holding`, it must be able to hold a "mesh" or a "cloud"."""
    suffix = Path(path).suffix.lower()
    choices = [name for name, entry in _FORMATS.items() if holding in (None, *entry.holds)]
    if suffix not in choices:
        cause = f"{suffix} cannot hold a {holding}" if suffix in _FORMATS else f"unknown extension {suffix!r}"
        raise ValueError(f"{path}: {cause}; use one of {', '.join(choices)}")
    return _FORMATS[suffix]
