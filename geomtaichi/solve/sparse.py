"""A sparse matrix whose products are differentiable, in the vector and in the entries, to any order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from geomtaichi.autograd.batching import apply, vmap_rule
from geomtaichi.autograd.derivatives import SavesArguments
from geomtaichi.core import torch_internals
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.tracing import recording_graph
from geomtaichi.solve.memo import Memo
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.batch import leading
from geomtaichi_kernels.sparse import matrix as kernels


class Layout(NamedTuple):
    """All of a `Sparse` that is not a tensor."""

    shape: tuple[int, int]  # R rows, and N nodes of three unknowns
    patterns: Memo  # The sorted entries, which may serve many matrices.
    matrices: Memo  # This one's values in that order.


class Sparse(NamedTuple):
    """E entries. The tensors have equally many batch axes, which broadcast.

    A general matrix has three derivatives in an entry, and maps (..., N, 3) to (..., R, 1). An isotropic one
    has a multiple of the identity, and maps to (..., R, 3).
    """

    layout: Layout
    rows: Tensor  # (..., E)
    columns: Tensor  # (..., E), with -1 for padding
    values: Tensor  # (..., E, 3) or (..., E, 1)

    @staticmethod
    def of(
        rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int], patterns: Memo | None = None
    ) -> "Sparse":
        return Sparse(Layout(shape, patterns or Memo(), Memo()), rows, columns, values)

    def with_values(self, values: Tensor) -> "Sparse":
        return Sparse.of(self.rows, self.columns, values, self.layout.shape, self.layout.patterns)

    def times(self, x: Tensor, transposed: bool = False) -> Tensor:
        return apply(Product, (self.layout, transposed), self.rows, self.columns, self.values, x)[0]

    def outer(self, y: Tensor, x: Tensor) -> Tensor:
        """The gradient of y . (matrix x) in the values."""
        products = take_rows(y, self.rows) * take_rows(x, self.columns)
        return products if self.values.shape[-1] == 3 else products.sum(-1, keepdim=True)

    def packed(self, active: backend.Backend, batch: tuple[int, ...]) -> kernels.Matrix:
        """For the kernels, which see `batch` as one axis."""
        shape, patterns, matrices = self.layout
        plan = shape, batch, active.variant

        def pack() -> kernels.Matrix:
            rows, columns, values = (slots(tensor, batch) for tensor in self[1:])
            count = max(rows.shape[0], columns.shape[0], values.shape[0])
            pattern = patterns.get(
                ("sorted", values.shape[-1]),
                (self.rows, self.columns, plan, count),
                lambda: kernels.sort(active, rows, columns, shape, count),
            )
            return kernels.pack(active, pattern, values)

        return matrices.get("packed", (self.rows, self.columns, self.values, plan), pack)


class Linked(NamedTuple):
    """A matrix A + B C, stored as the `whole` matrix [[A, B], [C, 0]].

    Its last nodes are `links`, and its last three rows for each of them say how they follow the other nodes.
    """

    whole: Sparse
    links: int = 0

    def _parts(self, matrix: Sparse, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
        """A product's own rows, and the links' rows as the next product takes them."""
        result, size = matrix.times(x, transposed), self.links * (1 if transposed else 3)
        own, rest = result.split([result.shape[-2] - size, size], -2)
        return own, rest.reshape(*rest.shape[:-2], 3 * self.links // x.shape[-1], x.shape[-1])

    def _lifted(self, x: Tensor, transposed: bool) -> Tensor:
        """`x`, and after it the links' values."""
        if not self.links:
            return x
        padded = pad(x, (0, 0, 0, self.links * (3 if transposed else 1)))
        return padded + pad(self._parts(self.whole, padded, transposed)[1], (0, 0, x.shape[-2], 0))

    def times(self, x: Tensor, transposed: bool = False) -> Tensor:
        if not self.links:
            return self.whole.times(x, transposed)
        return self._parts(self.whole, self._lifted(x, transposed), transposed)[0]

    def outer(self, y: Tensor, x: Tensor) -> Tensor:
        """The gradient of y . (matrix x) in the values."""
        return self.whole.outer(self._lifted(y, True), self._lifted(x, False))

    def squares(self) -> Tensor:
        """The diagonal (..., N, 3) of A^T A, if no row has two entries for one node."""
        (rows, nodes), values = self.whole.layout.shape, self.whole.values
        ones = values.new_ones(*[1] * (values.ndim - 2), rows - 3 * self.links, 4 - values.shape[-1])
        sums = self.whole.with_values(values.square()).times(pad(ones, (0, 0, 0, 3 * self.links)), True)
        return sums[..., : nodes - self.links, :]

    def tangent(self, d_values: Tensor, x: Tensor, transposed: bool = False) -> Tensor:
        """How `times` changes with the values."""
        own, rest = self._parts(self.whole.with_values(d_values), self._lifted(x, transposed), transposed)
        if not self.links:
            return own
        return own + self._parts(self.whole, pad(rest, (0, 0, x.shape[-2], 0)), transposed)[0]


def slots(tensor: Tensor, batch: tuple[int, ...], *, shared: bool = True) -> Tensor:
    """Contiguous, with one batch axis. If `shared`, that has size 1 where all items are the same."""
    rank = len(batch)
    if torch_internals.is_zero_tensor(tensor):  # A zero tangent has no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if shared and all(size == 1 or step == 0 for size, step in zip(tensor.shape[:rank], tensor.stride())):
        tensor = tensor[(0,) * rank][None]
    elif rank > 1 or len(tensor) != batch[0]:
        tensor = tensor.expand(*batch, *tensor.shape[rank:]).reshape(prod(batch), *tensor.shape[rank:])
    return tensor.resolve_neg().contiguous()


@contextmanager
def launching(device: torch.device) -> Iterator[backend.Backend]:
    if recording_graph():  # The trace would hold this call's result as a constant.
        raise NotImplementedError("the sparse solver cannot be traced; use jvp in place of linearize")
    with backend.active(device) as active:
        yield active


@contextmanager
def pushing_forward(ctx: Any) -> Iterator[Sequence[Any]]:
    """The saved tensors, for a `jvp`. torch turns forward mode off in one, which would make the second
    derivative of jacfwd(jacfwd) a silent zero."""
    with torch_internals.forward_mode(True):
        yield [forward_ad.unpack_dual(saved).primal for saved in ctx.saved_tensors]


class Product(SavesArguments):
    """Settings (layout, transposed). The rows, columns and values of a `Sparse`, and a vector."""

    @staticmethod
    def forward(settings: tuple[Layout, bool], *tensors: Tensor) -> tuple[Tensor]:
        (layout, transposed), (*entries, x) = settings, tensors
        batch = leading(x.ndim - 2, *tensors)
        with launching(x.device) as active:
            matrix = Sparse(layout, *entries).packed(active, batch)
            result = kernels.product(active, matrix, slots(x, batch, shared=False), transposed)
        return (result if len(batch) == 1 else result.unflatten(0, batch),)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        (layout, transposed), (*entries, x) = ctx.settings, ctx.saved_tensors
        matrix, of_values, of_x = Sparse(layout, *entries), None, None
        if cotangent is not None and ctx.needs_input_grad[3]:
            of_values = matrix.outer(x, cotangent) if transposed else matrix.outer(cotangent, x)
        if cotangent is not None and ctx.needs_input_grad[4]:
            of_x = matrix.times(cotangent, not transposed)
        return None, None, None, of_values, of_x

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (layout, transposed), (d_values, d_x) = ctx.settings, tangents[-2:]
        with pushing_forward(ctx) as (*entries, x):
            matrix = Sparse(layout, *entries)
            parts = [] if d_x is None else [matrix.times(d_x, transposed)]
            if d_values is not None:
                parts.append(matrix.with_values(d_values).times(x, transposed))
            return (sum(parts[1:], parts[0]),)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(Product, info.batch_size, dims, *args)
