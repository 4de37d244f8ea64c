"""Every private name of torch that the package uses. None has a public equivalent.

If torch drops one, only the feature that needs it fails. Those that every call uses have a stand-in.
"""

import functools
from typing import Any

import torch


def _private(path: str, stand_in: Any = None) -> Any:
    def missing(*args: Any) -> Any:
        raise RuntimeError(
            f"this needs torch.{path}, which torch {torch.__version__} does not have; "
            "upgrade geomtaichi, or install an older torch"
        )

    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return stand_in or missing


# torch.func. Where a wrong "no" would give a wrong result, ask `maybe_transformed`.
transforms_active = _private("_C._are_functorch_transforms_active", lambda: False)
maybe_transformed = _private("_C._are_functorch_transforms_active", lambda: True)
is_wrapped = _private("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: True)
unwrap_if_dead = _private("_C._functorch.unwrap_if_dead", lambda tensor: tensor)

# The older vmap behind `vectorize=True`
is_legacy_batched = _private("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
add_batch_dim, remove_batch_dim = _private("_add_batch_dim"), _private("_remove_batch_dim")

# The dispatcher. Where a wrong "no" would give a wrong result, ask `maybe_watched`.
dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: False)
maybe_watched = _private("_C._len_torch_dispatch_stack", lambda: True)
below_autograd = _private("_C._AutoDispatchBelowAutograd")
is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: not tensor.data_ptr())
has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key", lambda name, key: True)

forward_mode = _private("autograd.forward_ad._set_fwd_grad_enabled")
tree_map = _private("utils._pytree.tree_map")


def dual_level_open() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def run_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that it spends importing Dynamo."""
    function._dynamo_marked_constant = True
    return function
