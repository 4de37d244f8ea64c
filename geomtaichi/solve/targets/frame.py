"""Where a shape is and how large, so that the solvers can work in a frame without units."""

from typing import NamedTuple

from torch import Tensor

from geomtaichi.core.statistics import PICKS, quantile, spread_evenly
from geomtaichi.core.vectors import area_vectors
from geomtaichi.solve.targets.inputs import finite_rows

_FAR = 3  # A point is ignored beyond so many times the distance within which three quarters lie.


class Frame(NamedTuple):
    """A `center` (3,), the root mean square distance from it, and the `covariance` (3, 3), in float64."""

    center: Tensor
    radius: float
    covariance: Tensor

    def enter(self, points: Tensor) -> Tensor:
        return ((points.double() - self.center) / self.radius).to(points.dtype)

    def leave(self, points: Tensor) -> Tensor:
        return (points.double() * self.radius + self.center).to(points.dtype)


def frame_of(name: str, points: Tensor, weights: Tensor) -> Frame:
    """The frame of `points` (N, 3) with `weights` (N,). Points far from the rest are ignored."""
    if not weights.any():
        raise ValueError(f"{name} is empty: there is nothing to fit")
    points = points[spread_evenly(weights, PICKS)].double()
    reach = (points - quantile(points.T, 0.5)).norm(dim=1)
    points = points[reach <= _FAR * quantile(reach, 0.75)]
    if (points == points[0]).all():
        raise ValueError(f"{name} has no extent: all or most of it lies at one point")
    offsets = points - points.mean(0)
    covariance = offsets.T @ offsets / len(points)
    return Frame(points.mean(0), float(covariance.trace().sqrt()), covariance)


def mesh_frame(name: str, verts: Tensor, faces: Tensor) -> tuple[Tensor, Frame]:
    """Finite vertices, and the frame of the surface, whichever way it is cut into faces."""
    verts = finite_rows(name, verts, faces.flatten().bincount(minlength=len(verts)) > 0)
    corners = verts.double()[faces]
    areas = area_vectors(corners).norm(dim=1)
    if not areas.any():
        raise ValueError(f"{name} has no face with an area; a cloud is given without faces")
    # These three points have the same mean and covariance as the whole triangle.
    points = (corners + corners.mean(1, keepdim=True)) / 2
    return verts, frame_of(name, points.flatten(0, 1), areas.repeat_interleave(3))
