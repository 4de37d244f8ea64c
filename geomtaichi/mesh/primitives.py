"""Shapes to start a fit from."""

import torch
from torch import Tensor

from geomtaichi.core.checks import check_choice, check_count
from geomtaichi.mesh.container import Mesh

_PHI = (1 + 5**0.5) / 2
# fmt: off
_CORNERS = [
    (-1, _PHI, 0), (1, _PHI, 0), (-1, -_PHI, 0), (1, -_PHI, 0),
    (0, -1, _PHI), (0, 1, _PHI), (0, -1, -_PHI), (0, 1, -_PHI),
    (_PHI, 0, -1), (_PHI, 0, 1), (-_PHI, 0, -1), (-_PHI, 0, 1),
]
_FACES = [
    (0, 11, 5), (0, 5, 1), (0, 1, 7), (0, 7, 10), (0, 10, 11),
    (1, 5, 9), (5, 11, 4), (11, 10, 2), (10, 7, 6), (7, 1, 8),
    (3, 9, 4), (3, 4, 2), (3, 2, 6), (3, 6, 8), (3, 8, 9),
    (4, 9, 5), (2, 4, 11), (6, 2, 10), (8, 6, 7), (9, 8, 1),
]
# fmt: on


def check_dtype(dtype: torch.dtype) -> None:
    """Require a dtype that coordinates can be made in."""
    check_choice("dtype", dtype, torch.float32, torch.float64, torch.float16, torch.bfloat16)


def split_in_four(faces: Tensor, middles: Tensor) -> Tensor:
    """(..., 4 F, 3), from the vertices (..., F, 3) midway from each corner to the next."""
    at_corners = torch.stack([faces, middles, middles.roll(1, -1)], -1)
    return torch.cat([at_corners, middles[..., None, :]], -2).flatten(-3, -2)


def ico_sphere(
    level: int = 0, *, dtype: torch.dtype = torch.float32, device: torch.device | str | None = None
) -> Mesh:
    """The unit sphere, as an icosahedron whose faces are split in four `level` times.

    It has 10 * 4**level + 2 vertices (2,562 at level 4) and 20 * 4**level faces, counter-clockwise seen
    from outside. The vertices of each level are the first vertices of the next.
    """
    check_dtype(dtype)
    if check_count("level", level) > 12:
        raise ValueError(f"level must be at most 12 (a level has 20 * 4**level faces), got {level}")
    verts = torch.tensor(_CORNERS, dtype=torch.float64, device="cpu") / (1 + _PHI**2) ** 0.5
    faces = torch.tensor(_FACES, device="cpu")
    for _ in range(level):
        count, following = len(verts), faces.roll(-1, 1)
        keys = faces.minimum(following) * count + faces.maximum(following)
        edges, edge_of = keys.unique(return_inverse=True)
        middles = verts[edges // count] + verts[edges % count]
        verts = torch.cat([verts, middles / middles.norm(dim=1, keepdim=True)])
        faces = split_in_four(faces, count + edge_of)
    return Mesh(torch.as_tensor(verts, dtype=dtype, device=device), torch.as_tensor(faces, device=device))
