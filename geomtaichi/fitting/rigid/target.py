"""The target of a registration, and what is kept of it for as long as its index lives."""

import copy
import math
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_shape
from geomtaichi.families.neighbors import find_euclidean
from geomtaichi.families.trees import keep_tree
from geomtaichi.fitting.frame import Frame, frame_of
from geomtaichi.fitting.guards import finite_rows
from geomtaichi.fitting.rigid.patches import Cloud
from geomtaichi.fitting.surface import mesh_frame
from geomtaichi.graphs import first_equal, numbered
from geomtaichi.index import MeshIndex, PointIndex
from geomtaichi.mesh.normals import face_normals
from geomtaichi.ops.alignment import align, align_kept
from geomtaichi.ops.faces import find_faces
from geomtaichi.ranges import checked_cells, checked_lengths
from geomtaichi.rows import leading_rows
from geomtaichi_kernels.clouds.residuals import PATCH, RANK, ROUGH

Index = MeshIndex | PointIndex


class Target:
    """T meshes or clouds: the leading dimensions `batch`, flattened. Lengths are in their own units."""

    def __init__(self, verts: Tensor, faces: Tensor | None, lengths: Tensor | None) -> None:
        """`verts` is float32 or float64, and the rest have been checked. Nothing may change them."""
        self.sources = verts, faces, lengths
        self.batch = batch_shape(
            verts=verts.shape[:-2],
            faces=() if faces is None else faces.shape[:-2],
            lengths=() if lengths is None else lengths.shape,
        )
        self.mesh = faces is not None
        self.clouds: list[Cloud] = []
        if faces is not None:
            self.verts, frame = mesh_frame("verts", verts, faces)
            self.faces, self.frame = self._flat(faces, 2), Frame(*(self._flat(x, 2) for x in frame))
            self.patches = self._flat(face_normals(self.verts.double(), faces), 2)
            self.noise = self.frame.center.new_zeros(len(self.faces))
        else:
            size = verts.shape[-2]
            lengths = torch.full((), size, device=verts.device) if lengths is None else lengths
            self.verts = finite_rows("verts", verts, leading_rows(lengths, size))
            self._describe(self._flat(lengths, 0).tolist())
        self.verts, *self.cells = align(verts=self.verts, faces=faces, lengths=lengths)
        self.tree = keep_tree(self.verts, faces=self.cells[0], lengths=self.cells[1], watch=False)
        self.radius = self.frame.radius[:, 0, 0]
        # How far rounding to the target's precision moves a point.
        self.rounding = torch.finfo(verts.dtype).eps * (self.frame.center.abs().amax((1, 2)) + self.radius)

    def nearest(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The face or point nearest to each of `queries` (..., P, 3), and the anchors of `Pairs`."""
        queries, (faces, lengths) = queries.to(self.verts.dtype), self.cells
        if self.mesh:
            closest = find_faces(queries, self.verts, faces, kept=self.tree).closest_point()
            return closest.face, closest.point.double().view(-1, *queries.shape[-2:])
        queries, verts, lengths = align(queries=queries, verts=self.verts, lengths=lengths)
        found = find_euclidean(queries, verts, lengths=lengths, kept=align_kept(self.tree, verts))
        return found[1], self.coordinates

    def _flat(self, values: Tensor, axes: int) -> Tensor:
        shape = values.shape[values.ndim - axes :]
        return values.expand((*self.batch, *shape)).reshape((math.prod(self.batch), *shape))

    @cached_property
    def coordinates(self) -> Tensor:
        """(T, V, 3), in float64."""
        return self._flat(self.verts.double(), 2).contiguous()

    def _describe(self, lengths: list[int]) -> None:
        count, size = self.coordinates.shape[:2]
        self.patches, self.noise = (
            self.coordinates.new_zeros(count, *shape) for shape in [(size, PATCH), ()]
        )
        self.frame = Frame(self.noise.new_zeros(count, 1, 3), self.noise.new_zeros(count, 3, 3))
        for item, length in enumerate(lengths):
            cloud, frame, _, copies = unit_cloud("verts", self.coordinates[item, :length])
            patches, noise = cloud.patches(cloud.points, target=True)
            patches = patches.double()
            patches[:, ROUGH:RANK] *= frame.radius
            self.patches[item, :length] = patches[copies]
            self.noise[item] = noise * frame.radius[0, 0]
            self.frame.center[item], self.frame.covariance[item] = frame
            self.clouds.append(cloud)

    def as_lone_points(self) -> "Target":
        """The same clouds, measured from point to point."""
        other = copy.copy(self)
        rows, noise = zip(*(cloud.lone_points(self.patches.shape[1]) for cloud in self.clouds))
        other.patches, other.noise = torch.stack(rows).double(), torch.stack(noise) * self.radius
        return other

    def matches(self, *sources: Tensor | None) -> bool:
        """Whether it was made from these values. NaN in padding equals itself."""
        return all(
            old is new
            if old is None or new is None
            else (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
            and (torch.equal(old, new) or torch.allclose(old, new, 0, 0, equal_nan=True))
            for old, new in zip(self.sources, sources)
        )


def unit_cloud(
    name: str, points: Tensor, weights: Tensor | None = None
) -> tuple[Cloud, Frame, Tensor, Tensor]:
    """The distinct ones of `points` (N, 3) in their own frame; that frame; their rows; and for each
    of the N, which of them it is."""
    if not len(points):
        raise ValueError(f"{name} is empty: there is nothing to fit")
    distinct, copies = numbered(first_equal(points))
    rows = distinct.nonzero()[:, 0]
    points = points[rows]
    frame = frame_of(name, points, torch.ones_like(points[:, 0]) if weights is None else weights[rows])
    # Far enough to be nobody's neighbour, and near enough for float32.
    return Cloud(frame.enter(points).clamp(-1e6, 1e6).float()), frame, rows, copies


_kept: WeakKeyDictionary[Index, Target] = WeakKeyDictionary()


def prepare(verts: Any, faces: Tensor | None, lengths: Tensor | None, points: Tensor) -> Target:
    """The `Target` that `register`'s arguments describe. An index keeps its own until its data changes."""
    index = verts if isinstance(verts, (MeshIndex, PointIndex)) else None
    if index is not None:
        if faces is not None or lengths is not None:
            raise ValueError("an index has its own faces or lengths: leave out faces and target_lengths")
        mesh = isinstance(index, MeshIndex)
        verts, faces, lengths = (
            (verts.verts, verts.faces, None) if mesh else (verts.points, None, verts.lengths)
        )
    if faces is not None and lengths is not None:
        raise ValueError("target_lengths is for clouds; pad the faces of a mesh with rows of -1")
    check_shape("verts", verts, "V", 3)
    promoted = as_floats(points=points, verts=verts)[1]
    verts = promoted if index is None else as_floats(verts=verts)[0]
    faces = None if faces is None else checked_cells("faces", faces, 3, verts)
    lengths = None if lengths is None else checked_lengths("target_lengths", lengths, verts)
    if index is None:
        return Target(verts, faces, lengths)
    if index not in _kept or not _kept[index].matches(verts, faces, lengths):
        _kept[index] = Target(verts.detach().clone(), faces, lengths)  # The checks have copied the other two.
    return _kept[index]
