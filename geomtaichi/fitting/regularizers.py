"""What keeps a mesh in shape during a fit, as residual blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.blocks.regularizers import Laplacian, difference_slopes
from geomtaichi.blocks.residuals import Blocks
from geomtaichi.families.rotations import vertex_rotations
from geomtaichi.fitting.levels import Level
from geomtaichi.fitting.slivers import Slivers
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.vectors import divide

_MEMBRANE = 0.03  # The weight of the squared edges, against 1 for bending.
_LAST_TAUT = 0.3  # The pull on a web in the last stage, against 1 before. More of it makes thin faces.
# The weight of a template's Laplacian coordinates, against 1 for its edges. Noise needs firmer edges.
_DETAILS, _DETAILS_ON_CLOUD = 500, 100


class Stage(NamedTuple):
    """A run of steps on one level, over which the stiffness falls."""

    steps: float  # as a multiple of the caller's
    first: float  # the stiffness at its start, as a multiple of the fit's last; 0 for the tuning's first
    last: float  # the same at its end
    momentum: float
    friction: tuple[float, float]  # the share of the pairs' point-to-point weight at its start and end
    damping: float


class Tuning(NamedTuple):
    """Weights are against 1 for each vertex's squared distance."""

    first: float  # the stiffness at the start, for a mesh of USUAL_SIZE vertices
    last: float
    last_on_cloud: float  # higher, as a cloud is noisier and cannot tell its two sides apart
    power: int  # a mesh with n times the vertices needs n**power times the stiffness to bend alike
    samples: float  # of the target, for each vertex
    coarsest: int  # the most vertices with which the large moves are made
    rough: Stage  # makes the large moves
    fine: Stage  # on each finer level


USUAL_SIZE = 2500


class _Bending:
    """Each vertex's offset from the mean of its neighbours, and a membrane term on the edges.

    The vertices that are `kept` (V,), and their edges, are measured against the rest shape instead of zero.
    """

    def __init__(self, level: Level, kept: Tensor) -> None:
        rings, rest = level.rings, level.rest
        self.level, self.kept, self.laplacian = level, kept[:, None], Laplacian(rings, rest.dtype)
        self.any_kept = bool(kept.any())
        self.tails, self.heads = rings.edges.T.contiguous()
        self.slopes = difference_slopes(self.tails, self.heads, rest.dtype)
        self.rest_edges = self._edges(rest) * (self.kept[self.tails] | self.kept[self.heads])
        self.weights = torch.ones_like(self.tails, dtype=rest.dtype)

    def _edges(self, verts: Tensor) -> Tensor:
        return verts.index_select(0, self.heads) - verts.index_select(0, self.tails)

    def _blocks(self, verts: Tensor, stiffness: float, taut: Tensor | float = 0) -> list[Blocks]:
        bending = self.laplacian(verts[None])
        if self.any_kept:
            at_rest = self.laplacian(self.level.rest[None]).errors
            bending = bending._replace(errors=bending.errors - self.kept * at_rest)
        membrane = Blocks((self._edges(verts) - self.rest_edges)[None], (self.slopes,))
        tension = (stiffness * _MEMBRANE * self.weights + taut).sqrt()
        return [
            bending.scaled(verts.new_full((1, 1, 1), stiffness**0.5)),
            membrane.scaled(tension[None, :, None]),
        ]


class Smooth(_Bending):
    """Forgets the starting shape: the surface is to be smooth, with vertices where it needs them."""

    tuning = Tuning(
        first=60, last=0.1, last_on_cloud=0.2, power=2, samples=2, coarsest=6000,
        rough=Stage(1, 0, 1, momentum=0.6, friction=(1, 0.1), damping=0.002),
        fine=Stage(0.5, 30, 1, momentum=0, friction=(0.1, 0.5), damping=0.01),
    )  # fmt: skip

    def __init__(self, level: Level, finishing: bool = True, cloud: bool = False) -> None:
        # A border vertex has all its neighbours on one side, so smoothing would shrink the border.
        super().__init__(
            level, level.faces.flatten().bincount(minlength=len(level.rest)) < level.rings.degrees
        )
        self.slivers = Slivers(level, self.tails, self.heads, self.slopes) if finishing else None
        self.outlying = torch.zeros_like(level.rest[:, 0])

    def blocks(self, verts: Tensor, area_normals: Tensor, outlying: Tensor, stiffness: float) -> list[Blocks]:
        # With uniform weights a limb ends up as a few huge faces. Heavier edges where faces are large or
        # the surface is curved draw vertices there.
        rings, area = self.level.rings, area_normals.norm(dim=-1, keepdim=True)
        normals = divide(area_normals, area)
        curvature = rings.sum(rings.vectors(normals[None]).norm(dim=-1))[0]
        measures = torch.stack([area[:, 0].sqrt(), curvature])
        density = divide(measures, measures.mean(1, keepdim=True)).mean(0)

        def on_edges(values: Tensor) -> Tensor:
            return (values.index_select(0, self.tails) + values.index_select(0, self.heads)) / 2

        # Faces that bridge the gap between two limbs are far from the target. Heavier edges there make
        # the bridge contract towards where the limbs meet.
        self.weights = self.weights.lerp(
            on_edges(density).clamp(0.1, 10) * (1 + 15 * on_edges(outlying)), 0.5
        )
        self.laplacian.reweigh(self.weights)
        # That pull fades with the stiffness, and a narrow web needs one that does not.
        self.outlying = self.outlying.lerp(outlying, 0.5)
        taut = on_edges(self.outlying.where(~self.kept[:, 0], 0)).square()
        blocks = self._blocks(verts, stiffness, (_LAST_TAUT if self.slivers else 1) * taut)
        if self.slivers:
            blocks.append(self.slivers.blocks(self._edges(verts), normals))
        return blocks


class SmoothDisplacement(_Bending):
    """Smooths the displacement from rest, so that parts without data keep their shape."""

    tuning = Tuning(
        first=1000, last=0.05, last_on_cloud=2, power=2, samples=2, coarsest=6000,
        rough=Stage(1, 0, 1, momentum=0, friction=(1, 1), damping=1e-3),
        fine=Stage(0.5, 160, 1, momentum=0, friction=(1, 1), damping=1e-3),
    )  # fmt: skip

    def __init__(self, level: Level, finishing: bool = True, cloud: bool = False) -> None:
        super().__init__(level, torch.ones_like(level.rings.degrees, dtype=torch.bool))

    def blocks(self, verts: Tensor, area_normals: Tensor, outlying: Tensor, stiffness: float) -> list[Blocks]:
        return self._blocks(verts, stiffness)


class Rigid:
    """As rigid as possible (Sorkine and Alexa 2007), with the rotations held fixed within a step.

    Edges alone resist shear, so a twisted shape would slide back along its target. Most of the weight is
    therefore on Laplacian coordinates under the same rotations, which mind only uneven strain.
    """

    tuning = Tuning(
        first=10, last=3e-5, last_on_cloud=1e-2, power=1, samples=0.7, coarsest=2000,
        rough=Stage(1, 0, 300, momentum=0.85, friction=(1, 1e-3), damping=1e-5),
        fine=Stage(0.9, 1000, 1, momentum=0.85, friction=(0.1, 1e-3), damping=1e-5),
    )  # fmt: skip

    def __init__(self, level: Level, finishing: bool = True, cloud: bool = False) -> None:
        self.edges, rest = level.rings.edges, level.rest
        self.rest, self.rest_edges = rest, edge_vectors(rest, self.edges)
        self.slopes = difference_slopes(self.edges[:, 0], self.edges[:, 1], rest.dtype)
        self.laplacian = Laplacian(level.rings, rest.dtype)
        self.details = self.laplacian(rest[None], linearize=False).errors[0]
        self.bending = (_DETAILS_ON_CLOUD if cloud else _DETAILS) * min(len(rest) / 4000, 1)

    def blocks(self, verts: Tensor, area_normals: Tensor, outlying: Tensor, stiffness: float) -> list[Blocks]:
        now = edge_vectors(verts, self.edges)
        rotations = vertex_rotations(verts, self.rest, self.edges)
        # With fixed rotations, an edge's rows from its two ends act as one row with their mean.
        mean = rotations.index_select(0, self.edges[:, 0]).lerp(
            rotations.index_select(0, self.edges[:, 1]), 0.5
        )
        blocks = Blocks((now - (mean * self.rest_edges[:, None]).sum(-1))[None], (self.slopes,))
        bending = self.laplacian(verts[None])
        bending = bending._replace(errors=bending.errors - (rotations * self.details[:, None]).sum(-1))
        root = verts.new_full((1, 1, 1), stiffness**0.5)
        return [blocks.scaled(root), bending.scaled(root * self.bending**0.5)]


Regularizer = Smooth | SmoothDisplacement | Rigid
