"""`register` beside small_gicp on real pairs of scans, from a guess that is 5 degrees off.

    python benchmarks/scan_pairs.py PAIR.npz [PAIR.npz ...]

Each file holds the clouds `source` and `target`, and `truth`, the 4 x 4 transform from one to the other.
Voxels are a hundredth of the diagonal of the box round the middle 98% of the target, and thinning is timed.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import small_gicp
import torch
from torch import Tensor

import geomtaichi as gt
from scan_scenes import pose
from timing import ms, race, table


def degrees_between(a: Tensor, b: Tensor) -> float:
    return math.degrees(2 * math.asin(float((a - b)[:3, :3].norm()) / 8**0.5))


def row(path: Path) -> list[str]:
    data = np.load(path)
    source, target, truth = (torch.tensor(data[name]).float() for name in ("source", "target", "truth"))
    voxel = float((target.quantile(0.99, 0) - target.quantile(0.01, 0)).norm()) / 100
    torch.manual_seed(0)
    turn = pose(5, 0)
    turn[:3, 3] = source.mean(0) - turn[:3, :3] @ source.mean(0)
    guess, arrays = truth @ turn, [cloud.double().numpy() for cloud in (target, source)]
    options = {"downsampling_resolution": voxel, "max_correspondence_distance": 4 * voxel}

    def thinned() -> Tensor:
        return gt.register(
            *(gt.voxel_downsample(cloud, voxel)[0] for cloud in (source, target)), initial=guess
        )[0]

    def theirs() -> Tensor:
        found = small_gicp.align(
            *arrays, guess.double().numpy(), num_threads=torch.get_num_threads(), **options
        )
        return torch.tensor(found.T_target_source)

    calls = {
        "whole": lambda: gt.register(source, target, initial=guess)[0],
        "thinned": thinned,
        "peer": theirs,
    }
    seconds = race(calls)
    cells = [f"{ms(seconds[name])}, {degrees_between(call(), truth):.2f}°" for name, call in calls.items()]
    return [path.stem, f"{len(source):,}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", nargs="+", type=Path)
    rows = [row(path) for path in parser.parse_args().pairs]
    print(table(["Pair", "Points", "Whole clouds", "Thinned", "small_gicp, thinned"], rows))


if __name__ == "__main__":
    main()
