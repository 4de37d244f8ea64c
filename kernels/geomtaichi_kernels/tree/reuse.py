"""Trees that outlive a call. Each keeps a copy of what it was built from, and is checked against it.

Comparing contents catches what a version counter misses: writes through `.data` or NumPy, and
inference tensors.
"""

import ctypes
import sys
from typing import Any

import torch
from torch import Tensor

from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty
from geomtaichi_kernels.tree.build import allocate, build
from geomtaichi_kernels.tree.layout import Kept, Tree, tree_in

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _same(copy: Tensor, source: Tensor) -> bool:
    """Whether a contiguous tensor still has the bits of its kept copy."""
    if source.shape != copy.shape:
        source = source.expand_as(copy).contiguous()
    if source.is_cuda:
        bits = torch.int32 if copy.element_size() == 4 else torch.int64
        return torch.equal(copy.view(bits), source.view(bits))
    return copy.numel() == 0 or _libc.memcmp(copy.data_ptr(), source.data_ptr(), copy.nbytes) == 0


def _remember(copy: Tensor, source: Tensor) -> None:
    if source.is_cuda or source.shape != copy.shape:
        copy.copy_(source)
    else:  # torch would wake its own threads, which then spin against ours.
        ctypes.memmove(copy.data_ptr(), source.data_ptr(), copy.nbytes)


def _fits(backend: Backend, kept: Kept, verts: Tensor, cells: Tensor | None) -> bool:
    """Whether `kept` is laid out for these tensors."""
    return (
        kept.rows.shape[-1] == backend.variant.lanes(verts.dtype)
        and kept.rows.data_ptr() % 64 == 0
        and (kept.verts.dtype, kept.verts.device, kept.verts.shape[-2:])
        == (verts.dtype, verts.device, verts.shape[-2:])
        and _spreads_to(verts, kept.verts)
        and (cells is None or _spreads_to(cells, kept.cells))
    )


def _spreads_to(source: Tensor, copy: Tensor) -> bool:
    return source.shape == copy.shape or all(m in (1, n) for m, n in zip(source.shape, copy.shape))


def allocate_kept(lanes: int, verts: Tensor, faces: Tensor | None, lengths: Tensor | None) -> list[Tensor]:
    """The fields of an unwritten `Kept`."""
    sources = [tensor for tensor in (verts, faces, lengths) if tensor is not None]
    return [*allocate(lanes, verts, faces, lengths), *(empty(tensor, *tensor.shape) for tensor in sources)]


def keep(backend: Backend, kept: Kept, verts: Tensor, faces: Any, lengths: Any, old: Kept | None) -> None:
    """Fill `kept`, by a refit if `old` has the same faces or lengths."""
    cells = lengths if faces is None else faces
    refit = old and _fits(backend, old, verts, cells) and (cells is None or _same(old.cells, cells))
    build(backend, verts, faces, lengths, old if refit else None, tree_in(kept.rows, kept.info, verts, faces))
    _remember(kept.verts, verts)
    if cells is not None:
        _remember(kept.cells, cells)


def current(backend: Backend, kept: Kept | None, verts: Tensor, faces: Any, lengths: Any) -> Tree:
    """A tree that is right for these tensors: the kept one, rebuilt in place if they have changed."""
    cells = lengths if faces is None else faces
    if kept is None or not _fits(backend, kept, verts, cells):
        return build(backend, verts, faces, lengths)
    if not (_same(kept.verts, verts) and (cells is None or _same(kept.cells, cells))):
        fresh = build(backend, verts, faces, lengths)
        with torch.inference_mode():  # The kept tensors may have been made in that mode.
            for old, new in zip(kept, (fresh.rows, fresh.info, verts, cells)):
                if new is not None:
                    old.copy_(new)
    return tree_in(kept.rows, kept.info, verts, faces)
