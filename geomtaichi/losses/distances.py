"""Losses on the distance between two clouds, or between a cloud and a mesh."""

import torch
from torch import Tensor

from geomtaichi.checks import as_floats, batch_shape, check_choice, check_shape
from geomtaichi.losses.penalty import Penalty
from geomtaichi.losses.reductions import reduce_batch
from geomtaichi.mesh.rows import leading_rows
from geomtaichi.ops import face_point_distance, knn, point_face_distance
from geomtaichi.ranges import checked_lengths, require


def without_padding(name: str, lengths: Tensor | None, points: Tensor) -> tuple[Tensor, Tensor | None]:
    """The points with zeros past `lengths`, where there may have been NaN, and a mask of the real rows."""
    if lengths is None:
        return points, None
    lengths = checked_lengths(name, lengths, points)
    batch_shape(**{name: lengths.shape, "its cloud": points.shape[:-2]})
    real = leading_rows(lengths, points.shape[-2])
    return torch.where(real[..., None], points, 0), real


def _weights(name: str, weights: Tensor | None, distances: Tensor, real: Tensor | None) -> Tensor | None:
    if weights is None:
        return None
    check_shape(name, weights)
    if weights.shape[-1:] not in ((), (1,)):
        check_shape(name, weights, distances.shape[-1])
    batch_shape(**{name: weights.shape[:-1], "the geometry": distances.shape[:-1]})
    if not weights.is_floating_point():
        weights = weights.to(distances.dtype)
    _, weights = as_floats(**{"the geometry": distances, name: weights})
    negative = weights < 0 if real is None else (weights < 0) & real
    return require(weights, ~negative, f"{name} must not be negative")


def chamfer_loss(
    x: Tensor,
    y: Tensor,
    *,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    direction: str = "both",
    squared: bool = True,
    robust: str | None = None,
    scale: float | None = None,
    trim: float = 0.0,
    point_reduction: str = "mean",
    reduction: str = "mean",
) -> Tensor:
    """The mean squared distance from `x` (..., P, D) to `y` (..., Q, D), plus that from `y` to `x`.

    Args:
        x_lengths, y_lengths: (...), the sizes of padded clouds.
        x_weights, y_weights: (..., P) and (..., Q), non-negative. They multiply each point's term, and the
            mean divides by their sum. A point of weight zero can still be another's nearest point.
        direction: "both", "x_to_y" or "y_to_x".
        squared: whether to square the distances.
        robust, scale: "huber", "cauchy" or "welsch" damps distances above `scale`.
        trim: the fraction of each direction's points to leave out, farthest first.
        point_reduction: "mean" or "sum" within a direction, or the "max" over both (Hausdorff).
        reduction: "mean", "sum" or "none", over the leading dimensions.

    A direction with no points adds 0; the distance to an empty cloud is inf.
    """
    check_choice("direction", direction, "both", "x_to_y", "y_to_x")
    penalty = Penalty(squared, robust, scale, trim, point_reduction)
    check_shape("x", x, "P", "D")
    check_shape("y", y, "Q", x.shape[-1])
    batch_shape(x=x.shape[:-2], y=y.shape[:-2])
    x, y = as_floats(x=x, y=y)
    x, x_real = without_padding("x_lengths", x_lengths, x)
    y, y_real = without_padding("y_lengths", y_lengths, y)
    terms = []
    if direction != "y_to_x":
        values = knn(x, y, lengths=y_lengths, squared=squared).distance.squeeze(-1)
        terms.append(penalty.reduce(values, x_real, _weights("x_weights", x_weights, values, x_real)))
    if direction != "x_to_y":
        values = knn(y, x, lengths=x_lengths, squared=squared).distance.squeeze(-1)
        terms.append(penalty.reduce(values, y_real, _weights("y_weights", y_weights, values, y_real)))
    return reduce_batch(penalty.combine(terms), reduction)


def point_mesh_loss(
    points: Tensor,
    verts: Tensor,
    faces: Tensor,
    *,
    lengths: Tensor | None = None,
    weights: Tensor | None = None,
    face_weights: Tensor | None = None,
    direction: str = "both",
    squared: bool = True,
    robust: str | None = None,
    scale: float | None = None,
    trim: float = 0.0,
    point_reduction: str = "mean",
    reduction: str = "mean",
) -> Tensor:
    """The mean squared distance from `points` (..., P, 3) to a mesh, plus that from its faces to the points.

    The mesh is `verts` (..., V, 3) and `faces` (..., F, 3); padding faces do not count.

    Args:
        lengths: (...), the sizes of padded clouds.
        weights, face_weights: (..., P) and (..., F), non-negative. Faces count equally by default.
        direction: "both", "points_to_mesh" (for a partial scan) or "mesh_to_points".

    The other options are those of `chamfer_loss`.
    """
    check_choice("direction", direction, "both", "points_to_mesh", "mesh_to_points")
    penalty = Penalty(squared, robust, scale, trim, point_reduction)
    check_shape("points", points, "P", 3)
    points, real = without_padding("lengths", lengths, points)
    terms = []
    if direction != "mesh_to_points":
        values = point_face_distance(points, verts, faces, squared=squared)
        terms.append(penalty.reduce(values, real, _weights("weights", weights, values, real)))
    if direction != "points_to_mesh":
        values = face_point_distance(points, verts, faces, lengths=lengths, squared=squared)
        # Faces may be unsigned, and then hold no padding.
        real = faces[..., 0].long() >= 0
        terms.append(penalty.reduce(values, real, _weights("face_weights", face_weights, values, real)))
    return reduce_batch(penalty.combine(terms), reduction)
