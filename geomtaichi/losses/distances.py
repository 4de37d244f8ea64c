"""Losses on the distance between two clouds, or between a cloud and a mesh."""

from collections.abc import Iterable

import torch
from torch import Tensor

from geomtaichi.autograd.functions.distance_terms import FROM_FACE, TO_FACE, TO_POINT
from geomtaichi.autograd.functions.terms import TermOp
from geomtaichi.core.checks import as_floats, batch_shape, check_choice, check_shape
from geomtaichi.core.gathers import leading_rows, take_corners, take_rows
from geomtaichi.core.reductions import reduce_batch
from geomtaichi.core.value_checks import checked_lengths, require
from geomtaichi.losses.penalty import Penalty
from geomtaichi.mesh.normals import checked_mesh
from geomtaichi.ops.faces import find_faces, find_from_faces
from geomtaichi.ops.neighbors import NeighborHits, find_neighbors, nearest_both_ways
from geomtaichi_kernels.geometry.hits import PADDING


def without_padding(name: str, lengths: Tensor | None, points: Tensor) -> tuple[Tensor, Tensor | None]:
    """The points with zeros past `lengths`, where there may have been NaN, and a mask of the real rows."""
    if lengths is None:
        return points, None
    lengths = checked_lengths(name, lengths, points)
    batch_shape(**{name: lengths.shape, "its cloud": points.shape[:-2]})
    real = leading_rows(lengths, points.shape[-2])
    return torch.where(real[..., None], points, 0), real


def _weights(name: str, weights: Tensor | None, rows: Tensor, real: Tensor | None) -> Tensor | None:
    """Checked weights for `rows` (..., P, D)."""
    if weights is None:
        return None
    check_shape(name, weights)
    if weights.ndim and weights.shape[-1] != 1:
        check_shape(name, weights, rows.shape[-2])
    batch_shape(**{name: weights.shape[:-1], "the geometry": rows.shape[:-2]})
    if not weights.is_floating_point():
        weights = weights.to(rows.dtype)
    _, weights = as_floats(**{"the geometry": rows, name: weights})
    negative = weights < 0 if real is None else (weights < 0) & real
    return require(weights, ~negative, f"{name} must not be negative")


def _as_target(
    points: Tensor, lengths: Tensor | None, real: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The points and lengths to search, without the points that have weight zero and are not finite."""
    if weights is None:
        return points, lengths
    kept = (weights != 0) | points.isfinite().all(-1)
    kept = kept if real is None else kept & real
    return take_rows(points, (~kept).byte().argsort(dim=-1, stable=True)), kept.sum(-1)


def _total(
    terms: list[TermOp], penalty: Penalty, hits: Tensor, real: Tensor | None, *inputs: Tensor
) -> Tensor:
    """One direction of a loss with a `plain` penalty, in one launch."""
    cells = hits if real is None else hits.where(real[..., None], PADDING)
    return terms[bool(penalty.squared)].total(cells, *inputs, mean=penalty.point_reduction == "mean")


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
            mean divides by their sum. They are differentiable. A finite point of weight zero can still be
            another's nearest point.
        direction: "both", "x_to_y" or "y_to_x".
        squared: whether to square the distances.
        robust, scale: "huber", "cauchy" or "welsch" damps distances above `scale`.
        trim: the fraction of each direction's points of positive weight to leave out, farthest first. At
            least one point stays.
        point_reduction: "mean" or "sum" within a direction, or the "max" over both, which with
            `squared=False` is the Hausdorff distance.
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
    x_weights = _weights("x_weights", x_weights, x, x_real)
    y_weights = _weights("y_weights", y_weights, y, y_real)
    ways = [(x, x_real, x_weights)] * (direction != "y_to_x") + [(y, y_real, y_weights)] * (
        direction != "x_to_y"
    )
    targets = [_as_target(y, y_lengths, y_real, y_weights)] if direction != "y_to_x" else []
    targets += [_as_target(x, x_lengths, x_real, x_weights)] if direction != "x_to_y" else []
    found: Iterable[NeighborHits]
    if direction == "both" and x_weights is None and y_weights is None:
        found = nearest_both_ways(x, y, x_lengths, y_lengths, 2)
    else:
        found = (find_neighbors(way[0], points, lengths=n) for way, (points, n) in zip(ways, targets))
    terms = [
        _total(TO_POINT, penalty, nearest.hits, real, nearest.queries, nearest.points)
        if penalty.plain and weights is None and x.shape[-1] == 3
        else penalty.reduce(nearest.nearest, real, weights)
        for nearest, (_, real, weights) in zip(found, ways)
    ]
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
    check_shape("verts", verts, "V", 3)
    points, verts = as_floats(points=points, verts=verts)
    points, real = without_padding("lengths", lengths, points)
    weights = _weights("weights", weights, points, real)
    if face_weights is not None:
        verts, faces = checked_mesh(verts, faces)
        corners = take_corners(verts.detach(), faces).flatten(-2)
        face_weights = _weights("face_weights", face_weights, corners, faces[..., 0] >= 0)
        faces = torch.where(((face_weights != 0) | corners.isfinite().all(-1))[..., None], faces, -1)
    terms = []
    if direction != "mesh_to_points":
        found = find_faces(points, verts, faces)
        if penalty.plain and weights is None:
            terms.append(_total(TO_FACE, penalty, found.hits, real, found.points, found.verts))
        else:
            terms.append(penalty.reduce(found.distance, real, weights))
    if direction != "points_to_mesh":
        points, lengths = _as_target(points, lengths, real, weights)
        found = find_from_faces(points, verts, faces, lengths)
        real = found.faces[..., 0] >= 0
        if penalty.plain and face_weights is None:
            hits = torch.cat([found.hits, found.face[..., None].int()], -1)
            terms.append(_total(FROM_FACE, penalty, hits, real, found.points, found.verts))
        else:
            terms.append(penalty.reduce(found.from_faces().distance, real, face_weights))
    return reduce_batch(penalty.combine(terms), reduction)
