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
from geomtaichi_kernels.tree.build import build
from geomtaichi_kernels.tree.layout import Tree

_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def same(copy: Tensor, source: Tensor) -> bool:
    """Whether a contiguous tensor still has the bits of its kept copy."""
    if source.shape != copy.shape:
        source = source.expand_as(copy).contiguous()
    if source.is_cuda:
        bits = torch.int32 if copy.element_size() == 4 else torch.int64
        return torch.equal(copy.view(bits), source.view(bits))
    return copy.numel() == 0 or _libc.memcmp(copy.data_ptr(), source.data_ptr(), copy.nbytes) == 0


def remember(copy: Tensor, source: Tensor) -> None:
    if source.is_cuda or source.shape != copy.shape:
        copy.copy_(source)
    else:  # torch would wake its own threads, which then spin against ours.
        ctypes.memmove(copy.data_ptr(), source.data_ptr(), copy.nbytes)


def fits(backend: Backend, kept: list[Tensor], verts: Tensor, cells: Tensor | None) -> bool:
    """Whether `kept` (rows, info, and copies of verts and cells) is laid out for these tensors."""
    return (
        bool(kept)
        and kept[0].shape[-1] == backend.variant.lanes(verts.dtype)
        and kept[0].data_ptr() % 64 == 0
        and (kept[2].dtype, kept[2].device, kept[2].shape[-2:])
        == (verts.dtype, verts.device, verts.shape[-2:])
        and all(_spreads_to(source, copy) for copy, source in zip(kept[2:], (verts, cells)))
    )


def _spreads_to(source: Any, copy: Tensor) -> bool:
    return source.shape == copy.shape or all(m in (1, n) for m, n in zip(source.shape, copy.shape))


def current(
    backend: Backend, kept: list[Tensor], verts: Tensor, faces: Tensor | None, lengths: Tensor | None
) -> Tree:
    """A tree that is right for these tensors: the kept one, rebuilt in place if they have changed."""
    cells: Any = lengths if faces is None else faces
    if not fits(backend, kept, verts, cells):
        return build(backend, verts, faces, lengths)
    if not all(map(same, kept[2:], (verts, cells))):
        fresh = build(backend, verts, faces, lengths)
        with torch.inference_mode():  # The kept tensors may have been made in that mode.
            for old, new in zip(kept, (*fresh, verts, cells)):
                if new is not None:
                    old.copy_(new)
    return Tree(kept[0], kept[1])
