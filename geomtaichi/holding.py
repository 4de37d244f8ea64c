"""Objects that hold tensors, and so are parts of any module that keeps them."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Holder(nn.Module):
    """Its tensors are buffers, or parameters if they were given as such."""

    _converted = False

    def _begin(self) -> None:
        """`Module.__init__`, called in the one way that torch.compile can follow."""
        super().__init__()

    def _hold(self, name: str, tensor: Tensor | None) -> None:
        stores: Any = self._buffers, self._parameters
        own, other = stores[::-1] if isinstance(tensor, nn.Parameter) else stores
        if name in other:
            del other[name]
        own[name] = tensor

    def _held(self, name: str) -> Any:
        return self._buffers[name] if name in self._buffers else self._parameters[name]

    def _follow(self) -> None:
        """Called when a module has replaced the tensors, or written to them."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = list(self._buffers.values())
        super()._apply(fn, recurse)
        self._converted |= any(old is not new for old, new in zip(before, self._buffers.values()))
        self._follow()
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, strict: bool, *more: Any) -> None:
        """Checkpoints from releases in which these were no modules lack their tensors."""
        stored = any(key.startswith(prefix) for key in state)
        if not stored and self._converted:
            warnings.warn(
                f"the checkpoint has nothing for {prefix[:-1] or self}, which keeps the tensors that it had "
                "when the module was converted. If it should follow a loaded buffer, load before converting",
                stacklevel=2,
            )
        super()._load_from_state_dict(state, prefix, metadata, strict and stored, *more)
        self._follow()
