"""Multilevel diagonal scaling (Bramble, Pasciak and Xu 1990; Zhang 1992): the sum over levels of
P D^-1 P^T, where P interpolates from a level to the nodes and D is the 3 x 3 block diagonal of P^T H P.

A coarse D is estimated, so no coarse matrix is formed. Each term's fine blocks are summed into the coarse
nodes, and scaled to the trace that a random field of that level measures (Hutchinson 1989). A distance term
keeps most of its weight this way, and a bending term next to none. A node that is held far more stiffly than
its neighbours, as a landmark is, takes little from the coarse levels: it would otherwise lock all of them.

The nodes of all levels are numbered in a row, finest first. A symmetric block is two vectors, (xx, yy, zz)
and (xy, yz, zx). Every function takes the solver's state `s`, and its loops run in parallel unless the caller
is in a loop already.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    across,
    finite,
    inline,
    let,
    magnitude,
    maximum,
    minimum,
    real,
    split,
    spread,
    vector,
    where,
)
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.sparse.matrix import gather, lanes_of, total
from geomtaichi_kernels.sparse.state import RUNNING, SINGULAR, STATUS

_SAMPLED_ROWS = 256
_DIAGONAL_SHARE = 0.4  # The mean square of a random field, which is what a diagonal term would measure.
_HELD = 4.0  # A node is held from so many times the harmonic mean of the stiffness around it.


@inline
def _rolled(value: Any, by: int) -> Any:
    parts = split(value)
    return vector([parts[(axis + by) % 3] for axis in range(3)] + parts[3:])


@inline
def block_times(diagonal: Any, off: Any, x: Any) -> Any:
    off, x = let(off), let(x)
    return let(diagonal * x + off * _rolled(x, 1) + _rolled(off * x, 2))


@inline
def _inverse(diagonal: Any, off: Any) -> tuple[Any, Any, Any]:
    """By L D L^T, with the pivots kept positive; and whether one had to be raised for that."""
    (xx, yy, zz, _), (xy, yz, zx, _) = split(diagonal), split(off)
    raised = []

    def reciprocal(pivot: Any, whole: Any) -> Any:
        pivot, least = let(pivot), let(whole * (8 * real().eps))
        raised.append(let(pivot <= least))
        return where(least > real().tiny, 1.0 / maximum(pivot, least), 0.0)

    a = reciprocal(xx, xx)
    u, v = let(xy * a), let(zx * a)
    b, rest = reciprocal(yy - u * xy, yy), let(yz - u * zx)
    w = let(rest * b)
    c, t = reciprocal(zz - v * zx - w * rest, zz), let(u * w - v)
    return (
        vector([a + u * u * b + t * t * c, b + w * w * c, c, 0.0]),
        vector([0.0 - u * b - t * w * c, 0.0 - w * c, t * c, 0.0]),
        let(raised[0] | raised[1] | raised[2]),
    )


@ti.func
def link_value(s: Static, item: Int, link: Int, x: Static, first: Int):
    """What a link's three rows make of the vector that begins at x[first]."""
    line = s.general.of(item) + s.residuals + 3 * link
    a, b, c = [total(gather(s.general, line + axis, x, first)) for axis in ti.static(range(3))]
    return vector([a, b, c, 0.0])


@ti.func
def _share(s: Static, lines: Static, general: Static, item: Int, term: Int, level: Int):
    """The energy that a term gives a level's random field, over the term's trace on the finest level."""
    begin, count = s.terms[term, 1], s.terms[term, 2] - s.terms[term, 1]
    energy, trace, samples = 0.0, 0.0, minimum(count, _SAMPLED_ROWS)
    for sample in range(samples):
        row = lines.of(item) + begin + ti.i32(ti.i64(sample) * count // samples)
        value, first = spread(0.0, 4), (level - 1) * s.nodes
        for place in range(lines.start(row), lines.start(row + 1)):
            node, entry = lines.index[place], lanes_of(lines.values[place])
            if node < s.nodes:
                value += entry * s.probes[first + node]
                trace += total(entry**2)
            elif ti.static(general):
                value += entry * link_value(s, item, node - s.nodes, s.probes, first)
        if ti.static(general):
            energy += total(value) ** 2
        else:
            energy += total(value * value)
    return where(trace > 0, energy / trace, _DIAGONAL_SHARE)


@ti.func
def _fine_blocks(s: Static, lines: Static, general: Static, item: Int, node: Int):
    """Store a node's block of each term in this matrix. A column lists its entries term by term."""
    line = lines.of(item) + lines.rows + node
    place, end = lines.start(line), lines.start(line + 1)
    for term in range(s.terms.shape[0]):
        if s.terms[term, 0] == ti.static(int(general)):
            diagonal, off, last = spread(0.0, 4), spread(0.0, 4), s.terms[term, 2]
            while place < end and lines.index[place] < last:
                value = lanes_of(lines.values[place])
                diagonal += value * value
                if ti.static(general):
                    off += value * _rolled(value, 1)
                place += 1
            first = s.first_block(item, term) + node
            s.blocks[first], s.blocks[first + s.all_nodes] = diagonal, off


@ti.func
def _restrict(s: Static, source: Static, array: Static, fields: Static, level: Static):
    """Sum the level before in `source` into `level` of `array`, for each of an item's `fields`."""
    for task in range(s.tasks(s.size(level))):
        item, begin, end = s.span(task, s.size(level))
        if s.counts[item, STATUS] == RUNNING:
            for field in range(item * fields, (item + 1) * fields):
                first, columns = field * s.all_nodes, s.all_nodes
                for node in range(s.levels[level, 0] + begin, s.levels[level, 0] + end):
                    array[first + node] = gather(s.transfer, columns + node, source, first)


@ti.func
def _restrict_all(s: Static, finest: Static, array: Static, fields: Static):
    _restrict(s, finest, array, fields, 1)
    if ti.static(s.wide):  # The rest is too little to share out.
        ti.loop_config(serialize=True)
        for level in range(2, s.depth):
            _restrict(s, array, array, fields, level)
    else:
        for level in ti.static(range(2, s.depth)):
            _restrict(s, array, array, fields, level)


@ti.func
def interpolate(s: Static, level: Int, task: Int):
    """z = D^-1 r + P z on one level. The finest comes last, and so leaves its parts of the norms."""
    item, begin, end = s.span(task, s.size(level))
    if s.counts[item, STATUS] == RUNNING:
        first, partial = item * s.all_nodes, spread(0.0, 4)
        most_r, most_z, most_x = spread(0.0, 4), spread(0.0, 4), spread(0.0, 4)
        for node in range(s.levels[level, 0] + begin, s.levels[level, 0] + end):
            r, place = s.r[first + node], 2 * (first + node)
            z = block_times(s.inverses[place], s.inverses[place + 1], r)
            z += lanes_of(s.freedom[first + node]) * gather(s.transfer, node, s.z, first)
            s.z[first + node] = z
            partial += r * z
            most_r, most_z = maximum(most_r, magnitude(r)), maximum(most_z, magnitude(z))
            if level == 0:
                most_x = maximum(most_x, magnitude(s.x[item * s.nodes + node]))
        s.partials[s.partial(task, item, begin)] = vector(
            [total(partial), across(maximum, most_r), across(maximum, most_z), across(maximum, most_x)]
        )


@ti.func
def _interpolate(s: Static, level: Static):
    for task in range(s.tasks(s.size(level))):
        interpolate(s, level, task)


@ti.func
def _weighed(s: Static, item: Int, node: Int, level: Int):
    """The sum of a node's blocks, each by its term's share on `level`."""
    diagonal, off = spread(0.0, 4), spread(0.0, 4)
    for term in range(s.terms.shape[0] + 1):
        share, first = where(level == 0, 1.0, _DIAGONAL_SHARE), s.first_block(item, term) + node
        if level > 0 and term < s.terms.shape[0]:
            share = s.shares[item, term, level]
        diagonal += lanes_of(share) * s.blocks[first]
        off += lanes_of(share) * s.blocks[first + s.all_nodes]
    return diagonal, off


@ti.func
def _free_nodes(s: Static):
    """Fill `s.freedom`, and scale the fine blocks by it. `s.z` holds each node's (1 / stiffness, 1)."""
    _restrict(s, s.z, s.z, 1, 1)
    for task in range(s.tasks(s.nodes)):
        item, begin, end = s.span(task, s.nodes)
        for node in range(begin, end):
            around = gather(s.transfer, node, s.z, item * s.all_nodes)
            smooth, _ = _weighed(s, item, node, s.depth - 1)
            held = total(smooth) * around[0]
            if held > _HELD * around[1] and finite(held):
                freedom = _HELD * around[1] / held
                s.freedom[item * s.all_nodes + node] = freedom
                for field in range(2 * s.terms.shape[0] + 2):
                    place = s.first_block(item, 0) + field * s.all_nodes + node
                    s.blocks[place] = lanes_of(freedom) * s.blocks[place]


@ti.func
def prepare(s: Static):
    """Fill `s.inverses`."""
    for task in range(s.items * s.terms.shape[0] * (s.depth - 1)):
        level, pair = task % (s.depth - 1) + 1, task // (s.depth - 1)
        item, term = s.first_item + pair // s.terms.shape[0], pair % s.terms.shape[0]
        if s.terms[term, 0] != 0:
            s.shares[item, term, level] = _share(s, s.general, True, item, term, level)
        else:
            s.shares[item, term, level] = _share(s, s.isotropic, False, item, term, level)
    for task in range(s.tasks(s.nodes)):
        item, begin, end = s.span(task, s.nodes)
        first = s.first_block(item, s.terms.shape[0])
        for node in range(begin, end):
            _fine_blocks(s, s.general, True, item, node)
            _fine_blocks(s, s.isotropic, False, item, node)
            s.blocks[first + node] = s.diagonal[2 * (item * s.nodes + node)]
            s.blocks[first + s.all_nodes + node] = s.diagonal[2 * (item * s.nodes + node) + 1]
            whole, _ = _weighed(s, item, node, 0)
            s.z[item * s.all_nodes + node] = vector([1.0 / total(whole), 1.0, 0.0, 0.0])
    _free_nodes(s)
    _restrict_all(s, s.blocks, s.blocks, 2 * s.terms.shape[0] + 2)
    for task in range(s.tasks(s.all_nodes)):
        item, begin, end = s.span(task, s.all_nodes)
        level = 0
        for node in range(begin, end):
            while node >= s.levels[level, 1]:
                level += 1
            diagonal, off = _weighed(s, item, node, level)
            place, freedom = 2 * (item * s.all_nodes + node), lanes_of(s.freedom[item * s.all_nodes + node])
            s.inverses[place], s.inverses[place + 1], raised = _inverse(diagonal / freedom, off / freedom)
            if raised and level == 0 and s.damped == 0:
                s.counts[item, STATUS] = SINGULAR


@ti.func
def precondition(s: Static):
    """`s.z` from `s.r`, which `s.z` holds times the nodes' freedom."""
    _restrict_all(s, s.z, s.r, 1)
    if ti.static(s.wide):
        ti.loop_config(serialize=True)
        for back in range(1, s.depth):
            _interpolate(s, s.depth - back)
    else:
        for back in ti.static(range(1, s.depth)):
            _interpolate(s, s.depth - back)
    _interpolate(s, 0)
