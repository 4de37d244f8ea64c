"""Time forward plus backward of pytorch3d's losses and of ours, on the CPU.

    python benchmarks/versus_pytorch3d.py mesh.obj /path/to/python/with/pytorch3d

Each library runs this same file in its own process, one after the other, on the same inputs and threads.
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


def measure(package: str, inputs: str, threads: str) -> None:
    """Print each loss's value and median seconds as JSON."""
    torch.set_num_threads(int(threads))
    loss, structures = import_module(f"{package}.loss"), import_module(f"{package}.structures")
    arrays = np.load(inputs)
    verts, x, y = (torch.tensor(arrays[name], requires_grad=True) for name in ("verts", "x", "y"))
    faces = torch.tensor(arrays["faces"])
    losses = {
        "point_mesh_face_distance": lambda: loss.point_mesh_face_distance(
            structures.Meshes([verts], [faces]), structures.Pointclouds([x])
        ),
        "chamfer_distance": lambda: loss.chamfer_distance(x[None], y[None])[0],
    }
    results = {}
    for name, function in losses.items():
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
        for python, package in (args.python, "pytorch3d"), (sys.executable, "geomtaichi.compat.pytorch3d"):
            command = [python, __file__, "--measure", package, str(inputs), str(torch.get_num_threads())]
            results.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    print("| Loss | pytorch3d | geomtaichi | Speed-up | pytorch3d's value | Our value |" + "\n|" + "---|" * 6)
    for name, (their_value, theirs) in results[0].items():
        value, ours = results[1][name]
        timings = f"{1e3 * theirs:.0f} ms | {1e3 * ours:.2f} ms | {theirs / ours:.0f}x"
        print(f"| `{name}` | {timings} | {their_value:.6g} | {value:.6g} |")
    print("\nThe face distances differ where faces are small: pytorch3d measures to their edges only.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
