"""Search structures that are built once and queried many times."""

from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from geomtaichi.autograd.functions.trees import keep_tree, unwatched
from geomtaichi.core.checks import as_floats, check_shape, has_mesh
from geomtaichi.core.modules import Holder
from geomtaichi.core.torch_internals import is_wrapped
from geomtaichi.ops.alignment import align, optional_long
from geomtaichi.ops.crossings import MAX_PAIRS, pairs_between, pairs_within
from geomtaichi.ops.faces import ClosestPoint, FaceHits, find_faces, long_faces, points_inside, winding_at
from geomtaichi.ops.jacobian import DistanceJacobian, jacobian_at
from geomtaichi.ops.mesh_distance import MeshDistance, distance_between
from geomtaichi.ops.neighbors import Neighbors, check_cloud, find_neighbors
from geomtaichi.ops.rays import RayHit, cast_rays, seen_from
from geomtaichi.stored import stamped, upgraded

_Self = TypeVar("_Self", bound="_Index")


class _Index(Holder):
    """Holds the user's own tensors, so results are differentiable in them and follow changes to them.

    A frozen index holds copies. Until torch has had those, it need not look for changes.
    """

    _names: tuple[str, str]  # of the coordinates and the cells
    _built: tuple[Any, Any, tuple[Tensor, ...]]  # those two, and their tree
    _source: Tensor | None  # The learnable tensor that a frozen index has copied, which gets its gradients.

    @property
    def _coordinates(self) -> Tensor:
        held, source = self._held(self._names[0]), self._source
        # Joined anew for each query: a graph that was kept would not survive a conversion of the model.
        return held if source is None else held + (source - source.detach()).nan_to_num().to(held)

    @property
    def _cells(self) -> Any:
        return self._held(self._names[1])

    @property
    def _kept(self) -> tuple[Tensor, ...]:
        """Nothing while `functional_call` has put other tensors in their place."""
        coordinates, cells, tree = self._built
        if coordinates is not self._held(self._names[0]) or cells is not self._cells:
            return ()
        return tree if self._borrows or self._exposed else unwatched(tree)

    def _tree(self, coordinates: Tensor, cells: Any, old: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _shielded(self, tensor: Any) -> Any:
        """For a tensor that passes between the user and the index."""
        return tensor.clone() if not self._borrows and isinstance(tensor, Tensor) else tensor

    def _start(self: _Self, coordinates: Tensor, cells: Any, frozen: bool) -> _Self:
        self._begin()
        self._borrows = not frozen
        return self._take(coordinates, self._shielded(cells))

    def _take(self: _Self, coordinates: Tensor, cells: Any, old: tuple[Tensor, ...] = ()) -> _Self:
        """Follow the user's `coordinates`."""
        learnable = not self._borrows and coordinates.is_leaf and coordinates.requires_grad
        self._set(self._shielded(coordinates.detach() if learnable else coordinates), cells, old)
        self.__dict__["_source"] = coordinates if learnable else None  # It is no parameter of ours.
        return self

    def _set(self, coordinates: Tensor, cells: Any, old: tuple[Tensor, ...] = ()) -> None:
        self._built = coordinates, cells, self._tree(coordinates, cells, old)
        self._hold(self._names[0], coordinates)
        self._hold(self._names[1], cells)

    def _follow(self) -> None:
        self._built = None, None, ()
        with suppress(ValueError):  # On the meta device, or not yet loaded. A query will say so.
            self._set(self._held(self._names[0]), self._cells)

    def _refit(self: _Self, coordinates: Tensor | None) -> _Self:
        held = self._held(self._names[0])
        if coordinates is not None:
            check_shape(self._names[0], coordinates, *held.shape, batched=False)
        # A tree made inside a torch.func transform cannot be read once that has ended.
        wrapped = not torch.compiler.is_compiling() and any(map(is_wrapped, self._kept))
        old = () if wrapped or (coordinates is not None and coordinates.device != held.device) else self._kept
        if coordinates is not None:
            return self._take(coordinates, self._cells, old)
        self._set(held, self._cells, old)
        return self

    @property
    def device(self) -> torch.device:
        """That of the coordinates."""
        return self._held(self._names[0]).device

    @property
    def dtype(self) -> torch.dtype:
        """That of the coordinates."""
        return self._held(self._names[0]).dtype

    def __copy__(self: _Self) -> _Self:
        other = type(self).__new__(type(self))
        other._start(self._held(self._names[0]), self._cells, not self._borrows)
        other.__dict__["_source"] = self._source
        return other

    def __getstate__(self) -> dict[str, Any]:
        coordinates = self._held(self._names[0])
        if not coordinates.is_leaf:  # A graph cannot be copied.
            coordinates = coordinates.detach().requires_grad_()
        frozen = not self._borrows
        return stamped(
            {"coordinates": coordinates, "cells": self._cells, "frozen": frozen, "source": self._source}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded(self, state)
        self._start(state["coordinates"], state["cells"], state["frozen"])
        if state["source"] is not None:
            self.__dict__["_source"] = state["source"]


class MeshIndex(_Index):
    """A mesh prepared for many queries: `verts` (..., V, 3), and `faces` (F, 3) or (..., F, 3).

    The methods give the same results as the functions that they are named after. If `verts` is changed
    in place the next query rebuilds the tree; `refit` is the cheaper way to follow small moves. A `frozen`
    index keeps the mesh as it is now, until a `refit`, and outside a model saves each query the search for
    changes.
    """

    _names = "verts", "faces"

    def __init__(self, verts: Tensor, faces: Tensor, *, frozen: bool = False) -> None:
        long_faces(verts, faces)
        self._start(verts, faces, frozen)

    def _tree(self, coordinates: Tensor, cells: Any, old: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        faces = long_faces(coordinates, cells)
        verts, faces = align(verts=as_floats(verts=coordinates)[0], faces=faces)
        return keep_tree(verts, faces=faces, old=old)

    def _find(self, points: Tensor, signed: bool = False) -> FaceHits:
        return find_faces(points, self._coordinates, self._cells, signed, self._kept)

    @property
    def verts(self) -> Tensor:
        """Your own tensor, or a copy if the index is frozen."""
        return self._shielded(self._coordinates)

    @property
    def faces(self) -> Tensor:
        """Likewise."""
        return self._shielded(self._cells)

    def refit(self, verts: Tensor | None = None) -> "MeshIndex":
        """Follow `verts`, or the present ones after a change in place, and return this index.

        The order of the faces is kept. Results stay exact, but searches slow down if the mesh has
        been torn or shuffled; build a new index then.
        """
        return self._refit(verts)

    def closest_point(self, points: Tensor) -> ClosestPoint:
        """`closest_point` for `points` (..., P, 3)."""
        return self._find(points).closest_point()

    def distance(self, points: Tensor, *, squared: bool = False) -> Tensor:
        """`point_face_distance` for `points` (..., P, 3)."""
        return self._find(points).distance(squared)

    def signed_distance(self, points: Tensor) -> Tensor:
        """`signed_distance` for `points` (..., P, 3)."""
        return self._find(points, signed=True).distance()

    def contains(self, points: Tensor) -> Tensor:
        """`contains` for `points` (..., P, 3)."""
        return points_inside(points, self._coordinates, self._cells, self._kept)

    def winding_number(self, points: Tensor, *, tolerance: float = 0) -> Tensor:
        """`winding_number` for `points` (..., P, 3)."""
        return winding_at(points, self._coordinates, self._cells, tolerance, self._kept)

    def raycast(
        self,
        origins: Tensor,
        directions: Tensor,
        *,
        min_distance: float | Tensor = 0,
        max_distance: float | Tensor | None = None,
    ) -> RayHit:
        """`raycast` for `origins` and `directions` (..., P, 3)."""
        return cast_rays(
            origins, directions, self._coordinates, self._cells, min_distance, max_distance, self._kept
        )

    def visible(self, points: Tensor, eye: Tensor) -> Tensor:
        """`visible` for `points` (..., P, 3) and `eye` (..., 3)."""
        return seen_from(points, eye, self._coordinates, self._cells, self._kept)

    def intersections(self, verts: Tensor, faces: Tensor, *, max_pairs: int = MAX_PAIRS) -> Tensor:
        """`intersections` of another mesh with this one, whose faces are the second column."""
        return pairs_between((verts, faces, self._coordinates, self._cells), max_pairs, self._kept)

    def self_intersections(self, *, max_pairs: int = MAX_PAIRS) -> Tensor:
        """`self_intersections` of this mesh."""
        return pairs_within(self._coordinates, self._cells, max_pairs, self._kept)

    def mesh_distance(self, verts: Tensor, faces: Tensor) -> MeshDistance:
        """`mesh_distance` from another mesh to this one, which is the second."""
        return distance_between((verts, faces, self._coordinates, self._cells), self._kept)

    def jacobian(self, points: Tensor, *, signed: bool = False) -> DistanceJacobian:
        """`point_face_jacobian` for `points` (..., P, 3)."""
        return jacobian_at(self._find(points, signed))

    def __repr__(self) -> str:
        return f"MeshIndex(verts={tuple(self._coordinates.shape)}, faces={tuple(self._cells.shape)})"


class PointIndex(_Index):
    """A cloud `points` (..., N, D) prepared for many `knn` queries, with optional `lengths` (...).

    Like `MeshIndex`, it follows changes made in place, unless it is `frozen`.
    """

    _names = "points", "lengths"

    def __init__(self, points: Tensor, *, lengths: Tensor | None = None, frozen: bool = False) -> None:
        check_cloud(points)
        self._start(points, lengths, frozen)

    def _tree(self, coordinates: Tensor, cells: Any, old: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        check_cloud(coordinates)
        (points,) = as_floats(points=coordinates)
        points, lengths = align(points=points, lengths=optional_long("lengths", cells, points))
        return () if points.shape[-1] > 3 else keep_tree(points, lengths=lengths, old=old)

    @property
    def points(self) -> Tensor:
        """Your own tensor, or a copy if the index is frozen."""
        return self._shielded(self._coordinates)

    @property
    def lengths(self) -> Tensor | None:
        """Likewise."""
        return self._shielded(self._cells)

    def refit(self, points: Tensor | None = None) -> "PointIndex":
        """Follow `points`, or the present ones after a change in place, as `MeshIndex.refit` does."""
        return self._refit(points)

    def knn(
        self,
        queries: Tensor,
        k: int = 1,
        *,
        radius: float | None = None,
        norm: int = 2,
        squared: bool = False,
    ) -> Neighbors:
        """`knn` for `queries` (..., P, D)."""
        found = find_neighbors(queries, self._coordinates, k, self._cells, radius, norm, self._kept)
        return found.neighbors(squared)

    def __repr__(self) -> str:
        return f"PointIndex(points={tuple(self._coordinates.shape)})"


def as_mesh_index(name: str, mesh: Any) -> MeshIndex:
    """The index itself, or one that follows the `verts` and `faces` of a `Mesh` or of a result."""
    if isinstance(mesh, MeshIndex):
        return mesh
    if not has_mesh(mesh):
        raise TypeError(
            f"{name} must be a geomtaichi.MeshIndex, a Mesh or a result with verts and faces; "
            f"got {type(mesh).__name__}"
        )
    return MeshIndex(mesh.verts, mesh.faces)


def parts_of(shape: Any) -> tuple[Any, Tensor | None, Tensor | None]:
    """The coordinates, faces and lengths of an index, a `MeshLike`, a pair of verts and faces, or a cloud."""
    if isinstance(shape, PointIndex):
        return shape.points, None, shape.lengths
    if has_mesh(shape):
        return shape.verts, shape.faces, None
    return (*shape, None) if isinstance(shape, tuple) and len(shape) == 2 else (shape, None, None)
