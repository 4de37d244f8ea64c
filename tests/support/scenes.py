"""Seeded meshes and clouds of the kinds that break geometry code."""

import torch

import geomtaichi as gt


def soup(corners):
    return corners.reshape(-1, 3), torch.arange(corners.numel() // 3).view(-1, 3)


def sphere():
    verts, faces = gt.ico_sphere(2, device=torch.get_default_device())
    return verts * (1 + 0.2 * torch.rand(len(verts), 1)), faces


def slivers():
    """Needles and caps, from a tenth to a billionth as wide as long."""
    a, along, across = torch.randn(3, 300, 3)
    width = 10 ** (-1 - 8 * torch.rand(300, 1))
    foot = torch.rand(300, 1).where(torch.rand(300, 1) < 0.5, width)
    return soup(torch.stack([a, a + along, a + foot * along + width * across], 1))


def collapsed():
    verts = torch.randint(-3, 4, (12, 3)).float()
    return torch.cat([verts, verts[:6] * 2, verts[:6] * 3]), torch.randint(0, 24, (150, 3)) // torch.tensor(
        [1, 1, 2]
    )


def mixed_sizes():
    return soup(torch.randn(400, 1, 3) + torch.randn(400, 3, 3) * 10 ** (-6 * torch.rand(400, 1, 1)))


def lattice(size=9):
    corner = (torch.arange(size - 1)[:, None] * size + torch.arange(size - 1)).flatten()
    faces = corner[:, None, None] + torch.tensor([[0, size, 1], [1, size, size + 1]])
    verts = torch.cartesian_prod(torch.arange(size), torch.arange(size), torch.arange(1)).float()
    return verts, faces.view(-1, 3)[torch.randperm(2 * len(corner))]


def duplicates():
    verts, faces = sphere()
    return verts, faces[:40].repeat(5, 1)


MESHES = [sphere, slivers, collapsed, mixed_sizes, lattice, duplicates]


def queries_for(verts, faces, count=60):
    """On the faces, at their corners, close by, around, and far away."""
    weights = torch.rand(count, 3, 1, dtype=verts.dtype)
    on = (verts[faces[torch.randint(len(faces), (count,))]] * weights / weights.sum(1, keepdim=True)).sum(1)
    size = (verts.amax(0) - verts.amin(0)).max()
    return torch.cat(
        [verts[:10], on, *(on + spread * size * torch.randn_like(on) for spread in (1e-4, 0.02, 0.5))]
    )


def box(low=0.0, high=2.0):
    verts = torch.cartesian_prod(*[torch.tensor([low, high])] * 3)
    quads = torch.tensor([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    return verts, quads[:, [0, 1, 2, 0, 2, 3]].view(-1, 3)


def bar(*half_sizes):
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    quads = torch.tensor([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    return corners * torch.tensor(half_sizes), torch.cat([quads[:, :3], quads[:, [0, 2, 3]]])


def joined(verts_a, faces_a, verts_b, faces_b):
    return torch.cat([verts_a, verts_b]), torch.cat([faces_a, faces_b + len(verts_a)])


def tube(radius, length, around=16, along=7):
    angle, z = torch.cartesian_prod(
        torch.arange(around) * 2 * torch.pi / around, torch.linspace(-1, 1, along)
    ).T
    grid = torch.arange(around * along).view(around, along)
    a, b, c, d = grid[:, :-1], grid.roll(-1, 0)[:, :-1], grid.roll(-1, 0)[:, 1:], grid[:, 1:]
    faces = torch.cat([torch.stack([a, b, c], -1), torch.stack([a, c, d], -1)]).view(-1, 3)
    return torch.stack([radius * angle.cos(), radius * angle.sin(), length / 2 * z], -1), faces
