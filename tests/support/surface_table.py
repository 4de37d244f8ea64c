"""The operations that make surfaces as rows of the transform table: `name: (ours, reference)`."""

import torch

import geomtaichi as gt
from tests.support.contact_table import tetrahedron

NODES = torch.cartesian_prod(*[torch.arange(2)] * 3).double()


def grid(p, v):
    """One cell, in which only the first node is under the level."""
    nodes = torch.cat([p[:4], v])
    return 0.1 * nodes.sum(1) + 2 * NODES.amax(1) - 1, 0.1 * nodes, 0.1 * p[4, 0], p[0], p[4]


def isosurface(p, v):
    values, offsets, level, *bounds = grid(p, v)
    return gt.isosurface(
        values.view(2, 2, 2), level=level, bounds=bounds, offsets=offsets.view(2, 2, 2, 3)
    ).verts


def reference_isosurface(p, v):
    values, offsets, level, low, high = grid(p, v)
    nodes = low + NODES * (high - low) + offsets
    return torch.stack(
        [nodes[0] + (nodes[i] - nodes[0]) * (level - values[0]) / (values[i] - values[0]) for i in (4, 2, 1)]
    )


def remade(p, v):
    """Each result is read by an index of fixed size, since its own size depends on the data."""
    soup = torch.cat([v, p, v])
    welded = gt.weld(soup, tetrahedron() + 9)
    smooth = gt.subdivide(v, tetrahedron(), method="loop").verts.index_select(0, torch.arange(5))
    return torch.cat([welded.verts.index_select(0, welded.index), smooth])


def reference_remade(p, v):
    total = v.sum(0)
    return torch.cat([v, p, v, v / 4 + 3 / 16 * total, ((v[0] + v[1]) / 4 + total / 8)[None]])


def rows():
    return torch.tensor([2, 0, -1, 2, 3])


def interpolated(p, v):
    return gt.interpolate(torch.cat([v, v.square()[:, :1]], 1), tetrahedron(), rows(), p)


def reference_interpolated(p, v):
    corners = torch.cat([v, v.square()[:, :1]], 1)[tetrahedron()[rows()]]
    return (corners * p[..., None]).sum(1) * (rows() >= 0).to(p)[:, None]


def poisson(p, v):
    return gt.poisson_field(p[:4], v + 0.1, spacing=2.0, bounds=(-3, 3))[0][:3, :3, 1]


def reference_poisson(p, v):
    """On three periodic nodes along each axis, with the transform written out as a matrix."""
    nodes = torch.cartesian_prod(*[torch.arange(3)] * 3).to(p)
    offsets = ((p[:4, None] + 3) / 2 - nodes + 1.5) % 3 - 1.5
    hats = (1 - offsets.abs()).clamp(min=0)
    hats = hats[..., 0] * hats[..., 1] * hats[..., 2]
    own = (p[:4, None] - p[:4]).square().sum(-1).mean(1) * (2 * torch.pi / 4) / 2**2
    areas = own.minimum(2 * (own.sum() - own) / 3)[:, None]
    waves = (nodes - 1)[(nodes != 1).any(1)] * (2 * torch.pi / 3)
    squares = waves.square().sum(1)
    green = (
        ((nodes[:, None] - nodes) @ waves.T).sin() * ((-0.5 * 0.7**2 * squares).exp() / squares) @ waves / 27
    )
    field = (green * (hats.T @ (areas * (v + 0.1)))).sum((1, 2))
    density = hats.T @ (areas[:, 0] * (v + 0.1).square().sum(1).sqrt())
    return (field - field @ density / density.sum()).view(3, 3, 3)[..., 1]


SURFACES = {
    "isosurface": (isosurface, reference_isosurface),
    "weld, subdivide": (remade, reference_remade),
    "interpolate": (interpolated, reference_interpolated),
    "poisson_field": (poisson, reference_poisson),
}
