"""The pairs of a distance cost: finding them once for each step, and dropping those that mislead."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi import internals
from geomtaichi.blocks.residuals import Blocks
from geomtaichi.mesh.normals import area_vectors
from geomtaichi.mesh.rows import take_corners
from geomtaichi.mesh.vectors import unit
from geomtaichi.ops.jacobian import DistanceJacobian


class LastSearch:
    """theseus asks for the error after a step, and then for the Jacobians at the same place. This hands the
    first search on to the second, if its inputs still hold the same values and no derivative is wanted."""

    def __init__(self) -> None:
        self._kept: tuple[list[Tensor], DistanceJacobian] | None = None

    def run(
        self, search: Callable[[], DistanceJacobian], inputs: Sequence[Tensor], last: bool
    ) -> DistanceJacobian:
        kept, self._kept = self._kept, None
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if recorded or internals.transforms_active() or internals.dual_level_open():
            return search()
        if last and kept is not None and all(map(_same, kept[0], inputs)):
            return kept[1]
        found = search()
        if not last:  # The caller gets the distances, and may write to them.
            self._kept = (
                [tensor.clone() for tensor in inputs],
                found._replace(distance=found.distance.clone()),
            )
        return found

    def __reduce__(self) -> tuple[object, ...]:
        return LastSearch, ()


def _same(old: Tensor, new: Tensor) -> bool:
    alike = (old.dtype, old.device, old.is_inference()) == (
        new.dtype,
        new.device,
        torch.is_inference_mode_enabled(),
    )
    return alike and torch.equal(old, new)


class Rejection(NamedTuple):
    """Which pairs pull on nothing."""

    max_distance: float | None = None
    max_angle: float | None = None  # in degrees, between the two normals

    @staticmethod
    def checked(max_distance: float | None, max_angle: float | None, has_normals: bool) -> "Rejection":
        for name, value, most in ("max_distance", max_distance, math.inf), ("max_angle", max_angle, 180):
            if value is not None and not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {type(value).__name__}")
            if value is not None and not 0 < value <= most:
                raise ValueError(f"{name} must be above 0 and at most {most}, got {value}")
        if max_angle is not None and not has_normals:
            raise ValueError("max_angle needs normals for the points")
        return Rejection(max_distance, 90 if has_normals and max_angle is None else max_angle)

    def of_far(self, blocks: Blocks, distance: Tensor) -> Blocks:
        """A pair that is too far apart keeps the error `max_distance`. If it had none, a step that brought
        points into range would raise the objective, and adaptive damping would refuse it."""
        if self.max_distance is None:
            return blocks
        near = ~(distance[..., None] > self.max_distance)
        constant = self.max_distance / math.sqrt(blocks.errors.shape[-1])
        return Blocks(blocks.errors.where(near, constant), blocks.scaled(near).slopes)

    def apply(self, blocks: Blocks, found: DistanceJacobian, verts: Tensor, normals: Tensor | None) -> Blocks:
        """For points with `normals` (B, P, 3), paired with the faces of a mesh with `verts` (B, V, 3)."""
        blocks = self.of_far(blocks, found.distance)
        if normals is None or self.max_angle is None:
            return blocks
        theirs = unit(area_vectors(take_corners(verts.detach(), found.corners)))
        cosine = (unit(normals.detach()) * theirs).sum(-1, keepdim=True).clamp(min=-1)
        dropped = cosine < math.sin(math.radians(90 - self.max_angle))
        if self.max_distance is None:
            return blocks.scaled(~dropped)
        return Blocks(blocks.errors.where(~dropped, self.max_distance), blocks.scaled(~dropped).slopes)


def without_padding(points: Tensor, weights: Tensor | None) -> Tensor:
    """Rows of weight zero may hold anything, and zero times NaN is NaN."""
    return points if weights is None else points.where(points.isfinite() | (weights[..., None] != 0), 0)
