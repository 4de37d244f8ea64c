"""What the analytic costs share: variables, weighting, sparse Jacobians, copying and safe vectorisation."""

import copy
from collections import UserList
from collections.abc import Hashable
from functools import cached_property
from typing import Any, TypeAlias

import theseus as th
from torch import Tensor

from geomtaichi.blocks.memo import Memo
from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.checks import batch_shape, check_choice
from geomtaichi.robust import PENALTIES
from geomtaichi.theseus.variables import as_aux, as_cost_weight, as_scale

Aux: TypeAlias = th.Variable | Tensor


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


class BlockCost(th.CostFunction):
    """R rows of D residuals. A subclass gives them in `_blocks`, and this class does the rest."""

    _rows = 1  # D, under the name that pickles have for it.
    _caches: tuple[str, ...] = ("_memo", "_lazy")  # What a copy and a pickle leave out.
    _lazy = False  # Whether the weighted Jacobians are `BlockJacobians`. A SparseSolver sets this.
    _weights_size: int | None = None  # If `weights` is not one for each row, see `_row_weights`.

    def __init__(
        self,
        optimized: dict[str, th.Manifold],
        given: dict[str, th.Variable | None],
        shape: tuple[int, int],
        *,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        """The `optimized` and the `given` variables become attributes under their keys. `shape` is (R, D)."""
        like = next(iter(optimized.values()))
        super().__init__(as_cost_weight(cost_weight, like), name=name)
        check_choice("robust", robust, None, *PENALTIES)
        if (robust is None) != (scale is None):
            raise ValueError(
                "robust and scale (the distance at which outliers begin) must be given together; "
                f"got {'robust' if scale is None else 'scale'} alone"
            )
        (self._count, self._rows), self._robust = shape, robust
        size = self._weights_size or self._count
        given = {
            **given,
            "weights": None if weights is None else as_aux("weights", weights, like, size),
            "scale": None if scale is None else as_scale(scale, like),
        }
        self.__dict__.update(optimized, **given)
        self.register_optim_vars(list(optimized))
        self.register_aux_vars([key for key, variable in given.items() if variable is not None])
        self._start_afresh()
        self._batch_size()

    def _blocks(self, linearize: bool) -> Blocks:
        """The errors (B, R, D) and, to `linearize`, the slopes in each optimised variable. Any B may be 1."""
        raise NotImplementedError

    def _edges(self) -> Tensor | None:
        """The neighbours (E, 2) that this ties together in its first variable, for the preconditioner."""
        return None

    def _row_weights(self) -> Tensor:
        return self.weights.tensor

    def _stacks_with(self) -> Hashable | None:
        """Whatever a cost must share with this one for theseus to stack the two, or None if none may.

        Stacking makes Jacobians dense.
        """
        return None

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
        return for_theseus(self._evaluate(linearize=True).scaled(factors.unflatten(1, shape)), self._sizes())

    def _evaluate(self, linearize: bool) -> Blocks:
        size, blocks = self._batch_size(), self._blocks(linearize)
        if self._robust is not None:
            blocks = blocks.robust(self._robust, self.scale.tensor)
        if self.weights is not None:
            blocks = blocks.scaled(self._row_weights()[..., None])
        return (
            blocks
            if len(blocks.errors) >= size
            else Blocks(blocks.errors.expand(size, -1, -1), blocks.slopes)
        )

    def _sizes(self) -> list[int]:
        return [variable.dof() for variable in self.optim_vars]

    def _batch_size(self) -> int:
        names = self._optim_vars_attr_names + self._aux_vars_attr_names
        sizes = {name: getattr(self, name).tensor.shape[:1] for name in names}
        distinct = set(sizes.values())
        return (distinct.pop() if len(distinct) == 1 else batch_shape(**sizes))[0]

    def _start_afresh(self) -> None:
        """Called for a new cost, a copy and an unpickled one."""
        self._memo = Memo()
        # A vectorised objective evaluates all costs of the same module, class name and variable shapes
        # through a copy of the first, whatever else they hold. It reads `__module__` from the instance,
        # so naming the rest there keeps apart those that differ.
        rest = self._stacks_with() or id(self), self._robust, self._aux_vars_attr_names
        self.__module__ = f"{type(self).__module__}{rest}"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in self._caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_penalty" in state:  # Format 1 held the losses' Penalty, or None.
            self._robust = getattr(self.__dict__.pop("_penalty"), "robust", None)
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
    sparse = any(isinstance(part, Slopes) for part in blocks.slopes)
    return BlockJacobians(blocks, sizes) if sparse else blocks.dense(sizes), blocks.errors.flatten(1)


def from_theseus(jacobians: Any, error: Tensor) -> Blocks:
    """The other way, for any cost."""
    if isinstance(jacobians, BlockJacobians):
        return jacobians.blocks
    return Blocks(error[..., None], tuple(jacobian[:, :, None] for jacobian in jacobians))
