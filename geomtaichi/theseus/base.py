"""What the analytic costs share: variables, weighting, sparse Jacobians, copying and safe vectorisation."""

import copy
import sys
from collections import UserList
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import theseus as th
from torch import Tensor

from geomtaichi.core.checks import batch_shape, check_choice
from geomtaichi.core.robust import PENALTIES
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.residuals import Blocks, Part, added
from geomtaichi.stored import stamped, upgraded
from geomtaichi.theseus.model import MeshModel, Posed
from geomtaichi.theseus.variables import Aux, as_aux, as_cells, as_cost_weight, as_scale, first_of, tensor_of


class BlockJacobians(UserList[Tensor]):
    """The list of dense Jacobians that theseus expects, made only if something reads it.

    A vectorised objective asks every cost for its Jacobians whatever the solver is. `SparseSolver` takes the
    `blocks` and leaves the list alone.
    """

    def __init__(self, blocks: Blocks, sizes: list[int]) -> None:
        self.blocks, self.sizes = blocks, sizes

    @cached_property
    def data(self) -> list[Tensor]:  # type: ignore[override]
        return self.blocks.dense(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


# A vectorised objective evaluates all costs of one class and variable shapes through a copy of the first,
# whatever else they hold. Only those of this base class can tell it that they differ, by their `_err_fn`.
class BlockCost(th.AutoDiffCostFunction):
    """R rows of D residuals. A subclass gives them in `_blocks`, and this class does the rest."""

    _caches: tuple[str, ...] = ("_memo", "_err_fn", "_posed")  # What a copy and a pickle leave out.
    # Whether the weighted Jacobians are `BlockJacobians`, as they are while a SparseSolver asks.
    _lazy = False
    _sources: dict[str, list[str]]  # For each key of `optimized`, the attributes that hold its variables.
    to = th.CostFunction.to

    def __init__(
        self,
        optimized: dict[str, th.Manifold | MeshModel],
        given: dict[str, th.Variable | None],
        shape: tuple[int, int],
        *,
        weights: Aux | None = None,
        weights_size: int | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        """The `optimized` and the `given` variables become attributes under their keys. `shape` is (R, D).

        With a `weights_size` other than R, a subclass spreads the weights in `_row_weights`.
        """
        like = first_of(next(iter(optimized.values())))
        th.CostFunction.__init__(self, as_cost_weight(cost_weight, like), name=name)
        check_choice("robust", robust, None, *PENALTIES)
        if (robust is None) != (scale is None):
            raise ValueError(
                "robust and scale (the distance at which outliers begin) must be given together; "
                f"got {'robust' if scale is None else 'scale'} alone"
            )
        (self._count, self._rows), self._robust = shape, robust
        size = weights_size or self._count
        given = {
            **given,
            "weights": None if weights is None else as_aux("weights", weights, like, size),
            "scale": None if scale is None else as_scale(scale, like),
        }
        self.__dict__.update(optimized, **given)
        own = {key: value for key, value in optimized.items() if not isinstance(value, MeshModel)}
        self.register_optim_vars(list(own))
        self.register_aux_vars([key for key, variable in given.items() if variable is not None])
        self._sources = {key: [key] if key in own else self._adopt(optimized[key]) for key in optimized}
        self._start_afresh()
        self._batch_size()

    def _adopt(self, model: MeshModel) -> list[str]:
        """Register each of its variables once. theseus replaces them by name when it copies an objective."""
        keys = self._optim_vars_attr_names + self._aux_vars_attr_names
        known = {id(getattr(self, key)): key for key in keys}
        for variable in model._inputs():
            if id(variable) not in known:
                key = known[id(variable)] = (
                    f"variable_{sum(name.startswith('variable_') for name in vars(self))}"
                )
                setattr(self, key, variable)
                (self.register_optim_var if isinstance(variable, th.Manifold) else self.register_aux_var)(key)
        return [known[id(variable)] for variable in model._inputs()]

    def _blocks(self, linearize: bool) -> Blocks:
        """The errors (B, R, D) and, to `linearize`, the derivatives for each key of `optimized`. Any B may be
        1.

        For a model, those are in its vertices.
        """
        raise NotImplementedError

    def _points(self, key: str) -> Tensor:
        """The vertices (B, V, 3) that the vector or the model under `key` gives now."""
        return (
            self._posed[key].verts if key in self._posed else getattr(self, key).tensor.unflatten(1, (-1, 3))
        )

    def _cells(self, name: str, given: Tensor, count: int) -> Tensor:
        """The user's indices (N, K) into `count` vertices as they are now: checked, and on the variables'
        device. It is the same tensor until they change."""
        copy, device = self._memo.snapshot(name, given), self.optim_var_at(0).device
        return self._memo.get(
            name, (copy, count, device), lambda: as_cells(name, copy, "K", count).to(device)
        )

    def _variables(self, key: str) -> list[th.Variable]:
        return [getattr(self, name) for name in self._sources[key]]

    def _edges(self) -> Tensor | None:
        """The neighbours (E, 2) that this ties together in its first mesh, for the preconditioner."""
        return None

    def _pivots(self) -> dict[str, Tensor]:
        """For the name of a th.SE3, the point (B, 3) of its frame about which its steps should turn."""
        return {}

    def _mesh_variable(self) -> str | None:
        """The name of the variable that has a node for each vertex of that mesh, if one has."""
        key = next(iter(self._sources))
        mesh = getattr(self, key)
        return None if isinstance(mesh, MeshModel) and mesh.offsets is None else self._variables(key)[-1].name

    def _row_weights(self) -> Tensor | None:
        """(B, R), for the rows that `_blocks` has just given."""
        return tensor_of(self.weights)

    def _stacks_with(self) -> Hashable | None:
        """Whatever a cost must share with this one for theseus to stack the two, or None if none may.

        Stacking makes Jacobians dense.
        """
        return None

    def __repr__(self) -> str:
        names = [variable.name for variable in self.optim_vars]
        return f"{type(self).__name__}(name={self.name!r}, dim={self.dim()}, optim_vars={names})"

    def dim(self) -> int:
        return self._count * self._rows

    def error(self) -> Tensor:
        return self._evaluate(linearize=False).errors.flatten(1)

    def jacobians(self) -> tuple[list[Tensor], Tensor]:
        blocks = self._evaluate(linearize=True)
        return blocks.dense(self._sizes()), blocks.errors.flatten(1)

    def weighted_jacobians_error(self) -> tuple[Any, Tensor]:
        kind = type(self.weight)
        if not self._lazy or kind not in (th.ScaleCostWeight, th.DiagonalCostWeight):
            return super().weighted_jacobians_error()
        factors = (self.weight.scale if kind is th.ScaleCostWeight else self.weight.diagonal).tensor
        shape = (1, 1) if factors.shape[1] == 1 else (self._count, self._rows)
        return for_theseus(self._evaluate(True, factors.unflatten(1, shape)), self._sizes())

    def _evaluate(self, linearize: bool, factors: Tensor | None = None) -> Blocks:
        size = self._batch_size()
        self._posed: dict[str, Posed] = {
            key: model._pose(self._variables(key), size, linearize)
            for key in self._sources
            if isinstance(model := getattr(self, key), MeshModel)
        }
        blocks = self._blocks(linearize)
        if self._robust is not None:
            blocks = blocks.robust(self._robust, self.scale.tensor)
        if (rows := self._row_weights()) is not None:
            factors = rows[..., None] if factors is None else rows[..., None] * factors
        errors, derivatives = blocks if factors is None else blocks.scaled(factors)
        if self._posed and linearize:
            derivatives = self._through_models(errors, derivatives)
        self._posed = {}
        return Blocks(errors if len(errors) >= size else errors.expand(size, -1, -1), derivatives)

    def _through_models(self, errors: Tensor, derivatives: Sequence[Part]) -> tuple[Part, ...]:
        """From the derivatives for each key to those in each variable."""
        parts: dict[str, Part] = {}
        for (key, names), part in zip(self._sources.items(), derivatives):
            moving = [name for name in names if name in self._optim_vars_attr_names]
            for name, own in zip(
                moving,
                self._posed[key].chain(errors, part, self._memo.get(("chain", key), (), Memo))
                if key in self._posed
                else [part],
            ):
                parts[name] = added(parts[name], own) if name in parts else own
        return tuple(parts[name] for name in self._optim_vars_attr_names)

    def _sizes(self) -> list[int]:
        return [variable.dof() for variable in self.optim_vars]

    def _batch_size(self) -> int:
        names = self._optim_vars_attr_names + self._aux_vars_attr_names
        sizes = {name: getattr(self, name).tensor.shape[:1] for name in names}
        distinct = set(sizes.values())
        return (distinct.pop() if len(distinct) == 1 else batch_shape(**sizes))[0]

    def _start_afresh(self) -> None:
        """Called for a new cost, a copy and an unpickled one."""
        self._memo, self._posed = Memo(), {}
        rest = (
            self._stacks_with() or id(self),
            self._robust,
            self._optim_vars_attr_names,
            self._aux_vars_attr_names,
        )
        self._err_fn = sys.intern(repr(rest))

    def __getstate__(self) -> dict[str, Any]:
        return stamped({key: value for key, value in self.__dict__.items() if key not in self._caches})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(self, state))
        self._start_afresh()

    def _copy_impl(self, new_name: str | None = None) -> "BlockCost":
        """The copy has its own variables, and shares the rest."""
        other = copy.copy(self)
        th.CostFunction.__init__(other, self.weight.copy(), name=new_name)
        other.register_optim_vars(self._optim_vars_attr_names)
        other.register_aux_vars(self._aux_vars_attr_names)
        for name in self._optim_vars_attr_names + self._aux_vars_attr_names:
            setattr(other, name, getattr(self, name).copy())
        return other


def for_theseus(blocks: Blocks, sizes: list[int]) -> tuple[Any, Tensor]:
    """What `weighted_jacobians_error` returns."""
    sparse = any(not isinstance(part, Tensor) for part in blocks.derivatives)
    return BlockJacobians(blocks, sizes) if sparse else blocks.dense(sizes), blocks.errors.flatten(1)


def from_theseus(jacobians: Any, error: Tensor) -> Blocks:
    """The other way, for any cost."""
    if isinstance(jacobians, BlockJacobians):
        return jacobians.blocks
    return Blocks(error[..., None], tuple(jacobian[:, :, None] for jacobian in jacobians))
