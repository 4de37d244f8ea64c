"""Batches of tensors of unequal length, and what `Meshes` and `Pointclouds` have in common."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.core.checks import check_count, check_shape
from geomtaichi.core.gathers import leading_rows
from geomtaichi.stored import stamped, upgraded

B = TypeVar("B", bound="Batch")


def first_rows(counts: Tensor) -> Tensor:
    """Where each item starts, once items of `counts` (N,) rows are packed."""
    return counts.cumsum(0) - counts


class Ragged:
    """N tensors (P_n, C), seen as a list, packed end to end, or padded.

    It keeps what it was given and derives the other views on each call, so none goes stale.
    """

    def __init__(self, name: str, data: Any, width: int | str, like: "Ragged | None" = None) -> None:
        self.data: Tensor | list[Tensor]
        # None if every row of a tensor counts: a list would make torch.compile fix the batch size.
        self.sizes: list[int] | None = None
        if isinstance(data, list | tuple) and data:
            self.data = [self._item(f"{name}[{n}]", item, width) for n, item in enumerate(data)]
            self.sizes = [item.shape[0] for item in self.data]
            if len({item.device for item in self.data}) > 1:
                raise ValueError(f"all of {name} must be on the same device")
        elif isinstance(data, list | tuple):
            self.data = torch.zeros(0, 0, width if isinstance(width, int) else 0)
        else:
            check_shape(name, data, "N", "P", width, batched=False)
            self.data = data
        if like is not None and self.sizes is None and self.shape == like.shape:
            self.sizes = like.sizes
        elif like is not None and like.rows != self.rows:
            raise ValueError(f"{name} must have {like.rows} rows in its batch items, got {self.rows}")

    @staticmethod
    def _item(name: str, item: Tensor, width: int | str) -> Tensor:
        if isinstance(item, Tensor) and item.shape == (0,) and isinstance(width, int):
            return item.reshape(0, width)
        check_shape(name, item, "P", width, batched=False)
        return item

    @property
    def device(self) -> torch.device:
        return (self.data if isinstance(self.data, Tensor) else self.data[0]).device

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, P) of the padded view."""
        return self.data.shape[:2] if isinstance(self.data, Tensor) else (len(self.data), max(self.rows))

    @property
    def rows(self) -> list[int]:
        return [self.shape[1]] * self.shape[0] if self.sizes is None else self.sizes

    @property
    def even(self) -> bool:
        return self.sizes is None or all(size == self.sizes[0] for size in self.sizes)

    def counts(self) -> Tensor:
        if self.sizes is None:
            return torch.full(self.shape[:1], self.shape[1], device=self.device)
        return torch.tensor(self.sizes, dtype=torch.int64, device=self.device)

    def real(self) -> Tensor:
        """A mask (N, P) of the padded view's real rows."""
        return leading_rows(self.counts(), self.shape[1])

    def items(self) -> list[Tensor]:
        if isinstance(self.data, Tensor):
            return [item[:size] for item, size in zip(self.data, self.rows)]
        return list(self.data)

    def packed(self) -> Tensor:
        if isinstance(self.data, Tensor) and self.even:
            return self.data.flatten(0, 1)
        items = self.items()
        return items[0] if len(items) == 1 else torch.cat(items)

    def padded(self, fill: int = 0) -> Tensor:
        if isinstance(self.data, Tensor):
            return self.data
        if len(self.data) == 1:
            return self.data[0][None]
        most = self.shape[1]
        return torch.stack([pad(item, (0, 0, 0, most - len(item)), value=fill) for item in self.data])

    def holding(self, data: Tensor | list[Tensor]) -> "Ragged":
        """Other values with the same sizes."""
        other = object.__new__(Ragged)  # torch 2.10 cannot compile `copy.copy`.
        other.data = data if self.shape[0] else self.data
        other.sizes = self.sizes if isinstance(data, Tensor) else self.rows
        return other

    def map(self, change: Callable[[Tensor], Tensor]) -> "Ragged":
        return self.holding(change(self.data) if isinstance(self.data, Tensor) else [*map(change, self.data)])

    def offset(self, offsets: Tensor) -> "Ragged":
        packed = self.packed()
        if offsets.shape not in (packed.shape, (3,)):
            raise ValueError(
                f"offsets must have shape {tuple(packed.shape)} or (3,), got {tuple(offsets.shape)}"
            )
        moved = packed + offsets
        if self.sizes is None:
            return self.holding(moved.reshape(*self.shape, 3))
        return self.holding([moved] if len(self.sizes) == 1 else list(moved.split(self.sizes)))

    def scaled(self, scale: float | Tensor) -> "Ragged":
        if not isinstance(scale, Tensor) or scale.ndim == 0:
            return self.map(lambda rows: rows * scale)
        if len(scale) != self.shape[0]:
            raise ValueError(f"scale must be a number or have {self.shape[0]} rows, got {len(scale)}")
        return self.holding([item * factor for item, factor in zip(self.items(), scale)])

    def bounds(self) -> Tensor:
        return torch.stack([torch.stack([item.amin(0), item.amax(0)], 1) for item in self.items()])


class Batch:
    """Indexing, copying and moving, for a structure whose coordinates are `_coords`."""

    _coords: Ragged

    def _map(self: B, change: Callable[[Tensor], Tensor]) -> B:
        """A copy with `change` applied to every tensor."""
        raise NotImplementedError

    def _select(self: B, items: Sequence[int]) -> B:
        """A new batch of these items."""
        raise NotImplementedError

    def _copy(self: B) -> B:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return stamped({name: vars(x) if isinstance(x, Ragged) else x for name, x in vars(self).items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(self, state))
        for name in "_coords", "_normals", "_features":
            if (fields := getattr(self, name, None)) is not None:
                setattr(self, name, object.__new__(Ragged))
                vars(getattr(self, name)).update(fields)

    @property
    def device(self) -> torch.device:
        return self._coords.device

    def __repr__(self) -> str:
        return f"{type(self).__name__}(padded={tuple(self._coords.padded().shape)}, device={self.device})"

    def __len__(self) -> int:
        return self._coords.shape[0]

    def __getitem__(self: B, index: int | slice | list[int] | Tensor) -> B:
        chosen = torch.arange(len(self))[index.cpu() if isinstance(index, Tensor) else index]
        return self._select(chosen.reshape(-1).tolist())

    def extend(self: B, N: int) -> B:
        """Each item repeated N times."""
        check_count("N", N, 1)
        return self._select([n for n in range(len(self)) for _ in range(N)]).clone()

    def split(self: B, split_sizes: list[int]) -> list[B]:
        return [self[part] for part in torch.arange(len(self)).split(split_sizes)]

    def get_bounding_boxes(self) -> Tensor:
        """(N, 3, 2): the least and greatest value of each coordinate."""
        return self._coords.bounds()

    def clone(self: B) -> B:
        return self._map(Tensor.clone)

    def detach(self: B) -> B:
        return self._map(Tensor.detach)

    def to(self: B, device: torch.device | str, copy: bool = False) -> B:
        if not copy and torch.device(device) == self.device:
            return self
        return self._map(lambda tensor: tensor.to(device, copy=copy))

    def cpu(self: B) -> B:
        return self.to("cpu")

    def cuda(self: B) -> B:
        return self.to("cuda")
