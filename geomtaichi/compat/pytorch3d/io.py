"""Mirrors the OBJ functions of `pytorch3d.io`, for geometry only."""

import io
import os
import typing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.compat.pytorch3d.structures import Meshes
from geomtaichi.io import save_mesh
from geomtaichi.io.load import load_geometry
from geomtaichi.stored import publish

__all__ = ["load_obj", "load_objs_as_meshes", "save_obj"]

File = str | os.PathLike[str] | typing.IO[Any]  # The bare name would pass for pytorch3d's class `IO`.


class Faces(NamedTuple):
    """`verts_idx` (F, 3). The others are all -1, as for a file without normals, textures or materials."""

    verts_idx: Tensor
    normals_idx: Tensor
    textures_idx: Tensor
    materials_idx: Tensor


class Properties(NamedTuple):
    """All None: only geometry is read."""

    normals: None = None
    verts_uvs: None = None
    material_colors: None = None
    texture_images: None = None
    texture_atlas: None = None


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is not supported: only vertices and faces, in local files")


def load_obj(
    f: File,
    load_textures: bool = True,
    create_texture_atlas: bool = False,
    texture_atlas_size: int = 4,
    texture_wrap: str | None = "repeat",
    device: torch.device | str | None = "cpu",
    path_manager: None = None,
) -> tuple[Tensor, Faces, Properties]:
    """Read a path or an open file as float32 vertices (V, 3), `Faces` and `Properties`."""
    _refuse(create_texture_atlas=create_texture_atlas, path_manager=path_manager)
    if not isinstance(f, str | os.PathLike):
        with TemporaryDirectory() as folder:
            path, data = Path(folder, "stream.obj"), f.read()
            path.write_bytes(data.encode() if isinstance(data, str) else data)
            return load_obj(path, device=device)
    verts, faces, _ = load_geometry(f, dtype=torch.float32, device=device, nonfinite="raise")
    if faces is None:
        faces = verts.new_zeros(0, 3, dtype=torch.int64)
    absent = torch.full_like(faces, -1)
    return verts, Faces(faces, absent, absent.clone(), absent[:, 0].clone()), Properties()


def load_objs_as_meshes(
    files: list[File],
    device: torch.device | str | None = None,
    load_textures: bool = True,
    create_texture_atlas: bool = False,
    texture_atlas_size: int = 4,
    texture_wrap: str | None = "repeat",
    path_manager: None = None,
) -> Meshes:
    """Read several files as one batch, without textures."""
    _refuse(create_texture_atlas=create_texture_atlas, path_manager=path_manager)
    loaded = [load_obj(file, device=device) for file in files]
    return Meshes([verts for verts, _, _ in loaded], [faces.verts_idx for _, faces, _ in loaded])


def save_obj(
    f: File,
    verts: Tensor,
    faces: Tensor,
    decimal_places: int | None = None,
    path_manager: None = None,
    *,
    normals: None = None,
    faces_normals_idx: None = None,
    verts_uvs: None = None,
    faces_uvs: None = None,
    texture_map: None = None,
) -> None:
    """Write `verts` (V, 3) and `faces` (F, 3) to a path or stream, exactly unless `decimal_places` is set."""
    _refuse(normals=normals, faces_normals_idx=faces_normals_idx, path_manager=path_manager)
    _refuse(verts_uvs=verts_uvs, faces_uvs=faces_uvs, texture_map=texture_map)
    if not isinstance(f, str | os.PathLike):
        with TemporaryDirectory() as folder:
            path = Path(folder, "stream.obj")
            save_obj(path, verts, faces, decimal_places)
            binary = isinstance(f, io.RawIOBase | io.BufferedIOBase) or "b" in getattr(f, "mode", "")
            f.write(path.read_bytes() if binary else path.read_text())
        return
    if decimal_places is not None:
        verts = verts.double().round(decimals=decimal_places)
    save_mesh(f, verts, faces if len(faces) else None)


publish(__name__, ["Faces", "Properties"])
