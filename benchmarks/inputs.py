"""Seeded float32 inputs."""

import torch
import trimesh
from torch import Tensor

import geomtaichi as gt


def subdivided(mesh: gt.Mesh, times: int) -> gt.Mesh:
    verts, faces = mesh.verts.numpy(), mesh.faces.numpy()
    for _ in range(times):
        verts, faces = trimesh.remesh.subdivide(verts, faces)
    return gt.Mesh(torch.tensor(verts, dtype=torch.float32), torch.tensor(faces))


def bounds(mesh: gt.Mesh) -> tuple[Tensor, Tensor]:
    used = mesh.verts[mesh.faces.unique()]
    return used.amin(0), used.amax(0)


def surface(mesh: gt.Mesh, count: int) -> Tensor:
    return gt.sample_surface(*mesh, count).points.contiguous()


def near(mesh: gt.Mesh, count: int) -> Tensor:
    """Surface samples plus noise of 0.5% of the diagonal."""
    low, high = bounds(mesh)
    return surface(mesh, count) + 0.005 * (high - low).norm() * torch.randn(count, 3)


def box(mesh: gt.Mesh, count: int) -> Tensor:
    """Uniform in 1.2 times the bounding box."""
    low, high = bounds(mesh)
    return (low + high) / 2 + 1.2 * (high - low) * (torch.rand(count, 3) - 0.5)


def clusters(count: int) -> Tensor:
    """Twenty clusters, each a ten-thousandth of the unit cube across."""
    centres = torch.rand(20, 3, generator=torch.Generator().manual_seed(1))
    return centres[torch.randint(20, (count,))] + 1e-4 * torch.randn(count, 3)


def pipes() -> gt.Mesh:
    """Forty slanted cylinders whose sides are 1,000 times as long as wide, as CAD programs export them."""
    ends = torch.rand(40, 2, 3).numpy()
    mesh = trimesh.util.concatenate(
        [trimesh.creation.cylinder(0.02, segment=pair, sections=128) for pair in ends]
    )
    return gt.Mesh(torch.tensor(mesh.vertices, dtype=torch.float32), torch.tensor(mesh.faces))
