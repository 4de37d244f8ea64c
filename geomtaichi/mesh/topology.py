"""Which edges a mesh has, and which faces meet at them."""

from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from geomtaichi import stored
from geomtaichi.autograd.functions.edges import MAX_VERTS, find_edges
from geomtaichi.core import torch_internals
from geomtaichi.core.checks import as_floats, as_long, batch_shape, check_count, check_shape
from geomtaichi.core.modules import Holder, identical
from geomtaichi.core.tracing import plain_eager
from geomtaichi.core.value_checks import checked_cells, require


class Topology(NamedTuple):
    """The tensors of a `MeshTopology`, all in range. Users never get these, so nothing writes to them."""

    faces: Tensor
    edges: Tensor
    face_edges: Tensor


def topology_of(faces: Tensor, num_verts: int, compact: bool = True) -> Topology:
    faces = checked_cells("faces", faces, 3, faces.new_empty(num_verts, 0))
    edges, face_edges = find_edges(faces)
    if compact and faces.numel():
        edges = edges[..., : int(face_edges.max()) + 1, :].clone(memory_format=torch.contiguous_format)
    return Topology(faces, edges, face_edges)


class MeshTopology(Holder):
    """The edges of `faces` (..., F, 3), found once. Every regulariser takes it in place of `faces`.

    Its tensors are int64, and are padded with -1. Reading one gives a copy.

    With `compact=False` the edges are padded to E = 3 F. No shape then depends on the values in
    `faces`, so the topology can be built inside `torch.compile` or a `vmap` over faces.

    Attributes:
        num_verts: the number of vertices, V.
    """

    num_verts: int
    _known: tuple[Tensor | None, Topology]  # The buffer, and what was found for it.

    def __init__(self, faces: Tensor, num_verts: int, *, compact: bool = True) -> None:
        check_shape("faces", faces, "F", 3)
        if check_count("num_verts", num_verts) > MAX_VERTS:
            raise ValueError(f"num_verts must be at most {MAX_VERTS}, got {num_verts}")
        self._begin()
        self.num_verts, self._compact = int(num_verts), bool(compact)
        found = topology_of(faces, num_verts, compact)
        self._hold("faces", found.faces.clone())
        self._known = self._held("faces"), found

    def _current(self) -> Topology:
        faces, (source, found) = self._held("faces"), self._known
        if faces is source and not self._exposed:
            return found
        hidden = (
            torch.compiler.is_compiling()
            or torch_internals.maybe_watched()
            or torch_internals.is_wrapped(faces)
        )
        if hidden or faces.is_meta:  # Its values cannot be read here, so the number of edges has to stay.
            count, found = found.edges.shape[-2], topology_of(faces, self.num_verts, compact=False)
            message = "the topology's faces have gained edges; use it once outside this transform"
            return found._replace(
                edges=require(found.edges[..., :count, :], found.face_edges < count, message)
            )
        if not identical(faces, found.faces):
            found = topology_of(faces, self.num_verts, self._compact)
            if plain_eager(faces):
                self._known = faces, found
        return found

    def _follow(self) -> None:
        with suppress(ValueError):  # Not yet loaded, or loaded from another mesh. A use will say so.
            self._current()

    def _load_from_state_dict(self, state: Any, prefix: str, *more: Any) -> None:  # type: ignore[override]
        stored.drop_edges(state, prefix)
        super()._load_from_state_dict(state, prefix, *more)

    @property
    def faces(self) -> Tensor:
        """(..., F, 3)."""
        return self._held("faces").clone()

    @property
    def edges(self) -> Tensor:
        """(..., E, 2), each undirected edge once as (low, high), in ascending order."""
        return self._current().edges.clone()

    @property
    def face_edges(self) -> Tensor:
        """(..., F, 3), the row of `edges` opposite each corner; -1 if both ends are one vertex."""
        return self._current().face_edges.clone()

    def __getstate__(self) -> dict[str, Any]:
        return stored.stamped({"faces": self.faces, "num_verts": self.num_verts, "compact": self._compact})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = stored.upgraded(self, state)
        faces, compact = state["faces"], state["compact"]
        MeshTopology.__init__(self, faces, state["num_verts"], compact=compact and not faces.is_meta)
        self._compact = compact

    def __repr__(self) -> str:
        faces, edges = tuple(self._held("faces").shape), tuple(self._known[1].edges.shape)
        return f"MeshTopology(num_verts={self.num_verts}, faces={faces}, edges={edges})"


def mesh_edges(faces: Tensor) -> Tensor:
    """The undirected edges (..., E, 2) of `faces` (..., F, 3), as (low, high) in ascending order.

    In a batch, meshes with fewer edges are padded with rows of -1.
    """
    check_shape("faces", faces, "F", 3)
    return topology_of(faces, MAX_VERTS).edges


# By storage, because a weak reference to a tensor would stop a module from swapping it.
_found: WeakKeyDictionary[Any, tuple[int, Topology]] = WeakKeyDictionary()


def remembered_topology(faces: Tensor, count: int) -> Topology:
    """A loop passes the same faces every time, and comparing them is quicker than finding their edges.

    Under a transform nothing is remembered, and the edges are padded.
    """
    check_shape("faces", faces, "F", 3)
    if not plain_eager(faces):
        return topology_of(faces, count, compact=False)
    known, found = _found.get(faces.untyped_storage(), (None, None))
    if found is None or known != count or not identical(found.faces, as_long("faces", faces, faces.device)):
        found = topology_of(faces, count)
        _found[faces.untyped_storage()] = count, found
    return found


def checked_topology(verts: Tensor, faces: Tensor | MeshTopology) -> tuple[Tensor, Topology]:
    """The vertices in working precision, and a topology that fits them."""
    check_shape("verts", verts, "V", 3)
    (verts,) = as_floats(verts=verts)
    count = int(verts.shape[-2])  # A tensor under torch.jit.trace.
    if isinstance(faces, MeshTopology) and faces.num_verts != count:
        raise ValueError(f"verts has {count} rows, but the topology was built for {faces.num_verts}")
    topology = faces._current() if isinstance(faces, MeshTopology) else remembered_topology(faces, count)
    if topology.faces.device != verts.device:
        raise ValueError(f"faces is on {topology.faces.device}, expected {verts.device} as for verts")
    batch_shape(verts=verts.shape[:-2], faces=topology.faces.shape[:-2])
    return verts, topology
