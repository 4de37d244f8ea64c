"""Objects that hold tensors, and so are parts of any module that keeps them.

torch writes to a module's buffers in place, and tells nobody: DistributedDataParallel and weight averaging
do. So nothing that was made from a buffer is trusted once torch has had that buffer.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from geomtaichi import stored

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identical(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have the same shape, dtype, device and bits."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device) or a.is_meta:
        return False
    bits = _BITS[a.element_size()]
    return torch.equal(a.detach().view(bits), b.detach().view(bits))


class Holder(nn.Module):
    """Its tensors are buffers, or parameters if they were given as such."""

    _borrows = False  # Whether they are the caller's own tensors, and not copies.
    _exposed = False  # Whether torch has had them.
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
        """Called when a module has converted or loaded the tensors."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self._exposed = True  # A parent reaches our buffers this way.
        return super().named_modules(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        self._exposed = True
        return super().named_buffers(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._exposed = True
        super()._save_to_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = list(self._buffers.values())
        super()._apply(fn, recurse)
        self._converted |= any(old is not new for old, new in zip(before, self._buffers.values()))
        self._follow()
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, strict: bool, *more: Any) -> None:
        absent = stored.predates_modules(state, prefix, metadata)
        if absent and self._converted:
            warnings.warn(
                f"the checkpoint has nothing for {prefix[:-1] or self}, which keeps the tensors that it had "
                "when the module was converted. If it should follow a loaded buffer, load before converting",
                stacklevel=2,
            )
        # torch loads into copies, so that the caller's tensors stay as they are.
        before = {name: x for name, x in self._buffers.items() if x is not None and prefix + name in state}
        self._buffers.update({name: x.detach().clone() for name, x in before.items()})
        super()._load_from_state_dict(state, prefix, metadata, strict and not absent, *more)
        assigned = metadata.get("assign_to_params_buffers", False)
        for name, old in before.items():
            loaded = self._held(name)
            if assigned and not self._borrows:
                self._buffers[name] = loaded.detach().clone()
            elif not assigned and identical(old, loaded):  # As when the module's own buffer was just loaded.
                self._buffers[name] = old
        self._follow()


def _shield_borrowed(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """DistributedDataParallel copies rank 0's buffers over the others'. Have it pass over the callers' own
    tensors, unless the model has registered them itself."""
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or name != "module" or model is None:
        return
    borrowed: set[int] = set()
    registered: set[int] = set()
    for module in model.modules():
        borrows = isinstance(module, Holder) and module._borrows
        (borrowed if borrows else registered).update(map(id, module.buffers(recurse=False)))
    borrowed -= registered
    parent.parameters_to_ignore.update(key for key, x in model.named_buffers() if id(x) in borrowed)


nn.modules.module.register_module_module_registration_hook(_shield_borrowed)
