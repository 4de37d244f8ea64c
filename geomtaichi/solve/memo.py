"""Keep what was made from some tensors for as long as the same tensors come back."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from geomtaichi.core.modules import identical

T = TypeVar("T")


class Memo:
    """One result for each key. Tensors are known by identity, so they must be ones that nobody writes to."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Sequence[Any], Any]] = {}
        self._snapshots: dict[Hashable, Tensor] = {}

    def get(self, key: Hashable, inputs: Sequence[Any], make: Callable[[], T]) -> T:
        inputs = (*inputs, torch.is_inference_mode_enabled())  # Autograd refuses what that mode made.
        old = self._kept.get(key, ((), None))[0]
        if len(old) != len(inputs) or not all(map(_same, old, inputs)):
            self._kept.pop(key, None)  # So that the old result and the new are not in memory at once.
            self._kept[key] = inputs, make()
        return self._kept[key][1]

    def snapshot(self, key: Hashable, tensor: Tensor) -> Tensor:
        """A copy of a tensor that others may write to: the same copy for as long as the values stay."""
        copy = self._snapshots.get(key)
        if copy is None or not identical(copy, tensor):
            copy = self._snapshots[key] = tensor.clone()
        return copy


def _same(a: Any, b: Any) -> bool:
    return a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b
