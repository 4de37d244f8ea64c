"""What the commands are given: options that they all share, and files."""

import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.io.atomic import check_writable
from geomtaichi.io.columns import checked_columns
from geomtaichi.io.formats import format_of
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.load import load_geometry
from geomtaichi.ops import knn, point_face_distance
from geomtaichi.plot.pictures import pyplot


class Shape(NamedTuple):
    """A mesh, or a cloud if `faces` is None."""

    verts: Tensor
    faces: Tensor | None

    def distance_from(self, points: Tensor) -> Tensor:
        if self.faces is None:
            return knn(points, self.verts).distance[:, 0]
        return point_face_distance(points, self.verts, self.faces)


def same_file(first: str | None, second: str | None) -> bool:
    """Whether both lead to one file that exists, by any spelling or link."""
    if first is None or second is None:
        return False
    paths = Path(first).expanduser(), Path(second).expanduser()
    return all(map(Path.exists, paths)) and paths[0].samefile(paths[1])


def check_options(options: Namespace) -> torch.device:
    """Fail before any work on what the options of every command get wrong. Returns the device."""
    for columns in options.columns, options.target_columns:
        if columns is not None:
            checked_columns(columns)
    for name, path in ("the target", options.target), ("the --initial transform", options.initial):
        if same_file(options.output, path) or same_file(options.plot, path):
            raise ValueError(f"{path} is {name}, and would be lost; save under another name")
    if options.output is not None:
        format_of(options.output)
        check_writable(options.output)
    if options.plot is not None:
        check_writable(options.plot)
        # PGF needs LaTeX, which would be found missing only after the work.
        kinds = pyplot().Figure().canvas.get_supported_filetypes().keys() - {"pgf"}
        if Path(options.plot).suffix[1:].lower() not in kinds:
            raise ValueError(f"{options.plot}: unknown kind of picture; use .png, .jpg, .pdf or .svg")
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if options.device not in ("cpu", "cpu:0", *gpus, *["cuda"] * bool(gpus)):
        raise ValueError(f"--device {options.device} is not available; use cpu, or cuda if torch finds a GPU")
    return torch.device(options.device)


def read_inputs(
    options: Namespace, device: torch.device, source: Shape | None = None, *, needs_faces: bool = False
) -> tuple[Shape, Shape, Geometry | None]:
    """The source, unless it is given, and the target; and all that the source's file holds."""
    shared = [options.source] * (source is None) + [options.target] * (options.target_columns is None)
    tables = {path for path in shared if format_of(path).has_columns}
    if options.columns is not None and not tables:
        raise ValueError("--columns is for tables and NPY arrays, and there is none for it to apply to")
    lacking: list[str] = []

    def read(path: str, everything: bool = False) -> tuple[Tensor, Tensor | None, Geometry]:
        """`--columns` applies to each table that has such columns, and one must."""
        columns, spare = options.columns if path in tables else None, len(lacking) + 1 < len(tables)
        return load_geometry(
            path, device=device, columns=columns, everything=everything, lacking=lacking if spare else None
        )

    contents = None
    if source is None:
        verts, faces, contents = read(options.source, everything=options.output is not None)
        source = Shape(verts, faces)
    if needs_faces and source.faces is None:
        raise ValueError(f"{options.source}: it has no faces, and only a mesh can be deformed")
    if options.output is not None:
        format_of(options.output, "cloud" if source.faces is None else "mesh")
    if options.target_columns is None:
        verts, faces, _ = read(options.target)
    else:
        verts, faces, _ = load_geometry(options.target, device=device, columns=options.target_columns)
    if len(tables) == 2 and not lacking and options.columns and re.fullmatch(r"[\d, ]+", options.columns):
        warnings.warn("--columns is applied to both files; use --target-columns if they differ", stacklevel=1)
    return source, Shape(verts, faces), contents
