"""`register` beside Open3D, on seeded scenes with a known pose. Prints Markdown tables.

    python benchmarks/registration.py [--seed N] [--rounds N] [MESH ...]

The solver's constants (geomtaichi/registration/tuning.py) were chosen on seeds 1 to 8.
Mesh files are added to the shapes that are scanned.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import geomtaichi as gt
from scan_scenes import Scene, apply, depth_scan, lookalikes, pose, scenes, shapes
from timing import ms, once, table

try:
    import open3d
except ImportError:
    open3d = None

# The turn in degrees and the shift by which a scan starts off, and `starts`.
JOBS = {
    "Start at the true pose": (0, 0.0, 1),
    "Start 10 degrees off": (10, 0.05, 1),
    "No guess": (120, 1.0, "features"),
    "Start 120 degrees off, with one start": (120, 0.2, 1),
}
VOXEL, CUTOFF = 0.05, 0.02  # Open3D's lengths, for shapes that are 2 across.


def cloud(points: Tensor, normals: bool = False) -> "open3d.geometry.PointCloud":
    made = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.double().numpy()))
    if normals:
        made.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(20))
    return made


def icp(source: object, target: object, start: np.ndarray, cutoffs: tuple[float, ...]) -> np.ndarray:
    library = open3d.pipelines.registration
    for cutoff in cutoffs:
        method = library.TransformationEstimationPointToPlane()
        start = library.registration_icp(source, target, cutoff, start, method).transformation
    return start


def by_features(source: object, target: object) -> np.ndarray:
    """FPFH and RANSAC, in the proportions of Open3D's tutorial on global registration."""
    library, within = open3d.pipelines.registration, open3d.geometry.KDTreeSearchParamHybrid
    clouds = [x.voxel_down_sample(VOXEL) for x in (source, target)]
    for few in clouds:
        few.estimate_normals(within(2 * VOXEL, 30))
    features = [library.compute_fpfh_feature(few, within(5 * VOXEL, 100)) for few in clouds]
    checks = [
        library.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        library.CorrespondenceCheckerBasedOnDistance(1.5 * VOXEL),
    ]
    method, limits = (
        library.TransformationEstimationPointToPoint(),
        library.RANSACConvergenceCriteria(100_000, 0.999),
    )
    return library.registration_ransac_based_on_feature_matching(
        *clouds, *features, True, 1.5 * VOXEL, method, 3, checks, limits
    ).transformation


def theirs(scan: Tensor, target: Tensor, degrees: float) -> Tensor:
    source, fixed = cloud(scan), cloud(target, normals=True)
    start = by_features(source, fixed) if degrees > 90 else np.eye(4)
    return torch.tensor(
        icp(source, fixed, start, (5 * CUTOFF, CUTOFF) if degrees == 10 else (CUTOFF,))
    ).float()


def timed(function: Callable[..., object], *args: object, **options: object) -> tuple:
    results = []
    seconds = once(lambda: results.append(function(*args, **options)))
    return results[0], seconds


def is_right(scene: Scene, transform: Tensor) -> bool:
    return bool((apply(transform, scene.checked) - scene.checked).norm(dim=1).mean() < scene.limit)


def report(name: str, cases: list[Scene]) -> None:
    degrees, shift, starts = JOBS[name]
    compared = open3d is not None and (degrees < 90 or starts == "features")
    results = defaultdict(list)
    for number, scene in enumerate(cases):
        torch.manual_seed(number)
        away = pose(degrees, shift)
        scan = apply(away, scene.scan)
        found, seconds = timed(gt.register, scan, *scene.target, starts=starts)
        right, converged = is_right(scene, found.transform @ away), bool(found.converged)
        row = [right, right and converged, converged and not right, seconds]
        # Where no one pose is right, only the verdict is of interest.
        solvable = scene.limit > 0 and not (scene.symmetric and degrees)
        if compared and solvable:
            target = (
                scene.target[0] if len(scene.target) == 1 else gt.sample_surface(*scene.target, 20_000).points
            )
            transform, seconds = timed(theirs, scan, target, degrees)
            row += [is_right(scene, transform @ away), seconds]
        results[scene.kind].append(row)
        results["all that have an answer" if solvable else "all that have none"].append(row)

    def summary(rows: list[list]) -> list[object]:
        right, trusted, fooled, seconds, *peer = zip(*rows)
        ours = [len(rows), sum(right), sum(trusted), sum(fooled), ms(statistics.median(seconds))]
        return ours + ([sum(peer[0]), ms(statistics.median(peer[1]))] if peer else ["", ""])

    header = ["Scenes", "Tried", "Right", "Right and converged", "Wrong but converged", "ms"]
    kinds = sorted(results, key=lambda kind: kind.startswith("all "))
    print(f"\n### {name}\n")
    print(table([*header, "Open3D right", "Open3D ms"], [[kind, *summary(results[kind])] for kind in kinds]))


def report_tracking(meshes: list[gt.Mesh], frames: int = 8) -> None:
    """A camera circles a shape by 2 degrees a frame. Each frame starts from the last one's pose."""
    rows = []
    for mesh in meshes[:2]:
        torch.manual_seed(0)
        eye, turn = torch.tensor([0.5, -3.0, 1.0]), pose(2, 0.01)
        model = gt.sample_surface(*mesh, 50_000).points
        places = [torch.linalg.matrix_power(turn, frame) for frame in range(frames + 1)]
        views = [depth_scan(mesh, apply(place, eye), 0.002, 240) for place in places]
        followers = {
            "PointIndex": lambda scan, last, on=gt.PointIndex(model): gt.register(scan, on, initial=last)[0],  # noqa: B008
            "MeshIndex": lambda scan, last, on=gt.MeshIndex(*mesh): gt.register(scan, on, initial=last)[0],  # noqa: B008
        }
        if open3d is not None:
            followers["Open3D"] = lambda scan, last, on=cloud(model, True): torch.tensor(  # noqa: B008
                icp(cloud(scan), on, last.double().numpy(), (2.5 * CUTOFF,))
            ).float()
        for name, follow in followers.items():
            last, times, errors = torch.eye(4), [], []
            for place, view in zip(places, views):
                scan = apply(place.inverse(), view)
                last, seconds = timed(follow, scan, last)
                times.append(seconds)
                errors.append(float((apply(last, scan) - view).norm(dim=1).mean()))
            rows.append([name, f"{len(views[0]):,}", ms(statistics.median(times[1:])), f"{max(errors):.1e}"])
    print("\n### Track a moving scan\n")
    print(table(["Target", "Points in a frame", "ms a frame", "Worst error"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=9)
    parser.add_argument("--rounds", type=int, default=4, help="scenes of each kind (default: 4)")
    parser.add_argument("meshes", nargs="*", metavar="MESH")
    options = parser.parse_args()
    cases = list(scenes(options.seed, options.rounds, tuple(options.meshes)))
    cases += lookalikes(options.seed, 3 * options.rounds)
    for target in cases[0].target, shapes(options.seed, tuple(options.meshes))[0]:  # Compile the kernels.
        gt.register(cases[0].scan, *target, starts="features")
    if open3d is not None:
        open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
        open3d.utility.random.seed(0)
    for name in JOBS:
        report(name, cases)
    report_tracking(shapes(options.seed, tuple(options.meshes)))


if __name__ == "__main__":
    main()
