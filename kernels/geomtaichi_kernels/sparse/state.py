"""What the kernel of a solve keeps on the device, and how its rows are dealt out to tasks."""

from typing import Any

from geomtaichi_kernels.lanes import Bundle, at, inline, let
from geomtaichi_kernels.runtime.batch import span

STATUS, ITERATIONS = range(2)  # The columns of `counts`.
RUNNING, CONVERGED, EXHAUSTED, SINGULAR, NOT_FINITE = range(5)
# The columns of `scalars`: r . z, the two coefficients of an iteration, and from FIRST on the three norms of
# the first residual. Those are r . z, and the largest entries of r and of z.
SIZE, ALPHA, BETA, FIRST = range(4)


def chunk_size(wide: bool) -> int:
    """Rows in a task. Sums are taken chunk by chunk, so it must not depend on the number of threads."""
    return 1024 if wide else 1


@inline
class State(Bundle):
    """The kernel's arrays, and the batch items `first_item` to `first_item + items` to work on."""

    @property
    def chunk(self) -> int:
        return chunk_size(self.wide)

    @inline
    def chunks(self, rows: Any) -> Any:
        return let((rows + (self.chunk - 1)) // self.chunk)

    @inline
    def tasks(self, rows: Any) -> Any:
        return let(self.items * self.chunks(rows))

    @inline
    def span(self, task: Any, rows: Any) -> tuple[Any, Any, Any]:
        item, begin, end = span(task, let(rows), self.chunk)
        return let(self.first_item + item), begin, end

    @inline
    def partial(self, item: Any, row: Any) -> Any:
        """Where the task that begins at `row` leaves its result."""
        return let(item * ((self.rows + self.nodes) // self.chunk + 1) + row // self.chunk)

    @inline
    def size(self, level: Any) -> Any:
        return let(at(self.levels, level, 1) - at(self.levels, level, 0))

    @inline
    def first_block(self, item: Any, term: Any) -> Any:
        """Where a term's blocks begin. The diagonal counts as the last term."""
        return let(2 * (item * (self.terms.shape[0] + 1) + term) * self.all_nodes)

    @inline
    def of(self, first_item: Any, items: Any) -> "State":
        return State(**{**vars(self), "first_item": first_item, "items": items})
