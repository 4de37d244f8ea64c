"""Meshes from other libraries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geomtaichi.core.checks import as_long, check_shape, has_mesh
from geomtaichi.mesh.container import Mesh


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
