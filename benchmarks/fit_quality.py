"""Accuracy, tangles, thin faces and the verdict of `fit_mesh`, on the scenes of fit_scenes.py.

    python benchmarks/fit_quality.py [MESH ...] [--seed N] [--each] [--release FOLDER]

Errors are mean distances over the diagonal of the true shape's box: between the two surfaces, and from each
vertex to its true place. A row has the median and the worst of its scenes. A fit is wrong if its vertex error
is over 1e-2, or where there is none, its surface error over 2e-3.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import torch

import geomtaichi as gt
from fit_scenes import scenes, surface_error, thin_share, vertex_error

TIMER = """
import sys, time, torch, geomtaichi as gt
for mesh, target, options in torch.load(sys.argv[1]):
    gt.fit_mesh(*gt.ico_sphere(1), *target, **options, steps=1)
    start = time.perf_counter()
    gt.fit_mesh(*mesh, *target, **options)
    print(time.perf_counter() - start)
"""
HEADS = "Scenes", "Surface error", "Vertex error", "Crossing pairs", "Faces under 10 degrees", "Converged"


def release_seconds(folder, chosen):
    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "scenes.pt")
        torch.save([(tuple(scene.mesh), tuple(scene.target), scene.options) for scene in chosen], path)
        folder = os.path.abspath(folder)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, os.path.join(folder, "kernels")])}
        printed = subprocess.check_output([sys.executable, "-c", TIMER, path], env=environment, cwd=scratch)
    return [float(line) for line in printed.split()]


def measure(scene, before):
    gt.fit_mesh(*gt.ico_sphere(1), *scene.target, **scene.options, steps=1)  # Compiles.
    start = time.perf_counter()
    fit = gt.fit_mesh(*scene.mesh, *scene.target, **scene.options)
    seconds = time.perf_counter() - start
    surface = surface_error(fit[:2], scene.truth)
    vertex = vertex_error(fit.verts, scene.truth[0]) if scene.places else math.nan
    lie = fit.converged and (vertex > 1e-2 if scene.places else surface > 2e-3)
    thin = thin_share(*fit[:2])
    return surface, vertex, fit.self_intersections, thin, fit.converged, lie, seconds, seconds / before


def spread(values, form):
    values = [value for value in values if not math.isnan(value)]
    both = [format(pick(values), form) for pick in (statistics.median, max)] if values else []
    return ", ".join(dict.fromkeys(both))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", nargs="*", help="files to use as shapes too")
    parser.add_argument("--seed", type=int, default=4, help="the defaults were chosen on 1 to 3")
    parser.add_argument("--each", action="store_true", help="a row for each scene")
    parser.add_argument("--release", help="a checkout of another version, to compare times with")
    options = parser.parse_args()
    chosen = list(scenes(options.seed, tuple(options.meshes)))
    before = release_seconds(options.release, chosen) if options.release else [math.nan] * len(chosen)
    rows = defaultdict(list)
    for scene, seconds in zip(chosen, before):
        rows[f"{scene.kind}: {scene.name}" if options.each else scene.kind].append(measure(scene, seconds))
    heads = [*HEADS, "Wrong but converged", "Seconds", "Against the release"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, results in rows.items():
        surface, vertex, pairs, thin, converged, lies, seconds, ratios = zip(*results)
        cells = [name, spread(surface, ".1e"), spread(vertex, ".1e"), sum(pairs), spread(thin, ".1%")]
        cells += [
            f"{sum(converged)} of {len(results)}",
            sum(lies),
            spread(seconds, ".2f"),
            spread(ratios, ".1f"),
        ]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
