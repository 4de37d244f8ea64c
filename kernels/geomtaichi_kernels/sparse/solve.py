"""Preconditioned conjugate gradients (Hestenes and Stiefel 1952) on (J^T J + diagonal) x = right.

J is a general matrix above an isotropic one. J^T J is never formed, and the scalars stay on the device. On
the CPU a small system is solved in one launch, or a few, with a task for each batch item. Otherwise a launch
is one iteration, whose loops run in parallel. Both add in the same order, and so give the same bits.

The general matrix may end in *links*: nodes that are no unknowns, but which three of its last rows each
compute from the others. Many residuals can then depend on one long combination of unknowns without repeating
it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import finite, inline, let, maximum, minimum, real, split, spread, vector
from geomtaichi_kernels.runtime.annotations import (
    Int,
    Ints1,
    Ints2,
    Real,
    RealRows,
    Reals1,
    Reals2,
    Reals3,
    Static,
)
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import SECOND, launch
from geomtaichi_kernels.sparse import state
from geomtaichi_kernels.sparse.matrix import (
    WORTH_THREADS,
    Lines,
    Matrix,
    gather,
    lanes_of,
    padded,
    total,
)
from geomtaichi_kernels.sparse.preconditioner import (
    block_times,
    interpolate,
    link_value,
    precondition,
    prepare,
)
from geomtaichi_kernels.sparse.state import (
    ALPHA,
    BETA,
    FIRST,
    ITERATIONS,
    RUNNING,
    SIZE,
    SOFTNESS,
    STATUS,
    STRETCH,
    State,
)

_WHOLE, _PREPARE, _ITERATE = range(3)
_ERROR = 100  # The estimated error of a solution's largest entry, in tolerances.
_FOLDS = 256  # GPU threads that share a sum.


class Levels(NamedTuple):
    """L levels of M nodes in all. The first has the N nodes of the system."""

    transfer: Matrix  # (M, M) isotropic: each node's weights in the nodes of the next level
    bounds: Tensor  # (L + 1, 2) int32, each level's first and last-plus-one node, and then an empty level
    probes: Tensor  # (L - 1, N, 4): random signs on each coarse level, interpolated to the finest


class Limits(NamedTuple):
    tolerance: float  # of the preconditioned residual, against its first size
    iterations: int
    damped: bool = True  # If not, a node whose own block is singular to rounding ends the solve.
    # Whether the largest entries of the residual, plain and preconditioned, must shrink as much, and the
    # estimated error be small. Energy sees only the stiffest rows of a step, and the softest of an adjoint.
    entrywise: bool = True
    check_every: int = 10  # On a GPU the host waits to see whether all is done, after this many iterations.


@inline
def _combined(a: Any, b: Any) -> Any:
    """Two partial results, each a sum and three maxima."""
    a, b = split(let(a)), split(let(b))
    return vector([a[0] + b[0], maximum(a[1], b[1]), maximum(a[2], b[2]), maximum(a[3], b[3])])


@ti.func
def _fold(s: Static):
    if ti.static(not s.wide):
        for task in range(s.threads):
            chunks = s.chunks(0)
            if task % chunks < _FOLDS and task < s.items * chunks:
                result = s.partials[task]
                for step in range(1, (chunks - task % chunks - 1) // _FOLDS + 1):
                    result = _combined(result, s.partials[task + step * _FOLDS])
                s.partials[task] = result


@ti.func
def _reduced(s: Static, item: Int, rows: Int):
    result, count = spread(0.0, 4), s.chunks(rows)
    if ti.static(not s.wide):
        count = minimum(count, _FOLDS)
    for chunk in range(count):
        result = _combined(result, s.partials[s.first_partial(item) + chunk])
    return result


@ti.func
def _each_running(s: Static, work: Static):
    """Finish a sum over each item's tasks, and call `work(s, item)` for those that are still being solved."""
    _fold(s)
    ti.loop_config(serialize=s.wide)
    for task in range(s.items if ti.static(s.wide) else s.threads):
        if task < s.items:
            if s.counts[s.first_item + task, STATUS] == RUNNING:
                work(s, s.first_item + task)


@ti.func
def _follow_links(s: Static, back: Static):
    """Give the links their values in p; or hand what y pulls on them `back` to their own rows."""
    if ti.static(s.linked):
        for task in range(s.tasks(s.links)):
            item, begin, end = s.span(task, s.links)
            for link in range(begin, end):
                if ti.static(back):
                    column = s.general.of(item) + s.general.rows + s.nodes + link
                    pull = gather(s.general, column, s.y, item * s.rows)
                    for axis in ti.static(range(3)):
                        s.y[item * s.rows + s.residuals + 3 * link + axis] = lanes_of(pull[axis])
                else:
                    s.p[item * s.width + s.nodes + link] = link_value(s, item, link, s.p, item * s.width)


@ti.func
def _curvature(s: Static):
    """y = J p; the diagonal times p, for which z is free; and from both the partial sums of p^T H p."""
    for task in range(s.tasks(s.rows + s.nodes)):
        item, begin, end = s.span(task, s.rows + s.nodes)
        if s.counts[item, STATUS] == RUNNING:
            first, first_row, middle = item * s.width, item * s.rows, s.general.rows
            general, isotropic = s.general.of(item), s.isotropic.of(item) - middle
            single, triple = 0.0, spread(0.0, 4)
            for row in range(begin, minimum(end, s.residuals)):
                value = total(gather(s.general, general + row, s.p, first))
                s.y[first_row + row] = lanes_of(value)
                single += value * value
            for row in range(maximum(begin, middle), minimum(end, s.rows)):
                values = gather(s.isotropic, isotropic + row, s.p, first)
                s.y[first_row + row] = values
                triple += values * values
            for node in range(maximum(begin - s.rows, 0), end - s.rows):
                own, p = item * s.nodes + node, s.p[first + node]
                image = block_times(s.diagonal[2 * own], s.diagonal[2 * own + 1], p)
                if s.relief.shape[0] > 0:
                    image = image - s.relief[own]
                s.z[item * s.all_nodes + node] = image
                triple += image * p
            s.partials[s.partial(task, item, begin)] = lanes_of(single + total(triple))


@ti.func
def _step_length(s: Static, item: Int):
    if s.counts[item, ITERATIONS] > 0:  # The first pass has no direction yet, and takes no step.
        curvature, size = _reduced(s, item, s.rows + s.nodes)[0], s.scalars[item, SIZE]
        if not finite(curvature):
            s.counts[item, STATUS] = state.NOT_FINITE
        elif curvature <= size * real().eps:  # Their ratio is at least the lowest eigenvalue.
            s.counts[item, STATUS] = state.SINGULAR
        else:
            s.scalars[item, ALPHA] = size / curvature


@ti.func
def _step(s: Static):
    for task in range(s.tasks(s.nodes)):
        item, begin, end = s.span(task, s.nodes)
        if s.counts[item, STATUS] == RUNNING:
            alpha, first, first_of_all = lanes_of(s.scalars[item, ALPHA]), item * s.nodes, item * s.all_nodes
            general, isotropic = s.general.of(item) + s.general.rows, s.isotropic.of(item) + s.isotropic.rows
            singles, triples = item * s.rows, item * s.rows + s.general.rows
            for node in range(begin, end):
                own, place = first + node, first_of_all + node
                image = s.z[place]
                image += gather(s.general, general + node, s.y, singles)
                image += gather(s.isotropic, isotropic + node, s.y, triples)
                s.x[own] = s.x[own] + alpha * s.p[item * s.width + node]
                s.r[place] = s.r[place] - alpha * image
                s.z[place] = lanes_of(s.freedom[place]) * s.r[place]
        if ti.static(s.flat):
            interpolate(s, 0, task)


@ti.func
def _judge(s: Static, item: Int):
    """The error is about z over the preconditioned matrix's lowest eigenvalue. The coefficients so far give
    the Lanczos matrix, and SOFTNESS is the trace of its inverse (Meurant and Tichy, 2019)."""
    norms, done = _reduced(s, item, s.nodes), s.counts[item, ITERATIONS]
    size, tolerance = norms[0], float(s.tolerance)
    if done == 0:
        for norm in ti.static(range(3)):
            s.scalars[item, FIRST + norm] = norms[norm]
        s.scalars[item, STRETCH] = 1.0
    else:
        s.scalars[item, BETA] = size / s.scalars[item, SIZE]
        stretch = s.scalars[item, STRETCH]
        s.scalars[item, SOFTNESS] = s.scalars[item, SOFTNESS] + s.scalars[item, ALPHA] * stretch
        s.scalars[item, STRETCH] = 1.0 + s.scalars[item, BETA] * stretch
    small = size <= float(s.tolerance * s.tolerance) * s.scalars[item, FIRST]
    for norm in ti.static(range(1, 3)):
        small &= s.entrywise == 0 or norms[norm] <= tolerance * s.scalars[item, FIRST + norm]
    small &= s.entrywise == 0 or s.scalars[item, SOFTNESS] * norms[2] <= _ERROR * tolerance * norms[3]
    s.scalars[item, SIZE] = size
    if not finite(size):
        s.counts[item, STATUS] = state.NOT_FINITE
    elif small:
        s.counts[item, STATUS] = state.CONVERGED
    elif done == s.most:
        s.counts[item, STATUS] = state.EXHAUSTED
    else:
        s.counts[item, ITERATIONS] = done + 1


@ti.func
def _direction(s: Static):
    for task in range(s.tasks(s.nodes)):
        item, begin, end = s.span(task, s.nodes)
        if s.counts[item, STATUS] == RUNNING:
            beta, first, first_of_all = lanes_of(s.scalars[item, BETA]), item * s.width, item * s.all_nodes
            for node in range(begin, end):
                s.p[first + node] = s.z[first_of_all + node] + beta * s.p[first + node]


@ti.func
def _iterate(s: Static):
    _follow_links(s, False)
    _curvature(s)
    _follow_links(s, True)
    _each_running(s, _step_length)
    _step(s)
    if ti.static(not s.flat):  # With one level, a task of `_step` has preconditioned its own nodes.
        precondition(s)
    _each_running(s, _judge)
    _direction(s)


@ti.kernel
def sparse_solve(
    stage: Static,
    threads: Static,
    linked: Static,
    depth: Static,
    general_starts: Ints2,
    general_index: Ints1,
    general_values: RealRows,
    isotropic_starts: Ints2,
    isotropic_index: Ints1,
    isotropic_values: Reals1,
    transfer_starts: Ints2,
    transfer_index: Ints1,
    transfer_values: Reals1,
    levels: Ints2,
    probes: RealRows,
    terms: Ints2,
    diagonal: RealRows,
    relief: RealRows,
    x: RealRows,
    p: RealRows,
    r: RealRows,
    z: RealRows,
    y: RealRows,
    blocks: RealRows,
    inverses: RealRows,
    freedom: Reals1,
    shares: Reals3,
    partials: RealRows,
    scalars: Reals2,
    counts: Ints2,
    tolerance: Real,
    most: Int,
    damped: Int,
    entrywise: Int,
    links: Int,
    stint: Int,
):
    nodes, all_nodes = levels[0, 1], levels[levels.shape[0] - 1, 1]
    general = Lines(general_starts, general_index, general_values, nodes + links)
    isotropic = Lines(isotropic_starts, isotropic_index, isotropic_values, nodes)
    s = State(
        general=general, isotropic=isotropic,
        transfer=Lines(transfer_starts, transfer_index, transfer_values, all_nodes),
        levels=levels, probes=probes, terms=terms, diagonal=diagonal, x=x, p=p, r=r, z=z, y=y, blocks=blocks,
        inverses=inverses, freedom=freedom, shares=shares, partials=partials, scalars=scalars, counts=counts,
        tolerance=tolerance, most=most, nodes=nodes, all_nodes=all_nodes, rows=general.rows + isotropic.rows,
        threads=threads, wide=ti.static(not threads), flat=ti.static(depth == 1),
        depth=depth if ti.static(threads) else levels.shape[0] - 1,
        linked=linked, links=links, width=nodes + links, residuals=general.rows - 3 * links, relief=relief,
        entrywise=entrywise, damped=damped, first_item=0, items=counts.shape[0],
    )  # fmt: skip
    if ti.static(stage == _WHOLE):
        for item in range(counts.shape[0]):
            if counts[item, STATUS] == RUNNING and counts[item, ITERATIONS] == 0:
                prepare(s.of(item, 1))
            pause = counts[item, ITERATIONS] + stint
            while counts[item, STATUS] == RUNNING and counts[item, ITERATIONS] < pause:
                _iterate(s.of(item, 1))
    elif ti.static(stage == _PREPARE):
        prepare(s)
    else:
        _iterate(s)


def solve(
    backend: Backend,
    general: Matrix,
    isotropic: Matrix,
    terms: Tensor,
    levels: Levels,
    diagonal: Tensor,
    right: Tensor,
    limits: Limits,
    links: int,
    coupling: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The solution (B, N, 3) for `right` of that shape, and the `counts` (B, 2) of state.py.

    `diagonal` (B, N, 6) holds a symmetric block for each node: xx, yy, zz, xy, yz and zx.
    `terms` (T, 3) int32 says of each term whether it is general, and its first and last-plus-one rows.
    Given a `coupling` Z (B, n, 3 N), Z^T Z is taken off the matrix.
    """
    (items, nodes, _), wide = right.shape, backend.variant.wide
    all_nodes, depth = levels.transfer.pattern.rows, len(levels.bounds) - 1
    rows = general.pattern.rows + isotropic.pattern.rows
    x, p, r = (empty(right, items, size, 4).zero_() for size in (nodes, nodes + links, all_nodes))
    relief = empty(right, 0 if coupling is None else items, nodes, 4).zero_()
    # The squares of a tiny or a huge right side would leave the range.
    size = right.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(right.dtype).tiny)
    torch.div(right, size, out=r[:, :nodes, :3])
    lengths = all_nodes, rows, 2 * (len(terms) + 1) * all_nodes, 2 * all_nodes
    threads = 0 if wide else state.gpu_threads(backend, items)
    partials = threads or items * ((rows + nodes) // state.CHUNK + 1)
    counts = right.new_zeros(items, 2, dtype=torch.int32)
    entries = general.pattern.index.shape[1] + isotropic.pattern.index.shape[1]
    # The iterations of one launch, after which Ctrl-C can act. An entry or a node takes a few nanoseconds.
    stint = max(SECOND // (4 * (entries + 20 * nodes + 1) * -(-max(items, 1) // backend.threads)), 1)
    arguments = (
        *general.arrays, *isotropic.arrays, *levels.transfer.arrays, levels.bounds, levels.probes, terms,
        padded(diagonal.unflatten(-1, (2, 3))), relief, x, p, r,
        *(empty(right, items, length, 4) for length in lengths),
        right.new_ones(items * all_nodes),
        empty(right, items, len(terms), depth), empty(right, partials, 4),
        right.new_zeros(items, FIRST + 3), counts, limits.tolerance, limits.iterations, int(limits.damped),
        int(limits.entrywise), links, stint,
    )  # fmt: skip

    def run(stage: int) -> None:
        linked = stage == _WHOLE or (stage == _ITERATE and links > 0)  # A parallel loop costs even if empty.
        launch(backend, sparse_solve, right.dtype, (stage, threads, linked, 0 if wide else depth), *arguments)

    if wide and coupling is None and (items >= backend.threads or entries < 2 * WORTH_THREADS):
        while not counts[:, STATUS].all():
            run(_WHOLE)
    else:
        run(_PREPARE)
        for done in range(limits.iterations + 1):
            if coupling is not None:
                along = coupling @ p[:, :nodes, :3].reshape(items, -1, 1)
                relief[..., :3] = (along.mT @ coupling).view(items, nodes, 3)
            run(_ITERATE)
            checking = wide or (0 < done < limits.iterations and done % limits.check_every == 0)
            if checking and counts[:, STATUS].all():
                break
    return x[..., :3] * size, counts
