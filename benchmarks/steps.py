"""A step of mesh fitting and its parts, forward and backward."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch

import geomtaichi as gt
from timing import ms, race, table

SAMPLES = 5000


def with_gradient(loss: Callable, verts: torch.Tensor) -> Callable[[], object]:
    leaf = verts.clone().requires_grad_()
    return lambda: torch.autograd.grad(loss(leaf), leaf)


def scene(batch: int, device: str, samples: int = SAMPLES) -> tuple[torch.Tensor, ...]:
    """A sphere of 2,562 vertices, its faces, and samples of a target."""
    verts, faces = gt.ico_sphere(4)
    target = gt.samples.dolphin()
    targets = torch.stack([gt.sample_surface(*target, samples).points for _ in range(batch)])
    verts = 0.5 * verts + 0.002 * torch.randn(batch, *verts.shape)
    return verts.squeeze(0).to(device), faces.to(device), targets.squeeze(0).to(device)


def our_step(verts: torch.Tensor, faces: torch.Tensor, targets: torch.Tensor) -> Callable[[], object]:
    def loss(verts):
        return (
            gt.chamfer_loss(gt.sample_surface(verts, faces, targets.shape[-2]).points, targets)
            + gt.edge_loss(verts, faces)
            + 0.1 * gt.laplacian_loss(verts, faces)
            + 0.01 * gt.normal_consistency_loss(verts, faces)
        )

    return with_gradient(loss, verts)


def pytorch3d_step(verts: torch.Tensor, faces: torch.Tensor, targets: torch.Tensor) -> Callable[[], object]:
    """Its meshes keep their edges from one step to the next."""
    from pytorch3d import loss, ops, structures

    verts, targets = verts.view(-1, *verts.shape[-2:]), targets.view(-1, *targets.shape[-2:])
    start = structures.Meshes(verts, faces.expand(len(verts), -1, -1))
    start.edges_packed()

    def total(offsets):
        meshes = start.offset_verts(offsets)
        return (
            loss.chamfer_distance(ops.sample_points_from_meshes(meshes, targets.shape[1]), targets)[0]
            + loss.mesh_edge_loss(meshes)
            + 0.1 * loss.mesh_laplacian_smoothing(meshes)
            + 0.01 * loss.mesh_normal_consistency(meshes)
        )

    return with_gradient(total, torch.zeros_like(start.verts_packed()))


def parts(rest: torch.Tensor, faces: torch.Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each is given bare faces."""
    losses = {
        "`sample_surface`": lambda v: gt.sample_surface(v, faces, SAMPLES).points.sum(),
        "`edge_loss`": lambda v: gt.edge_loss(v, faces),
        "Uniform `laplacian_loss`": lambda v: gt.laplacian_loss(v, faces),
        "Cotangent `laplacian_loss`": lambda v: gt.laplacian_loss(v, faces, method="cotangent"),
        "`normal_consistency_loss`": lambda v: gt.normal_consistency_loss(v, faces),
        "`vertex_normals`": lambda v: gt.vertex_normals(v, faces).sum(),
        "`arap_loss`": lambda v: gt.arap_loss(v, rest, faces),
    }
    verts = rest + 0.001 * rest.std() * torch.randn_like(rest)
    for name, loss in losses.items():
        yield f"{name}, {len(rest):,} vertices", with_gradient(loss, verts)


def torus(side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """With side^2 vertices."""
    u, v = torch.cartesian_prod(*[torch.arange(side) * 2 * torch.pi / side] * 2).T
    verts = torch.stack([(2 + v.cos()) * u.cos(), (2 + v.cos()) * u.sin(), v.sin()], 1)
    a = torch.arange(side * side).view(side, side)
    b, c, d = a.roll(-1, 0), a.roll((-1, -1), (0, 1)), a.roll(-1, 1)
    return verts, torch.stack([a, b, c, a, c, d], -1).view(-1, 3)


def everything(device: str) -> Iterator[tuple[str, Callable[[], object]]]:
    for batch in 1, 16:
        yield f"The step, batch of {batch}", our_step(*scene(batch, device))
    for side in 84, 400:
        yield from parts(*(tensor.to(device) for tensor in torus(side)))


def report(device: str, samples: int = SAMPLES) -> str:
    """The step beside pytorch3d's, if that is installed."""
    steps = {"Ours": our_step} | ({"pytorch3d": pytorch3d_step} if find_spec("pytorch3d") else {})
    rows = []
    for batch in 1, 16:
        inputs = scene(batch, device, samples)
        times = race({name: step(*inputs) for name, step in steps.items()})
        rows.append([f"Batch of {batch}", *(ms(times[name]) for name in steps)])
    return table(["A fitting step", *(f"{name}, ms" for name in steps)], rows)


def report_parts(device: str) -> str:
    small, large = (
        [(name, race({name: work})[name]) for name, work in parts(*(x.to(device) for x in torus(side)))]
        for side in (84, 400)
    )
    rows = [[name.split(",")[0], ms(few), ms(many)] for (name, few), (_, many) in zip(small, large)]
    return table(["Forward and backward, ms", "7,056 vertices", "160,000 vertices"], rows)
