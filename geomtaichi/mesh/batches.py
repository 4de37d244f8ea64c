"""Ragged meshes and clouds in one padded batch."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from geomtaichi.core.checks import as_long
from geomtaichi.mesh.container import Mesh
from geomtaichi.mesh.conversions import as_mesh

_CLOUD_COLUMNS = range(
    3, 17
)  # Positions, with normals, colours and a few values. Anything wider is an image.
_MATRIX_ROWS = 4  # Rotations, poses and cameras.
_WIDE_UNSIGNED = torch.uint16, torch.uint32, torch.uint64


def collate(items: Sequence[Any]) -> Any:
    """One batch from ragged items, padded as the ops take them. It fits a DataLoader's `collate_fn`.

    - `Mesh`es give a `Mesh`, with rows of zeros in `verts` (B, V, 3) and of -1 in `faces` (B, F, 3).
    - Clouds give the pair of `points` (B, N, C) and `lengths` (B,). A cloud is floating, and has from 3 to
      16 columns. Matrices, which have at most four rows and equally many in each item, are not clouds.
    - Any other tensors, such as faces or a value for each point, are padded along their first axis: with -1
      if they are signed integers, and otherwise with zeros. Unsigned integers of over 8 bits become int64.
    - Tuples, lists and dicts are collated part by part, and anything else as torch does.

    Arrays count as tensors, and mixed dtypes promote.
    """
    if not len(items):
        raise ValueError("items is empty")
    first = items[0]
    if isinstance(first, Mesh):
        verts, faces = zip(*map(as_mesh, items))
        return Mesh(_padded(verts), _padded(faces))
    if isinstance(first, Tensor) or (isinstance(first, np.ndarray) and first.dtype.kind in "biuf"):
        batch = _padded([x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in items])
        if not batch.is_floating_point() or batch.ndim != 3 or batch.shape[2] not in _CLOUD_COLUMNS:
            return batch
        lengths = [len(item) for item in items]
        is_matrix = 0 < min(lengths) == max(lengths) <= _MATRIX_ROWS
        return batch if is_matrix else (batch, torch.tensor(lengths, device=batch.device))
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items]) for key in first}
    if isinstance(first, tuple | list):
        parts = [collate(part) for part in zip(*items, strict=True)]
        return getattr(type(first), "_make", type(first))(parts)
    return default_collate([*items])


def _padded(tensors: Sequence[Tensor]) -> Tensor:
    if len(shapes := {(x.ndim, *x.shape[1:]) for x in tensors}) > 1:
        listed = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise ValueError(f"items may differ only in the size of their first axis, but have shapes {listed}")
    tensors = [as_long("items", x, x.device) if x.dtype in _WIDE_UNSIGNED else x for x in tensors]
    dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
    tensors = [x.to(dtype) for x in tensors]
    if shapes == {(0,)}:
        return torch.stack(tensors)
    indices = dtype.is_signed and not dtype.is_floating_point and not dtype.is_complex
    return pad_sequence(tensors, batch_first=True, padding_value=-1 if indices else 0)
