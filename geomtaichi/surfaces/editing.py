"""What `remesh` and `decimate` share: the mesh that they were given, and the one that they edit."""

from math import cos, radians

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import BLEND, WINGS
from geomtaichi.core.connectivity import cell_by_cell
from geomtaichi.core.vectors import power_of_two, unit
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.mesh.topology import topology_of
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.surfaces import corners as table
from geomtaichi_kernels.surfaces import rings
from geomtaichi_kernels.surfaces.corners import FIRST, FREE, JUNCTION, ON_CURVE, RANK, SHARP, VERTEX

_BEND_ANGLE = 45.0  # The turn of a border that makes a corner, if there is no crease angle.


class Original:
    """The `rows` of a mesh's faces and the vertices that are `used`, with near ones near in memory.

    `points` are those vertices, centred, in a `unit` near the mesh's size.
    """

    def __init__(self, verts: Tensor, faces: Tensor, rows: Tensor) -> None:
        faces = faces.index_select(0, rows)
        used = faces.flatten().bincount().nonzero()[:, 0]
        if not (chosen := verts.index_select(0, used)).isfinite().all():
            raise ValueError("verts must be finite wherever a face uses them")
        self.used = used[cell_by_cell(chosen)]
        self.verts = verts.index_select(0, self.used)
        numbers = used.new_empty(len(verts)).index_copy_(
            0, self.used, torch.arange(len(used), device=used.device)
        )
        faces = numbers.index_select(0, faces.flatten()).view(-1, 3)
        order = faces[:, 0].int().argsort(stable=True)
        self.faces, self.rows = faces.index_select(0, order), rows[order]
        low, high = self.verts.aminmax(dim=0)
        self.unit = power_of_two((high / 2 - low / 2).max())
        self.points = (self.verts - (low / 2 + high / 2)) / self.unit
        self.surface = MeshIndex(self.points, self.faces, frozen=True)

    def under(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest places to `points` (N, 3) and the offsets from them, rounded as the user gets them."""
        found = self.surface.closest_point(points := points.to(self.verts.dtype))
        places = BLEND.rows(self.faces.index_select(0, found.face), self.verts, found.barycentric)
        return places, (points - found.point) * self.unit


class Edited:
    """`points` (V, 4 or more) have a length after their place. `faces` (F, 3, 3) are as in `corners.py`."""

    def __init__(self, backend: Backend, points: Tensor, faces: Tensor) -> None:
        self.backend = backend
        self.points = points
        self.faces = faces.int()[..., None].repeat(1, 1, 3)

    @property
    def mesh(self) -> tuple[Tensor, Tensor]:
        return self.points[:, :3].contiguous(), self.faces[..., VERTEX].long()

    def find_features(self, crease_angle: float | None) -> Tensor:
        """Mark the sharp sides, and rank the vertices. Gives the sharp edges (S, 2)."""
        verts, faces = self.mesh
        _, edges, sides = topology_of(faces, len(verts))
        upwards = sides[faces.roll(1, 1) > faces.roll(-1, 1)].bincount(minlength=len(edges))
        sharp = (sides.flatten().bincount() != 2) | (upwards != 1)
        if crease_angle is not None:
            sums = WINGS.sums(faces, sides, len(edges), verts)
            sharp |= (sums[:, 3] == 2) & (1 - sums[:, :3].square().sum(1) / 2 < cos(radians(crease_angle)))
        curves = edges[sharp]
        degree = curves.flatten().bincount(minlength=len(verts))
        along = unit(edge_vectors(verts, curves))
        turn = torch.zeros_like(verts).index_add_(0, curves.T.flatten(), torch.cat([along, -along]))
        straight = cos(radians(_BEND_ANGLE if crease_angle is None else crease_angle))
        bent = 1 - turn.square().sum(1) / 2 < straight
        self.ranks = torch.where(degree == 0, FREE, torch.where(degree != 2, JUNCTION, ON_CURVE + bent)).int()
        self.faces[..., SHARP] = sharp[sides]
        self.surveyed(find_pinches=True)
        return curves

    def linked(self) -> table.Arrays:
        return table.link(self.backend, self.points, self.faces, self.ranks)

    def surveyed(self, find_pinches: bool = False) -> table.Arrays:
        """Linked, with each vertex's faces counted."""
        arrays = self.linked()
        places = arrays._replace(points=self.points[:, :4].contiguous())
        table.for_vertices(self.backend, rings.survey_rings, (), places, find_pinches)
        self.ranks = arrays.nodes[:, RANK]
        return arrays

    def compact(self, arrays: table.Arrays) -> None:
        """Drop what collapses have removed."""
        kept = arrays.nodes[:, FIRST] >= 0
        self.faces = self.faces.index_select(0, (self.faces[:, 0, VERTEX] >= 0).nonzero()[:, 0])
        numbers = kept.cumsum(0, dtype=torch.int32) - 1
        self.faces[..., VERTEX] = numbers.index_select(0, self.faces[..., VERTEX].flatten()).view(-1, 3)
        rows = kept.nonzero()[:, 0]
        self.points = self.points.index_select(0, rows)
        self.ranks = self.ranks[rows]
