"""Alignment with pytorch3d's conventions: points are rows, so a transform is `s * X @ R + T`."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from geomtaichi.autograd.functions.rotations import best_rotation
from geomtaichi.compat.pytorch3d.clouds import real_points
from geomtaichi.core.checks import as_floats
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.value_checks import require
from geomtaichi.core.vectors import divide, length, matmul
from geomtaichi.index import PointIndex


class SimilarityTransform(NamedTuple):
    R: Tensor  # (N, D, D)
    T: Tensor  # (N, D)
    s: Tensor  # (N,)


class ICPSolution(NamedTuple):
    converged: bool
    rmse: Tensor | None  # (N,)
    Xt: Any  # The moved clouds, of the type that was given.
    RTs: SimilarityTransform
    t_history: list[SimilarityTransform]


def _transformed(points: Tensor, transform: SimilarityTransform) -> Tensor:
    return transform.s[:, None, None] * matmul(points, transform.R) + transform.T[:, None]


def _orthogonal(covariance: Tensor, reflect: bool) -> Tensor:
    """The rotations, or any orthogonal matrices R, that maximise sum(R * covariance)."""
    if covariance.shape[-1] == 3:  # Unlike an SVD's, this derivative holds where singular values are equal.
        sign = torch.where(reflect & (covariance.detach().det() < 0), -1, 1)[:, None, None]
        return sign * best_rotation(sign * covariance)
    left, _, right = torch.linalg.svd(covariance)
    if not reflect:
        sign = matmul(left, right).detach().det().sign()[:, None, None]
        left = torch.cat([left[..., :-1], sign * left[..., -1:]], -1)
    return matmul(left, right)


def _umeyama(x: Tensor, y: Tensor, weights: Tensor, scaling: bool, reflect: bool) -> SimilarityTransform:
    """The least-squares transform of Umeyama (1991). As in pytorch3d, the means are weighted by `weights`
    and the covariance by their squares."""
    weights = weights[..., None].to(x.dtype)
    x_mean, y_mean = (
        divide((weights * z).sum(1, keepdim=True), weights.sum(1, keepdim=True)) for z in (x, y)
    )
    x, y = weights * (x - x_mean), weights * (y - y_mean)
    covariance = matmul(x.mT, y)
    turn = _orthogonal(covariance, reflect)
    size = divide((turn * covariance).sum((1, 2)), x.square().sum((1, 2))) if scaling else x.new_ones(len(x))
    return SimilarityTransform(turn, (y_mean - size[:, None, None] * matmul(x_mean, turn))[:, 0], size)


def corresponding_points_alignment(
    X: Any,
    Y: Any,
    weights: Tensor | list[Tensor] | None = None,
    estimate_scale: bool = False,
    allow_reflection: bool = False,
    eps: float = 1e-9,
) -> SimilarityTransform:
    """The transforms that best take each row of `X` to that of `Y`, both (N, P, D) or `Pointclouds`.

    `weights` is (N, P), or a list with one tensor for each cloud. `eps` has no effect.
    """
    (x, real), (y, theirs) = real_points("X", X), real_points("Y", Y)
    unequal = "Point sets X and Y have to have the same number of batches, points and dimensions."
    if x.shape != y.shape:
        raise ValueError(unequal)
    x, y = as_floats(X=require(x, real == theirs, unequal), Y=y)
    if isinstance(weights, list):
        if [len(row) for row in weights] != real.sum(1).tolist():
            raise ValueError("number of weights should equal to the number of points in the point cloud.")
        weights = pad_sequence(weights, batch_first=True)
    if weights is not None and weights.shape != x.shape[:2]:
        raise ValueError("weights should have the same first two dimensions as X.")
    if x.shape[1] <= x.shape[2]:
        warnings.warn("so few points may not fix a unique rotation", stacklevel=2)
    return _umeyama(
        x, y, real if weights is None else weights.where(real, 0), estimate_scale, allow_reflection
    )


def iterative_closest_point(
    X: Any,
    Y: Any,
    init_transform: SimilarityTransform | None = None,
    max_iterations: int = 100,
    relative_rmse_thr: float = 1e-6,
    estimate_scale: bool = False,
    allow_reflection: bool = False,
    verbose: bool = False,
) -> ICPSolution:
    """Point-to-point ICP (Besl and McKay, 1992) from `X` (N, P, D) to `Y` (N, Q, D), or `Pointclouds`.

    It stops when no item's error falls by more than `relative_rmse_thr` of itself. Every point pulls, so
    for scans that overlap in part or hold outliers, use `geomtaichi.register`.
    """
    (x, real), (y, theirs) = real_points("X", X), real_points("Y", Y)
    if (len(x), x.shape[2]) != (len(y), y.shape[2]):
        raise ValueError("Point sets X and Y have to have the same number of batches and data dimensions.")
    (x, y), (count, _, size) = as_floats(X=x, Y=y), x.shape
    if init_transform is None:
        identity = torch.eye(size, dtype=x.dtype, device=x.device).repeat(count, 1, 1)
        init_transform = SimilarityTransform(identity, x.new_zeros(count, size), x.new_ones(count))
    if [getattr(part, "shape", None) for part in init_transform] != [
        (count, size, size),
        (count, size),
        (count,),
    ]:
        raise ValueError("init_transform must be (R, T, s), of shapes (N, D, D), (N, D) and (N,).")
    transform = SimilarityTransform(*(part.to(x.dtype) for part in init_transform))
    index, moved = PointIndex(y.detach(), lengths=theirs.sum(1), frozen=True), _transformed(x, transform)
    history: list[SimilarityTransform] = []
    rmse, converged = None, False
    while not converged and len(history) < max_iterations:
        nearest = take_rows(y, index.knn(moved.detach()).index[..., 0], shared=True)
        transform = _umeyama(x, nearest, real, estimate_scale, allow_reflection)
        history.append(transform)
        moved, before = _transformed(x, transform), rmse
        rmse = (
            length(((moved - nearest) * real[..., None]).flatten(1))
            / real.sum(1).clamp(min=1).to(x.dtype).sqrt()
        )
        converged = before is not None and bool((before - rmse <= relative_rmse_thr * before).all())
        if verbose:
            print(f"ICP iteration {len(history) - 1}: mean/max rmse = {rmse.mean():.2e}/{rmse.max():.2e}")
    if verbose:
        print(f"ICP has {'' if converged else 'not '}converged in {len(history)} iterations.")
    return ICPSolution(
        converged, rmse, moved if isinstance(X, Tensor) else X.update_padded(moved), transform, history
    )
