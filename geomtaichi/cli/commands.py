"""The commands. Each returns its report, and its docstring is its help."""

import re
import shutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from geomtaichi import fitting, registration
from geomtaichi.cli.inputs import Shape, check_options, read_inputs, same_file
from geomtaichi.cli.outputs import draw, save, save_with_colors
from geomtaichi.core.checks import check_count, check_positive
from geomtaichi.io.formats import format_of
from geomtaichi.io.load import load_geometry
from geomtaichi.io.transform import load_transform
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.metrics.scores import OneWay, one_way, scores
from geomtaichi.registration.result import explained
from geomtaichi.status import Status
from geomtaichi.surfaces import reconstruction
from geomtaichi.surfaces.welding import components

Report = dict[str, Any]

_DIRECTIONS = {None: "both", "target": "target_to_mesh", "source": "mesh_to_target"}


def fit(options: Namespace) -> Report:
    """Deform a mesh, or a sphere, onto a mesh or cloud."""
    device = check_options(options)
    check_count("--steps", options.steps, 1)
    check_positive(**{"--stiffness": options.stiffness, "--scale": options.scale})
    sphere = re.fullmatch(r"sphere(?::(\d))?", options.source)
    start = Shape(*ico_sphere(int(sphere[1] or 4), device=device)) if sphere else None
    source, target, contents = read_inputs(options, device, start, needs_faces=True)
    assert source.faces is not None
    result = fitting.fit_mesh(
        source.verts,
        source.faces,
        *target,
        regularizer=options.regularizer or ("laplacian" if sphere else "arap"),
        direction=_DIRECTIONS[options.partial],
        stiffness=options.stiffness,
        steps=options.steps,
        align=not options.no_align,
        scale=options.scale,
        allow_intersections=options.allow_intersections,
        progress=_shows_progress(options),
    )
    fitted = Shape(result.verts, result.faces)
    draw(options, fitted, target, "fitted")
    save(options, contents, fitted, result.converged)
    if not result.converged:
        warnings.warn(f"the fit did not converge: {result.message}", stacklevel=1)
    report = {key: getattr(result, key) for key in ("error", "relative_error", "folded_edges", "converged")}
    return report | {"status": result.status.name.lower(), "steps": len(result.history)}


def reconstruct(options: Namespace) -> Report:
    """Make a closed, even mesh from a scan or from a mesh in any state."""
    device = check_options(options)
    format_of(options.output, "mesh")
    if same_file(options.output, options.source):
        raise ValueError(
            f"{options.output} is the source, whose points would be lost; save under another name"
        )
    check_positive(**{"--edge-length": options.edge_length, "--faces": options.faces})
    with _stages("reconstruct", "reconstructing", options) as advance:
        verts, faces, contents = load_geometry(
            options.source, device=device, columns=options.columns, everything=True
        )
        source = Shape(verts, faces)
        advance()
        result = Shape(
            *reconstruction.reconstruct(
                verts if faces is None else Mesh(verts, faces),
                edge_length=options.edge_length,
                num_faces=options.faces,
            )
        )
        advance()
        draw(options, result, source, "reconstructed", "source")
        save_with_colors(options, contents, source, result)
    assert result.faces is not None
    return {
        "vertices": len(result.verts),
        "faces": len(result.faces),
        "pieces": int(components(result.verts, result.faces).max()) + 1,
        "error": float(result.distance_from(verts if faces is None else verts[faces.unique()]).nanmean()),
    }


def register(options: Namespace) -> Report:
    """Move a scan rigidly onto a mesh or cloud."""
    device = check_options(options)
    if options.starts != "features":
        check_count("--starts", options.starts, 1)
    check_positive(**{"--scale": options.scale})
    initial = (
        None if options.initial is None else torch.tensor(load_transform(options.initial), device=device)
    )
    with _stages("register", "aligning", options) as advance:
        source, target, contents = read_inputs(options, device)
        advance()
        result = registration.register(
            source.verts,
            *target,
            initial=initial,
            starts=options.starts,
            similarity=options.similarity,
            scale=options.scale,
        )
        advance()
        moved = Shape(result.points, source.faces)
        draw(options, moved, target, "registered")
        save(options, contents, moved, bool(result.converged), result.transform)
    if not result.converged:
        reason = explained(Status(int(result.status)), "--starts features")
        warnings.warn(f"the pose did not converge: {reason}", stacklevel=1)
    return {
        "error": float(result.error),
        "inlier_share": float(result.inliers.double().mean()),
        "converged": bool(result.converged),
        "status": Status(int(result.status)).name.lower(),
        "transform": result.transform.tolist(),
    }


def distance(options: Namespace) -> Report:
    """Measure how far apart two meshes or clouds are."""
    count = check_count("--samples", options.samples, 1)
    for limit in options.scores or ():
        check_positive(**{"--scores": limit})
    device = check_options(options)
    with _stages("distance", "measuring", options) as advance:
        source, target, _ = read_inputs(options, device)
        advance()
        ways = _one_way(source, target, count), _one_way(target, source, count)
        advance()
        draw(options, source, target, "source")
    found = scores(*ways, options.scores or ())
    report = {
        "mean": found.chamfer_l1,
        "rms": found.chamfer_l2.sqrt(),
        "chamfer": 2 * found.chamfer_l2,
        "hausdorff": found.hausdorff,
    }
    for name, (gaps, farthest, _) in zip(("source", "target"), ways):
        report |= {
            f"{name}_mean": gaps.mean(),
            f"{name}_rms": gaps.square().mean().sqrt(),
            f"{name}_max": farthest,
        }
    if options.scores is not None:
        report |= {name: getattr(found, name) for name in ("chamfer_l1", "chamfer_l2", "normal_consistency")}
        for place, limit in enumerate(options.scores):
            report |= {
                f"{name}@{limit:g}": getattr(found, name)[place] for name in ("precision", "recall", "fscore")
            }
    return {key: float(value) for key, value in report.items()}


def _shows_progress(options: Namespace) -> bool:
    return not options.quiet and sys.stderr.isatty()


@contextmanager
def _stages(label: str, work: str, options: Namespace) -> Iterator[Callable[[], None]]:
    """A bar over reading, the work and saving. Gives the function that moves it on."""
    stages = iter([work, "saving", ""])
    # The stages differ too much in length for a rate or a time left to mean anything.
    layout = "{l_bar}{bar}| {elapsed}{postfix}"
    width, height = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that reports no size.
    hidden = not _shows_progress(options)
    with tqdm(desc=label, total=3, bar_format=layout, ncols=width - 1, nrows=height, disable=hidden) as bar:

        def advance() -> None:
            bar.update()
            bar.set_postfix_str(next(stages))

        bar.set_postfix_str("reading")
        yield advance
        advance()


def _one_way(shape: Shape, other: Shape, count: int) -> OneWay:
    # Sampling in float64 keeps the samples on the surface, so a mesh is at distance 0 from itself.
    verts, faces = shape.verts.double(), shape.faces
    return one_way((verts, faces), None if faces is None else sample_evenly(verts, faces, count), other)
