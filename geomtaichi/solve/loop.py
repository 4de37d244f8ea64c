"""The loop under `register` and `fit_mesh`: iterative closest points, with Gauss-Newton steps."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result", covariant=True)


class Stepper(Protocol[Result]):
    """What is being moved, poses or vertices, with its own linear solver."""

    finished: bool

    def pair(self) -> Any:
        """The nearest points between the two shapes, as they lie now."""

    def weigh(self, pairs: Any) -> Any:
        """The normal equations. Outliers get small weights, and rejected pairs get none."""

    def solve(self, equations: Any) -> Any:
        """Where the Gauss-Newton step leads."""

    def move(self, proposed: Any) -> Result:
        """Go there as far as the constraints allow, and decide whether that was the last step."""


def iterate(stepper: Stepper[Result], steps: int) -> Iterator[Result]:
    for _ in range(steps):
        pairs = stepper.pair()
        equations = stepper.weigh(pairs)
        yield stepper.move(stepper.solve(equations))
        if stepper.finished:
            return
