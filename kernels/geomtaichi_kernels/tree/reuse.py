"""Trees that outlive a call. Each keeps a copy of what it was built from, and is checked against it.

Comparing contents catches what a version counter misses: writes through `.data` or NumPy, and
inference tensors. A tree over tensors that nobody else can write to needs no copy.
"""

import ctypes
import sys
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from geomtaichi_kernels.runtime import process
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.runtime.replay import holds
from geomtaichi_kernels.tree.build import allocate, build
from geomtaichi_kernels.tree.layout import Kept, Tree, tree_in

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

lock = process.lock()  # Held while a kept tree is brought up to date, which two threads may want at once.

# For kept rows that do not fit a query, a tree that does. That is after a change of back end or precision.
_substitutes: WeakKeyDictionary[Any, Kept] = WeakKeyDictionary()


def _equal(size: int, first: int, second: int) -> bool:
    return not _libc.memcmp(first, second, size)


def _aligned(address: int) -> bool:
    return address % 64 == 0


def _same(backend: Backend, *pairs: tuple[Tensor | None, Any]) -> bool:
    """Whether contiguous tensors still have the bits of their kept copies. A GPU syncs once."""
    differs = []
    for copy, source in pairs:
        if copy is None or not copy.numel():
            continue
        if source.shape != copy.shape:
            source = source.expand_as(copy).contiguous()
        if backend.cuda:
            bits = torch.int32 if copy.element_size() == 4 else torch.int64
            differs.append((copy.view(bits) != source.view(bits)).any())
        elif not holds(backend, partial(_equal, copy.nbytes), copy, source):
            return False
    return not differs or not reduce(torch.logical_or, differs)


def _fits(backend: Backend, kept: Kept, verts: Tensor, cells: Tensor | None) -> bool:
    """Whether `kept` is laid out for these tensors."""
    rows = kept.rows
    if (rows.dtype, rows.device, rows.shape[-1]) != (
        verts.dtype,
        verts.device,
        backend.variant.lanes(verts.dtype),
    ):
        return False
    return holds(backend, _aligned, rows) and (
        kept.verts is None
        or (
            kept.verts.shape[-2:] == verts.shape[-2:]
            and _spreads_to(verts, kept.verts)
            and (cells is None or _spreads_to(cells, kept.cells))
        )
    )


def _spreads_to(source: Tensor, copy: Tensor) -> bool:
    if source.shape == copy.shape:
        return True
    return source.ndim == copy.ndim and all(m in (1, n) for m, n in zip(source.shape, copy.shape))


def allocate_kept(lanes: int, verts: Tensor, faces: Any, lengths: Any, watch: bool) -> list[Tensor]:
    """The fields of an unwritten `Kept`. Only one that has to `watch` for changes has copies."""
    sources = [tensor for tensor in (verts, faces, lengths) if watch and tensor is not None]
    return [*allocate(lanes, verts, faces, lengths), *(empty(tensor, *tensor.shape) for tensor in sources)]


def keep(backend: Backend, kept: Kept, verts: Tensor, faces: Any, lengths: Any, old: Kept | None) -> None:
    """Fill `kept`, by a refit if `old` has the same faces or lengths."""
    cells = lengths if faces is None else faces
    refit = old and _fits(backend, old, verts, cells) and _same(backend, (old.cells, cells))
    build(backend, verts, faces, lengths, old if refit else None, tree_in(kept.rows, kept.info, verts, faces))
    for copy, source in (kept.verts, verts), (kept.cells, cells):
        if copy is not None:
            copy.copy_(source)


def current(backend: Backend, kept: Kept | None, verts: Tensor, faces: Any, lengths: Any) -> Tree:
    """A tree that is right for these tensors: the kept one, rebuilt in place if they have changed."""
    if kept is None:
        return build(backend, verts, faces, lengths)
    with lock:
        return _updated(backend, kept, verts, faces, lengths)


def _updated(backend: Backend, kept: Any, verts: Tensor, faces: Any, lengths: Any) -> Tree:
    cells = lengths if faces is None else faces
    if not _fits(backend, kept, verts, cells):
        owner = kept.rows.untyped_storage()
        kept = _substitutes.get(owner)
        if kept is None or not _fits(backend, kept, verts, cells):
            kept = Kept(*allocate_kept(backend.variant.lanes(verts.dtype), verts, faces, lengths, True))
            keep(backend, kept, verts, faces, lengths, None)
            _substitutes[owner] = kept
    if not _same(backend, (kept.verts, verts), (kept.cells, cells)):
        fresh = build(backend, verts, faces, lengths)
        with torch.inference_mode():  # The kept tensors may have been made in that mode.
            for old, new in zip(kept, (fresh.rows, fresh.info, verts, cells)):
                if new is not None:
                    old.copy_(new)
    return tree_in(kept.rows, kept.info, verts, faces)
