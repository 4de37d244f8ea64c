"""What keeps a mesh in shape during a fit: energies with a sparse Gauss-Newton Hessian."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.linear import Product
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.mesh.rotations import vertex_rotations
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import divide

_TENSION = 0.03


class Quadratic(NamedTuple):
    gradient: Tensor  # (V, 3)
    product: Product  # with the Hessian
    diagonal: Tensor  # (V, 1), of the Hessian


class Tuning(NamedTuple):
    """Weights are against 1 for each vertex's squared distance."""

    first: float  # the stiffness at the start, for a mesh of USUAL_SIZE vertices
    last: float
    last_on_cloud: float  # higher, as a cloud is noisier and cannot tell its two sides apart
    power: int  # a mesh with n times the vertices needs n**power times the stiffness to bend alike
    damping: float
    tangential: float  # the share of the pairs' hold along the surface that is left at the end


USUAL_SIZE = 2500


def _bending(level: Level, weights: Tensor, verts: Tensor, kept: Tensor | int, stiffness: float) -> Quadratic:
    """Each vertex's squared offset from the mean of its neighbours, and a little of the squared edges.

    Where `kept` (V, 1) is 1, the offset that the vertex has at rest costs nothing.
    """
    edges = level.graph.edges
    laplacian, total = level.graph.laplacian(weights)
    scale = (stiffness * divide(torch.ones_like(total), total.square())).expand(-1, 3).contiguous()
    tension = stiffness * _TENSION

    def product(x: Tensor) -> Tensor:
        return laplacian(laplacian(x).mul_(scale).add_(x, alpha=tension))

    offsets = laplacian(verts) - kept * laplacian(level.rest)
    from_neighbors = sum_corners(
        weights.square()[:, None, None] * scale[edges.flip(1), :1], edges, len(verts)
    )
    diagonal = stiffness * total.sign() + from_neighbors + tension * total
    return Quadratic(laplacian(scale * offsets) + tension * offsets, product, diagonal)


class Smooth:
    """Forgets the starting shape: the surface is to be smooth, with vertices where it needs them."""

    tuning = Tuning(first=60, last=0.1, last_on_cloud=0.2, power=2, damping=0.01, tangential=1)

    def __init__(self, level: Level) -> None:
        self.level, self.weights = level, level.rest.new_ones(len(level.graph.edges))
        # All neighbours of a vertex on a border lie inwards, so smoothing would draw it in.
        faces, edges = (
            cells.flatten().bincount(minlength=len(level.rest)) for cells in (level.faces, level.graph.edges)
        )
        self.border = (faces < edges)[:, None]

    def expand(self, verts: Tensor, area_normals: Tensor, slack: Tensor, stiffness: float) -> Quadratic:
        # With equal weights, a limb is drawn out as a few huge faces. Edges that pull harder where faces
        # are large or the surface is curved bring vertices there.
        edges, area = self.level.graph.edges, area_normals.norm(dim=-1, keepdim=True)
        turns = edge_vectors(divide(area_normals, area), edges).norm(dim=-1)
        needs = torch.cat([area.sqrt(), sum_corners(turns[:, None, None], edges, len(verts))], -1)
        need = divide(needs, needs.mean(0)).mean(-1)[edges].mean(-1)
        # A taut web between two limbs draws back into their fork, where a slack one is stretched flat.
        need = need.clamp(0.1, 10) * (1 + 15 * slack[edges].mean(-1))
        self.weights = self.weights.lerp(need, 0.5)
        return _bending(self.level, self.weights, verts, self.border, stiffness)


class SmoothDisplacement:
    """Smooths the move away from rest, so that what nothing pulls on keeps its shape."""

    tuning = Tuning(first=1000, last=0.05, last_on_cloud=2, power=2, damping=1e-3, tangential=1)

    def __init__(self, level: Level) -> None:
        self.level = level

    def expand(self, verts: Tensor, area_normals: Tensor, slack: Tensor, stiffness: float) -> Quadratic:
        return _bending(self.level, verts.new_ones(len(self.level.graph.edges)), verts, 1, stiffness)


class Rigid:
    """As rigid as possible: each vertex's edges are to be those at rest, turned."""

    tuning = Tuning(first=30, last=0.004, last_on_cloud=0.04, power=1, damping=1e-4, tangential=0.03)

    def __init__(self, level: Level) -> None:
        graph, rest = level.graph, level.rest
        self.edges, self.rest_spans = graph.edges, edge_vectors(rest, graph.edges)
        self.weights = rest.new_ones(len(graph.edges))
        self.laplacian, self.degree = graph.laplacian(self.weights)

    def expand(self, verts: Tensor, area_normals: Tensor, slack: Tensor, stiffness: float) -> Quadratic:
        spans = edge_vectors(verts, self.edges)
        rotations = vertex_rotations(spans, self.rest_spans, self.edges, self.weights, len(verts))
        turned = (rotations[self.edges].mean(1) * self.rest_spans[:, None]).sum(-1)
        strain = stiffness * (spans - turned)
        gradient = sum_corners(torch.stack([-strain, strain], 1), self.edges, len(verts))
        return Quadratic(gradient, lambda x: self.laplacian(x).mul_(stiffness), stiffness * self.degree)


Regularizer = Smooth | SmoothDisplacement | Rigid
