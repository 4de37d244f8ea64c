"""Best-fit rotations of many 3x3 covariances, faster than an SVD and differentiable at rest."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from geomtaichi.internals import forward_mode
from geomtaichi.mesh.rows import sum_corners
from geomtaichi.mesh.vectors import cross
from geomtaichi.tracing import define, graph_leaf


def _normalized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix over its largest entry (the identity in place of zero), and that entry."""
    scale = matrix.detach().abs().amax((-2, -1), keepdim=True)
    identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device)
    zero = scale == 0
    scale = torch.where(zero, 1, scale)
    return torch.where(zero, identity, matrix / scale), scale


def _frame(first: Tensor, second: Tensor) -> Tensor:
    """Right-handed orthonormal axes (3, 3, N) that follow two vectors (3, N). `second` may be zero."""
    x, y, z = first
    azimuth, polar = torch.atan2(y, x), torch.atan2(torch.hypot(x, y), z)
    ca, sa, cp, sp = azimuth.cos(), azimuth.sin(), polar.cos(), polar.sin()
    up = torch.stack([sp * ca, sp * sa, cp])
    south, east = torch.stack([cp * ca, cp * sa, -sp]), torch.stack([-sa, ca, torch.zeros_like(ca)])
    spin = torch.atan2((second * east).sum(0), (second * south).sum(0))
    cos, sin = spin.cos(), spin.sin()
    return torch.stack([up, cos * south + sin * east, cos * east - sin * south])


def _solve(covariance: Tensor) -> Tensor:
    """A one-sided Jacobi SVD (Hestenes, 1958), with the batch last so that every step is vectorised."""
    matrix = _normalized(covariance)[0].reshape(-1, 3, 3)
    identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device).expand_as(matrix)
    # Turning the columns of [S; I] until the top halves are orthogonal leaves [U diag(s); V].
    columns = list(torch.cat([matrix, identity], 1).permute(2, 1, 0).contiguous())
    for i, j in [(0, 1), (0, 2), (1, 2)] * (5 if matrix.dtype == torch.float64 else 4):
        a, b = columns[i], columns[j]
        p, q = a[:3], b[:3]
        # Of the angles that make them orthogonal, this one puts the longer column first.
        angle = 0.5 * torch.atan2(2 * (p * q).sum(0), ((p - q) * (p + q)).sum(0))
        cos, sin = angle.cos(), angle.sin()
        columns[i], columns[j] = cos * a + sin * b, cos * b - sin * a
    u, v = _frame(columns[0][:3], columns[1][:3]), torch.stack(columns)[:, 3:]
    return (u[:, :, None] * v[:, None]).sum(0).permute(2, 0, 1).reshape(covariance.shape).contiguous()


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


def vertex_rotations(spans: Tensor, rest_spans: Tensor, edges: Tensor, weights: Tensor, count: int) -> Tensor:
    """For each of `count` vertices, the rotation (..., count, 3, 3) that best turns its edges from rest.

    `spans` and `rest_spans` (..., E, 3) are the vectors along `edges` (..., E, 2); `weights` is (..., E).
    """
    outer = (weights[..., None] * spans)[..., None] * rest_spans[..., None, :]
    return best_rotation(sum_corners(outer.flatten(-2)[..., None, :], edges, count).unflatten(-1, (3, 3)))
