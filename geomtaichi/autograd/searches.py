"""Builds and searches. They have no derivative, so their Function is there for vmap alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.batching import vmap_rule
from geomtaichi.autograd.operator import Operator
from geomtaichi.ranges import checked_cells, checked_lengths
from geomtaichi_kernels.runtime import backend as backends
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, leading
from geomtaichi_kernels.search import brute, farthest, nearest, winding
from geomtaichi_kernels.search.probes import FROM_TRIANGLE, TO_TRIANGLES
from geomtaichi_kernels.tree import reuse
from geomtaichi_kernels.tree.build import IndexOutOfRange, allocate, build
from geomtaichi_kernels.tree.layout import Tree


class Search(torch.autograd.Function):
    """Settings (operator name, *options), then that operator's tensors."""

    @staticmethod
    def forward(settings: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        return OPERATORS[settings[0]](settings[1:], *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(Search, info.batch_size, dims, *args)


def _explain(verts: Tensor, faces: Tensor | None, lengths: Tensor | None) -> None:
    """A kernel has refused an index. Find it again the slow way, for the message."""
    try:
        if faces is not None:
            checked_cells("faces", faces, 3, verts)
        if lengths is not None:
            checked_lengths("lengths", lengths, verts)
    except ValueError as error:
        raise error from None


def _found_shapes(
    options: Sequence[Any], queries: Tensor, targets: Tensor, faces: Any, *rest: Any
) -> list[Tensor]:
    metric, k = options[:2]
    batch = leading(queries.ndim - 2, queries, targets, faces, *rest)
    rows = (*batch, (faces if metric == FROM_TRIANGLE else queries).shape[-2])
    hits, index = ((*rows, k), (*rows, k)) if metric < TO_TRIANGLES else ((*rows, 4), rows)
    return [empty(queries, *hits, dtype=torch.int32), empty(queries, *index, dtype=torch.int64)]


def _find(
    backend: Backend,
    inputs: list[Any],
    results: list[Tensor],
    metric: int,
    k: int,
    radius: float,
    signed: int,
) -> None:
    """Inputs queries, targets, faces, lengths and any kept tree; results hits and index."""
    (queries, targets, faces, lengths, *kept), (hits, index) = inputs, results
    target_faces = faces if metric == TO_TRIANGLES else None
    try:
        if queries.shape[-1] > 3:
            brute.search(backend, metric, queries, targets, lengths, radius, hits, index)
            return
        tree = reuse.current(backend, kept, targets, target_faces, lengths)
    except IndexOutOfRange:
        _explain(targets, target_faces, lengths)
        raise
    if hits.numel():
        nearest.search(backend, metric, tree, queries, faces, targets, radius, hits, index)
        if signed:
            winding.add_signs(backend, tree, queries, targets, faces, hits)


def _kept_shapes(options: Sequence[Any], verts: Tensor, faces: Any, lengths: Any, *old: Any) -> list[Tensor]:
    with backends.lock:
        lanes = backends.active(verts.device).variant.lanes(verts.dtype)
    sources = [tensor for tensor in (verts, faces, lengths) if tensor is not None]
    return [*allocate(lanes, verts, faces, lengths), *(empty(tensor, *tensor.shape) for tensor in sources)]


def _keep(backend: Backend, inputs: list[Any], results: list[Tensor]) -> None:
    """Inputs verts, faces, lengths and, for a refit, the old results: rows, info and copies of the inputs."""
    verts, faces, lengths, *old = inputs
    cells = lengths if faces is None else faces
    refit = reuse.fits(backend, old, verts, cells) and (cells is None or reuse.same(old[3], cells))
    try:
        build(backend, verts, faces, lengths, Tree(*old[:2]) if refit else None, Tree(*results[:2]))
    except IndexOutOfRange:
        _explain(verts, faces, lengths)
        raise
    for copy, source in zip(results[2:], (verts, cells)):
        reuse.remember(copy, source)


def _chosen_shapes(options: Sequence[int], points: Tensor, *rest: Any) -> list[Tensor]:
    return [empty(points, *leading(points.ndim - 2, points, *rest), options[0], dtype=torch.int64)]


def _choose(backend: Backend, inputs: list[Any], results: list[Tensor], k: int) -> None:
    """Inputs points, lengths, start; result the chosen indices."""
    points, lengths, start = inputs
    try:
        if results[0].numel():
            farthest.search(backend, points, lengths, start, results[0])
    except IndexOutOfRange:
        _explain(points, None, lengths)
        raise ValueError(f"start must index a point of its cloud, got {start.tolist()}") from None


OPERATORS = {
    "find": Operator("find", _found_shapes, _find),
    "keep": Operator("keep", _kept_shapes, _keep),
    "choose": Operator("choose", _chosen_shapes, _choose),
}
