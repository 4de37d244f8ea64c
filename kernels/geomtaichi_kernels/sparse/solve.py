"""Preconditioned conjugate gradients (Hestenes and Stiefel 1952) on (J^T J + diagonal) x = right.

J is a general matrix above an isotropic one. J^T J is never formed, and the scalars stay on the device. On
the CPU a small system is solved in one launch, with a task for each batch item. Otherwise a launch is one
iteration, whose loops run in parallel. Both add in the same order, and so give the same bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.lanes import finite, maximum, minimum, real, spread
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Real, RealRows, Reals2, Reals3, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch
from geomtaichi_kernels.sparse import state
from geomtaichi_kernels.sparse.matrix import (
    WORTH_THREADS,
    Ints1,
    Lines,
    Matrix,
    Reals1,
    gather,
    lanes_of,
    padded,
    total,
)
from geomtaichi_kernels.sparse.preconditioner import block_times, precondition, prepare
from geomtaichi_kernels.sparse.state import ALPHA, BETA, FIRST_SIZE, ITERATIONS, RUNNING, SIZE, STATUS, State

_WHOLE, _PREPARE, _ITERATE = range(3)
_FOLDS = 512  # GPU threads that share a sum.


class Levels(NamedTuple):
    """L levels of M nodes in all. The first has the N nodes of the system."""

    transfer: Matrix  # (M, M) isotropic: each node's weights in the nodes of the next level
    bounds: Tensor  # (L + 1, 2) int32, each level's first and last-plus-one node, and then an empty level
    probes: Tensor  # (L - 1, N, 4): random signs on each coarse level, interpolated to the finest


class Limits(NamedTuple):
    tolerance: float  # of the preconditioned residual, against its first size
    iterations: int
    damped: bool = True  # If not, a node whose own block is singular to rounding ends the solve.
    look_every: int = 10  # On a GPU the host waits to see whether all is done, after this many iterations.


@ti.func
def _fold(s: Static, rows: Int):
    if ti.static(not s.wide):
        for task in range(s.items * _FOLDS):
            item, first = task // _FOLDS, task % _FOLDS
            if first < rows:
                result = 0.0
                for step in range((rows - first - 1) // _FOLDS + 1):
                    result += s.partials[item, first + step * _FOLDS]
                s.partials[item, first] = result


@ti.func
def _sum(s: Static, item: Int, rows: Int):
    result, count = 0.0, s.chunks(rows)
    if ti.static(not s.wide):
        count = minimum(count, _FOLDS)
    for chunk in range(count):
        result += s.partials[item, chunk]
    return result


@ti.func
def _curvature(s: Static):
    """y = J p; the diagonal times p, for which z is free; and from both the partial sums of p^T H p."""
    for task in range(s.tasks(s.rows + s.nodes)):
        item, begin, end = s.span(task, s.rows + s.nodes)
        if s.counts[item, STATUS] == RUNNING:
            first, first_row, middle = item * s.nodes, item * s.rows, s.general.rows
            general, isotropic = s.general.of(item), s.isotropic.of(item) - middle
            spare = item * (s.all_nodes - s.nodes)
            single, triple = 0.0, spread(0.0, 4)
            for row in range(begin, minimum(end, middle)):
                value = total(gather(s.general, general + row, s.p, first))
                s.y[first_row + row] = lanes_of(value)
                single += value * value
            for row in range(maximum(begin, middle), minimum(end, s.rows)):
                values = gather(s.isotropic, isotropic + row, s.p, first)
                s.y[first_row + row] = values
                triple += values * values
            for node in range(first + maximum(begin - s.rows, 0), first + end - s.rows):
                image = block_times(s.diagonal[2 * node], s.diagonal[2 * node + 1], s.p[node])
                s.z[node + spare] = image
                triple += image * s.p[node]
            s.partials[item, begin // s.chunk] = single + total(triple)


@ti.func
def _step_length(s: Static):
    _fold(s, s.rows + s.nodes)
    ti.loop_config(serialize=s.wide)
    for item in range(s.first_item, s.first_item + s.items):
        # The first pass has no direction yet, and takes no step.
        if s.counts[item, STATUS] == RUNNING and s.counts[item, ITERATIONS] > 0:
            curvature, size = _sum(s, item, s.rows + s.nodes), s.scalars[item, SIZE]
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
                s.x[own] = s.x[own] + alpha * s.p[own]
                s.r[place] = s.r[place] - alpha * image


@ti.func
def _direction(s: Static):
    _fold(s, s.nodes)
    ti.loop_config(serialize=s.wide)
    for item in range(s.first_item, s.first_item + s.items):
        if s.counts[item, STATUS] == RUNNING:
            size, done = _sum(s, item, s.nodes), s.counts[item, ITERATIONS]
            if done == 0:
                s.scalars[item, FIRST_SIZE] = size
            else:
                s.scalars[item, BETA] = size / s.scalars[item, SIZE]
            s.scalars[item, SIZE] = size
            if not finite(size):
                s.counts[item, STATUS] = state.NOT_FINITE
            elif size <= float(s.tolerance * s.tolerance) * s.scalars[item, FIRST_SIZE]:
                s.counts[item, STATUS] = state.CONVERGED
            elif done == s.most:
                s.counts[item, STATUS] = state.EXHAUSTED
            else:
                s.counts[item, ITERATIONS] = done + 1
    for task in range(s.tasks(s.nodes)):
        item, begin, end = s.span(task, s.nodes)
        if s.counts[item, STATUS] == RUNNING:
            beta, first, first_of_all = lanes_of(s.scalars[item, BETA]), item * s.nodes, item * s.all_nodes
            for node in range(begin, end):
                s.p[first + node] = s.z[first_of_all + node] + beta * s.p[first + node]


@ti.func
def _iterate(s: Static):
    _curvature(s)
    _step_length(s)
    _step(s)
    precondition(s)
    _direction(s)


@ti.kernel
def sparse_solve(
    stage: Static,
    wide: Static,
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
    x: RealRows,
    p: RealRows,
    r: RealRows,
    z: RealRows,
    y: RealRows,
    blocks: RealRows,
    inverses: RealRows,
    shares: Reals3,
    partials: Reals2,
    scalars: Reals2,
    counts: Ints2,
    tolerance: Real,
    most: Int,
    damped: Int,
):
    nodes, all_nodes = levels[0, 1], levels[levels.shape[0] - 1, 1]
    general = Lines(general_starts, general_index, general_values, nodes)
    isotropic = Lines(isotropic_starts, isotropic_index, isotropic_values, nodes)
    s = State(
        general=general, isotropic=isotropic,
        transfer=Lines(transfer_starts, transfer_index, transfer_values, all_nodes),
        levels=levels, probes=probes, terms=terms, diagonal=diagonal, x=x, p=p, r=r, z=z, y=y, blocks=blocks,
        inverses=inverses, shares=shares, partials=partials, scalars=scalars, counts=counts,
        tolerance=tolerance, most=most, nodes=nodes, all_nodes=all_nodes, rows=general.rows + isotropic.rows,
        wide=wide, depth=levels.shape[0] - 1 if ti.static(wide) else depth,
        damped=damped, first_item=0, items=counts.shape[0],
    )  # fmt: skip
    if ti.static(stage == _WHOLE):
        for item in range(counts.shape[0]):
            prepare(s.of(item, 1))
            while counts[item, STATUS] == RUNNING:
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
) -> tuple[Tensor, Tensor]:
    """The solution (B, N, 3) for `right` of that shape, and the `counts` (B, 2) of state.py.

    `diagonal` (B, N, 6) holds a symmetric block for each node: xx, yy, zz, xy, yz and zx.
    `terms` (T, 3) int32 says of each term whether it is general, and its first and last-plus-one rows.
    """
    (items, nodes, _), wide = right.shape, backend.variant.wide
    all_nodes, depth = levels.transfer.pattern.rows, len(levels.bounds) - 1
    rows = general.pattern.rows + isotropic.pattern.rows
    x, p, r = (empty(right, items, size, 4).zero_() for size in (nodes, nodes, all_nodes))
    # The squares of a tiny or a huge right side would leave the range.
    size = right.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(right.dtype).tiny)
    torch.div(right, size, out=r[:, :nodes, :3])
    lengths = all_nodes, rows, 2 * (len(terms) + 1) * all_nodes, 2 * all_nodes
    chunks = (rows + nodes) // state.chunk_size(wide) + 1
    counts = right.new_zeros(items, 2, dtype=torch.int32)
    arguments = (
        *general.arrays, *isotropic.arrays, *levels.transfer.arrays, levels.bounds, levels.probes, terms,
        padded(diagonal.unflatten(-1, (2, 3))), x, p, r,
        *(empty(right, items, length, 4) for length in lengths),
        empty(right, items, len(terms), depth), empty(right, items, chunks),
        right.new_zeros(items, 4), counts, limits.tolerance, limits.iterations, int(limits.damped),
    )  # fmt: skip

    def run(stage: int) -> None:
        launch(backend, sparse_solve, right.dtype, (stage, wide, 0 if wide else depth), *arguments)

    entries = general.pattern.index.shape[1] + isotropic.pattern.index.shape[1]
    if wide and (items >= backend.threads or entries < 2 * WORTH_THREADS):
        run(_WHOLE)
    else:
        run(_PREPARE)
        for done in range(limits.iterations + 1):
            run(_ITERATE)
            looking = wide or (0 < done < limits.iterations and done % limits.look_every == 0)
            if looking and counts[:, STATUS].all():
                break
    return x[..., :3] * size, counts
