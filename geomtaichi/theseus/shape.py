"""Costs that keep a mesh in shape, or hold some of its vertices in place."""

from collections.abc import Callable
from typing import Any, TypeVar

import theseus as th
import torch
from torch import Tensor

from geomtaichi.core.checks import check_choice, check_shape
from geomtaichi.core.gathers import take_rows
from geomtaichi.mesh.topology import MeshTopology, mesh_edges
from geomtaichi.solve.regularizers import Arap, Laplacian, identity_jacobian
from geomtaichi.solve.residuals import Blocks
from geomtaichi.solve.rings import Rings
from geomtaichi.theseus.base import BlockCost
from geomtaichi.theseus.pairs import zeroed_padding
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, tensor_of

T = TypeVar("T")


class _OnEdges(BlockCost):
    _faces: Tensor | MeshTopology

    def _vertex_count(self) -> int:
        raise NotImplementedError

    def _edges(self) -> Tensor:
        given = self._faces._current().faces if isinstance(self._faces, MeshTopology) else self._faces
        faces = self._cells("faces", given, self._vertex_count())
        return self._memo.get("edges", (faces,), lambda: mesh_edges(faces))

    def _term(self, kind: Callable[..., T], *options: Any) -> T:
        dtype, edges = self._points("verts").dtype, self._edges()
        return self._memo.get(
            "term", (dtype, edges), lambda: kind(Rings(edges, self._vertex_count()), dtype, *options)
        )


def _checked_faces(faces: Tensor | MeshTopology, count: int) -> Tensor:
    return as_cells("faces", faces.faces if isinstance(faces, MeshTopology) else faces, 3, count)


class LaplacianCost(_OnEdges):
    """Each vertex less the mean of its neighbours, less the same at `rest` (B, V, 3): (B, 3 V).

    Without `rest` this asks for a smooth surface, and with it for a smooth displacement. `verts` is as for
    `ScanMeshCost`, and `faces` is (F, 3). `weights` is (B, V), and `robust` acts on each vertex's offset. The
    other arguments are as for `RigidMeshCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        faces: Tensor | MeshTopology,
        rest: Aux | None = None,
        *,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        verts = as_verts("verts", verts)
        count = count_of(verts)
        _checked_faces(faces, count)
        self._faces = faces
        rest = None if rest is None else as_aux("rest", rest, verts, count, 3)
        super().__init__(
            {"verts": verts}, {"rest": rest}, (count, 3),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _vertex_count(self) -> int:
        return self._count

    def _blocks(self, linearize: bool) -> Blocks:
        verts = self._points("verts")
        return self._term(Laplacian)(verts if self.rest is None else verts - self.rest.tensor, linearize)


class ArapCost(_OnEdges):
    """As rigid as possible (Sorkine and Alexa 2007): each edge, from each of its ends, less the same edge at
    `rest` (B, V, 3) turned by the rotation that fits that end's edges best: (B, 6 E).

    With `rotations="exact"` the Jacobian includes how the rotations follow the vertices. "fixed" leaves that
    out, which gives the same gradient and minima with a sixth of the entries. Its steps are cheaper but bend
    the mesh less far, and the implicit backward mode is then no longer accurate. `weights` is (B, V), for the
    edges from each vertex. The other arguments are as for `LaplacianCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        faces: Tensor | MeshTopology,
        rest: Aux,
        *,
        rotations: str = "exact",
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        check_choice("rotations", rotations, "exact", "fixed")
        verts = as_verts("verts", verts)
        count = count_of(verts)
        edges = mesh_edges(_checked_faces(faces, count))
        self._faces = faces
        self._exact = rotations == "exact"
        super().__init__(
            {"verts": verts}, {"rest": as_aux("rest", rest, verts, count, 3)},
            (2 * len(edges), 3), weights_size=count,
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _vertex_count(self) -> int:
        return self.rest.shape[1]

    def _row_weights(self) -> Tensor | None:
        if self.weights is None:
            return None
        return self.weights.tensor.index_select(1, self._term(Arap, self._exact).rings.tails)

    def _blocks(self, linearize: bool) -> Blocks:
        term = self._term(Arap, self._exact)
        if len(term.rings.tails) != self._count:
            raise ValueError("faces has changed its number of edges, and so the cost's size; make a new cost")
        return term(self._points("verts"), self.rest.tensor, linearize)


class LandmarkCost(BlockCost):
    """The vertices `indices` (L,) or (B, L), less the `positions` (B, L, 3) where they belong: (B, 3 L).

    An index of -1 is padding, and so is a weight of zero. The other arguments are as for `LaplacianCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        indices: Tensor,
        positions: Aux,
        *,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        verts = as_verts("verts", verts)
        check_shape("indices", indices, "L")
        check_shape("indices", torch.atleast_2d(indices), "B", "L", batched=False)
        as_cells("indices", indices.reshape(-1, 1), 1, count_of(verts))
        self._indices = indices
        count = indices.shape[-1]
        super().__init__(
            {"verts": verts}, {"positions": as_aux("positions", positions, verts, count, 3)}, (count, 3),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _batch_size(self) -> int:
        size = super()._batch_size()
        if self._indices.shape[:-1] not in ((), (1,), (size,)):
            raise ValueError(f"indices has a batch of {len(self._indices)}, but the variables have {size}")
        return size

    def _blocks(self, linearize: bool) -> Blocks:
        verts = self._points("verts")
        positions = zeroed_padding(self.positions.tensor, tensor_of(self.weights))
        indices = self._cells("indices", self._indices.reshape(-1, 1), verts.shape[1])
        shape = self._indices.shape[:-1].numel(), self._count
        derivatives = self._memo.get(
            "derivatives", (verts.dtype, indices), lambda: identity_jacobian(indices.view(shape), verts.dtype)
        )
        errors = (take_rows(verts, derivatives.columns) - positions).where(
            derivatives.columns[..., None] >= 0, 0
        )
        return Blocks(errors, (derivatives,) * linearize)
