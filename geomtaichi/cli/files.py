"""What the commands read and write."""

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from geomtaichi import plot
from geomtaichi.io.atomic import check_writable
from geomtaichi.io.attributes import NORMAL
from geomtaichi.io.columns import MissingColumns, checked_columns
from geomtaichi.io.formats import format_of
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.load import load_geometry
from geomtaichi.io.save import save_geometry, save_mesh
from geomtaichi.mesh import vertex_normals
from geomtaichi.ops import knn, point_face_distance


class Shape(NamedTuple):
    """A mesh, or a cloud if `faces` is None."""

    verts: Tensor
    faces: Tensor | None

    def distance_from(self, points: Tensor) -> Tensor:
        if self.faces is None:
            return knn(points, self.verts).distance[:, 0]
        return point_face_distance(points, self.verts, self.faces)


def check_options(options: Namespace) -> torch.device:
    """Fail before any work on what the options of every command get wrong. Returns the device."""
    for columns in options.columns, options.target_columns:
        if columns is not None:
            checked_columns(columns)
    if options.output is not None:
        format_of(options.output)
        check_writable(options.output)
    if options.plot is not None:
        check_writable(options.plot)
        # PGF needs LaTeX, which would be found missing only after the work.
        kinds = plot._pyplot().Figure().canvas.get_supported_filetypes().keys() - {"pgf"}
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
    tables = [path for path in shared if format_of(path).has_columns]
    if options.columns is not None and not tables:
        raise ValueError("--columns is for tables and NPY arrays, and there is none for it to apply to")
    lacking = []

    def read(path: str, everything: bool = False) -> tuple[Tensor, Tensor | None, Geometry]:
        """`--columns` applies to each table that has such columns, and one must."""
        columns = options.columns if path in tables else None
        try:
            return load_geometry(path, device=device, columns=columns, everything=everything)
        except MissingColumns:
            lacking.append(path)
            if len(lacking) < len(tables):
                with suppress(ValueError):
                    return load_geometry(path, device=device, everything=everything)
            raise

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
    return source, Shape(verts, faces), contents


def draw(options: Namespace, result: Shape, target: Shape, title: str) -> None:
    if options.plot is None:
        return
    figure = plot._pyplot().Figure((12, 5.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for ax, name, shape, other in zip(panels, (title, "target"), (result, target), (target, result)):
        errors = other.distance_from(shape.verts)
        plot.show(*shape, values=errors, ax=ax, title=name, up=options.up, colorbar="distance to the other")
    plot.save(options.plot, figure)


def save(
    options: Namespace, contents: Geometry | None, result: Shape, transform: Tensor | None = None
) -> None:
    """Save the source's contents with the result's vertices. Call it last, so that no failure comes after.

    Normals are turned by the rigid or similar `transform`. With none, they are computed afresh.
    """
    if options.output is None:
        return
    if contents is None:
        save_mesh(options.output, *result)
        return
    verts = result.verts.cpu().numpy()
    moved = replace(
        contents, verts=verts, attributes=dict(contents.attributes), corners=dict(contents.corners)
    )
    moved.statements = [(face, _relocated(line, options)) for face, line in contents.statements]
    if transform is not None:
        _turn_normals(moved, transform[:3, :3].double().cpu().numpy())
    elif result.faces is not None and (NORMAL in moved.corners or moved.has(NORMAL)):
        moved.corners.pop(NORMAL, None)
        moved.attributes |= dict(zip(NORMAL, vertex_normals(result.verts, result.faces).cpu().numpy().T))
    save_geometry(options.output, moved)


def _turn_normals(geometry: Geometry, linear: np.ndarray) -> None:
    turn = linear.T / np.cbrt(abs(np.linalg.det(linear)))
    if geometry.has(NORMAL):
        normals = np.stack([geometry.attributes[name] for name in NORMAL], 1)
        geometry.attributes |= dict(zip(NORMAL, (normals @ turn).astype(np.result_type("f4", normals)).T))
    if normals_of_corners := geometry.corners.get(NORMAL):
        geometry.corners[NORMAL] = normals_of_corners._replace(values=normals_of_corners.values @ turn)


def _relocated(statement: str, options: Namespace) -> str:
    """An OBJ statement that still finds its material file from the output's folder."""
    keyword, *name = statement.split(maxsplit=1)
    if keyword == "mtllib" and name:
        source, output = (
            Path(path).expanduser().resolve().parent for path in (options.source, options.output)
        )
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            if source != output and os.path.isfile(source / name[0]):
                return f"mtllib {Path(os.path.relpath(source / name[0], output)).as_posix()}"
    return statement
