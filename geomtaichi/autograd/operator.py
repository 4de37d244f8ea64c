"""Kernel launches as torch operators, so that torch.compile and linearize can trace them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.batch import compact

_LIBRARY = torch.library.Library("geomtaichi", "FRAGMENT")
_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}


class Operator:
    """Tensors (or None) and numeric options in, new tensors out.

    All tensors have the same number of batch axes, which broadcast; the first has two more axes.
    `shapes(options, *tensors)` allocates the results, and `fill(backend, inputs, results, *options)`
    writes them from contiguous inputs.
    """

    def __init__(self, name: str, shapes: Callable[..., list[Tensor]], fill: Callable[..., None]) -> None:
        self.shapes, self.fill = shapes, fill
        _LIBRARY.define(f"{name}(Tensor?[] tensors, Scalar[] options) -> Tensor[]")
        _LIBRARY.impl(name, self.run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # Our Functions see to that.
        torch.library.register_fake(
            f"geomtaichi::{name}", lambda t, options: shapes(options, *t), lib=_LIBRARY
        )
        self.traceable = getattr(torch.ops.geomtaichi, name).default

    def run(self, tensors: Sequence[Any], options: Sequence[Any]) -> list[Tensor]:
        first = tensors[0]
        rank = first.ndim - 2
        with backend.lock:
            active = backend.active(first.device)
            results = self.shapes(options, *tensors)
            self.fill(active, [compact(active, rank, tensor) for tensor in tensors], results, *options)
        return results

    def __call__(self, options: Sequence[Any], *tensors: Any) -> tuple[Tensor, ...]:
        watched = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
        if watched or not _ORDINARY.issuperset(map(type, tensors)) or tensors[0].is_meta:
            return tuple(self.traceable(tensors, options))
        return tuple(self.run(tensors, options))  # The dispatcher costs as much as a small kernel.
