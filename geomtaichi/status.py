"""How a solver ended."""

from enum import IntEnum
from typing import Any


class Status(IntEnum):
    """The outcome of a solver: the first test that it failed, if any.

    Attributes:
        CONVERGED: it came to rest, and passed every test.
        STILL_MOVING: it ran out of steps.
        POOR_FIT: the gaps to the target are too wide.
        AMBIGUOUS: another pose may fit as well.
        LOW_OVERLAP: too little of the scan lies on the target.
        UNCONSTRAINED: the scan could slide or turn on the target.
        UNSUPPORTED: the parts of the scan that would hold it in place do not lie on the target.
        SELF_INTERSECTING: a remeshed fit, stored by an earlier release, crosses itself.
        DISTORTED: parts of the template are badly stretched or squeezed.
        STOPPED: the callback ended it.
        UNKNOWN: it did not converge, and was stored by a release that did not say why.
        COLLIDING: `untangle` found no way to free the mesh.
    """

    # Results store these numbers, so they never change.
    CONVERGED = 0
    STILL_MOVING = 1
    POOR_FIT = 2
    AMBIGUOUS = 3
    LOW_OVERLAP = 4
    UNCONSTRAINED = 5
    UNSUPPORTED = 6
    SELF_INTERSECTING = 7
    DISTORTED = 8
    STOPPED = 9
    UNKNOWN = 10
    COLLIDING = 11

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Some Pythons store a member by `getattr`, which a plain `torch.load` refuses."""
        return Status, (self.value,)
