"""Farthest point sampling: by brute force, or where it pays with the tree."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import INF, NO_ID, across, inline, maximum, minimum, real, spread, where
from geomtaichi_kernels.runtime.annotations import Int, Ints2, Longs2, RealRows, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import in_slices, launch
from geomtaichi_kernels.search import farthest_tree
from geomtaichi_kernels.search.brute import leaf_ids, pack
from geomtaichi_kernels.tree.build import build
from geomtaichi_kernels.tree.layout import COUNT

LEAST_PRUNED = 48  # Fewer picks do not repay a build.


@ti.func
def _update(rows: Static, gaps: Static, first_leaf: Int, leaf: Int, size: Int, count: Int, latest: Int):
    """Lower a leaf's squared distances to the chosen set. Chosen points get -1, so none is taken twice."""
    lanes = ti.static(rows.element_shape()[0])
    total, ids = spread(0.0, lanes), leaf_ids(leaf, lanes)
    home, place = (first_leaf + (latest >> ti.static(lanes.bit_length() - 1))) * size, latest & (lanes - 1)
    for axis in range(size):
        offset = rows[(first_leaf + leaf) * size + axis] - rows[home + axis][place]
        total += offset * offset
    gap = where((ids < count) & (ids != latest), minimum(total, gaps[first_leaf + leaf]), -1.0)
    gaps[first_leaf + leaf] = gap
    return gap, ids


@ti.kernel
def farthest_wide(
    rows: RealRows,
    gaps: RealRows,
    info: Ints2,
    chosen: Longs2,
    leaves: Int,
    size: Int,
    first: Int,
    steps: Int,
):
    for item in range(chosen.shape[0]):
        lanes = ti.static(rows.element_shape()[0])
        count = info[item, 0]
        for step in range(first + 1, minimum(first + steps + 1, count)):
            widest, owners, latest = spread(-1.0, lanes), spread(0, lanes), ti.i32(chosen[item, step - 1])
            for leaf in range((count + lanes - 1) // lanes):
                gap, ids = _update(rows, gaps, item * leaves, leaf, size, count, latest)
                widest, owners = maximum(gap, widest), where(gap > widest, ids, owners)
            chosen[item, step] = across(minimum, where(widest == across(maximum, widest), owners, NO_ID))


@ti.kernel
def farthest_step(
    rows: RealRows,
    gaps: RealRows,
    info: Ints2,
    picks: Longs2,
    widest: Longs2,
    leaves: Int,
    size: Int,
    step: Int,
):
    """One pick on a GPU: the widest gap, by its bits, and then the lowest index that has it.

    `picks` holds NO_ID less the index in its low half, so that a maximum finds it. A float32 gap fits in the
    high half, and one pass does.
    """
    single = ti.static(real().dtype == ti.f32)
    best = ti.static(picks if single else widest)
    for task in range(picks.shape[0] * leaves):
        item = task // leaves
        if step < info[item, 0]:
            latest = NO_ID - ti.i32(picks[item, step - 1] & NO_ID)
            gap, ids = _update(rows, gaps, item * leaves, task % leaves, size, info[item, 0], latest)
            key = ti.i64(ti.bit_cast(across(maximum, gap), real().bits))
            if ti.static(single):
                key = key << 32 | _first_of(gap, ids)
            if key > best[item, step]:  # Most threads are spared the atomic.
                ti.atomic_max(best[item, step], key)
    if ti.static(not single):
        for task in range(picks.shape[0] * leaves):
            item, gap = task // leaves, gaps[task]
            if step < info[item, 0] and ti.bit_cast(across(maximum, gap), ti.i64) == widest[item, step]:
                ti.atomic_max(picks[item, step], _first_of(gap, leaf_ids(task % leaves, gap.n)))


@inline
def _first_of(gap: Any, ids: Any) -> Any:
    return ti.cast(NO_ID - across(minimum, where(gap == across(maximum, gap), ids, NO_ID)), ti.i64)


def _begin(count: Tensor, start: Tensor | None, chosen: Tensor) -> None:
    if start is not None and (((start < 0) | (start >= count)) & (count > 0)).any():
        raise ValueError(f"start must index a point of its cloud, got {start.tolist()}")
    chosen.fill_(-1)
    chosen[..., 0] = torch.where(count > 0, 0 if start is None else start, -1)


def search(
    backend: Backend, points: Tensor, lengths: Tensor | None, start: Tensor | None, chosen: Tensor
) -> None:
    """Fill `chosen` (..., k) with indices, and with -1 once a cloud is used up."""
    if not chosen.numel():
        return
    batch, (k, size) = chosen.shape[:-1], (chosen.shape[-1], points.shape[-1])
    points = points.expand(*batch, -1, -1).contiguous()
    if backend.variant.wide and size <= 3 and k >= LEAST_PRUNED:
        tree = build(backend, points, None, lengths)
        _begin(tree.info[..., COUNT], start, chosen)
        farthest_tree.search(backend, tree, points, chosen)
        return
    rows, info = pack(points, lengths, backend.variant.lanes(points.dtype))
    _begin(info[..., 0], start, chosen)
    leaves = rows.shape[-3]
    gaps = empty(points, *batch, leaves, rows.shape[-1]).fill_(INF)
    if backend.variant.wide:
        values = rows, gaps, info, chosen, leaves, size
        run = partial(launch, backend, farthest_wide, points.dtype, (), *values, serial=prod(batch) == 1)
        in_slices(backend, k - 1, points.numel(), run)
        return
    picks, widest = (NO_ID - chosen).where(chosen >= 0, 0), torch.zeros_like(chosen)
    for step in range(1, min(chosen.shape[-1], points.shape[-2])):
        launch(backend, farthest_step, points.dtype, (), rows, gaps, info, picks, widest, leaves, size, step)
    chosen.copy_((NO_ID - (picks & NO_ID)).where(picks > 0, -1))
