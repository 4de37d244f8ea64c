"""Trees that an index keeps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from geomtaichi.autograd.searches import constant
from geomtaichi.tracing import graph_leaf
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.tree import reuse
from geomtaichi_kernels.tree.layout import Kept


def _allocate(batch: Any, tensors: Sequence[Any]) -> list[Tensor]:
    verts, faces, lengths = tensors[:3]
    with backend.lock:
        lanes = backend.active(verts.device).variant.lanes(verts.dtype)
    return reuse.allocate_kept(lanes, verts, faces, lengths)


def _fill(active: backend.Backend, batch: Any, inputs: list[Any], results: list[Tensor]) -> None:
    verts, faces, lengths, *old = inputs
    reuse.keep(active, Kept(*results), verts, faces, lengths, Kept(*old) if old else None)


_keep = constant("keep_tree", _allocate, _fill)


@graph_leaf
def keep_tree(
    verts: Tensor, *, faces: Tensor | None = None, lengths: Tensor | None = None, old: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """The fields of a `Kept` tree over `faces`, or over the first `lengths` of `verts`. It refits `old`."""
    return _keep((), verts, faces, lengths, *old)
