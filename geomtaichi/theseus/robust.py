"""Robust penalties as least squares: shrink each residual until its square is the penalty."""

import torch
from torch import Tensor

from geomtaichi.checks import check_choice
from geomtaichi.robust import PENALTIES


def check_robust(robust: str | None, has_scale: bool) -> None:
    if (robust is not None) != has_scale:
        raise ValueError(
            "robust and scale (the distance at which outliers begin) must be given together; "
            f"got {'scale' if has_scale else 'robust'} alone"
        )
    check_choice("robust", robust, None, *PENALTIES)


def shrink(
    robust: str, scale: Tensor, residual: Tensor, jacobian: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Residuals (B, P, R) of squared length scale^2 rho(t), and their exact Jacobians (B, P, R, N)."""
    relative = residual / scale[..., None]
    # Below the rounding unit rho(t) / t is one, and at zero it would be NaN.
    t = relative.square().sum(-1, keepdim=True).clamp(min=torch.finfo(residual.dtype).eps)
    factor = (PENALTIES[robust].value(t) / t).sqrt()
    if jacobian is None:
        return residual * factor, None
    # Across the residual the derivative is `factor`; along it, `slope / factor`.
    along = (relative[..., None] * jacobian).sum(-2, keepdim=True)
    correction = (PENALTIES[robust].slope(t) / factor - factor) * (relative / t)
    return residual * factor, factor[..., None] * jacobian + correction[..., None] * along
