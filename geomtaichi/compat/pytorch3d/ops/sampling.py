"""Sampling with pytorch3d's padding and its use of the random number generator."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.samples import pick_faces, running_odds
from geomtaichi.compat.pytorch3d.structures.meshes import padded_mesh
from geomtaichi.core.checks import check_count, check_result, check_shape
from geomtaichi.core.gathers import leading_rows, take_rows
from geomtaichi.core.torch_internals import transforms_active
from geomtaichi.core.value_checks import require
from geomtaichi.mesh.normals import checked_mesh, face_normals
from geomtaichi.mesh.sampling import SurfaceSamples, face_odds, place_on_faces
from geomtaichi.ops import farthest_points


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | list[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """K well-spread points of each cloud (N, P, D): their values (N, max K, D) and indices (N, max K).

    Each is the farthest from those before it, starting at index 0. Padding is 0.0 and -1.
    """
    check_shape("points", points, "N", "P", "D", batched=False)
    batch, size, _ = points.shape
    if lengths is not None and lengths.shape != (batch,):
        raise ValueError(
            f"points and lengths must have same batch dimension. Got {batch} and {tuple(lengths.shape)}."
        )
    counts = None
    if isinstance(K, list | tuple | Tensor):
        counts = torch.as_tensor(K, device=points.device)
        if counts.shape != (batch,):
            raise ValueError(
                f"K and points must have the same batch dimension. Got {tuple(counts.shape)} and {batch}."
            )
        K = max([0] + [check_count("K", int(k)) for k in (K.tolist() if isinstance(K, Tensor) else K)])
    most = check_count("K", K)
    start = None
    if random_start_point and lengths is not None:
        start = (lengths * torch.rand(batch, device=points.device)).long().minimum(lengths - 1).clamp(min=0)
    elif random_start_point and size:
        start = torch.randint(size, (batch,), device=points.device)
    idx = farthest_points(points, most, lengths=lengths, start=start)
    if counts is not None:
        idx = idx.masked_fill(~leading_rows(counts, most), -1)
    return take_rows(points, idx), idx


def sample_points_from_meshes(
    meshes: Any, num_samples: int = 10000, return_normals: bool = False, return_textures: bool = False
) -> Tensor | tuple[Tensor, ...]:
    """Points (N, num_samples, 3) drawn uniformly from each mesh, differentiable in its vertices.

    With either flag the result is a tuple, in the order points, face normals, textures. An empty mesh
    gives zeros. Textures need pytorch3d's own `Meshes`.
    """
    verts, faces = checked_mesh(*padded_mesh(meshes))
    filled = (faces[..., 0] >= 0).any(1)
    filled = require(filled, filled.any(), "Meshes are empty.")
    verts = require(verts, verts.isfinite(), "Meshes contain nan or inf.")
    if return_textures and meshes.textures is None:
        raise ValueError("Meshes do not contain textures.")
    shape = (verts.shape[0], check_count("num_samples", num_samples, 1))
    check_result((*shape, 3))
    odds = face_odds(verts, faces)
    # The generator is used exactly as pytorch3d uses it, so that a seed gives the same points. But skipping
    # empty meshes cannot be traced, and on CUDA `multinomial` takes a float cumsum.
    compiling = torch.compiler.is_compiling()
    valid = torch.arange(shape[0], device=verts.device)
    valid = valid if compiling or transforms_active() else valid[filled]
    if compiling or (odds.is_cuda and torch.are_deterministic_algorithms_enabled()):
        uniform = torch.rand(valid.shape[0], num_samples, dtype=torch.float64, device=verts.device)
        drawn = pick_faces(running_odds(odds[valid].double()), uniform)
    else:
        drawn = odds.where(filled[:, None], 1)[valid].multinomial(num_samples, replacement=True)
    uv = torch.rand(2, *drawn.shape, dtype=verts.dtype, device=verts.device)
    face = faces.new_full(shape, -1).index_copy(0, valid, drawn).where(filled[:, None], -1)
    samples = place_on_faces(verts, faces, face, *uv.new_zeros(2, *shape).index_copy(1, valid, uv))
    results = [samples.points.where(filled[:, None, None], 0)]
    if return_normals:
        results.append(take_rows(face_normals(verts, faces), face, shared=True))
    if return_textures:
        results.append(_textures(meshes, samples))
    return tuple(results) if len(results) > 1 else results[0]


def _textures(meshes: Any, samples: SurfaceSamples) -> Tensor:
    """Have pytorch3d colour the samples, as if they were an image one pixel wide."""
    packed = samples.face + meshes.mesh_to_faces_packed_first_idx()[:, None]
    fragments = SimpleNamespace(
        pix_to_face=packed.masked_fill(samples.face < 0, -1)[..., None, None],
        bary_coords=samples.barycentric.nan_to_num(0)[:, :, None, None],
    )
    return meshes.sample_textures(fragments)[:, :, 0, 0]
