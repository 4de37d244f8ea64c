"""pytorch3d's chamfer distance."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from geomtaichi.compat.pytorch3d.clouds import padded_cloud
from geomtaichi.compat.pytorch3d.ops.knn import zero_missing
from geomtaichi.core.checks import check_choice, check_shape
from geomtaichi.core.gathers import set_aside, take_rows
from geomtaichi.core.reductions import mean_by, reduce_batch, weigh
from geomtaichi.core.value_checks import require
from geomtaichi.losses.distances import chamfer_loss, without_padding
from geomtaichi.ops import knn
from geomtaichi.ops.neighbors import nearest_both_ways


class _Cloud(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    real: Tensor | None
    normals: Tensor | None


def _cloud(name: str, points: Any, lengths: Tensor | None, normals: Tensor | None) -> _Cloud:
    if hasattr(points, "points_padded"):
        normals = points.normals_padded()
        points, lengths = padded_cloud(name, points)
    elif not isinstance(points, Tensor):
        raise ValueError(f"{name} must be a Pointclouds or a tensor (N, P, D), got {type(points).__name__}")
    check_shape(name, points, "N", "P", "D", batched=False)
    if lengths is not None:
        check_shape(f"{name}_lengths", lengths, points.shape[0], batched=False)
    if normals is not None:
        check_shape(f"{name}_normals", normals, *points.shape[:2], "D", batched=False)
        normals, _ = without_padding(f"{name}_lengths", lengths, normals)
    points, real = without_padding(f"{name}_lengths", lengths, points)
    return _Cloud(points, lengths, real, normals)


def _reduce(
    terms: list[Tensor],
    clouds: list[_Cloud],
    weights: Tensor | None,
    point_reduction: str | None,
    batch_reduction: str | None,
) -> Tensor | tuple[Tensor, ...]:
    """Reduce each direction's values (N, P), and join the directions."""
    if weights is not None:
        column, flaw = set_aside(weights[:, None], weights[:, None] != 0)
        terms = [weigh(term, column)[0] + flaw[:, None] for term in terms]
    if point_reduction is None:
        return terms[0] if len(terms) == 1 else tuple(terms)
    if point_reduction == "max":
        worst = [term.max(1).values if term.shape[1] else term.sum(1) for term in terms]
        loss = torch.maximum(*worst) if len(worst) == 2 else worst[0]
    else:
        if point_reduction == "mean":
            sums = [
                term.sum(1) / max(term.shape[1], 1) if cloud.real is None else mean_by(term, cloud.real)
                for term, cloud in zip(terms, clouds)
            ]
        else:
            sums = [term.sum(1) for term in terms]
        loss = sum(sums[1:], sums[0])
    if batch_reduction == "mean" and weights is not None:
        return mean_by(loss, weights)
    return reduce_batch(loss, batch_reduction or "none")


def chamfer_distance(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Any, Any]:
    """The pair (loss, loss_normals) between clouds `x` (N, P1, D) and `y` (N, P2, D), or two `Pointclouds`.

    The loss adds both directions' nearest distances: squared for `norm=2`, Manhattan for `norm=1`.
    `loss_normals` does the same with 1 - |cos| to the nearest point's normal, and is None unless both sides
    have normals. `weights` is (N,). With `point_reduction=None` each is a tuple of (N, P1) and (N, P2).
    """
    check_choice("batch_reduction", batch_reduction, "mean", "sum", None)
    check_choice("point_reduction", point_reduction, "mean", "sum", "max", None)
    if point_reduction is None and batch_reduction is not None:
        raise ValueError("Batch reduction must be None if point_reduction is None")
    if norm not in (1, 2):
        raise ValueError(f"Support for 1 or 2 norm. Got {norm!r}.")
    if point_reduction == "max" and (x_normals is not None or y_normals is not None):
        raise ValueError('Normals must be None if point_reduction is "max"')
    clouds = [_cloud("x", x, x_lengths, x_normals), _cloud("y", y, y_lengths, y_normals)]
    batch, _, dimension = clouds[0].points.shape
    check_shape("y", clouds[1].points, batch, "P2", dimension)
    if weights is not None:
        check_shape("weights", weights, batch, batched=False)
        weights = require(weights, ~(weights < 0), "weights cannot be negative.")

    (x, x_lengths, _, x_normals), (y, y_lengths, *_) = clouds
    bare = x_lengths is None and y_lengths is None and x_normals is None and weights is None
    if bare and norm == 2 and point_reduction in ("mean", "sum") and x.numel() and y.numel():
        direction, reduction = "x_to_y" if single_directional else "both", batch_reduction or "none"
        return chamfer_loss(
            x, y, direction=direction, point_reduction=point_reduction, reduction=reduction
        ), None
    distances, bends = [], []
    if single_directional:
        ways = [knn(x, y, lengths=y_lengths, norm=norm, squared=norm == 2)]
    else:
        ways = [way.neighbors(norm == 2) for way in nearest_both_ways(x, y, x_lengths, y_lengths, norm)]
    for found, (source, target) in zip(ways, [clouds, clouds[::-1]]):
        dists, idx = zero_missing(found.distance, found.index, source.real)
        distances.append(dists.squeeze(2))
        if source.normals is not None and target.normals is not None and point_reduction != "max":
            nearest = take_rows(target.normals, idx.squeeze(2), shared=True)
            pairs = torch.cat([source.normals, nearest], 2)
            pairs, flaw = set_aside(pairs, pairs.new_ones((), dtype=torch.bool))
            ours, nearest = pairs.chunk(2, 2)
            cosine = cosine_similarity(ours, nearest, dim=2, eps=1e-6)
            bend = 1 - (cosine.abs() if abs_cosine else cosine) + flaw
            bends.append(bend if source.real is None else torch.where(source.real, bend, 0))
    options = clouds, weights, point_reduction, batch_reduction
    return _reduce(distances, *options), _reduce(bends, *options) if bends else None
