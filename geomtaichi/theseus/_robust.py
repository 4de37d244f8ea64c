"""Robust penalties as least squares: shrink each residual until its square is the penalty."""

import torch
from torch import Tensor

from geomtaichi.losses.penalty import Penalty


def penalty_for(robust: str | None, has_scale: bool) -> Penalty | None:
    """The losses' penalty at a scale of one, as the real scale is a variable."""
    if (robust is not None) != has_scale:
        raise ValueError(
            "robust and scale (the distance at which outliers begin) must be given together; "
            f"got {'scale' if has_scale else 'robust'} alone"
        )
    if robust is None:
        return None
    return Penalty(squared=True, robust=robust, scale=1.0, trim=0, point_reduction="sum")


def shrink(
    penalty: Penalty, scale: Tensor, residual: Tensor, jacobian: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Residuals (B, P, R) of squared length scale^2 rho(t), and their exact Jacobians (B, P, R, N)."""

    def rho(t: Tensor) -> Tensor:
        return penalty.reduce(t[..., None], None, None)

    relative = residual / scale[..., None]
    # Below the rounding unit rho(t) / t is one, and at zero it would be NaN.
    t = relative.square().sum(-1, keepdim=True).clamp(min=torch.finfo(residual.dtype).eps)
    if jacobian is None:
        return residual * (rho(t) / t).sqrt(), None
    value, pull_back = torch.func.vjp(rho, t)[:2]
    (slope,) = pull_back(torch.ones_like(t))
    factor = (value / t).sqrt()
    # Across the residual the derivative is `factor`; along it, `slope / factor`.
    along = (relative[..., None] * jacobian).sum(-2, keepdim=True)
    correction = (slope / factor - factor) * (relative / t)
    return residual * factor, factor[..., None] * jacobian + correction[..., None] * along
