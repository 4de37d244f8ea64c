"""Where our own time goes, and how it grows."""

import json
import os
import subprocess
import sys
import tempfile

import torch

import geomtaichi as gt
import inputs
import peers
from timing import ms, once, race, table

# Freed memory goes back to the system at once, so that a later peak cannot hide in it.
UNPOOLED = {"MALLOC_MMAP_THRESHOLD_": "131072"}


def split(mesh: gt.Mesh, device: str) -> str:
    verts, faces = (x.to(device) for x in mesh)
    points, cloud = inputs.near(mesh, 100_000).to(device), inputs.surface(mesh, 100_000).to(device)

    def row(name, targets, index, whole, query):
        built = index(targets)
        leaves = points.clone().requires_grad_(), targets.clone().requires_grad_()
        distance, doubles = whole(*leaves), (points.double(), targets.double())
        ones = torch.ones_like(distance)
        times = race(
            {
                "build": lambda: index(targets),
                "refit": built.refit,
                "query": lambda: query(built),
                "backward": lambda: torch.autograd.grad(distance, leaves, ones, retain_graph=True),
                "float64": lambda: whole(*doubles),
            }
        )
        return [name, *map(ms, times.values())]

    def knn_row(k):
        return row(
            f"knn, k={k}",
            cloud,
            gt.PointIndex,
            lambda p, c: gt.knn(p, c, k).distance,
            lambda i: i.knn(points, k),
        )

    faces_row = row(
        "closest_point",
        verts,
        lambda v: gt.MeshIndex(v, faces),
        lambda p, v: gt.closest_point(p, v, faces).distance,
        lambda index: index.closest_point(points),
    )
    header = ["100,000 near, ms", "Build", "Refit", "Query", "Backward", "Forward in float64"]
    return table(header, [faces_row, knn_row(1), knn_row(16)])


def cores() -> str:
    threads, rows = torch.get_num_threads(), []
    for name, clouds in (
        ("32 clouds of 2,048", torch.rand(2, 32, 2048, 3)),
        ("1 cloud of 65,536", torch.rand(2, 65536, 3)),
    ):

        def on(count, clouds=clouds):
            torch.set_num_threads(count)
            gt.knn(*clouds)

        on(1)
        times = race({"one": lambda: on(1), "all": lambda: on(threads)})
        rows.append([name, ms(times["one"]), ms(times["all"]), f"{times['one'] / times['all']:.2f}"])
    return table(["knn, k=1", "1 thread, ms", f"{threads} threads, ms", "Speed-up"], rows)


def accuracy(meshes: dict[str, gt.Mesh]) -> str:
    """The largest difference from libigl, over the diagonal, at scales 1e-6, 1 and 1e6."""
    igl, rows = peers.installed("igl"), []
    for name, mesh in meshes.items() if igl else ():
        points = torch.cat([make(mesh, 10_000) for make in (inputs.surface, inputs.near, inputs.box)])
        low, high = inputs.bounds(mesh)
        rows.append([name])
        for dtype in torch.float32, torch.float64:
            errors = []
            for scale in 1e-6, 1, 1e6:
                p, v = (x.to(dtype) * scale for x in (points, mesh.verts))
                exact = igl.point_mesh_squared_distance(
                    p.double().numpy(), v.double().numpy(), mesh.faces.numpy()
                )[0]
                error = (gt.point_face_distance(p, v, mesh.faces) - torch.tensor(exact).sqrt()).abs().max()
                errors.append(error / scale / (high - low).norm())
            rows[-1].append(f"{max(errors):.0e}")
    return table(["Largest error over the diagonal", "float32", "float64"], rows)


def _fresh(function: str, *arguments: object, **variables: str) -> list[float]:
    """Run one of the functions below in a new process."""
    command = [sys.executable, __file__, function, json.dumps(arguments)]
    done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def first_call(op: str) -> list[float]:
    verts, faces = gt.ico_sphere(2)
    points = (verts * 2).requires_grad_()
    dolphin, scan = gt.samples.dolphin(), gt.samples.dolphin_scan()
    ops = {
        "point_face_distance": lambda: gt.point_face_distance(points, verts, faces).sum().backward(),
        "knn": lambda: gt.knn(points, verts).distance.sum().backward(),
        "register": lambda: gt.register(scan, *dolphin),
        "fit_mesh": lambda: gt.fit_mesh(*gt.ico_sphere(4), *dolphin),
    }
    return [once(ops[op]) for _ in range(2)]


def compiling() -> str:
    rows = []
    for op in "point_face_distance", "knn", "register", "fit_mesh":
        with tempfile.TemporaryDirectory() as cache:
            empty, warm = (_fresh("first_call", op, GEOMTAICHI_CACHE=cache) for _ in range(2))
        rows.append([f"`{op}`", *(f"{seconds:.2g}" for seconds in (empty[0], *warm))])
    return table(["Seconds", "First call, empty cache", "First call, warm cache", "Second call"], rows)


def _memory(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def peak(function) -> int:
    """The most resident memory that a call adds, on Linux. Run it UNPOOLED."""
    with open("/proc/self/clear_refs", "w") as counter:
        counter.write("5")
    before = _memory("VmRSS")
    function()
    return _memory("VmHWM") - before


def sized(level: int, count: int) -> list[float]:
    """Faces, seconds and peak bytes for near queries on the dolphin, subdivided."""
    mesh = (
        inputs.subdivided(gt.samples.dolphin(), level)
        if level >= 0
        else inputs.subdivided(gt.ico_sphere(5), 4)
    )
    points = inputs.near(mesh, count)
    for queries in 300, 9000:  # Compile the kernels for sparse and for dense queries.
        gt.closest_point(points[:queries], mesh.verts, mesh.faces[:9000])
    memory = peak(lambda: gt.closest_point(points, *mesh))
    return [len(mesh.faces), min(once(lambda: gt.closest_point(points, *mesh)) for _ in range(2)), memory]


def scaling() -> tuple[list[list[float]], list[list[float]]]:
    """Rows of (size, seconds, bytes): for more and more queries, and for more and more faces."""
    by_queries = [[count, *_fresh("sized", 2, count, **UNPOOLED)[1:]] for count in (10**5, 10**6, 10**7)]
    return by_queries, [_fresh("sized", level, 10**5, **UNPOOLED) for level in (2, 3, 4, -1)]


def drawn(level: int, side: int) -> list[float]:
    """Faces, pixels and peak bytes for a picture of the dolphin, subdivided."""
    mesh, eye = inputs.subdivided(gt.samples.dolphin(), level), torch.tensor([0.5, -2, 0.5])
    gt.rasterize(*gt.samples.dolphin(), gt.Camera.look_at(eye, size=(64, 64)))
    camera = gt.Camera.look_at(eye, size=(side, side))
    return [len(mesh.faces), side**2, peak(lambda: gt.rasterize(*mesh, camera))]


def picture_memory() -> str:
    rows = [_fresh("drawn", *sizes, **UNPOOLED) for sizes in ((0, 1024), (0, 4096), (2, 1024), (4, 1024))]
    return table(
        ["Faces", "Pixels", "Peak memory, MB"], [[f"{a:,}", f"{b:,}", f"{c / 1e6:.0f}"] for a, b, c in rows]
    )


def theseus_jacobian() -> list[float]:
    """Seconds for ours and for constant nearest points, our peak bytes, and the Jacobian's bytes."""
    import theseus as th

    index, sphere = gt.MeshIndex(*gt.samples.dolphin()), gt.ico_sphere(4).verts
    nearest = index.closest_point(sphere).point

    def cost(distance):
        variable = th.Vector(tensor=sphere.view(1, -1))
        return th.AutoDiffCostFunction(
            [variable],
            lambda optim_vars, aux_vars: distance(optim_vars[0].tensor.view(1, -1, 3)),
            len(sphere),
        )

    ours = cost(lambda p: gt.point_face_distance(p, index.verts, index.faces))
    constant = cost(lambda p: (p - nearest).norm(dim=-1))
    size = ours.jacobians()[0][0].nbytes
    return [
        *race({"ours": ours.jacobians, "constant": constant.jacobians}).values(),
        peak(ours.jacobians),
        size,
    ]


def theseus() -> str:
    ours, constant, memory, size = _fresh("theseus_jacobian", **UNPOOLED)
    header = ["theseus's Jacobian, ms", "With constant nearest points, ms", "Its size, MB", "Peak memory, MB"]
    return table(header, [[ms(ours), ms(constant), f"{size / 1e6:.0f}", f"{memory / 1e6:.0f}"]])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
