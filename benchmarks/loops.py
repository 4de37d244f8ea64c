"""Calls as a training or fitting loop makes them, and the inputs that could cost too much."""

from contextlib import ExitStack
from unittest import mock

import torch

import geomtaichi as gt
import inputs
import peers
from geomtaichi_kernels.runtime import backend, native
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.tree import build, device
from timing import ms, race, table


def row(case, times):
    ours = times.pop("ours")
    name = min(times, key=times.get)
    return [case, ms(ours), f"**{times[name] / ours:.1f}**", f"{name.split(':')[0]} {ms(times[name])}"]


def races(large: gt.Mesh) -> str:
    points, sphere = torch.rand(2, 100, 3), gt.ico_sphere(1)
    rows = [
        row(f"{case}, in a loop", race({"ours": ours} | {peer.name: peer.run for peer in others}, pause=0))
        for case, ours, others in (
            ("100 among 100 points", lambda: gt.knn(*points), peers.for_neighbors(*points, 1)),
            (
                "100 points, 80 faces",
                lambda: gt.closest_point(points[0], *sphere),
                peers.for_faces(points[0], *sphere),
            ),
        )
    ]

    if fpsample := peers.installed("fpsample"):
        scan = inputs.surface(large, 1_000_000)
        buckets = {
            f"fpsample: height {h}": lambda h=h: fpsample.bucket_fps_kdline_sampling(scan.numpy(), 4096, h, 0)
            for h in (7, 9, 11)
        }
        times = race({"ours": lambda: gt.farthest_points(scan, 4096), **buckets})
        rows.append(row("`farthest_points`, 4,096 of a million", times))

    cloud = torch.rand(100_000, 3)
    everything = {
        "ours": lambda: gt.knn(cloud[:20], cloud, len(cloud)),
        "torch": lambda: (cloud[:20, None] - cloud).norm(dim=-1).topk(len(cloud), largest=False),
    }
    rows.append(row("knn, k=100,000 of 100,000, 20 queries", race(everything)))

    huge = inputs.subdivided(large, 2)
    few, (frozen, watching) = inputs.near(huge, 100), (gt.MeshIndex(*huge, frozen=f) for f in (True, False))
    times = race({"ours": lambda: frozen.distance(few), "Not frozen": lambda: watching.distance(few)})
    rows.append(row(f"100 queries on a frozen index of {len(huge.faces):,} faces", times))

    sphere, repeats = gt.ico_sphere(5), torch.randn(100_000, 3) + 9
    repeats[0] = 2
    single, repeats[::3] = repeats.clone(), 2
    clouds = {"ours": repeats, "One copy": single}
    times = race({name: lambda p=p: gt.face_point_distance(p, *sphere) for name, p in clouds.items()})
    rows.append(row("`face_point_distance`, the nearest point repeated 33,000 times", times))
    return table(["Case", "Ours, ms", "Speed-up", "Against, ms"], rows)


def serial_share(mesh: gt.Mesh) -> str:
    """What no number of threads shortens, against the whole call on one thread.

    That is the time outside kernels, and the boxes above the leaves, which one task fills.
    """
    near, cloud, rows = inputs.near(mesh, 100_000), inputs.surface(mesh, 100_000), []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for name, work, targets in (
        ("closest_point", lambda: gt.closest_point(near, *mesh), mesh),
        ("knn, k=1", lambda: gt.knn(near, cloud), (cloud, None)),
    ):
        whole, active = race({"whole": work})["whole"], backend.active(near.device)
        tree = build.build(active, *targets, None)
        above = active, device.finish_levels, near.dtype, (), *tree.arguments(), 1, *[tree.layout.depth, 1]
        boxes = race({"boxes": lambda above=above: launch(*above)}, pause=0)["boxes"]
        with ExitStack() as idle:  # No kernel runs, whether it is launched or replayed.
            for kernel in native.compiled.values():
                idle.enter_context(mock.patch.object(kernel, "entry", lambda *_: None))
            python = race({"python": work}, pause=0)["python"]
        rows.append([name, ms(whole), ms(python), ms(boxes), f"{(python + boxes) / whole:.1%}"])
    torch.set_num_threads(threads)
    return table(
        ["100,000 near, ms", "On one thread", "Outside kernels", "Upper boxes", "Serial share"], rows
    )
