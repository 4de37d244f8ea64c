"""`match_points` at its default tolerance, against POT's exact solver with its cost matrix.

    python benchmarks/matching.py MESH OTHER_MESH

The clouds are samples of the two meshes, each centred and of unit diagonal, in float32.
"""

import argparse
import statistics
from functools import partial

import ot
import torch
from scipy.spatial.distance import cdist

import geomtaichi as gt
from timing import ms, once, table


def samples(path, count):
    verts, faces = gt.load_mesh(path, dtype=torch.float32)
    low, high = verts.aminmax(dim=0)
    return gt.sample_surface((verts - (low + high) / 2) / (high - low).norm(), faces, count).points


def exact(x, y, squared):
    return ot.emd2([], [], cdist(x, y, "sqeuclidean" if squared else "euclidean"), numItermax=10**9)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", nargs=2)
    meshes, rows = parser.parse_args().meshes, []
    torch.manual_seed(0)
    for count in 2000, 8000, 100_000:
        for name, other in zip(("The same", "Another"), meshes):
            x, y, cells = samples(meshes[0], count), samples(other, count), []
            for squared in False, True:
                ours, small = partial(gt.match_points, x, y, squared=squared), count < 10_000
                gt.match_points(x[:1000], y[:1000], squared=squared)
                seconds = statistics.median(once(ours) for _ in range(5 if small else 1))
                cells += [
                    ms(seconds),
                    f"{once(partial(exact, x, y, squared)) / seconds:.0f}" if small else "",
                ]
            rows.append([f"{count:,}", name, *cells])
    print(table(["Points", "Shape", "ms", "Times POT's speed", "Squared, ms", "Times POT's speed"], rows))


if __name__ == "__main__":
    main()
