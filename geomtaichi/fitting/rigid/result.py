"""What `register` returns."""

from typing import NamedTuple

from torch import Tensor

from geomtaichi.naming import brief

_ADVICE = '; a better initial pose may help, or starts="features"'
_REASONS = (
    "the pose did not converge",
    "too little of the scan lies on the target" + _ADVICE,
    "the gaps between the scan and the target are wider than their noise" + _ADVICE,
    "the scan lies on the target, but could slide or turn there, as on a plane, a cylinder or a sphere",
    "some of the scan lies on the target, but the parts that would hold it there do not" + _ADVICE,
    "the pose was still moving; allow more steps",
    "some of the scan lies on the target, but another pose may fit as well or better" + _ADVICE,
)


class Registration(NamedTuple):
    """What `register` found. Lengths are in the target's units.

    Attributes:
        transform: (..., 4, 4), from the scan to the target.
        points: (..., P, 3), the moved scan: `points @ transform[:3, :3].T + transform[:3, 3]`.
        distance: (..., P), from each moved point to the target, or to a cloud's nearest patch.
        inliers: (..., P) bool, the points that ended within the robust scale.
        error: (...), the root mean square of their distances.
        converged: (...) bool, whether the pose came to rest, fits the target, and is constrained by it.
    """

    transform: Tensor
    points: Tensor
    distance: Tensor
    inliers: Tensor
    error: Tensor
    converged: Tensor

    @property
    def message(self) -> str:
        """The word "converged", or why not. For a batch, a line for each item that did not converge.

        The reason is held in the signs of the zeros in `transform`'s last row, so it survives copies and
        pickles.
        """
        signs = self.transform[..., 3, :3].signbit().reshape(-1, 3).tolist()
        reasons = [_REASONS[(a + 2 * b + 4 * c) % len(_REASONS)] for a, b, c in signs]
        reasons = getattr(self.converged, "geomtaichi_reasons", reasons)  # In pickles of version 2.
        label, flags = "item {}: " if self.converged.ndim else "", self.converged.flatten().tolist()
        lines = [label.format(item) + reasons[item] for item, flag in enumerate(flags) if not flag]
        return "\n".join(lines) or "converged"

    def __repr__(self) -> str:
        return brief(self)


def last_row(passed: list[bool], like: Tensor) -> Tensor:
    """(1, 4): the last row of a transform, for the tests of `_REASONS` from the second on.

    A released named tuple can gain no field, and an attribute is lost in a copy. So the signs of the row's
    zeros number the first test that failed: they change no result, and go wherever the transform goes.
    """
    number = 0 if all(passed) else 1 + passed.index(False)
    return like.new_tensor([[*(-0.0 if number >> bit & 1 else 0.0 for bit in range(3)), 1]])
