"""A mesh or a cloud that points are paired with: the nearest point of it, and the normal and border there."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.autograd.functions.faces import distance_gradient, find_face
from geomtaichi.autograd.functions.mesh_terms import FACE_NORMAL
from geomtaichi.autograd.functions.neighbors import find_euclidean
from geomtaichi.autograd.functions.pairs import find_self_crossings
from geomtaichi.autograd.functions.trees import keep_tree
from geomtaichi.core.checks import as_long, batch_shape
from geomtaichi.core.connectivity import first_equal
from geomtaichi.core.gathers import take_rows
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.topology import topology_of
from geomtaichi.ops.alignment import align, align_kept
from geomtaichi.ops.crossings import MAX_PAIRS
from geomtaichi.ops.faces import ClosestPoint, FaceHits
from geomtaichi.ops.jacobian import DistanceJacobian, jacobian_at

_CONSISTENT = 0.999  # The share of edges that are not run twice the same way, in an oriented mesh.


class Found(NamedTuple):
    """A finished search. It holds for as long as the queries and the surface keep their values."""

    hits: Tensor
    element: Tensor  # (..., P) int64: the nearest face or point, or -1


class Surface:
    """`points` (..., N, 3) with `faces` (..., F, 3), or a cloud of `lengths` (...). `tree` is optional."""

    def __init__(
        self,
        points: Tensor,
        faces: Tensor | None = None,
        lengths: Tensor | None = None,
        tree: Sequence[Tensor] = (),
    ) -> None:
        self.points = points
        self.faces = faces
        self.lengths = lengths
        self.tree = tree

    @staticmethod
    def of(index: MeshIndex | PointIndex) -> "Surface":
        """As the index is now. Its public attributes would be copies if it is frozen."""
        if isinstance(index, MeshIndex):
            return Surface(index._coordinates, index._cells, tree=index._kept)
        return Surface(index._coordinates, lengths=index._cells, tree=index._kept)

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_shape(
            points=self.points.shape[:-2],
            faces=() if self.faces is None else self.faces.shape[:-2],
            lengths=() if self.lengths is None else self.lengths.shape,
        )

    def moved_to(self, points: Tensor) -> "Surface":
        """The same mesh at other `points`, to which nothing may write. Its tree is refitted."""
        return Surface(
            points, self.faces, tree=keep_tree(points, faces=self.faces, old=self.tree, watch=False)
        )

    def search(self, queries: Tensor) -> Found:
        """Solvers call this at every step, so the arguments are taken as checked."""
        faces, lengths = (
            x if x is None else as_long("faces", x, x.device) for x in (self.faces, self.lengths)
        )
        queries, points, faces, lengths = align(
            queries=queries.detach(), points=self.points.detach(), faces=faces, lengths=lengths
        )
        tree = align_kept(self.tree, points)
        if faces is not None:
            return Found(*find_face(queries, points, target_faces=faces, kept=tree))
        hits, index = find_euclidean(queries, points, lengths=lengths, kept=tree)
        return Found(hits, index[..., 0])

    def crossings(self) -> Tensor:
        """The pairs (N, 2) of one mesh's faces that meet."""
        return find_self_crossings(self.points, self.faces, self.points, self.faces, self.tree, MAX_PAIRS)

    def pair(self, queries: Tensor, found: Found | None = None) -> "Pairs":
        """For `queries` (..., P, 3) in the surface's dtype."""
        return Pairs(self, queries, found or self.search(queries))

    @cached_property
    def border(self) -> Tensor:
        """(F, 3): whether each corner of one mesh is on its border. A seam is none."""
        assert self.faces is not None
        faces = first_equal(self.points)[self.faces]
        topology = topology_of(faces[(faces != faces.roll(1, 1)).all(1)], len(self.points))
        ends = topology.edges[topology.face_edges.flatten().bincount() == 1]
        return ends.flatten().bincount(minlength=len(self.points))[faces] > 0

    @cached_property
    def oriented(self) -> bool:
        """Whether one mesh's faces are wound alike: then next to no edge is run twice the same way."""
        if self.faces is None:
            return False
        runs = self.faces * (self.faces.max() + 1) + self.faces.roll(1, 1)
        return len(runs.unique()) >= _CONSISTENT * runs.numel()


class Pairs:
    """Each query with what is nearest to it. Values are made when asked for, and are differentiable."""

    def __init__(self, surface: Surface, queries: Tensor, found: Found) -> None:
        self.surface = surface
        self.queries = queries
        self.found = found
        self.element = found.element

    def take(self, values: Tensor) -> Tensor:
        """The rows (..., P, C) of `values` (..., faces or points, C) that belong to the pairs."""
        return take_rows(values, self.element, shared=True)

    @cached_property
    def offset(self) -> Tensor:
        """(..., P, 3), from the surface to the query; NaN where there is nothing to pair with."""
        if self.surface.faces is not None:
            return self.queries - self.closest.point
        return (self.queries - self.take(self.surface.points)).where(self.element[..., None] >= 0, torch.nan)

    # The rest is for a mesh.

    @cached_property
    def _hits(self) -> FaceHits:
        assert self.surface.faces is not None
        points = self.surface.points
        faces = self.surface.faces.long()
        return FaceHits(*self.found, *align(points=self.queries, verts=points, faces=faces))

    @cached_property
    def closest(self) -> ClosestPoint:
        return self._hits.closest_point()

    def distance(self) -> Tensor:
        return self._hits.distance()

    def direction(self) -> Tensor:
        """(..., P, 3), the distance's gradient in the query."""
        hits, face, queries, verts, _ = self._hits
        return distance_gradient(hits, queries.expand(*face.shape, 3), verts)

    def jacobian(self) -> DistanceJacobian:
        return jacobian_at(self._hits)

    def normal(self) -> Tensor:
        """(..., P, 3), of the face; zero where there is none."""
        corners = self.take(self._hits.faces).where(self.element[..., None] >= 0, -1)
        return FACE_NORMAL.rows(corners, self._hits.verts)

    def on(self, border: Tensor) -> Tensor:
        """(P,): whether the closest point is a corner in `border` (F, 3), or on an edge between two."""
        unused = self.closest.barycentric == 0
        return unused.any(1) & (unused | border[self.element]).all(1)
