"""Race rays and `contains` against Embree, through Open3D. Builds are included."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import open3d
import torch
from torch import Tensor

import geomtaichi as gt
import inputs
from peers import THREADS
from run import hardware
from timing import ms, race, table


class Contest(NamedTuple):
    name: str
    ours: Callable[[], Tensor]
    theirs: Callable[[Any], Any]  # From a scene.
    agree: Callable[[Tensor, Tensor], Tensor]  # For each query.


def camera_rays(mesh: gt.Mesh, side: int) -> tuple[Tensor, Tensor]:
    """From a pinhole on the z axis, whose picture just holds the mesh."""
    low, high = inputs.bounds(mesh)
    size, across = (high - low).max(), torch.linspace(-0.5, 0.5, side)
    directions = torch.cartesian_prod(across, across, torch.tensor([-2.0]))
    return ((low + high) / 2 + torch.eye(3)[2] * 2.2 * size).repeat(side**2, 1), directions


def grid(mesh: gt.Mesh, side: int) -> Tensor:
    low, high = inputs.bounds(mesh)
    steps = torch.linspace(-0.55, 0.55, side)
    return (low + high) / 2 + (high - low) * torch.cartesian_prod(steps, steps, steps)


def contests(mesh: gt.Mesh, device: str) -> Iterator[Contest]:
    verts, faces = mesh.verts.to(device), mesh.faces.to(device)
    noise = 1e-5 * float(mesh.verts.abs().max())

    def cast(name: str, origins: Tensor, directions: Tensor) -> Contest:
        directions = torch.nn.functional.normalize(directions)
        rays, o, d = torch.cat([origins, directions], 1).numpy(), origins.to(device), directions.to(device)
        return Contest(
            name,
            lambda: gt.raycast(o, d, verts, faces).distance,
            lambda scene: scene.cast_rays(rays, nthreads=THREADS)["t_hit"],
            lambda a, b: a.isclose(b, rtol=1e-4, atol=noise),
        )

    yield cast("512 x 512 camera rays", *camera_rays(mesh, 512))
    yield cast("262,144 scattered rays", inputs.box(mesh, 512**2), torch.randn(512**2, 3))

    # Open3D counts crossings alone, so through a hole its sign differs. Compare where there is no doubt.
    def is_certain(points: Tensor) -> Tensor:
        winding = gt.winding_number(points, *mesh, tolerance=1e-3)
        return (winding - winding.round()).abs() < 0.01

    cells = grid(mesh, 96)
    cells_there = cells.to(device)
    yield Contest(
        "`contains`, 96³ grid",
        lambda: gt.contains(cells_there, verts, faces),
        lambda scene: scene.compute_occupancy(cells.numpy(), nthreads=THREADS),
        lambda a, b: (a == (b > 0))[is_certain(cells)],
    )


def row(contest: Contest, mesh: gt.Mesh) -> list[object]:
    verts, faces = mesh.verts.numpy(), mesh.faces.numpy().astype(np.uint32)

    def theirs() -> Any:
        scene = open3d.t.geometry.RaycastingScene(nthreads=THREADS)
        scene.add_triangles(verts, faces)
        return contest.theirs(scene)

    share = float(contest.agree(contest.ours().cpu(), torch.from_numpy(theirs().numpy())).double().mean())
    if not share > 0.97:
        raise SystemExit(f"{contest.name}: only {share:.2%} of the results agree")
    times = race({"ours": contest.ours, "theirs": theirs}, rounds=9, warm=True)
    return [contest.name, *map(ms, times.values()), f"{times['theirs'] / times['ours']:.1f}", f"{share:.3%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", nargs="*", help="mesh files (default: the dolphin, subdivided twice)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    meshes = [gt.load_mesh(path, dtype=torch.float32) for path in args.meshes]
    for mesh in meshes or [inputs.subdivided(gt.samples.dolphin(), 2)]:
        torch.manual_seed(0)
        rows = [row(contest, mesh) for contest in contests(mesh, args.device)]
        print(f"{hardware(args.device)}; {len(mesh.faces):,} faces\n")
        print(table(["Work", "Ours, ms", "Open3D, ms", "Times as fast", "Results that agree"], rows), "\n")


if __name__ == "__main__":
    main()
