"""Which edges a mesh has, and which faces meet at them."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from geomtaichi.checks import as_floats, batch_shape, check_count, check_shape
from geomtaichi.families.edges import MAX_VERTS, find_edges
from geomtaichi.holding import Holder
from geomtaichi.ranges import checked_cells
from geomtaichi.tracing import plain_eager


class MeshTopology(Holder):
    """The edges of `faces` (..., F, 3), found once. Every regulariser takes it in place of `faces`.

    Its tensors are int64, and are padded with -1.

    Attributes:
        num_verts: the number of vertices, V.
        faces: (..., F, 3), a copy of the faces.
        edges: (..., E, 2), each undirected edge once as (low, high), in ascending order.
        face_edges: (..., F, 3), the row of `edges` opposite each corner; -1 if both ends are one vertex.

    With `compact=False` the edges are padded to E = 3 F. No shape then depends on the values in
    `faces`, so the topology can be built inside `torch.compile` or a `vmap` over faces.
    """

    num_verts: int
    faces: Tensor
    edges: Tensor
    face_edges: Tensor

    def __init__(self, faces: Tensor, num_verts: int, *, compact: bool = True) -> None:
        check_shape("faces", faces, "F", 3)
        if check_count("num_verts", num_verts) > MAX_VERTS:
            raise ValueError(f"num_verts must be at most {MAX_VERTS}, got {num_verts}")
        faces = checked_cells("faces", faces, 3, faces.new_empty(num_verts, 0))
        edges, face_edges = find_edges(faces)
        if compact and faces.numel():
            edges = edges[..., : int(face_edges.max()) + 1, :].clone(memory_format=torch.contiguous_format)
        self.__setstate__(
            {"num_verts": int(num_verts), "faces": faces, "edges": edges, "face_edges": face_edges}
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"num_verts": self.num_verts, **self._buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._begin()
        self.num_verts = state["num_verts"]
        for name in "faces", "edges", "face_edges":
            self._hold(name, state[name])

    def to(self, device: torch.device | str) -> "MeshTopology":  # type: ignore[override]
        """The same topology on another device."""
        return copy.copy(self)._apply(lambda tensor: tensor.to(device))

    def __repr__(self) -> str:
        faces, edges = tuple(self.faces.shape), tuple(self.edges.shape)
        return f"MeshTopology(num_verts={self.num_verts}, faces={faces}, edges={edges})"


def mesh_edges(faces: Tensor) -> Tensor:
    """The undirected edges (..., E, 2) of `faces` (..., F, 3), as (low, high) in ascending order.

    In a batch, meshes with fewer edges are padded with rows of -1.
    """
    return MeshTopology(faces, MAX_VERTS).edges


_found: Any = WeakIdKeyDictionary()


def _topology_of(faces: Tensor, count: int) -> MeshTopology:
    """A loop passes the same faces every time, and comparing them is quicker than finding their edges."""
    if not plain_eager(faces):
        return MeshTopology(faces, count, compact=False)
    kept = _found.get(faces)
    if (
        kept is None
        or kept.num_verts != count
        or kept.faces.device != faces.device
        or not kept.faces.equal(faces)
    ):
        kept = _found[faces] = MeshTopology(faces, count)
    return kept


def checked_topology(verts: Tensor, faces: Tensor | MeshTopology) -> tuple[Tensor, MeshTopology]:
    """The vertices in working precision, and a topology that fits them."""
    check_shape("verts", verts, "V", 3)
    (verts,) = as_floats(verts=verts)
    count = int(verts.shape[-2])  # A tensor under torch.jit.trace.
    topology = faces if isinstance(faces, MeshTopology) else _topology_of(faces, count)
    if topology.num_verts != count:
        raise ValueError(f"verts has {count} rows, but the topology was built for {topology.num_verts}")
    if topology.faces.device != verts.device:
        raise ValueError(f"faces is on {topology.faces.device}, expected {verts.device} as for verts")
    batch_shape(verts=verts.shape[:-2], faces=topology.faces.shape[:-2])
    return verts, topology
