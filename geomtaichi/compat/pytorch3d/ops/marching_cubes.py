"""pytorch3d's marching cubes."""

from typing import Any

from torch import Tensor

from geomtaichi.core.checks import check_shape
from geomtaichi.surfaces.isosurfaces import contour


def in_volume(volume: Tensor, level: Any, bounds: Any) -> tuple[Tensor, Tensor]:
    verts, faces = contour(volume, level, bounds, None, decide=False)
    return verts.flip(1), faces.flip(1)  # Swapping x and z is a reflection.


def marching_cubes(
    vol_batch: Tensor, isolevel: float | None = None, return_local_coords: bool = True
) -> tuple[list[Any], list[Any]]:
    """Lists of the vertices and the faces of each volume (N, D, H, W), in which x runs along W.

    The default level is midway between a volume's extremes. Coordinates are in [-1, 1], or else in voxels. A
    volume with no surface gives two empty lists. Unlike pytorch3d's, the vertices are differentiable.
    """
    check_shape("vol_batch", vol_batch, "N", "D", "H", "W", batched=False)
    all_verts: list[Any] = []
    all_faces: list[Any] = []
    for volume in vol_batch:
        level = (volume.max() + volume.min()).detach() / 2 if isolevel is None else isolevel
        verts, faces = in_volume(volume, level, (-1, 1) if return_local_coords else None)
        all_verts.append(verts if len(faces) else [])
        all_faces.append(faces if len(faces) else [])
    return all_verts, all_faces
