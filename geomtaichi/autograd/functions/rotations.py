"""Best-fit rotations of many 3x3 covariances, differentiable at rest, and the strain that they leave."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from geomtaichi.autograd.functions.mesh_terms import SIZE, extent, span
from geomtaichi.autograd.functions.terms import TermOp
from geomtaichi.core.gathers import sum_corners, take_corners
from geomtaichi.core.torch_internals import forward_mode
from geomtaichi.core.tracing import define, graph_leaf
from geomtaichi.core.vectors import cross, divide, matmul
from geomtaichi_kernels.terms import rigid as kernels


def _normalized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix over its largest entry (the identity in place of zero), and that entry."""
    scale = matrix.detach().abs().amax((-2, -1), keepdim=True)
    identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device)
    zero = scale == 0
    scale = torch.where(zero, 1, scale)
    return torch.where(zero, identity, matrix / scale), scale


def _by_svd(rows: Tensor, **_: Any) -> Tensor:
    u, _values, vt = torch.linalg.svd(_normalized(rows.unflatten(-1, (3, 3)))[0])
    proper = torch.cat([u[..., :2], u[..., 2:] * matmul(u, vt).det().sign()[..., None, None]], -1)
    return matmul(proper, vt).flatten(-2)


_ROTATION = TermOp(kernels.ROTATION, _by_svd)


def _solve(covariance: Tensor) -> Tensor:
    return _ROTATION.rows(None, covariance.detach().reshape(-1, 9)).view(covariance.shape)


def _derivative(covariance: Tensor, rotation: Tensor, change: Tensor) -> Tensor:
    """dR for dS = `change`. The map is its own transpose, so it serves both modes.

    M = R^T S stays symmetric, so dR = R [w]x with (tr(M) I - M) w the axial vector of R^T dS - dS^T R.
    Only sums of singular values divide, where the derivative of an SVD has their differences.
    """
    matrix, scale = _normalized(covariance)
    identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device)
    stretch = (rotation[..., None] * matrix[..., None, :]).sum(-3)
    stiffness = (rotation * matrix).sum((-2, -1), keepdim=True) * identity - stretch
    # Where the best rotation is not unique it has no derivative; keep the result finite.
    singular = _adjugate(stiffness.detach())[1] < 16 * torch.finfo(matrix.dtype).eps
    adjugate, determinant = _adjugate(stiffness + singular[..., None] * identity)
    torque = cross(change / scale, rotation).sum(-2, keepdim=True)
    turn = (adjugate * torque).sum(-1) / determinant
    return cross(rotation, turn[..., None, :])


def _adjugate(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The adjugate (..., 3, 3) and determinant (..., 1)."""
    adjugate = cross(symmetric.roll(-1, -2), symmetric.roll(1, -2))
    return adjugate, (adjugate[..., 0, :] * symmetric[..., 0, :]).sum(-1, keepdim=True)


class _BestRotation(torch.autograd.Function):
    @staticmethod
    def forward(covariance: Tensor) -> Tensor:
        return _operator(covariance)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)
        ctx.save_for_forward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        covariance, rotation = ctx.saved_tensors
        return _derivative(covariance, rotation, grad)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        # torch turns forward mode off in here, which would make jacfwd(jacfwd) silently wrong.
        with forward_mode(True):
            # Under torch.compile no level seems to be open, so name the only one that there can be.
            covariance, rotation = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
            return _derivative(covariance, rotation, tangent)

    @staticmethod
    def vmap(info: Any, dims: tuple[int], covariance: Tensor) -> tuple[Tensor, int]:
        return _BestRotation.apply(covariance.movedim(dims[0], 0)), 0


# As an operator, so that a recorded graph never differentiates the iterations.
_operator = define(
    "best_rotation(Tensor covariance) -> Tensor", _solve, lambda c: c.new_empty(c.shape), _BestRotation.apply
)


@graph_leaf
def best_rotation(covariance: Tensor) -> Tensor:
    """The proper rotations R (..., 3, 3) that maximise sum(R * covariance).

    For covariance = sum of w y x^T, R minimises the sum of w |y - R x|^2. Differentiable to any order.
    """
    return _BestRotation.apply(covariance)


def _covariance(ends: Tensor, rest_ends: Tensor, weight: Tensor | None, sizes: Tensor, **_: Any) -> Tensor:
    """For each end, the edge times the rest edge, which is in that end's unit."""
    spans = span(ends) if weight is None else span(ends) * weight
    return (spans[..., None, :, None] * divide(span(rest_ends)[..., None, :], sizes)[..., None, :]).flatten(
        -2
    )


def _strain(
    ends: Tensor, rest_ends: Tensor, weight: Tensor | None, _: Tensor, cells: Tensor, size: int
) -> Any:
    """The mean over both ends of |edge - turned rest edge|^2. Higher derivatives need the rotations' too."""
    sizes = take_corners(sum_corners(extent(rest_ends), cells, size), cells)
    covariance = sum_corners(_covariance(ends, rest_ends, weight, sizes), cells, size)
    rotations = take_corners(best_rotation(covariance.unflatten(-1, (3, 3))).flatten(-2), cells)
    turned = (rotations.unflatten(-1, (3, 3)) * span(rest_ends)[..., None, None, :]).sum(-1)
    errors = span(ends)[..., None, :] - turned
    if weight is None:
        return errors.square().sum((-2, -1)) / 2, 1
    return errors.where(weight[..., None] != 0, 0).square().sum((-2, -1)) * weight[..., 0] / 2, 1


_COVARIANCE, STRAIN = TermOp(kernels.COVARIANCE, _covariance), TermOp(kernels.STRAIN, _strain)


def vertex_rotations(verts: Tensor, rest: Tensor, edges: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each vertex, the rotation (..., V, 3, 3) that best turns its `edges` (..., E, 2) from `rest` to
    `verts` (..., V, 3). `weights` is (..., E, 1)."""
    count = verts.shape[-2]
    sizes = SIZE.sums(edges, edges, count, rest.detach())
    return best_rotation(
        _COVARIANCE.sums(edges, edges, count, verts, rest, weights, sizes).unflatten(-1, (3, 3))
    )
