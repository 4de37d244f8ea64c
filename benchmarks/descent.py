"""`MeshOptimizer` from a sphere, on generated figures and on any mesh files that are given.

    python benchmarks/descent.py [MESH ...]

It takes 420 steps, with edges of 1.3% of the diagonal. Errors are mean distances over the diagonal.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import fit_scenes
import geomtaichi as gt
from timing import table

STEPS = 420


def chamfer(target: gt.Mesh) -> Callable[..., torch.Tensor]:
    return lambda *mesh: gt.chamfer_loss(
        *(gt.sample_surface(*m, 20_000).points for m in (mesh, target)), squared=False
    )


def silhouettes(target: gt.Mesh) -> Callable[..., torch.Tensor]:
    """16 views of 128 x 128, on a spiral."""
    heights, angles = torch.linspace(-15, 15, 16) / 16, 2.4 * torch.arange(16)
    radii = (1 - heights.square()).sqrt()
    eyes = 2 * torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1)
    cameras = gt.Camera.look_at(eyes, size=(128, 128), fov=30)
    masks = gt.silhouette(*target, cameras)
    return lambda *mesh: gt.silhouette_loss(*mesh, cameras, masks)


def descend(loss: Callable[..., torch.Tensor], steps: int) -> tuple[gt.Mesh, float, float]:
    """The mesh, and the seconds in the loss and in the optimiser."""
    verts, faces = gt.ico_sphere(3)
    optimizer = gt.MeshOptimizer(0.3 * verts, faces, steps=steps, edge_length=0.013)
    start, own = time.perf_counter(), 0.0
    for _ in range(steps):
        optimizer.zero_grad()
        loss(optimizer.verts, optimizer.faces).backward()
        own -= time.perf_counter()
        optimizer.step()
        own += time.perf_counter()
    return gt.Mesh(optimizer.verts.detach(), optimizer.faces), time.perf_counter() - start - own, own


def rows(shapes: dict[str, gt.Mesh]):
    for name, shape in shapes.items():
        low, high = shape.verts.aminmax(dim=0)
        target = gt.Mesh((shape.verts - (low + high) / 2) / (high - low).norm(), shape.faces)
        for make in chamfer, silhouettes:
            torch.manual_seed(0)
            descend(make(target), 2)  # Compiles.
            mesh, theirs, ours = descend(make(target), STEPS)
            error, crossings = gt.compare(mesh, target).chamfer_l1, len(gt.self_intersections(*mesh))
            yield [name, make.__name__, f"{error:.1e}", crossings, f"{theirs:.1f}", f"{ours:.1f}"]


if __name__ == "__main__":
    figures = {
        "person": fit_scenes.person(1.15, 0.25),
        "beast": fit_scenes.beast(0.6),
        "hand": fit_scenes.hand(0.5),
    }
    shapes = {name: fit_scenes.Figure(bones, 0.02) for name, bones in figures.items()}
    shapes |= {Path(path).stem: gt.load_mesh(path, dtype=torch.float32) for path in sys.argv[1:]}
    print(table(["Shape", "Loss", "Error", "Crossing pairs", "Loss, s", "Optimiser, s"], list(rows(shapes))))
