"""Trees that an index keeps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from geomtaichi.autograd.searches import constant
from geomtaichi.core.tracing import graph_leaf
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.tree import reuse
from geomtaichi_kernels.tree.layout import Kept


def _allocate(batch: Any, tensors: Sequence[Any], watch: bool) -> list[Tensor]:
    verts, faces, lengths = tensors[:3]
    lanes = backend.active(verts.device).variant.lanes(verts.dtype)
    return reuse.allocate_kept(lanes, verts, faces, lengths, watch)


def _fill(active: backend.Backend, batch: Any, inputs: list[Any], results: list[Tensor], _: bool) -> None:
    verts, faces, lengths, *old = inputs
    reuse.keep(active, Kept(*results), verts, faces, lengths, Kept(*old) if old else None)


_keep = constant("keep_tree", _allocate, _fill)


@graph_leaf
def keep_tree(
    verts: Tensor,
    *,
    faces: Tensor | None = None,
    lengths: Tensor | None = None,
    old: Sequence[Tensor] = (),
    watch: bool = True,
) -> tuple[Tensor, ...]:
    """The fields of a `Kept` tree over `faces`, or over the first `lengths` of `verts`. It refits `old`.

    Unless it is to `watch` them, nothing may write to these tensors afterwards.
    """
    return _keep((watch,), verts, faces, lengths, *old)


def unwatched(tree: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Without the copies against which a search looks for changes."""
    return tree[: Kept._fields.index("verts")]
