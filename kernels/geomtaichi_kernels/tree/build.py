"""Build and refit trees."""

import torch
from torch import Tensor

from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, leading, slot_table
from geomtaichi_kernels.runtime.replay import check, clear
from geomtaichi_kernels.tree import device, host
from geomtaichi_kernels.tree.layout import (
    INFO_COLUMNS,
    OUT_OF_RANGE,
    STATE,
    UNFIT,
    Kept,
    Tree,
    row_count,
    tree_in,
)
from geomtaichi_kernels.tree.source import IndexOutOfRange


def allocate(
    lanes: int, verts: Tensor, faces: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rows and the info of an unwritten tree, for the broadcast of the arguments' batch axes."""
    batch = leading(verts.ndim - 2, verts, faces, lengths)
    capacity = (verts if faces is None else faces).shape[-2]
    rows = empty(verts, *batch, row_count(capacity, lanes, faces is not None), lanes)
    return rows, empty(verts, *batch, INFO_COLUMNS, dtype=torch.int32)


def build(
    backend: Backend,
    verts: Tensor,
    faces: Tensor | None,
    lengths: Tensor | None,
    old: Tree | Kept | None = None,
    into: Tree | None = None,
) -> Tree:
    """A tree over `faces`, or else over the first `lengths` of `verts`; with `old`, in that tree's order."""
    lanes, triangles = backend.variant.lanes(verts.dtype), faces is not None
    tree = into or tree_in(*allocate(lanes, verts, faces, lengths), verts, faces)
    batch = clear(backend, tree.info).shape[:-1]
    if old is not None and old.rows.shape != tree.rows.shape:
        old = None
    if old is not None:
        tree.info[..., :UNFIT] = old.info[..., :UNFIT]
    old_rows = old and old.rows
    slots = slot_table(batch, verts, lengths if faces is None else faces)
    if backend.variant.wide:
        tree = tree._replace(
            records=host.fill(backend, tree.arguments(), verts, faces, lengths, slots, old_rows)
        )
    else:
        device.fill(backend, tree, verts, faces, lengths, slots, old_rows)
    if old is not None:
        if check(backend, tree.info, _unfit):
            build(backend, verts, faces, lengths, into=tree)
    elif (triangles or lengths is not None) and check(backend, tree.info, _out_of_range):
        raise IndexOutOfRange(verts, faces, lengths)
    return tree


def in_order(backend: Backend, points: Tensor) -> Tensor | None:
    """On the CPU, records of these points in k-d order, item after item, finite or not."""
    info = clear(backend, empty(points, *points.shape[:-2], INFO_COLUMNS, dtype=torch.int32))
    return host.fill(backend, (None, info, 0, 0, 0), points, None, None, None, None)


def _out_of_range(info: list[int]) -> bool:
    return OUT_OF_RANGE in info[STATE::INFO_COLUMNS]


def _unfit(info: list[int]) -> bool:
    return any(info[STATE::INFO_COLUMNS]) or any(info[UNFIT::INFO_COLUMNS])
