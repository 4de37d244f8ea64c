"""Probes along a ray: for its first face, and for any face between a point and an eye."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    at,
    dot,
    finite,
    inline,
    largest,
    let,
    magnitude,
    maximum,
    minimum,
    power_of_two,
    put,
    read3,
    real,
    real_as_id,
    residue,
    spread,
    where,
)
from geomtaichi_kernels.geometry import ray, triangle
from geomtaichi_kernels.runtime.annotations import Static
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search.faces import FaceOfTree
from geomtaichi_kernels.search.probe import Inputs, Probe
from geomtaichi_kernels.tree.layout import leaf_corners, plane_rounding


@inline
class AlongRay(Probe):
    """The boxes that a ray passes through. Call `aim` before `start`."""

    triangles = True

    def aim(self, origin: V3, direction: V3, nearest: Any) -> None:
        self.ray, self.nearest, form = ray.Ray(origin, direction), let(nearest), real()
        moves = [let(magnitude(x) > 8 / form.huge) for x in self.ray.step]
        self.pace = V3(*(where(m, self.ray.length / x, form.huge) for m, x in zip(moves, self.ray.step)))
        # A ray that runs along a side of a box has to count as inside it.
        rounding = (maximum(magnitude(x) * form.eps, form.tiny**0.5) for x in origin)
        pad = V3(*(where(m, 0.0, x) for m, x in zip(moves, rounding)))
        self.from_low, self.from_high = origin + pad, origin - pad

    @inline
    def bound(self, low: V3, high: V3) -> Any:
        sides = list(zip(low - self.from_low, high - self.from_high, self.pace))
        enter = V3(*(where(pace < 0.0, b, a) * pace for a, b, pace in sides))
        leave = V3(*(where(pace < 0.0, a, b) * pace for a, b, pace in sides))
        # Projecting a corner moves it by a few roundings of its distance along the ray.
        slack = let(maximum(self.ray.main(leave), 0.0 - self.ray.main(enter)) * (8 * real().eps))
        first = maximum(maximum(maximum(enter.x, enter.y), enter.z) - slack, self.nearest)
        return where(first <= minimum(minimum(leave.x, leave.y), leave.z) + slack, first, INF)

    @ti.func
    def distances(self, leaf: Static):
        """To each face of the leaf, or inf. Most leaves are missed, which a rough test shows."""
        found, projected = spread(INF, self.task.tree.lanes), self.ray.project(leaf_corners(leaf))
        possible = ray.may_meet(projected)
        if across(maximum, where(possible, 1, 0)) > 0:
            met = ray.meet(projected)
            found = where(possible & met.inside & finite(met.distance), met.distance, INF)
        return found


class FirstFace(AlongRay, FaceOfTree):
    """`limits` holds the least and the greatest distance, for each ray or for all."""

    reads = "queries", "directions", "limits", "target_faces"

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, origin = task.queue.take(turn)
        direction, scale = read3(task.directions.array, task.directions.slot, row), power_of_two(task.power)
        own = minimum(row, task.limits.array.shape[1] - 1)
        nearest, furthest = (at(task.limits.array, task.limits.slot, own, end) * scale for end in range(2))
        self.aim(origin * scale, direction, nearest)
        valid = finite(residue(origin) + residue(direction)) & (largest(direction) > 0.0)
        self.start(task, row, valid, minimum(furthest, real().huge))
        self.active = let(self.active & finite(residue(self.ray.origin)) & (nearest <= furthest))

    def test(self, leaf: list[Any]) -> tuple[Any, Any]:
        found = let(self.distances(leaf))
        # -0 would make a negative key.
        return where(found >= self.nearest, magnitude(found), INF), let(
            real_as_id(leaf[-1]) | triangle.INSIDE
        )


class AnyFace(AlongRay):
    """From each query to an eye, which is the one row of `directions`. An unblocked way is MISSING."""

    reads = "queries", "directions"

    @classmethod
    def allocate(cls, inputs: Inputs, batch: tuple[int, ...], k: int) -> list[Tensor]:
        like = inputs.queries
        return [
            empty(like, *batch, like.shape[-2], 1, dtype=torch.int32),
            empty(like, *batch, 0, dtype=torch.int64),
        ]

    def __init__(self, task: Bundle, turn: Any) -> None:
        row, point = task.queue.take(turn)
        eye, scale = read3(task.directions.array, task.directions.slot, 0), power_of_two(task.power)
        self.eye = eye * scale
        self.aim(point * scale, eye - point, 0.0)
        reach = minimum(self.ray.length / self.ray.scale * scale * (1 + 8 * real().eps), real().huge)
        self.start(task, row, finite(residue(eye - point)), reach)
        self.active = let(self.active & (largest(eye - point) > 0.0) & finite(residue(self.ray.origin)))

    def test(self, leaf: list[Any]) -> tuple[Any, Any]:
        """A face is in the way if the two ends are clearly on opposite sides of it. All such faces tie."""
        corners, normal = leaf_corners(leaf), V3(*leaf[12:15])
        rounding = plane_rounding(corners, normal)
        here, there = (dot(end - corners[2], normal) for end in (self.ray.origin, self.eye))
        between = (maximum(here, there) > rounding) & (minimum(here, there) + rounding < 0.0)
        return where(between & (self.distances(leaf) < INF), 0.0, INF), spread(0, self.task.tree.lanes)

    @inline
    def write(self) -> None:
        put(at(self.task.hits, self.task.item, self.row, 0), where(self.best.id == NO_ID, self.why, 0))
