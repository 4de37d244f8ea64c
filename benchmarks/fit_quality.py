"""Accuracy, tangles, thin faces and the verdict of `fit_mesh`, on the scenes of fit_scenes.py.

    python benchmarks/fit_quality.py [MESH ...] [--seed N] [--each]

Errors are mean distances over the diagonal of the true shape's box: between the two surfaces, and from each
vertex to its true place. A row has the median and the worst of its scenes. A fit is wrong if its vertex error
is over 1e-2, or where there is none, its surface error over 2e-3.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict

import geomtaichi as gt
from fit_scenes import scenes, surface_error, thin_share, vertex_error

HEADS = "Scenes", "Surface error", "Vertex error", "Crossing pairs", "Faces under 10 degrees", "Converged"


def measure(scene):
    gt.fit_mesh(*gt.ico_sphere(1), *scene.target, **scene.options, steps=1)  # Compiles.
    start = time.perf_counter()
    fit = gt.fit_mesh(*scene.mesh, *scene.target, **scene.options)
    seconds = time.perf_counter() - start
    surface = surface_error(fit[:2], scene.truth)
    vertex = vertex_error(fit.verts, scene.truth[0]) if scene.places else math.nan
    lie = fit.converged and (vertex > 1e-2 if scene.places else surface > 2e-3)
    thin = thin_share(*fit[:2])
    return surface, vertex, fit.self_intersections, thin, fit.converged, lie, seconds


def spread(values, form):
    values = [value for value in values if not math.isnan(value)]
    both = [format(pick(values), form) for pick in (statistics.median, max)] if values else []
    return ", ".join(dict.fromkeys(both))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", nargs="*", help="files to use as shapes too")
    parser.add_argument("--seed", type=int, default=5, help="the defaults were chosen on 1 to 4")
    parser.add_argument("--each", action="store_true", help="a row for each scene")
    options = parser.parse_args()
    chosen = list(scenes(options.seed, tuple(options.meshes)))
    rows = defaultdict(list)
    for scene in chosen:
        rows[f"{scene.kind}: {scene.name}" if options.each else scene.kind].append(measure(scene))
    heads = [*HEADS, "Wrong but converged", "Seconds"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, results in rows.items():
        surface, vertex, pairs, thin, converged, lies, seconds = zip(*results)
        cells = [name, spread(surface, ".1e"), spread(vertex, ".1e"), sum(pairs), spread(thin, ".1%")]
        cells += [f"{sum(converged)} of {len(results)}", sum(lies), spread(seconds, ".2f")]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
