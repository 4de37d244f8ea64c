"""The pictures and files that the commands save."""

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from geomtaichi import plot
from geomtaichi.cli.inputs import Shape
from geomtaichi.io.attributes import NORMAL
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.save import save_geometry, save_mesh
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.plot.pictures import pyplot


def draw(options: Namespace, result: Shape, target: Shape, title: str) -> None:
    if options.plot is None:
        return
    figure = pyplot().Figure((12, 5.5), layout="constrained")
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
