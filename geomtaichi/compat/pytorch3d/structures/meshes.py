"""A batch of triangle meshes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from geomtaichi.compat.pytorch3d.structures.pointclouds import Rows
from geomtaichi.compat.pytorch3d.structures.ragged import Batch, Ragged, first_rows
from geomtaichi.core.value_checks import require
from geomtaichi.core.vectors import area_vectors, length
from geomtaichi.mesh.normals import face_normals, vertex_normals
from geomtaichi.mesh.topology import Topology, remembered_topology


class Meshes(Batch):
    """N meshes, from lists of (V_n, 3) and (F_n, 3) tensors, or (N, V, 3) and (N, F, 3) padded with -1."""

    textures = None

    def __init__(
        self, verts: Rows, faces: Rows, textures: None = None, *, verts_normals: Rows | None = None
    ) -> None:
        if textures is not None:
            raise NotImplementedError("textures are not supported; pass pytorch3d's own Meshes instead")
        self._coords = Ragged("verts", verts, 3)
        self._normals = (
            None if verts_normals is None else Ragged("verts_normals", verts_normals, 3, self._coords)
        )
        self._faces = Ragged("faces", faces, 3).map(Tensor.long).padded(-1).long()
        if self._faces.shape[0] != self._coords.shape[0]:
            raise ValueError(f"verts holds {len(self)} meshes, but faces holds {len(self._faces)}")
        if self._faces.device != self.device:
            raise ValueError(f"faces is on {self._faces.device}, expected {self.device} as for verts")
        if not self._coords.even:  # Otherwise every function checks this for itself.
            inside = self._faces < self.num_verts_per_mesh()[:, None, None]
            self._faces = require(self._faces, inside, "faces must index the vertices of their own mesh")

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Meshes":
        other = self._copy()
        other._coords, other._faces = self._coords.map(change), change(self._faces)
        other._normals = self._normals and self._normals.map(change)
        return other

    def _select(self, items: Sequence[int]) -> "Meshes":
        lists = self.verts_list(), self.faces_list(), self._normals and self._normals.items()
        chosen: list[Any] = [rows and [rows[n] for n in items] for rows in lists]
        return Meshes(chosen[0], chosen[1], verts_normals=chosen[2])

    def _topology(self) -> Topology:
        return remembered_topology(self._faces, self._coords.shape[1])

    def _real_faces(self) -> Tensor:
        return self._faces[..., 0] >= 0

    def _edges(self) -> Tensor:
        return self._topology().edges

    def _packed(self, cells: Tensor) -> Tensor:
        return (cells + self.mesh_to_verts_packed_first_idx()[:, None, None])[cells[..., 0] >= 0]

    @property
    def valid(self) -> Tensor:
        return (self.num_verts_per_mesh() > 0) & (self.num_faces_per_mesh() > 0)

    @property
    def equisized(self) -> bool:
        return self._coords.even and len(self.num_faces_per_mesh().unique()) <= 1

    def isempty(self) -> bool:
        return not self.valid.any()

    def verts_list(self) -> list[Tensor]:
        return self._coords.items()

    def verts_packed(self) -> Tensor:
        return self._coords.packed()

    def verts_padded(self) -> Tensor:
        return self._coords.padded()

    def num_verts_per_mesh(self) -> Tensor:
        return self._coords.counts()

    def mesh_to_verts_packed_first_idx(self) -> Tensor:
        return first_rows(self.num_verts_per_mesh())

    def verts_packed_to_mesh_idx(self) -> Tensor:
        return self._coords.real().nonzero()[:, 0]

    def verts_padded_to_packed_idx(self) -> Tensor:
        return self._coords.real().flatten().nonzero()[:, 0]

    def faces_list(self) -> list[Tensor]:
        return [faces[real] for faces, real in zip(self._faces, self._real_faces())]

    def faces_packed(self) -> Tensor:
        return self._packed(self._faces)

    def faces_padded(self) -> Tensor:
        return self._faces

    def num_faces_per_mesh(self) -> Tensor:
        return self._real_faces().sum(1)

    def mesh_to_faces_packed_first_idx(self) -> Tensor:
        return first_rows(self.num_faces_per_mesh())

    def faces_packed_to_mesh_idx(self) -> Tensor:
        return self._real_faces().nonzero()[:, 0]

    def edges_packed(self) -> Tensor:
        return self._packed(self._edges())

    def num_edges_per_mesh(self) -> Tensor:
        return (self._edges()[..., 0] >= 0).sum(1)

    def mesh_to_edges_packed_first_idx(self) -> Tensor:
        return first_rows(self.num_edges_per_mesh())

    def edges_packed_to_mesh_idx(self) -> Tensor:
        return (self._edges()[..., 0] >= 0).nonzero()[:, 0]

    def faces_packed_to_edges_packed(self) -> Tensor:
        local = self._topology().face_edges
        packed = local + self.mesh_to_edges_packed_first_idx()[:, None, None]
        return packed.masked_fill(local < 0, -1)[self._real_faces()]

    def faces_areas_packed(self) -> Tensor:
        return length(area_vectors(self.verts_packed()[self.faces_packed()]))

    def faces_normals_padded(self) -> Tensor:
        return face_normals(self.verts_padded(), self._faces)

    def faces_normals_packed(self) -> Tensor:
        return self.faces_normals_padded()[self._real_faces()]

    def faces_normals_list(self) -> list[Tensor]:
        return [normals[real] for normals, real in zip(self.faces_normals_padded(), self._real_faces())]

    def has_verts_normals(self) -> bool:
        return self._normals is not None

    def _verts_normals(self) -> Ragged:
        return self._normals or self._coords.holding(vertex_normals(self.verts_padded(), self._faces))

    def verts_normals_list(self) -> list[Tensor]:
        return self._verts_normals().items()

    def verts_normals_packed(self) -> Tensor:
        return self._verts_normals().packed()

    def verts_normals_padded(self) -> Tensor:
        return self._verts_normals().padded()

    def get_mesh_verts_faces(self, index: int) -> tuple[Tensor, Tensor]:
        return self.verts_list()[index], self.faces_list()[index]

    def offset_verts_(self, vert_offsets_packed: Tensor) -> "Meshes":
        self._coords = self._coords.offset(vert_offsets_packed)
        if vert_offsets_packed.ndim > 1:
            self._normals = None
        return self

    def offset_verts(self, vert_offsets_packed: Tensor) -> "Meshes":
        return self._copy().offset_verts_(vert_offsets_packed)

    def scale_verts_(self, scale: float | Tensor) -> "Meshes":
        self._coords = self._coords.scaled(scale)
        return self

    def scale_verts(self, scale: float | Tensor) -> "Meshes":
        return self._copy().scale_verts_(scale)

    def update_padded(self, new_verts_padded: Tensor) -> "Meshes":
        other = self._copy()
        other._coords = Ragged("new_verts_padded", new_verts_padded, 3, self._coords)
        other._normals = None
        return other


def join_meshes_as_batch(meshes: Sequence[Meshes], include_textures: bool = True) -> Meshes:
    """One batch that holds the meshes of several."""
    if hasattr(meshes, "verts_list"):
        raise ValueError("meshes must be a list of Meshes, got a single Meshes")
    textures = next((batch.textures for batch in meshes if batch.textures is not None), None)
    verts = [item for batch in meshes for item in batch.verts_list()]
    faces = [item for batch in meshes for item in batch.faces_list()]
    return Meshes(verts, faces, textures if include_textures else None)


def padded_mesh(meshes: Any) -> tuple[Tensor, Tensor]:
    """The padded vertices and faces of our `Meshes` or pytorch3d's."""
    if not hasattr(meshes, "faces_padded"):
        raise TypeError(f"meshes must be a Meshes, got {type(meshes).__name__}")
    return meshes.verts_padded(), meshes.faces_padded().long()
