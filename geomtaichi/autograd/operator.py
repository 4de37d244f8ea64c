"""Kernel launches as torch operators, so that tracers can record them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.core import torch_internals
from geomtaichi.core.tracing import define
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.batch import leading
from geomtaichi_kernels.runtime.launch import LIMIT, check_size
from geomtaichi_kernels.runtime.replay import planned

_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}


class Operator:
    """Tensors (or None) and numeric options in, new tensors out.

    All tensors have equally many batch axes, which broadcast to `batch`; the first has two more axes.
    `allocate(batch, tensors, *options)` makes the results, `fill(backend, batch, inputs, results, *options)`
    writes them from contiguous inputs, and `entry(options, *tensors)` applies the operator's Function.
    """

    def __init__(
        self,
        name: str,
        allocate: Callable[..., list[Tensor]],
        fill: Callable[..., None],
        entry: Callable[..., Any],
    ) -> None:
        self.allocate, self.fill = allocate, fill
        self.traceable = define(
            f"{name}(Tensor?[] tensors, Scalar[] options) -> Tensor[]",
            self.run,
            lambda tensors, options: allocate(leading(tensors[0].ndim - 2, *tensors), tensors, *options),
            lambda tensors, options: list(entry(tuple(options), *tensors)),
        )

    def run(self, tensors: Sequence[Any], options: Sequence[Any]) -> list[Tensor]:
        if torch.compiler.is_dynamo_compiling():  # After a graph break, it enters every function that runs.
            return torch.compiler.disable(self.run)(tensors, options)
        rank = tensors[0].ndim - 2
        batch = leading(rank, *tensors)
        with backend.active(tensors[0].device) as active:
            inputs = [t if t is None else _compact(t, rank) for t in tensors]
            # A result may have the shape of an expanded tensor, which its compact form no longer shows.
            shapes = [t.shape for t in tensors if t is not None] if rank else ()
            return planned(
                active,
                (self, *options, *shapes),
                inputs,
                lambda: self.allocate(batch, tensors, *options),
                lambda results: self.fill(active, batch, inputs, results, *options),
            )

    def __call__(self, options: Sequence[Any], *tensors: Any) -> tuple[Tensor, ...]:
        watched = torch_internals.maybe_watched() or torch.jit.is_tracing()
        if watched or not _ORDINARY.issuperset(map(type, tensors)) or tensors[0].is_meta:
            return tuple(self.traceable(tensors, options))
        return tuple(self.run(tensors, options))  # The dispatcher costs as much as a small kernel.


def _compact(tensor: Tensor, rank: int) -> Tensor:
    """The tensor made contiguous, with each expanded batch axis back at size one."""
    if not tensor.is_contiguous():
        for axis in range(rank):
            if tensor.stride(axis) == 0 and tensor.shape[axis] > 1:
                tensor = tensor.narrow(axis, 0, 1)
    if tensor.numel() > LIMIT:
        check_size(tensor.shape)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if torch_internals.is_zero_tensor(tensor):  # A zero tangent has no memory.
        return torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)
    return tensor.contiguous()
