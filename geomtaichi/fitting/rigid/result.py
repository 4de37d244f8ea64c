"""What `register` returns."""

from typing import NamedTuple

from torch import Tensor

_REASONS = "geomtaichi_reasons"


class Registration(NamedTuple):
    """What `register` found. Lengths are in the target's units."""

    transform: Tensor  # (..., 4, 4), from the scan to the target
    points: Tensor  # (..., P, 3), the moved scan: points @ transform[:3, :3].T + transform[:3, 3]
    distance: Tensor  # (..., P), from each moved point to the target
    inliers: Tensor  # (..., P) bool, the points that ended close enough to count
    error: Tensor  # (...), the root mean square of their distances
    converged: Tensor  # (...) bool, whether the pose came to rest, fits the target, and is pinned by it

    @property
    def message(self) -> str:
        """The word "converged", or why not. For a batch, a line for each item that did not converge."""
        flags = self.converged.flatten().tolist()
        reasons = getattr(self.converged, _REASONS, None) or ["the pose did not converge"] * len(flags)
        label = "item {}: " if self.converged.ndim else ""
        lines = [label.format(item) + reasons[item] for item, flag in enumerate(flags) if not flag]
        return "\n".join(lines) or "converged"


def with_reasons(converged: Tensor, reasons: list[str]) -> Tensor:
    """A named tuple holds nothing but its fields, so the reasons ride on this one. Pickles keep them."""
    setattr(converged, _REASONS, reasons)
    return converged
