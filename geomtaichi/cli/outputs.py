"""The pictures and files that the commands save."""

import os
import warnings
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from geomtaichi import plot
from geomtaichi.cli.inputs import Shape, same_file
from geomtaichi.io.attributes import COLOR, NORMAL
from geomtaichi.io.geometry import Geometry
from geomtaichi.io.save import save_geometry, save_mesh
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.mesh.sampling import interpolate
from geomtaichi.ops import closest_point, knn
from geomtaichi.plot.pictures import pyplot


def draw(options: Namespace, result: Shape, target: Shape, title: str, other: str = "target") -> None:
    if options.plot is None:
        return
    figure = pyplot().Figure((12, 5.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for ax, name, shape, second in zip(panels, (title, other), (result, target), (target, result)):
        errors = second.distance_from(shape.verts)
        plot.show(*shape, values=errors, ax=ax, title=name, up=options.up, colorbar="distance to the other")
    plot.save(options.plot, figure)


def save(
    options: Namespace,
    contents: Geometry | None,
    result: Shape,
    converged: bool,
    transform: Tensor | None = None,
) -> None:
    """Save the source's contents with the result's vertices. Call it last, so that no failure comes after.

    Normals are turned by the rigid or similar `transform`. With none, they are computed afresh.
    """
    if options.output is None:
        return
    over_source = same_file(options.output, options.source)
    if over_source and not converged:
        warnings.warn(f"{options.output} is the source, so it is left as it was", stacklevel=1)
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
    save_geometry(options.output, moved, over_source=over_source)


def save_with_colors(options: Namespace, contents: Geometry, source: Shape, result: Shape) -> None:
    """Save a new mesh with the colours of the nearest places on the source. Its other values are not kept."""
    assert result.faces is not None
    new = Geometry(result.verts.cpu().numpy(), result.faces.cpu().numpy())
    if contents.has(COLOR):
        given = contents.take(COLOR)
        colors = source.verts.new_tensor(given.astype(np.float64))
        if source.faces is None:
            colors = colors[knn(result.verts, source.verts).index[:, 0]]
        else:
            colors = interpolate(
                colors, source.faces, *closest_point(result.verts, source.verts, source.faces)[2:]
            )
        found = (colors if given.dtype.kind == "f" else colors.round()).cpu().numpy().astype(given.dtype)
        new.attributes = dict(zip(COLOR, found.T))
    others = [*contents.attributes, *(names[0] for names in contents.corners)]
    new.unread = [*(name for name in others if name not in NORMAL), *contents.unread]
    save_geometry(options.output, new)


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
