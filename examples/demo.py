"""A dense Jacobian, a scan alignment and a whole mesh in theseus, then the same sphere by `fit_mesh`."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import geomtaichi as gt

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # theseus lists its optional solvers that are missing.
    import theseus as th

    from geomtaichi.theseus import LaplacianCost, PointMeshCost, ScanMeshCost, SparseSolver


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def load(path: str | None, up: str) -> tuple[gt.Mesh, Tensor, Tensor]:
    """A mesh within +-1, a noisy partial scan of it, and the pose (3, 4) that aligns the scan."""
    pose = gt.samples.dolphin_scan_pose()[:3]
    if path is None:
        return gt.samples.dolphin(), gt.samples.dolphin_scan(), pose
    verts, faces = gt.load_mesh(path, dtype=torch.float64)
    verts = verts.roll(2 - "xyz".index(up), 1)
    low, high = verts[faces].flatten(0, 1).aminmax(dim=0)
    mesh = gt.Mesh(((2 * verts - low - high) / (high - low).max()).float(), faces)
    torch.manual_seed(0)
    samples = gt.sample_surface(*mesh, 8000)
    facing = gt.face_normals(*mesh)[samples.face] @ torch.tensor([0.4, -0.8, 0.4]) > -0.1
    seen = samples.points[facing]
    return mesh, (seen + 0.002 * torch.randn_like(seen) - pose[:, 3]) @ pose[:, :3], pose


def dense_jacobian(mesh: gt.Mesh) -> None:
    sphere = gt.ico_sphere(4).verts

    def error(optim_vars: list[Any], aux_vars: list[Any]) -> Tensor:
        return gt.point_face_distance(optim_vars[0].tensor.unflatten(-1, (-1, 3)), *mesh)

    cost = th.AutoDiffCostFunction([th.Vector(tensor=sphere.view(1, -1))], error, len(sphere))
    first = timed(cost.jacobians)[1]
    ((jacobian,), _), seconds = timed(cost.jacobians)
    found = gt.closest_point(sphere, *mesh)
    apart = found.distance > 0.01
    diagonal = jacobian.view(len(sphere), -1, 3).diagonal().T
    difference = (diagonal - (sphere - found.point) / found.distance[:, None])[apart].abs().max()
    print(f"Jacobian {tuple(jacobian.shape[1:])} from a sphere to the mesh: {seconds * 1e3:.0f} ms")
    print(
        f"  the first call, which compiles, took {first:.1f} s; off the unit directions by {difference:.0e}"
    )


def align(index: gt.MeshIndex, scan: Tensor, truth: Tensor) -> Tensor:
    points, steps = scan[:: max(1, len(scan) // 1000)], 12

    def error(optim_vars: list[Any], aux_vars: list[Any]) -> Tensor:
        pose = optim_vars[0].tensor
        return index.distance(points @ pose[..., :3].mT + pose[..., None, :, 3])

    objective = th.Objective()
    objective.add(th.AutoDiffCostFunction([th.SE3(name="pose")], error, len(points)))
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=steps))
    with torch.no_grad():
        (solution, _), seconds = timed(lambda: layer.forward({"pose": torch.eye(3, 4)[None]}))
    pose = solution["pose"][0]
    aligned = scan @ pose[:, :3].T + pose[:, 3]
    before, after = (index.distance(x).square().mean().sqrt() for x in (scan, aligned))
    degrees = torch.rad2deg(2 * torch.asin((pose - truth)[:, :3].norm() / 8**0.5))
    print(f"Levenberg-Marquardt on {len(points):,} of the scan's {len(scan):,} points: {seconds:.2f} s")
    print(
        f"  RMS distance {before:.4f} before and {after:.4f} after; {degrees:.3f} degrees from the true pose"
    )
    return aligned


@torch.no_grad()
def solve_whole_mesh(sphere: gt.Mesh, index: gt.MeshIndex) -> Tensor:
    """Every vertex is an unknown: distances both ways, and a Laplacian whose weight is lowered in stages."""
    torch.manual_seed(0)
    samples = gt.sample_surface(index.verts, index.faces, 2 * len(sphere.verts)).points
    start = samples.mean(0) + 3**0.5 * samples.std(0) * sphere.verts
    verts, stiffness = (
        th.Vector(tensor=start.view(1, -1), name="verts"),
        th.Variable(torch.ones(1, 1), name="s"),
    )
    objective = th.Objective()
    objective.add(PointMeshCost(verts, index))
    objective.add(ScanMeshCost(verts, sphere.faces, samples))
    objective.add(LaplacianCost(verts, sphere.faces, cost_weight=th.ScaleCostWeight(stiffness)))
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, SparseSolver, max_iterations=5))
    stages = torch.logspace(1.5, 0, 8).view(-1, 1, 1)
    layer({"s": stages[0]}, {"damping": 0.1})  # Compiles.
    seconds = timed(lambda: [layer({"s": value}, {"damping": 0.1}) for value in stages[1:]])[1]
    solved = verts.tensor.view(-1, 3)
    gap = (index.distance(solved).mean() + gt.point_face_distance(samples, solved, sphere.faces).mean()) / 2
    print(f"A sphere's {verts.dof():,} unknowns in theseus: {seconds / 35 * 1e3:.0f} ms a step")
    print(f"  mean distance {gap:.4f} after 40 steps")
    return solved


def fit(sphere: gt.Mesh, mesh: gt.Mesh) -> gt.Mesh:
    gt.fit_mesh(*gt.ico_sphere(1), *mesh)  # Compiles.
    result, seconds = timed(lambda: gt.fit_mesh(*sphere, *mesh))
    print(f"The same sphere by fit_mesh: {seconds:.2f} s")
    print(f"  surface error {result.relative_error:.1e} of the diagonal; folded edges: {result.folded_edges}")
    return gt.Mesh(result.verts, result.faces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="?", help="a mesh file to use instead of the dolphin")
    parser.add_argument("--up", choices=list("xyz"), default="y", help="the axis that points up in that file")
    parser.add_argument("--out", type=Path, default=Path("out/demo.png"))
    args = parser.parse_args()
    try:
        mesh, scan, truth = load(args.mesh, args.up)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    index = gt.MeshIndex(*mesh)
    dense_jacobian(mesh)
    aligned = align(index, scan, truth)
    sphere = gt.ico_sphere(4)
    fits = {
        "A sphere, in theseus": gt.Mesh(solve_whole_mesh(sphere, index), sphere.faces),
        "A sphere, by fit_mesh": fit(sphere, mesh),
    }

    figure, (top, bottom) = plt.subplots(2, 2, figsize=(9, 6), layout="constrained")
    for ax, title, points in zip(top, ["Scan, before", "Scan, after"], [scan, aligned]):
        colours = {
            "point_values": index.distance(points),
            "limits": (0, 0.1),
            "colorbar": ax is top[1] and "distance",
        }
        gt.plot.show(*mesh, points=points, ax=ax, title=title, **colours)
    for ax, (title, (verts, faces)) in zip(bottom, fits.items()):
        colours = {
            "values": index.distance(verts),
            "limits": (0, 0.05),
            "colorbar": ax is bottom[1] and "distance",
        }
        gt.plot.show(verts, faces, ax=ax, title=title, **colours)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    gt.plot.save(args.out, figure, dpi=100)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
