"""What the kernel of a solve keeps on the device, and how its rows are dealt out to tasks."""

from typing import Any

from geomtaichi_kernels.dsl.lanes import Bundle, at, inline, let, minimum
from geomtaichi_kernels.dsl.tasks import span
from geomtaichi_kernels.runtime import compiler
from geomtaichi_kernels.runtime.backend import Backend

STATUS, ITERATIONS = range(2)  # The columns of `counts`.
RUNNING, CONVERGED, EXHAUSTED, SINGULAR, NOT_FINITE = range(5)
# The columns of `scalars`: r . z, the two coefficients of an iteration, two numbers for `_judge`'s estimate,
# and from FIRST on the three norms of the first residual: r . z, and the largest entries of r and of z.
SIZE, ALPHA, BETA, STRETCH, SOFTNESS, FIRST = range(6)


CHUNK = 1024  # Rows in a CPU task. Sums are taken chunk by chunk, so it must not depend on the threads.


def gpu_threads(backend: Backend, items: int) -> int:
    """The tasks in each loop on a GPU: some hundreds for each multiprocessor, and one or more for each item.

    The number is compiled in, as a loop whose range is not would need one more launch to set it.
    """
    threads = max(8 * compiler.program().config().saturating_grid_dim, 64) if backend.cuda else 64
    return threads << max((items - 1) // threads, 0).bit_length()


@inline
class State(Bundle):
    """The kernel's arrays, and the batch items `first_item` to `first_item + items` to work on.

    `threads` is zero on the CPU. On a GPU each item has `threads // items` tasks, some of which may be idle.
    """

    @inline
    def chunks(self, rows: Any) -> Any:
        """The tasks of one item."""
        return let(self.threads // self.items if self.threads else (rows + (CHUNK - 1)) // CHUNK)

    @inline
    def tasks(self, rows: Any) -> Any:
        return self.threads or let(self.items * self.chunks(rows))

    @inline
    def span(self, task: Any, rows: Any) -> tuple[Any, Any, Any]:
        if not self.threads:
            item, begin, end = span(task, let(rows), CHUNK)
            return let(self.first_item + item), begin, end
        rows, chunks = let(rows), self.chunks(rows)
        item, size = minimum(task // chunks, self.items - 1), let((rows + chunks - 1) // chunks)
        begin = minimum(task - item * chunks, chunks) * size
        return item, minimum(begin, rows), minimum(begin + size, rows)

    @inline
    def first_partial(self, item: Any) -> Any:
        return let(item * self.chunks(self.rows + self.nodes))

    @inline
    def partial(self, task: Any, item: Any, begin: Any) -> Any:
        """Where a task leaves its result."""
        return task if self.threads else let(self.first_partial(item) + begin // CHUNK)

    @inline
    def size(self, level: Any) -> Any:
        """Not `let`, which outside a loop would cost a GPU a launch."""
        return at(self.levels, level, 1) - at(self.levels, level, 0)

    @inline
    def first_block(self, item: Any, term: Any) -> Any:
        """Where a term's blocks begin. The diagonal counts as the last term."""
        return let(2 * (item * (self.terms.shape[0] + 1) + term) * self.all_nodes)

    @inline
    def of(self, first_item: Any, items: Any) -> "State":
        return State(**{**vars(self), "first_item": first_item, "items": items})
