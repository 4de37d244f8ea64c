"""What the analytic costs share: variables, the search, weighting, copying and safe vectorisation."""

import copy
import math
from typing import Any, TypeAlias

import theseus as th
from torch import Tensor

from geomtaichi.checks import batch_shape
from geomtaichi.theseus.robust import check_robust, shrink
from geomtaichi.theseus.target import Index, batch_of, coordinates_of, follow
from geomtaichi.theseus.variables import as_aux, as_cost_weight, as_scale

Aux: TypeAlias = th.Variable | Tensor


class DistanceCost(th.CostFunction):
    """R residuals for each of P points, which one optimisation variable moves towards an index."""

    _rows = 1  # R
    _spare: Index | None  # The index in the dtype, and with the coordinates, of the last evaluation.

    def __init__(
        self,
        moving: dict[str, th.Variable],
        count: int,
        index: Index,
        weights: Aux | None,
        robust: str | None,
        scale: Aux | float | None,
        target: Aux | None,
        cost_weight: th.CostWeight | float | None,
        name: str | None,
    ) -> None:
        """`moving` holds, by attribute name, the optimisation variable and then any auxiliary ones."""
        like = next(iter(moving.values()))
        super().__init__(as_cost_weight(cost_weight, like), name=name)
        check_robust(robust, scale is not None)
        self._count, self._index, self._robust = count, index, robust
        self.weights = None if weights is None else as_aux("weights", weights, like, count)
        self.scale = None if scale is None else as_scale(scale, like)
        size = coordinates_of(index).shape[-2]
        self.target = None if target is None else as_aux("target", target, like, size, 3)
        self.__dict__.update(moving)
        first, *others = *moving, "weights", "scale", "target"
        self.register_optim_var(first)
        self.register_aux_vars([other for other in others if getattr(self, other) is not None])
        self._start_afresh()
        self._batch_size(index)

    def _positions(self) -> Tensor:
        """Where the points are now: (B, P, 3)."""
        raise NotImplementedError

    def _measure(self, index: Any, positions: Tensor, linearize: bool) -> tuple[Tensor, Tensor | None]:
        """Residuals (B, P, R) from one search and, to linearise, their gradients (B, P, R, 3)."""
        raise NotImplementedError

    def _chain(self, gradients: Tensor) -> Tensor:
        """From gradients (B, P, R, 3) in each point's position to the Jacobian (B, P, R, dof)."""
        raise NotImplementedError

    def dim(self) -> int:
        return self._count * self._rows

    def error(self) -> Tensor:
        return self._evaluate(linearize=False)[0].flatten(1)

    def jacobians(self) -> tuple[list[Tensor], Tensor]:
        residual, gradients = self._evaluate(linearize=True)
        return [self._chain(gradients).flatten(1, 2)], residual.flatten(1)

    def _evaluate(self, linearize: bool) -> tuple[Tensor, Any]:
        positions = self._positions()
        coordinates = coordinates_of(self._index) if self.target is None else self.target.tensor
        index = self._spare = follow(self._index, self._spare, coordinates.to(positions))
        residual, gradients = self._measure(
            index, positions.expand(self._batch_size(index), -1, -1), linearize
        )
        if self._robust is not None and self.scale is not None:
            residual, gradients = shrink(self._robust, self.scale.tensor, residual, gradients)
        if self.weights is None:
            return residual, gradients
        weights = self.weights.tensor[..., None]
        return residual * weights, None if gradients is None else gradients * weights[..., None]

    def _batch_size(self, index: Index) -> int:
        names = self._optim_vars_attr_names + self._aux_vars_attr_names
        (size,) = batch_shape(**{name: getattr(self, name).shape[:1] for name in names})
        targets = math.prod(batch_of(index))
        if targets not in (1, size):
            raise ValueError(
                f"the index holds a batch of {targets}, so {names[0]} must have that batch size; got {size}"
            )
        return size

    def _start_afresh(self) -> None:
        self._spare = None
        # A vectorised objective evaluates all costs of the same module, class name and variable shapes
        # through a copy of the first, whatever else they hold. It reads `__module__` from the instance,
        # so naming the rest there keeps apart those that differ. A batch of targets cannot be stacked.
        alone = self.target is not None or math.prod(batch_of(self._index)) != 1
        rest = id(self if alone else self._index), self._robust, self._aux_vars_attr_names
        self.__module__ = f"{type(self).__module__}{rest}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_penalty" in state:  # Format 1 held the losses' Penalty, or None.
            self._robust = getattr(self.__dict__.pop("_penalty"), "robust", None)
        self._start_afresh()

    def _copy_impl(self, new_name: str | None = None) -> "DistanceCost":
        """The copy has its own variables, and shares the index."""
        other = copy.copy(self)
        th.CostFunction.__init__(other, self.weight.copy(), name=new_name)
        other.register_optim_vars(self._optim_vars_attr_names)
        other.register_aux_vars(self._aux_vars_attr_names)
        for name in self._optim_vars_attr_names + self._aux_vars_attr_names:
            setattr(other, name, getattr(self, name).copy())
        return other
