"""The pairs of a distance cost: finding them once for each step, and dropping those that mislead."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from geomtaichi.core import torch_internals
from geomtaichi.core.modules import identical
from geomtaichi.core.vectors import unit
from geomtaichi.solve.residuals import Blocks
from geomtaichi.solve.targets.surface import Pairs, Surface
from geomtaichi.theseus.base import BlockCost

T = TypeVar("T")


class DistanceCost(BlockCost):
    """A row for each pair of a point and what is nearest to it."""

    _caches = (*BlockCost._caches, "_last")
    _last: tuple[list[Tensor], Any] | None
    _max_distance: float | None
    _max_angle: float | None  # in degrees, between the two normals

    def _start_afresh(self) -> None:
        self._last = None
        super()._start_afresh()

    def _set_limits(self, max_distance: float | None, max_angle: float | None, has_normals: bool) -> None:
        for name, value, most in ("max_distance", max_distance, math.inf), ("max_angle", max_angle, 180):
            if value is not None and not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {type(value).__name__}")
            if value is not None and not 0 < value <= most:
                raise ValueError(f"{name} must be above 0 and at most {most}, got {value}")
        if max_angle is not None and not has_normals:
            raise ValueError("max_angle needs point_normals")
        self._max_distance = None if max_distance == math.inf else max_distance
        self._max_angle = 90 if has_normals and max_angle is None else max_angle

    def _search(self, search: Callable[[], T], inputs: Sequence[Tensor], linearize: bool) -> T:
        """theseus asks for the error after a step, and then for the Jacobians at the same place. The first
        search serves both, if its `inputs` still hold the same values and no derivative is wanted."""
        last, self._last = self._last, None
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if recorded or torch_internals.maybe_transformed() or torch_internals.dual_level_open():
            return search()
        if linearize and last is not None and all(map(_same, last[0], inputs)):
            return last[1]
        found = search()
        if not linearize:
            self._last = [x.clone() for x in inputs], found
        return found

    def _pair(self, surface: Surface, queries: Tensor, linearize: bool) -> Pairs:
        inputs = [
            x.detach() for x in (queries, surface.points, surface.faces, surface.lengths) if x is not None
        ]
        return surface.pair(queries, self._search(lambda: surface.search(queries), inputs, linearize))

    def _dropping(self, blocks: Blocks, dropped: Tensor) -> Blocks:
        """The rows `dropped` (B, P) pull on nothing, and keep the error `max_distance` if there is one.

        Were it zero, a step that brought points into range would raise the objective, and adaptive damping
        would refuse it.
        """
        kept, constant = ~dropped[..., None], (self._max_distance or 0) / math.sqrt(self._rows)
        return Blocks(blocks.errors.where(kept, constant), blocks.scaled(kept).derivatives)

    def _without_bad_pairs(self, blocks: Blocks, pairs: Pairs, normals: Tensor | None) -> Blocks:
        """For the distances of points with `normals` (B, P, 3) to the faces of a mesh."""
        dropped = None if self._max_distance is None else blocks.errors[..., 0] > self._max_distance
        if normals is not None and self._max_angle is not None:
            with torch.no_grad():
                cosine = (unit(normals) * pairs.normal()).sum(-1).clamp(min=-1)
            opposed = (cosine < math.sin(math.radians(90 - self._max_angle))) & (pairs.element >= 0)
            dropped = opposed if dropped is None else dropped | opposed
        return blocks if dropped is None else self._dropping(blocks, dropped)


def _same(old: Tensor, new: Tensor) -> bool:
    return old.is_inference() == torch.is_inference_mode_enabled() and identical(old, new)


def zeroed_padding(points: Tensor, weights: Tensor | None) -> Tensor:
    """Rows of weight zero may hold anything, and zero times NaN is NaN."""
    return points if weights is None else points.where(points.isfinite() | (weights[..., None] != 0), 0)
