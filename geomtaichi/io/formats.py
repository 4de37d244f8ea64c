"""The table of formats. Readers and writers raise ValueError, and leave it to the caller to name the file."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from geomtaichi.io import gltf, las, npy, obj, off, pcd, ply, stl, table
from geomtaichi.io.geometry import Geometry, Request


class Format(NamedTuple):
    read: Callable[[bytes, Request], Geometry]
    write: Callable[[Geometry], bytes]
    holds: tuple[str, ...] = ("mesh", "cloud")
    has_columns: bool = False
    needs: tuple[str, ...] = ()  # Modules from the `scans` extra.


_CLOUD = ("cloud",)
_FORMATS = {
    ".obj": Format(obj.read, obj.write),
    ".ply": Format(ply.read, ply.write),
    ".stl": Format(stl.read, stl.write, ("mesh",)),
    ".off": Format(off.read, off.write),
    ".glb": Format(gltf.read, partial(gltf.write, binary=True)),
    ".gltf": Format(gltf.read, partial(gltf.write, binary=False)),
    ".csv": Format(table.read, table.write_csv, _CLOUD, has_columns=True),
    **dict.fromkeys([".xyz", ".txt", ".asc"], Format(table.read, table.write_xyz, _CLOUD, has_columns=True)),
    ".pts": Format(table.read, table.write_pts, _CLOUD, has_columns=True),
    ".npy": Format(npy.read, npy.write, _CLOUD, has_columns=True),
    ".pcd": Format(pcd.read, pcd.write, _CLOUD, needs=("pypcd4",)),
    ".las": Format(las.read, partial(las.write, compress=False), _CLOUD, needs=("laspy",)),
    ".laz": Format(las.read, partial(las.write, compress=True), _CLOUD, needs=("laspy", "lazrs")),
}


def format_of(path: str | os.PathLike[str], holding: str | None = None) -> Format:
    """The format that the extension names, ready for use. It must be able to hold a "mesh" or a "cloud"."""
    suffix = Path(path).suffix.lower()
    choices = [name for name, entry in _FORMATS.items() if holding in (None, *entry.holds)]
    if suffix not in choices:
        cause = f"{suffix} cannot hold a {holding}" if suffix in _FORMATS else f"unknown extension {suffix!r}"
        raise ValueError(f"{path}: {cause}; use one of {', '.join(choices)}")
    needs = _FORMATS[suffix].needs
    try:
        for module in needs:
            import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{path}: {suffix} files need {' and '.join(needs)}: "
            f"install geomtaichi's `scans` extra, or run `pip install {' '.join(needs)}`"
        ) from error
    return _FORMATS[suffix]
