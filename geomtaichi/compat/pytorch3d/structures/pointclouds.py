"""A batch of point clouds."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from geomtaichi.compat.pytorch3d.normals import estimate_pointcloud_normals
from geomtaichi.compat.pytorch3d.structures.ragged import Batch, Ragged, first_rows

Rows = Tensor | Sequence[Tensor]


class Pointclouds(Batch):
    """N clouds, from a list of (P_n, 3) tensors or one (N, P, 3). Normals and features have the same rows."""

    def __init__(self, points: Rows, normals: Rows | None = None, features: Rows | None = None) -> None:
        self._coords = Ragged("points", points, 3)
        self._normals = self._extra("normals", normals, 3)
        self._features = self._extra("features", features, "C")

    def _extra(self, name: str, rows: Rows | None, width: int | str) -> Ragged | None:
        return None if rows is None else Ragged(name, rows, width, self._coords)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Pointclouds":
        other = self._copy()
        other._coords = self._coords.map(change)
        other._normals = self._normals and self._normals.map(change)
        other._features = self._features and self._features.map(change)
        return other

    def _select(self, items: Sequence[int]) -> "Pointclouds":
        lists = self.points_list(), self.normals_list(), self.features_list()
        chosen: list[Any] = [rows and [rows[n] for n in items] for rows in lists]
        return Pointclouds(*chosen)

    @property
    def equisized(self) -> bool:
        return self._coords.even

    @property
    def valid(self) -> Tensor:
        return self.num_points_per_cloud() > 0

    def isempty(self) -> bool:
        return not any(self._coords.rows)

    def points_list(self) -> list[Tensor]:
        return self._coords.items()

    def points_packed(self) -> Tensor:
        return self._coords.packed()

    def points_padded(self) -> Tensor:
        return self._coords.padded()

    def normals_list(self) -> list[Tensor] | None:
        return self._normals.items() if self._normals else None

    def normals_packed(self) -> Tensor | None:
        return self._normals.packed() if self._normals else None

    def normals_padded(self) -> Tensor | None:
        return self._normals.padded() if self._normals else None

    def features_list(self) -> list[Tensor] | None:
        return self._features.items() if self._features else None

    def features_packed(self) -> Tensor | None:
        return self._features.packed() if self._features else None

    def features_padded(self) -> Tensor | None:
        return self._features.padded() if self._features else None

    def num_points_per_cloud(self) -> Tensor:
        return self._coords.counts()

    def cloud_to_packed_first_idx(self) -> Tensor:
        return first_rows(self._coords.counts())

    def packed_to_cloud_idx(self) -> Tensor:
        return self._coords.real().nonzero()[:, 0]

    def padded_to_packed_idx(self) -> Tensor:
        return self._coords.real().flatten().nonzero()[:, 0]

    def get_cloud(self, index: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        cloud = self[index]
        return cloud.points_packed(), cloud.normals_packed(), cloud.features_packed()

    def offset_(self, offsets_packed: Tensor) -> "Pointclouds":
        self._coords = self._coords.offset(offsets_packed)
        return self

    def offset(self, offsets_packed: Tensor) -> "Pointclouds":
        return self._copy().offset_(offsets_packed)

    def scale_(self, scale: float | Tensor) -> "Pointclouds":
        self._coords = self._coords.scaled(scale)
        return self

    def scale(self, scale: float | Tensor) -> "Pointclouds":
        return self._copy().scale_(scale)

    def estimate_normals(
        self, neighborhood_size: int = 50, disambiguate_directions: bool = True, assign_to_self: bool = False
    ) -> Tensor:
        normals = estimate_pointcloud_normals(self, neighborhood_size, disambiguate_directions)
        if assign_to_self:
            self._normals = self._extra("normals", normals, 3)
        return normals

    def update_padded(
        self,
        new_points_padded: Tensor,
        new_normals_padded: Tensor | None = None,
        new_features_padded: Tensor | None = None,
    ) -> "Pointclouds":
        other = self._copy()
        other._coords = Ragged("new_points_padded", new_points_padded, 3, self._coords)
        other._normals = self._extra("new_normals_padded", new_normals_padded, 3) or self._normals
        other._features = self._extra("new_features_padded", new_features_padded, "C") or self._features
        return other
