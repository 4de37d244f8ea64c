"""Time forward plus backward on the CPU: pytorch3d with its own extension, with ours, and our layer.

    python benchmarks/versus_pytorch3d.py mesh.obj /path/to/python/with/pytorch3d

Each way runs this same file in its own process, one after the other, on the same inputs and threads.
pytorch3d's Python may be as old as 3.9 and need not have geomtaichi.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from timing import ms, table

LAYER = "geomtaichi.compat.pytorch3d"


def losses(package: str, arrays: dict) -> dict:
    loss, structures = import_module(f"{package}.loss"), import_module(f"{package}.structures")
    verts, x, y = (torch.tensor(arrays[name], requires_grad=True) for name in ("verts", "x", "y"))
    faces = torch.tensor(arrays["faces"])
    return {
        "`point_mesh_face_distance`": lambda: loss.point_mesh_face_distance(
            structures.Meshes([verts], [faces]), structures.Pointclouds([x])
        ),
        "`chamfer_distance`": lambda: loss.chamfer_distance(x[None], y[None])[0],
    }


def steps(arrays: dict) -> dict:
    """With the sizes and settings of three of pytorch3d's tutorials."""
    from pytorch3d import loss, ops, renderer, structures, utils

    verts, faces = (torch.tensor(arrays[name]) for name in ("verts", "faces"))
    verts = verts - verts.mean(0)
    target, sphere = structures.Meshes([verts / verts.abs().max()], [faces]), utils.ico_sphere(4)
    offsets, colors = (torch.zeros(2562, 3, requires_grad=True) for _ in range(2))
    eye = torch.tensor([[3.0, 6.9, 2.5]], requires_grad=True)

    def picture(mesh, eye, size, layers, shader, **options):
        turn = renderer.look_at_rotation(eye)
        cameras = renderer.FoVPerspectiveCameras(R=turn, T=-(eye[:, None] @ turn)[:, 0])
        settings = renderer.RasterizationSettings(size, 1e-4 * np.log(9999), layers, **options)
        return renderer.MeshRenderer(renderer.MeshRasterizer(cameras, settings), shader)(
            mesh, cameras=cameras
        )

    def smoothness(mesh):
        return (
            loss.mesh_edge_loss(mesh)
            + 0.01 * loss.mesh_normal_consistency(mesh)
            + loss.mesh_laplacian_smoothing(mesh)
        )

    def deform():
        torch.manual_seed(0)
        mesh = sphere.offset_verts(offsets)
        return loss.chamfer_distance(*(ops.sample_points_from_meshes(m, 5000) for m in (target, mesh)))[
            0
        ] + smoothness(mesh)

    def texture():
        mesh = sphere.offset_verts(offsets)
        mesh.textures = renderer.TexturesVertex(colors[None] + 0.5)
        shader, eyes = renderer.SoftPhongShader(), torch.tensor([[[0, 0, 2.7]], [[2.7, 0, 0]]])
        images = [picture(mesh, eye, 128, 50, shader, perspective_correct=False) for eye in eyes]
        return torch.cat(images).square().mean() + smoothness(mesh)

    return {
        "A step of deforming a sphere": deform,
        "A step of finding a camera": lambda: (
            picture(target, eye, 256, 100, renderer.SoftSilhouetteShader())[..., 3].square().sum()
        ),
        "A step of fitting a textured mesh": texture,
    }


def measure(way: str, inputs: str, threads: str, folder: str) -> None:
    """Print each case's value and median seconds as JSON."""
    torch.set_num_threads(int(threads))
    arrays = np.load(inputs)
    if way == "install":
        sys.path.append(folder)
        import_module(LAYER).install()
    cases = losses(LAYER, arrays) if way == "layer" else losses("pytorch3d", arrays) | steps(arrays)
    results = {}
    for name, function in cases.items():
        function().backward()  # Compiles our kernels.
        times: list[float] = []
        while len(times) < 3 or sum(times) < 1:
            start = time.perf_counter()
            value = function()
            value.backward()
            times.append(time.perf_counter() - start)
        results[name] = value.item(), statistics.median(times)
    print(json.dumps(results))


def write_inputs(path: Path, mesh: str, count: int) -> None:
    """The mesh, and two clouds near it: surface samples plus noise of 0.5% of the diagonal."""
    from geomtaichi.io import load_mesh
    from geomtaichi.mesh.sampling import sample_surface

    torch.manual_seed(0)
    verts, faces = load_mesh(mesh, dtype=torch.float32)
    noise = 0.005 * (verts.amax(0) - verts.amin(0)).norm() * torch.randn(2, count, 3)
    x, y = sample_surface(verts.expand(2, -1, -1), faces, count).points + noise
    np.savez(path, verts=verts.numpy(), faces=faces.numpy(), x=x.numpy(), y=y.numpy())
    print(f"{len(faces)} faces, {count} points, {torch.get_num_threads()} threads\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mesh", help="a mesh file")
    parser.add_argument("python", help="a Python that can import pytorch3d")
    parser.add_argument("--points", type=int, default=5000)
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        write_inputs(inputs, args.mesh, args.points)
        where = "import pytorch3d; print(pytorch3d.__path__[0])"
        package = Path(subprocess.check_output([args.python, "-c", where], text=True).strip())
        for python, way in (args.python, "own"), (sys.executable, "install"), (sys.executable, "layer"):
            command = [
                python,
                __file__,
                "--measure",
                way,
                inputs,
                str(torch.get_num_threads()),
                package.parent,
            ]
            results.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    own, installed, layer = results
    rows = [
        [
            name, ms(theirs), ms(installed[name][1]), f"{theirs / installed[name][1]:.1f}",
            f"{theirs / layer[name][1]:.0f}" if name in layer else "",
            f"{value:.6g}", f"{installed[name][0]:.6g}",
        ]
        for name, (value, theirs) in own.items()
    ]  # fmt: skip
    print(
        table(
            ["Case", "pytorch3d, ms", "With `install`, ms", "Gain", "The layer's gain", "Its value", "Ours"],
            rows,
        )
    )
    print("\nThe face distances differ where faces are small: pytorch3d measures to their edges only.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
