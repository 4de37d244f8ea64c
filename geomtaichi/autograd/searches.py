"""Builds and searches. They have no derivative, so their Function is there for vmap alone."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.autograd.operator import Operator
from geomtaichi.core import torch_internals
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.value_checks import checked_cells, checked_lengths
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.launch import LIMIT
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.tree.layout import Kept
from geomtaichi_kernels.tree.source import IndexOutOfRange

_INPUTS = len(Inputs._fields)


class Constant(torch.autograd.Function):
    @staticmethod
    def forward(run: Callable[..., tuple[Tensor, ...]], *tensors: Any) -> tuple[Tensor, ...]:
        return run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(Constant, info.batch_size, dims, *args)


def constant(
    name: str, allocate: Callable[..., list[Tensor]], fill: Callable[..., None]
) -> Callable[..., Any]:
    """An `Operator` whose results have no derivative, as a function of `(options, *tensors)`."""

    def explained(*arguments: Any) -> None:
        try:
            fill(*arguments)
        except IndexOutOfRange as error:
            raise _explanation(*error.args) from None

    def entry(options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        # Under torch.compile, a tensor can carry a tangent while no dual level seems to be open.
        dual = torch_internals.dual_level_open() or torch_internals.maybe_transformed()
        constants = [t.detach() if t is not None and (dual or t.requires_grad) else t for t in tensors]
        return apply(Constant, partial(operator, options), *constants)

    operator = Operator(name, allocate, explained, entry)
    return entry


def open_ended(like: Tensor, batch: tuple[int, ...], width: int, dtype: Any, most: int = LIMIT) -> Tensor:
    """A result (..., N, width) whose N depends on the data. Only a tracer keeps it; `fill` replaces it."""
    count: Any = 0
    if like.untyped_storage().device.type == "meta":
        # The bound lets later size checks pass without the value.
        bound = max(2, min(int(most), LIMIT // (8 * width * max(1, int(prod(batch))))))
        count = torch.library.get_ctx().new_dynamic_size(max=bound)
    return like.new_empty((*batch, count, width), dtype=dtype)


def item_by_item(
    name: str, run: Callable[..., Sequence[Tensor]], allocate: Callable[..., list[Tensor]]
) -> Callable[..., tuple[Tensor, ...]]:
    """A `constant` from `run(backend, *tensors, *options)`, for which every tensor has two axes.

    In a batch, rows of -1 pad its results. It is called as `(options, *tensors)`.
    """

    def fill(backend: Backend, batch: Any, inputs: list[Any], results: list[Tensor], *options: Any) -> None:
        expanded = [x.expand(*batch, -1, -1) for x in inputs]
        items = [run(backend, *(x[at] for x in expanded), *options) for at in product(*map(range, batch))]
        for place, parts in enumerate(zip(*items)):
            padded = pad_sequence(list(parts), batch_first=True, padding_value=-1)
            results[place] = padded.view(*batch, *padded.shape[1:])

    entry = constant(name, allocate, fill)
    return graph_leaf(lambda options, *tensors: entry(options, *tensors))


def _explanation(verts: Tensor, faces: Tensor | None, lengths: Tensor | None) -> Exception:
    """A kernel has refused an index. Find it again the slow way, for the message."""
    try:
        if faces is not None:
            checked_cells("faces", faces, 3, verts)
        if lengths is not None:
            checked_lengths("lengths", lengths, verts)
    except ValueError as error:
        return error
    return RuntimeError("faces or lengths changed during the call")


def search_with(name: str, probe: type[Probe]) -> Callable[..., tuple[Tensor, Tensor]]:
    """A function that gives the probe's hits and index. It takes the fields of `Inputs`, `k`, and the
    fields of a `Kept` tree as `kept`, all with equally many batch axes."""

    def allocate(batch: tuple[int, ...], tensors: Sequence[Any], k: int) -> list[Tensor]:
        return probe.allocate(Inputs(*tensors[:_INPUTS]), batch, k)

    def fill(backend: Backend, batch: Any, inputs: list[Any], results: list[Tensor], k: int) -> None:
        kept = Kept(*inputs[_INPUTS:]) if len(inputs) > _INPUTS else None
        probe.run(backend, Inputs(*inputs[:_INPUTS]), kept, k, *results)

    run = constant(name, allocate, fill)

    @graph_leaf
    def search(
        queries: Tensor, targets: Tensor, *, k: int = 1, kept: Sequence[Tensor] = (), **more: Any
    ) -> Any:
        return run((k,), *Inputs(queries, targets, **more), *kept)

    return search
