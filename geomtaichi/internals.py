"""Every private name of torch that the package uses. None has a public equivalent."""

import functools
from typing import Any

import torch


def _private(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise ImportError(
            f"geomtaichi needs torch.{path}, which torch {torch.__version__} does not have; "
            "upgrade geomtaichi, or install an older torch"
        ) from None


# torch.func
transforms_active = _private("_C._are_functorch_transforms_active")
is_wrapped = _private("_C._functorch.is_functorch_wrapped_tensor")
unwrap_if_dead = _private("_C._functorch.unwrap_if_dead")

# The older vmap behind `vectorize=True`
is_legacy_batched = _private("_C._functorch.is_legacy_batchedtensor")
add_batch_dim, remove_batch_dim = _private("_add_batch_dim"), _private("_remove_batch_dim")

# The dispatcher
dispatch_modes = _private("_C._len_torch_dispatch_stack")
below_autograd = _private("_C._AutoDispatchBelowAutograd")
is_zero_tensor = _private("Tensor._is_zerotensor")

forward_mode = _private("autograd.forward_ad._set_fwd_grad_enabled")
pytree = _private("utils._pytree")
_private("autograd.forward_ad._current_level")


def dual_level_open() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def run_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that it spends importing Dynamo."""
    function._dynamo_marked_constant = True
    return function
