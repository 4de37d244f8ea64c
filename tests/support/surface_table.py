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


SURFACES = {"isosurface": (isosurface, reference_isosurface), "weld, subdivide": (remade, reference_remade)}
