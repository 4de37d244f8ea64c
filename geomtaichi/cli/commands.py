"""The commands. Each returns its report, and its docstring is its help."""

import re
import sys
import warnings
from argparse import Namespace
from typing import Any

import torch

from geomtaichi import fitting
from geomtaichi.checks import check_count
from geomtaichi.cli.files import Shape, check_outputs, device_of, read, read_transform, write
from geomtaichi.fitting.progress import Bar
from geomtaichi.fitting.surface import sample_evenly
from geomtaichi.shapes import ico_sphere

Report = dict[str, Any]

_DIRECTIONS = {None: "both", "target": "target_to_mesh", "source": "mesh_to_target"}


def fit(options: Namespace) -> Report:
    """Deform a mesh, or a sphere, onto a mesh or cloud."""
    if sphere := re.fullmatch(r"sphere(?::(\d))?", options.source):
        source = Shape(*ico_sphere(int(sphere[1] or 4), device=device_of(options)))
    else:
        source = read(options.source, options)
    if source.faces is None:
        raise ValueError(f"{options.source}: it has no faces, and only a mesh can be deformed")
    check_outputs(options, source)
    target = read(options.target, options)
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
        progress=not options.quiet and sys.stderr.isatty(),
    )
    write(options, Shape(result.verts, result.faces), target, "fitted")
    if not result.converged:
        warnings.warn(f"the fit did not converge: {result.message}", stacklevel=1)
    report = {key: getattr(result, key) for key in ("error", "relative_error", "folded_edges", "converged")}
    return report | {"steps": len(result.history)}


def register(options: Namespace) -> Report:
    """Move a scan rigidly onto a mesh or cloud."""
    initial = None if options.initial is None else read_transform(options.initial).to(device_of(options))
    with _bar("register", options) as bar:
        source = read(options.source, options)
        check_outputs(options, source)
        target = read(options.target, options)
        bar.update(0.25, "aligning")
        result = fitting.register(
            source.verts,
            *target,
            initial=initial,
            starts=options.starts,
            similarity=options.similarity,
            scale=options.scale,
        )
        bar.update(0.75, "saving")
        write(options, Shape(result.points, source.faces), target, "registered")
        bar.update(1)
    if not result.converged:
        warnings.warn("the pose did not converge; try --starts 64", stacklevel=1)
    return {
        "error": float(result.error),
        "inlier_share": float(result.inliers.double().mean()),
        "converged": bool(result.converged),
        "transform": result.transform.tolist(),
    }


def distance(options: Namespace) -> Report:
    """Measure how far apart two meshes or clouds are."""
    count = check_count("--samples", options.samples, 1)
    with _bar("distance", options) as bar:
        source = read(options.source, options)
        check_outputs(options, source)
        target = read(options.target, options)
        bar.update(0.25, "measuring")
        there, back = _one_way(source, target, count), _one_way(target, source, count)
        bar.update(0.75, "saving")
        write(options, source, target, "source")
        bar.update(1)
    chamfer = there["rms"] ** 2 + back["rms"] ** 2
    return {
        "mean": (there["mean"] + back["mean"]) / 2,
        "rms": (chamfer / 2) ** 0.5,
        "chamfer": chamfer,
        "hausdorff": max(there["max"], back["max"]),
        **{f"source_{key}": value for key, value in there.items()},
        **{f"target_{key}": value for key, value in back.items()},
    }


def _bar(label: str, options: Namespace) -> Bar:
    bar = Bar(label, not options.quiet and sys.stderr.isatty())
    bar.update(0, "reading")
    return bar


def _one_way(shape: Shape, other: Shape, count: int) -> dict[str, float]:
    # Sampling in float64 keeps the samples on the surface, so a mesh is at distance 0 from itself.
    verts, faces = shape.verts.double(), shape.faces
    gaps = other.distance_from(verts if faces is None else sample_evenly(verts, faces, count).points)
    farthest = gaps if faces is None else torch.cat([gaps, other.distance_from(verts[faces.unique()])])
    return {
        "mean": float(gaps.mean()),
        "rms": float(gaps.square().mean().sqrt()),
        "max": float(farthest.max()),
    }
