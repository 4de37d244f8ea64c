"""The one way to apply a Function, and the one vmap rule.

A Function here takes a first argument that is not a tensor, then tensors or None, and returns a
tuple. The tensors have equally many batch axes in front, so vmap just adds one more.
"""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.core import torch_internals
from geomtaichi.core.torch_internals import is_legacy_batched


def apply(function: Any, settings: Any, *tensors: Any) -> tuple[Tensor, ...]:
    """`function.apply`, skipped if nothing would record it."""
    recorded = False
    for tensor in tensors:
        if tensor is not None:
            if is_legacy_batched(tensor):
                return _apply_legacy(function, settings, tensors)
            recorded = recorded or tensor.requires_grad
    if torch_internals.maybe_transformed():
        return function.apply(settings, *tensors)
    # A tensor can outlive the transform that wrapped it, as those saved by torch.func.vjp do.
    tensors = tuple([t if t is None else torch_internals.unwrap_if_dead(t) for t in tensors])
    if torch_internals.dual_level_open() or (recorded and torch.is_grad_enabled()):
        # Function.apply would first bind default arguments, which is slower than a small launch.
        return super(torch.autograd.Function, function).apply(settings, *tensors)
    return function.forward(settings, *tensors)


def vmap_rule(function: Any, size: int, dims: tuple[int | None, ...], settings: Any, *tensors: Any) -> Any:
    """Make the mapped axis the first batch axis.

    An unmapped tensor is expanded, which copies nothing: a launch sees its zero stride, and reads or
    builds it once. Its gradient still gets the full shape.
    """
    moved = [
        t if t is None else t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(tensors, dims[1:])
    ]
    results = apply(function, settings, *moved)
    return results, (0,) * len(results)


def _apply_legacy(function: Any, settings: Any, tensors: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """`torch.autograd.functional` vectorises with an older vmap, which ignores Function.vmap."""
    dims = [0 if t is not None and is_legacy_batched(t) else None for t in tensors]
    plain = [
        t if dim is None else torch_internals.remove_batch_dim(t, 1, 1, 0) for t, dim in zip(tensors, dims)
    ]
    if any(t is not None and is_legacy_batched(t) for t in plain):
        raise NotImplementedError("vectorize=True cannot be nested around geomtaichi; use torch.func instead")
    results, _ = vmap_rule(function, len(plain[dims.index(0)]), (None, *dims), settings, *plain)
    return tuple(torch_internals.add_batch_dim(result, 0, 1) for result in results)
