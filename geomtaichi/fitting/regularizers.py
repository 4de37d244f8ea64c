"""What keeps a mesh in shape during a fit, as residual blocks."""

import torch
from torch import Tensor

from geomtaichi.autograd.functions.rotations import vertex_rotations
from geomtaichi.core.vectors import divide
from geomtaichi.fitting import tuning
from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.slivers import Slivers
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.solve.regularizers import Laplacian, difference_jacobian
from geomtaichi.solve.residuals import Blocks


class Bending:
    """Forgets the starting shape: each vertex's offset from the mean of its neighbours, and taut edges.

    The vertices that are `kept` (V, 1), and their edges, are measured against the rest shape instead of zero.
    """

    slides = False
    shrinks_bridges = True

    def __init__(self, level: Level, last: bool = True, cloud: bool = False) -> None:
        rings = level.rings
        rest = level.rest
        self.level = level
        self.kept = self._kept(level)[:, None]
        self.laplacian = Laplacian(rings, rest.dtype)
        self.any_kept = bool(self.kept.any())
        self.tails, self.heads = rings.edges.T.contiguous()
        self.derivatives = difference_jacobian(self.tails, self.heads, rest.dtype)
        self.rest_edges = edge_vectors(rest, rings.edges) * (self.kept[self.tails] | self.kept[self.heads])
        self.weights = torch.ones_like(self.tails, dtype=rest.dtype)

    def _kept(self, level: Level) -> Tensor:
        """A border vertex has all its neighbours on one side, so smoothing would shrink the border."""
        return level.faces.flatten().bincount(minlength=len(level.rest)) < level.rings.degrees

    def on_edges(self, values: Tensor) -> Tensor:
        return (values.index_select(0, self.tails) + values.index_select(0, self.heads)) / 2

    def blocks(self, verts: Tensor, area_normals: Tensor, bridges: Tensor, stiffness: float) -> list[Blocks]:
        bending = self.laplacian(verts[None])
        if self.any_kept:
            at_rest = self.laplacian(self.level.rest[None]).errors
            bending = bending._replace(errors=bending.errors - self.kept * at_rest)
        membrane = Blocks(
            (edge_vectors(verts, self.level.rings.edges) - self.rest_edges)[None], (self.derivatives,)
        )
        # Tension makes a bridge between two limbs contract towards where they meet.
        tension = stiffness * tuning.MEMBRANE * self.weights + self.on_edges(bridges * ~self.kept[:, 0])
        return [
            bending.scaled(verts.new_full((1, 1, 1), stiffness**0.5)),
            membrane.scaled(tension.sqrt()[None, :, None]),
        ]


class Displacement(Bending):
    """Smooths the displacement from rest, so that parts without data keep their shape."""

    shrinks_bridges = False

    def _kept(self, level: Level) -> Tensor:
        return torch.ones_like(level.rings.degrees, dtype=torch.bool)


class Redistributing(Bending):
    """Where the faces are fixed, it also moves vertices to where they are needed."""

    def __init__(self, level: Level, last: bool = True, cloud: bool = False) -> None:
        super().__init__(level)
        self.slivers = Slivers(level, self.tails, self.heads, self.derivatives) if last else None
        self.bridges = torch.zeros_like(level.rest[:, 0])

    def blocks(self, verts: Tensor, area_normals: Tensor, bridges: Tensor, stiffness: float) -> list[Blocks]:
        # With uniform weights a limb ends up as a few huge faces. Heavier edges where faces are large, the
        # surface is curved or it spans a gap draw vertices there.
        rings = self.level.rings
        area = area_normals.norm(dim=-1, keepdim=True)
        normals = divide(area_normals, area)
        curvature = rings.sum(rings.vectors(normals[None]).norm(dim=-1))[0]
        measures = torch.stack([area[:, 0].sqrt(), curvature])
        density = divide(measures, measures.mean(1, keepdim=True)).mean(0)
        self.weights = self.weights.lerp(
            self.on_edges(density).clamp(*tuning.DENSITY_RANGE)
            * (1 + tuning.BRIDGE_WEIGHT * self.on_edges(bridges)),
            0.5,
        )
        self.laplacian.reweigh(self.weights)
        self.bridges = self.bridges.lerp(bridges, 0.5)
        blocks = super().blocks(
            verts, area_normals, (tuning.LAST_TAUT if self.slivers else 1) * self.bridges.square(), stiffness
        )
        return blocks + (
            [self.slivers.blocks(edge_vectors(verts, rings.edges), normals)] if self.slivers else []
        )


class Rigid:
    """As rigid as possible (Sorkine and Alexa 2007), with the rotations held fixed within a step.

    Edges alone resist shear, so a twisted shape would slide back along its target. Most of the weight is
    therefore on Laplacian coordinates under the same rotations, which mind only uneven strain.
    """

    slides = True
    shrinks_bridges = False

    def __init__(self, level: Level, last: bool = True, cloud: bool = False) -> None:
        self.edges = level.rings.edges
        rest = level.rest
        self.rest = rest
        self.rest_edges = edge_vectors(rest, self.edges)
        self.derivatives = difference_jacobian(self.edges[:, 0], self.edges[:, 1], rest.dtype)
        self.laplacian = Laplacian(level.rings, rest.dtype)
        self.details = self.laplacian(rest[None], linearize=False).errors[0]
        self.bending = (tuning.DETAILS_ON_CLOUD if cloud else tuning.DETAILS) * min(
            len(rest) / tuning.DETAILED_COUNT, 1
        )

    def blocks(self, verts: Tensor, area_normals: Tensor, bridges: Tensor, stiffness: float) -> list[Blocks]:
        now = edge_vectors(verts, self.edges)
        rotations = vertex_rotations(verts, self.rest, self.edges)
        # With fixed rotations, an edge's rows from its two ends act as one row with their mean.
        mean = rotations.index_select(0, self.edges[:, 0]).lerp(
            rotations.index_select(0, self.edges[:, 1]), 0.5
        )
        blocks = Blocks((now - (mean * self.rest_edges[:, None]).sum(-1))[None], (self.derivatives,))
        bending = self.laplacian(verts[None])
        bending = bending._replace(errors=bending.errors - (rotations * self.details[:, None]).sum(-1))
        root = verts.new_full((1, 1, 1), stiffness**0.5)
        return [blocks.scaled(root), bending.scaled(root * self.bending**0.5)]


Regularizer = Bending | Rigid
