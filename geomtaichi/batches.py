"""Meshes and clouds from other libraries, and ragged ones in a batch."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from geomtaichi.core.checks import as_long, check_shape, has_mesh
from geomtaichi.shapes import Mesh

_CLOUD_COLUMNS = range(
    3, 17
)  # Positions, with normals, colours and a few values. Anything wider is an image.
_MATRIX_ROWS = 4  # Rotations, poses and cameras.
_WIDE_UNSIGNED = torch.uint16, torch.uint32, torch.uint64


def _parts(thing: Any) -> Any:
    if hasattr(thing, "verts_padded"):  # pytorch3d
        parts = thing.verts_padded(), thing.faces_padded()
        return [part[0] for part in parts] if len(thing) == 1 else parts
    if hasattr(thing, "triangle") and hasattr(thing, "vertex"):  # Open3D's tensor API
        return thing.vertex.positions.cpu().numpy(), thing.triangle.indices.cpu().numpy()
    if hasattr(thing, "vertices") and (hasattr(thing, "faces") or hasattr(thing, "triangles")):
        return thing.vertices, thing.faces if hasattr(thing, "faces") else thing.triangles
    if has_mesh(thing):
        return thing.verts, thing.faces
    if isinstance(thing, Sequence) and not isinstance(thing, str) and len(thing) == 2:
        return thing
    raise TypeError(
        "as_mesh takes a pair of vertices and faces, or a trimesh, Open3D or pytorch3d mesh; got "
        f"{type(thing).__name__}. For a file use load_mesh, and for a trimesh.Scene its to_mesh()"
    )


def as_mesh(thing: Any) -> Mesh:
    """A `Mesh` from a pair of arrays or tensors, or from a trimesh, Open3D or pytorch3d mesh.

    Tensors keep their gradients, and arrays are copied. The vertices keep their floating dtype, which is
    float64 from trimesh and Open3D; follow with `.to(torch.float32)` if you want. Several pytorch3d meshes
    give a batch.
    """
    verts, faces = (x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in _parts(thing))
    check_shape("verts", verts, "V", 3)
    check_shape("faces", faces, "F", 3)
    verts = verts if verts.is_floating_point() else verts.to(torch.get_default_dtype())
    return Mesh(verts, as_long("faces", faces.to(verts.device), verts.device))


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
