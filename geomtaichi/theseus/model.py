"""A mesh as a function of theseus variables, and its derivative along each of their degrees of freedom."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import theseus as th
import torch
from theseus.geometry.lie_group_check import no_lie_group_check
from torch import Tensor
from torch.func import jvp, vjp, vmap
from torch.nn.functional import pad

from geomtaichi.core import torch_internals
from geomtaichi.core.checks import batch_shape, check_shape
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.vectors import matmul
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.residuals import Blocks, Factored, Part
from geomtaichi.solve.sparse import Linked, Sparse
from geomtaichi.solve.system import PlacedBlocks, System
from geomtaichi.stored import stamped, upgraded

# Entries of the Jacobian that one pass makes. A model's own intermediates are many times that.
_CHUNK = 2**21
_shared: ContextVar[dict[Hashable, tuple["Posed", list[Tensor]]] | None] = ContextVar("shared", default=None)


@contextmanager
def sharing_models() -> Iterator[None]:
    """Round one pass over an objective's costs. Only for that long can nothing change what a model closes
    over, so that one evaluation may serve them all."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


@contextmanager
def users_function(like: Tensor) -> Iterator[None]:
    """Round a call to one: theseus's checks do not work under vmap, and autocast would round coordinates."""
    with no_lie_group_check(silent=True), torch.autocast(like.device.type, enabled=False):
        yield


def holding(variable: th.Variable, tensor: Tensor) -> th.Variable:
    """A variable of the same kind, without theseus's checks."""
    other = copy.copy(variable)
    other.tensor = tensor
    return other


def tangent_basis(variable: th.Manifold) -> Tensor:
    """(dof, B, ...): how the variable's tensor changes with each number of a step."""
    tensor = variable.tensor
    group: Any = type(variable)
    if group in (th.SO3, th.SE3):  # theseus's own way is many times slower.
        return (tensor[..., :3].double() @ _generators(group, tensor.device)).to(tensor.dtype)
    return _projected(holding(variable, tensor.double())).to(tensor.dtype)


def _projected(variable: th.Manifold) -> Tensor:
    batch, *shape = variable.shape
    identity = torch.eye(math.prod(shape), dtype=variable.dtype, device=variable.device).view(-1, *shape)
    basis = variable.project(identity.expand(batch, *identity.shape), is_sparse=True)
    return basis.permute(2, 0, 1).unflatten(2, shape)


@cache
def _generators(group: type, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _projected(group(dtype=torch.float64)).to(device).contiguous()


class Posed(NamedTuple):
    """A model at one value of its variables. Without the derivatives, it has only `verts`."""

    verts: Tensor  # (B, V, 3)
    columns: Any = None  # (n, B, V, 3): the derivatives along all degrees of freedom but the offsets
    sizes: Sequence[int] = ()  # how many of those each variable has
    local: Tensor | None = None  # (B, V, 3, 3): each vertex's derivative in its own offset

    def chain(self, errors: Tensor, part: Part, patterns: Memo) -> list[Part]:
        """From the derivatives of `errors` (B, R, D) in the vertices to those in each optimised variable."""
        parts: list[Part] = []
        if self.sizes:
            term = PlacedBlocks(Blocks(errors, (part,)))
            matrix = System([term], self.verts.shape[1], patterns).matrices[term.isotropic]
            pieces = [y for item, x in enumerate(self.columns.unbind(1)) for y in _times(matrix, item, x)]
            dense = torch.cat(pieces).view(-1, len(self.columns), *errors.shape[1:])
            parts += dense.movedim(1, -1).split([*self.sizes], -1)
        return parts if self.local is None else [*parts, _in_offsets(part, self.local)]


def _times(matrix: Linked, item: int, columns: Tensor) -> list[Tensor]:
    """One item's matrix times `columns` (n, V, 3), in pieces. Broadcasting would copy its entries."""
    layout, *entries = matrix.whole
    own = Linked(Sparse(layout, *(x if len(x) == 1 else x[item, None] for x in entries)), matrix.links)
    return [own.times(x) for x in columns.split(max(_CHUNK // columns[0].numel(), 1))]


def _in_offsets(part: Any, local: Tensor) -> Any:
    if isinstance(part, Factored):
        return part._replace(own=_in_offsets(part.own, local), inner=_in_offsets(part.inner, local))
    local = take_rows(local.flatten(2), part.columns).unflatten(2, (3, 3))
    return part._replace(values=part.values * local if part.isotropic else matmul(part.values, local))


class MeshModel:
    """A mesh that is a function of theseus variables. It stands for `verts` in every cost.

    The vertices (B, V, 3) are `fn(*tensors)`, with a tensor for each of the `variables`. Those that are
    manifolds, such as th.Vector, th.SO3 and th.SE3, are optimised. The Jacobian has a dense column for each
    of their degrees of freedom, so keep those to some hundreds. Batch items must not depend on each other.

    `offsets` is a th.Vector (B, 3 V) that is optimised too. `fn` gets its tensor last, in that shape, and
    each vertex may depend only on its own three numbers. Memory is then linear in the vertices.

    In an objective, costs that are given the same model share one evaluation of it, and of its Jacobian.
    """

    _forward_mode = True

    def __init__(
        self,
        fn: Callable[..., Tensor],
        variables: Sequence[th.Variable] | th.Variable,
        offsets: th.Vector | None = None,
    ) -> None:
        variables = [variables] if isinstance(variables, th.Variable) else variables
        if not callable(fn):
            raise TypeError(f"a model must be a function of tensors, got {type(fn).__name__}")
        if not isinstance(variables, Sequence) or not all(isinstance(v, th.Variable) for v in variables):
            raise TypeError("a model needs the list of theseus variables that its function takes")
        if offsets is not None and not isinstance(offsets, th.Vector):
            raise TypeError(f"offsets must be a th.Vector (B, 3 V), got {type(offsets).__name__}")
        self.fn, self.variables, self.offsets = fn, list(variables), offsets
        if not self._optimized():
            raise TypeError(
                "one of a model's variables must be a manifold to optimise, such as th.Vector or th.SE3"
            )
        if offsets is not None:
            self._check_offsets()

    def __repr__(self) -> str:
        names = [variable.name for variable in self._inputs()]
        return f"MeshModel({getattr(self.fn, '__name__', type(self.fn).__name__)}, {names})"

    def __getstate__(self) -> dict[str, Any]:
        return stamped({"fn": self.fn, "variables": self.variables, "offsets": self.offsets})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(self, state))

    def verts(self) -> Tensor:
        """The vertices (B, V, 3) for the variables' present values, such as a solve has left."""
        return self._call((variable.tensor for variable in self._inputs()), self._batch())

    def _inputs(self) -> list[th.Variable]:
        return self.variables if self.offsets is None else [*self.variables, self.offsets]

    def _optimized(self) -> list[th.Manifold]:
        return [variable for variable in self._inputs() if isinstance(variable, th.Manifold)]

    def _batch(self) -> int:
        return batch_shape(**{variable.name: variable.shape[:1] for variable in self._inputs()})[0]

    @torch.no_grad()
    def _count(self, batch: int) -> int:
        return self._call((variable.tensor for variable in self._inputs()), max(batch, self._batch())).shape[
            1
        ]

    @torch.no_grad()
    def _check_offsets(self) -> None:
        """A vertex that follows another's offset would get a wrong Jacobian."""
        assert self.offsets is not None
        *tensors, offsets = (variable.tensor for variable in self._inputs())
        start = self.verts()
        if offsets.shape[1] != 3 * start.shape[1]:
            raise ValueError(
                f"offsets must hold x, y and z for each of the model's {start.shape[1]} vertices, "
                f"got {offsets.shape[1]} numbers"
            )
        generator = torch.Generator(start.device).manual_seed(0)
        moved = torch.rand(start.shape[1], generator=generator, device=start.device) < 0.5
        step = 0.1 * (start.amax() - start.amin()) * moved.repeat_interleave(3)
        change = (self._call([*tensors, offsets + step], self._batch()) - start).abs()
        if (change * ~moved[:, None]).max() > 1e-3 * change.max():
            raise ValueError("each vertex of a model must depend on its own offset only")

    def _call(self, tensors: Iterable[Tensor], batch: int) -> Tensor:
        tensors = [t if len(t) == batch else t.expand(batch, *t.shape[1:]) for t in tensors]
        with users_function(tensors[0]):
            verts = self.fn(*tensors)
        check_shape("the result of model", verts, "B", "V", 3, batched=False)
        return verts.to(tensors[0].dtype)

    def _pose(self, variables: Sequence[th.Variable], batch: int, linearize: bool) -> Posed:
        """At `variables`, which stand for the model's own."""
        tensors, shared = [variable.tensor for variable in variables], _shared.get()
        key = id(self), batch, linearize, torch.is_grad_enabled(), *map(id, tensors)
        if shared is not None and key in shared:
            return shared[key][0]
        posed = self._linearized(variables, batch) if linearize else Posed(self._call(tensors, batch))
        if shared is not None and not torch_internals.maybe_transformed():
            shared[key] = posed, tensors  # While they are held, no others can have their ids.
        return posed

    def _linearized(self, variables: Sequence[th.Variable], batch: int) -> Posed:
        dense = variables if self.offsets is None else variables[:-1]
        bases = {place: tangent_basis(v) for place, v in enumerate(dense) if isinstance(v, th.Manifold)}
        sizes, tensors = [len(basis) for basis in bases.values()], [variable.tensor for variable in variables]
        verts, columns, local = self._call(tensors, batch), None, None
        if bases:
            tangents = {
                place: pad(basis, (0, 0) * (basis.ndim - 1) + (first, sum(sizes) - first - len(basis)))
                for (place, basis), first in zip(bases.items(), accumulate(sizes, initial=0))
            }
            columns = self._pushed(tensors, tangents, batch, max(_CHUNK // verts.numel(), 1))
        if self.offsets is not None:  # All offsets can move at once, since no two move the same vertex.
            axes = torch.eye(3, dtype=verts.dtype, device=verts.device).repeat(1, verts.shape[1])
            along = {len(dense): axes[:, None].expand(3, *tensors[-1].shape)}
            local = self._pushed(tensors, along, batch, 3).movedim(0, -1)
        return Posed(verts, columns, sizes, local)

    def _pushed(self, tensors: list[Tensor], tangents: dict[int, Tensor], batch: int, chunk: int) -> Tensor:
        """The derivatives (n, B, V, 3) along n `tangents` for the tensors at some places."""

        def of_moving(*moving: Tensor) -> Tensor:
            moved = dict(zip(tangents, moving))
            return self._call((moved.get(place, tensor) for place, tensor in enumerate(tensors)), batch)

        primals, directions = (
            tuple(tensors[place].contiguous() for place in tangents),
            tuple(tangents.values()),
        )
        if self._forward_mode:
            try:
                return vmap(lambda t: jvp(of_moving, primals, t)[1], chunk_size=chunk)(directions)
            except NotImplementedError:  # theseus's own Lie group methods have no forward-mode rule.
                self._forward_mode = False
        # A backward pass is linear, and the backward pass of that is a forward one.
        value, pull_back = vjp(of_moving, *primals)[:2]
        return vmap(vjp(pull_back, torch.zeros_like(value))[1], chunk_size=chunk)(directions)[0]
