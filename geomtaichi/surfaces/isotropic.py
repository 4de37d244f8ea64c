"""The rounds of isotropic remeshing (Botsch and Kobbelt, 2004), on a mesh of about unit size."""

from math import cos, radians

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import WINGS
from geomtaichi.core.vectors import unit
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.mesh.topology import topology_of
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.surfaces import corners as table
from geomtaichi_kernels.surfaces import edits, rings
from geomtaichi_kernels.surfaces.corners import FIRST, FREE, JUNCTION, ON_CURVE, RANK, SHARP, VERTEX

MOST_FACES = 1 << 24
FACE_AREA = 0.433  # Of an equilateral triangle with unit sides.
_BEND_ANGLE = 45.0  # The turn of a border that makes a corner, if there is no crease angle.
_ROUNDS = 12  # Of collapses or flips. The few that are left wait for the next step.


def check_faces(count: float) -> None:
    if not count <= MOST_FACES:
        raise ValueError(
            f"edge_length is too short for this mesh: it would have about {count:,.0f} faces, "
            f"and the limit is {MOST_FACES:,}"
        )


def _features(verts: Tensor, faces: Tensor, crease_angle: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The sharp edges (S, 2), whether each corner's side is one (F, 3), and each vertex's rank."""
    topology = topology_of(faces, len(verts))
    edges, sides = topology.edges, topology.face_edges
    upwards = sides[faces.roll(1, 1) > faces.roll(-1, 1)].bincount(minlength=len(edges))
    sharp = (sides.flatten().bincount() != 2) | (upwards != 1)
    if crease_angle is not None:
        sums = WINGS.sums(faces, sides, len(edges), verts)
        sharp |= (sums[:, 3] == 2) & (1 - sums[:, :3].square().sum(1) / 2 < cos(radians(crease_angle)))
    curves = edges[sharp]
    degree, along = curves.flatten().bincount(minlength=len(verts)), unit(edge_vectors(verts, curves))
    turn = torch.zeros_like(verts).index_add_(0, curves.T.flatten(), torch.cat([along, -along]))
    bent = 1 - turn.square().sum(1) / 2 < cos(radians(_BEND_ANGLE if crease_angle is None else crease_angle))
    ranks = torch.where(degree == 0, FREE, torch.where(degree != 2, JUNCTION, ON_CURVE + bent))
    return curves, sharp[sides], ranks.int()


class Remeshing:
    """`points` (V, 4) hold the wanted edge length last. `faces` (F, 3, 3) are corners as in `corners.py`."""

    def __init__(self, backend: Backend, points: Tensor, faces: Tensor, crease_angle: float | None) -> None:
        verts = points[:, :3].contiguous()
        curves, sharp, self.ranks = _features(verts, faces, crease_angle)
        self.backend, self.points, self.sizes = backend, points, points[:, 3]
        self.faces = torch.stack([faces.int(), sharp.int(), sharp.int()], -1)
        self.surface = MeshIndex(verts, faces, frozen=True)
        self.curves = MeshIndex(verts, curves[:, [0, 1, 1]], frozen=True)
        self._survey(self._table(), find_pinches=True)

    def _table(self) -> table.Arrays:
        return table.link(self.backend, self.points, self.faces, self.ranks)

    def _survey(self, arrays: table.Arrays, find_pinches: bool = False) -> None:
        table.for_vertices(self.backend, rings.survey_rings, (), arrays, find_pinches)
        self.ranks = arrays.nodes[:, RANK]

    def even_out(self) -> None:
        """Split until no edge is far too long. Collapses come between, or slivers would multiply."""
        self.collapse()
        while self.split() > 2:
            self.collapse()

    def split(self) -> float:
        """Halve the long edges, the longest of each face first. Gives the longest, over its wanted length."""
        count, total = len(self.points), len(self.faces)
        stretch = table.stretches(self.backend, self.points, self.faces)
        touched = (stretch.amax(1) > edits.LONG**2).nonzero()[:, 0]
        if not len(touched):
            return 0
        faces, stretch = self.faces.index_select(0, touched), stretch.index_select(0, touched)
        long = stretch > edits.LONG**2
        check_faces(total + int(long.sum()))
        a, b = (faces[..., VERTEX].roll(shift, 1)[long].long() for shift in (1, -1))
        keys, middles = (a.minimum(b) * count + a.maximum(b)).unique(return_inverse=True)
        self.points = torch.cat([self.points, (self.points[keys // count] + self.points[keys % count]) / 2])
        ranks = self.ranks.new_zeros(len(keys)).scatter_reduce_(0, middles, faces[..., SHARP][long], "amax")
        self.ranks = torch.cat([self.ranks, ranks])
        faces[..., 2] = torch.zeros_like(faces[..., 2]).masked_scatter_(long, count + middles.int())
        # Positive floats sort as their bits do.
        done, faces = [], torch.cat([faces, (stretch * long).float().view(torch.int32)[..., None]], 2)
        while len(faces):
            turn = (faces[..., 3].argmax(1, keepdim=True) + torch.arange(3, device=faces.device)) % 3
            faces = _bisected(faces.gather(1, turn[..., None].expand_as(faces)))
            more = faces[..., 3].any(1)
            done.append(faces[~more, :, :3])
            faces = faces[more]
        halves = torch.cat(done)
        self.faces = torch.cat(
            [self.faces.index_copy_(0, touched, halves[: len(touched)]), halves[len(touched) :]]
        )
        return float(stretch.max()) ** 0.5

    def collapse(self) -> None:
        while self._collapse_rounds() > 0.05:
            pass

    def _collapse_rounds(self) -> float:
        """Gives the share of vertices that are still to go."""
        arrays = self._table()
        left = edits.edit(self.backend, edits.Collapse, arrays, _ROUNDS)
        kept = arrays.nodes[:, FIRST] >= 0
        self.faces = self.faces.index_select(0, (self.faces[:, 0, VERTEX] >= 0).nonzero()[:, 0])
        numbers = kept.cumsum(0, dtype=torch.int32) - 1
        self.faces[..., VERTEX] = numbers.index_select(0, self.faces[..., VERTEX].flatten()).view(-1, 3)
        rows = kept.nonzero()[:, 0]
        self.points, self.ranks = self.points.index_select(0, rows), self.ranks[rows]
        return left

    def flip_and_relax(self, sweeps: int) -> None:
        arrays = self._table()
        self._survey(arrays)
        edits.edit(self.backend, edits.Flip, arrays, _ROUNDS)
        for _ in range(sweeps):
            self.points = torch.empty_like(self.points)
            table.for_vertices(self.backend, rings.relax_vertices, (), arrays, self.points)
            arrays = arrays._replace(points=self.points)

    def project(self) -> None:
        """Back onto the old surface and its curves, where each vertex finds its wanted length."""
        for rank, index in (FREE, self.surface), (ON_CURVE, self.curves):
            rows = (self.ranks == rank).nonzero()[:, 0]
            if len(rows):
                found = index.closest_point(self.points.index_select(0, rows)[:, :3])
                sizes = (self.sizes[index.faces[found.face]] * found.barycentric).sum(1, keepdim=True)
                self.points.index_copy_(0, rows, torch.cat([found.point, sizes], 1))


def _bisected(faces: Tensor) -> Tensor:
    """Both halves of faces (N, 3, 4), cut from their first corner. A corner holds its vertex, and of its
    side: whether it is sharp, its middle vertex, and how urgently it is to be split."""
    halves = faces.repeat(2, 1, 1).view(2, -1, 3, 4)
    halves[:, :, 0, 2:] = 0
    for half, moved in enumerate((2, 1)):
        halves[half, :, moved, VERTEX] = faces[:, 0, 2]
        halves[half, :, 3 - moved, 1:] = 0
    return halves.flatten(0, 1)
