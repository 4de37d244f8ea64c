"""Areas and normals, packing, sums over edges, and marching cubes."""

import torch
from torch import Tensor
from torch.func import vjp

from geomtaichi.compat.pytorch3d.ops import marching_cubes as cubes
from geomtaichi.compat.pytorch3d.packed import padded_rows
from geomtaichi.core.gathers import spans, take_rows
from geomtaichi.core.vectors import area_vectors, length
from geomtaichi.mesh.normals import face_normals


def face_areas_normals_forward(verts: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    return length(area_vectors(verts[faces])), face_normals(verts, faces)


def face_areas_normals_backward(
    grad_areas: Tensor, grad_normals: Tensor, verts: Tensor, faces: Tensor
) -> Tensor:
    return vjp(lambda x: face_areas_normals_forward(x, faces), verts)[1]((grad_areas, grad_normals))[0]


def packed_to_padded(inputs: Tensor, first_idxs: Tensor, max_size: int) -> Tensor:
    return take_rows(inputs, padded_rows("first_idxs", first_idxs, len(inputs), inputs.device, max_size))


def padded_to_packed(inputs: Tensor, first_idxs: Tensor, num_inputs: int) -> Tensor:
    return inputs[padded_rows("first_idxs", first_idxs, num_inputs, inputs.device, inputs.shape[1]) >= 0]


def gather_scatter(values: Tensor, edges: Tensor, directed: bool, backward: bool) -> Tensor:
    edges = edges.flip(1) if backward else edges
    tails, heads = (edges if directed else torch.cat([edges, edges.flip(1)])).unbind(1)
    return torch.zeros_like(values).index_add_(0, tails, values.index_select(0, heads))


def mesh_normal_consistency_find_verts(edge_num: Tensor) -> Tensor:
    """All pairs within each run of `edge_num` (E,) consecutive numbers."""
    starts = edge_num.cumsum(0) - edge_num
    edge, numbers = spans(starts, edge_num)
    later, earlier = spans(starts[edge], numbers - starts[edge])
    return torch.stack([earlier, later], 1)


def marching_cubes(vol: Tensor, isolevel: float) -> tuple[Tensor, Tensor, Tensor]:
    """The last result numbers the distinct vertices, which all are."""
    verts, faces = cubes.in_volume(vol, isolevel, None)
    return verts, faces, torch.arange(len(verts), device=vol.device)
