"""Race `rasterize` against Open3D's ray caster, builds included, and time a silhouette's two passes.

python benchmarks/pictures.py spot.obj
"""

import sys
from functools import partial
from importlib.util import find_spec

import torch

import geomtaichi as gt
import inputs
from timing import ms, race, table


def cast(mesh: gt.Mesh, rays: torch.Tensor) -> None:
    from open3d import core, t

    scene = t.geometry.RaycastingScene(torch.get_num_threads())
    scene.add_triangles(core.Tensor(mesh.verts.numpy()), core.Tensor(mesh.faces.numpy().astype("uint32")))
    scene.cast_rays(core.Tensor.from_numpy(rays.numpy()), torch.get_num_threads())


def rows(small: gt.Mesh):
    low, high = small.verts.aminmax(dim=0)
    centre, size = (low + high) / 2, (high - low).norm()
    outside = centre + size * torch.tensor([1, 0.3, 0.5])
    for mesh in small, inputs.subdivided(small, 2):
        for place, eye in ("outside", outside), ("inside", centre + 0.01 * size):
            camera = gt.Camera.look_at(eye, centre, size=(512, 512))
            rays = torch.cat(torch.broadcast_tensors(*camera.rays()), 1)
            calls = {"ours": partial(gt.rasterize, *mesh, camera)}
            times = race(
                calls | ({"Open3D": partial(cast, mesh, rays)} if find_spec("open3d") else {}), rounds=9
            )
            peer = (
                [ms(times["Open3D"]), f"{times['Open3D'] / times['ours']:.1f}"]
                if len(times) > 1
                else ["", ""]
            )
            yield [
                f"`rasterize`, 512 x 512, {len(mesh.faces):,} faces, from {place}",
                ms(times["ours"]),
                *peer,
            ]
    camera, verts = gt.Camera.look_at(outside, centre, size=(256, 256)), small.verts.clone().requires_grad_()
    seconds = race({"ours": lambda: gt.silhouette(verts, small.faces, camera).sum().backward()}, rounds=9)[
        "ours"
    ]
    yield [f"`silhouette` and backward, 256 x 256, {len(small.faces):,} faces", ms(seconds), "", ""]


if __name__ == "__main__":
    print(
        table(
            ["Case", "Ours, ms", "Open3D, ms", "Gain"],
            list(rows(gt.load_mesh(sys.argv[1], dtype=torch.float32))),
        )
    )
