"""What `register` returns."""

from typing import NamedTuple

from torch import Tensor

from geomtaichi.core.reprs import brief
from geomtaichi.status import Status
from geomtaichi.stored import old_reasons

_REASONS = {
    Status.LOW_OVERLAP: "too little of the scan lies on the target",
    Status.POOR_FIT: "the gaps between the scan and the target are wider than their noise",
    Status.UNCONSTRAINED: (
        "the scan lies on the target, but could slide or turn there, as on a plane, a cylinder or a sphere"
    ),
    Status.UNSUPPORTED: "some of the scan lies on the target, but the parts that would hold it there do not",
    Status.STILL_MOVING: "the pose was still moving; allow more steps",
    Status.AMBIGUOUS: "some of the scan lies on the target, but another pose may fit as well or better",
    Status.UNKNOWN: "the pose did not converge",
}
_FROM_A_BAD_START = Status.LOW_OVERLAP, Status.POOR_FIT, Status.UNSUPPORTED, Status.AMBIGUOUS


def explained(status: Status, option: str = 'starts="features"') -> str:
    """Why a pose did not converge. `option` is how the reader asks for a search with no guess."""
    advice = f"; a better initial pose may help, or {option}" if status in _FROM_A_BAD_START else ""
    return _REASONS[status] + advice


class Registration(NamedTuple):
    """What `register` found. Lengths are in the target's units.

    Attributes:
        transform: (..., 4, 4), from the scan to the target.
        points: (..., P, 3), the moved scan: `points @ transform[:3, :3].T + transform[:3, 3]`.
        distance: (..., P), from each moved point to the target, or to a cloud's nearest patch.
        inliers: (..., P) bool, the points that ended within the robust scale.
        error: (...), the root mean square of their distances.
        converged: (...) bool, whether `status` is `Status.CONVERGED`: the pose came to rest, fits the target,
            and is constrained by it.
        status: (...) int64, the number of a `Status`. Compare it with one: `status == Status.AMBIGUOUS`.
    """

    transform: Tensor
    points: Tensor
    distance: Tensor
    inliers: Tensor
    error: Tensor
    converged: Tensor
    status: Tensor

    @property
    def message(self) -> str:
        """The word "converged", or the `status` in words. For a batch, a line for each item that failed."""
        statuses = self.status.flatten().tolist()
        label = "item {}: " if self.status.ndim else ""
        stored = old_reasons(self.converged)
        lines = [
            label.format(item) + (stored[item] if stored else explained(Status(status)))
            for item, status in enumerate(statuses)
            if status != Status.CONVERGED
        ]
        return "\n".join(lines) or "converged"

    def __repr__(self) -> str:
        return brief(self)
