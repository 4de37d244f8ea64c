"""From pytorch3d's packed points and faces or edges to a padded batch, and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.checks import as_long, check_shape
from geomtaichi.core.gathers import leading_rows, take_rows


class Unpacked(NamedTuple):
    points: Tensor  # (N, P, 3)
    lengths: Tensor  # (N,)
    verts: Tensor  # (N, corners * F, 3)
    cells: Tensor  # (N, F, corners)

    @property
    def paired(self) -> Tensor:
        """(N, 1): whether an item has both points and cells."""
        return ((self.lengths > 0) & (self.cells[..., 0] >= 0).any(1))[:, None]

    def pack_points(self, values: Tensor) -> Tensor:
        return values[leading_rows(self.lengths, values.shape[1])]

    def pack_cells(self, values: Tensor) -> Tensor:
        return values[self.cells[..., 0] >= 0]


def _pad(name: str, rows: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Packed `rows` (T, C) as a padded (N, most, C), and a mask (N, most) of the real rows."""
    first = as_long(name, first, rows.device)
    counts = first.diff(append=first.new_full((1,), len(rows)))
    if counts.sum() != len(rows) or (counts < 0).any():
        raise ValueError(f"{name} must start at 0 and ascend to at most {len(rows)}, got {first.tolist()}")
    most = max(counts.tolist(), default=0)
    real = leading_rows(counts, most)
    return take_rows(
        rows, torch.where(real, first[:, None] + torch.arange(most, device=rows.device), -1)
    ), real


def unpack(
    corners: int, points: Tensor, points_first: Tensor, cells: Tensor, cells_first: Tensor
) -> Unpacked:
    name = "tris" if corners == 3 else "segms"
    check_shape("points", points, "P", 3, batched=False)
    check_shape(name, cells, "T", corners, 3, batched=False)
    check_shape("points_first_idx", points_first, "N", batched=False)
    check_shape(f"{name}_first_idx", cells_first, len(points_first), batched=False)
    points, real_points = _pad("points_first_idx", points, points_first)
    soup, real = _pad(f"{name}_first_idx", cells.flatten(1), cells_first)
    verts = soup.unflatten(2, (corners, 3)).flatten(1, 2)
    index = torch.arange(verts.shape[1], device=verts.device).reshape(real.shape[1], corners)
    return Unpacked(points, real_points.sum(1), verts, torch.where(real[..., None], index, -1))
