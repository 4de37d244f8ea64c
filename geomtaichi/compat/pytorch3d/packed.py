"""pytorch3d's packed rows, in which `first` (N,) says where each batch item starts."""

import torch
from torch import Tensor

from geomtaichi.core.checks import as_long, check_shape
from geomtaichi.core.gathers import leading_rows, take_rows
from geomtaichi.ops.faces import find_faces, find_from_faces


def padded_rows(
    name: str, first: Tensor, total: int, device: torch.device, size: int | None = None
) -> Tensor:
    """Each item's rows (N, `size` or the most), out of `total`, with -1 as padding."""
    first = as_long(name, first, device)
    counts = first.diff(append=first.new_full((1,), total))
    if counts.sum() != total or (counts < 0).any():
        raise ValueError(f"{name} must start at 0 and ascend to at most {total}, got {first.tolist()}")
    most = max(counts.tolist(), default=0)
    if size is not None and size < most:
        raise ValueError(f"an item has {most} rows, but there is room for only {size}")
    size = most if size is None else size
    return (first[:, None] + torch.arange(size, device=first.device)).where(leading_rows(counts, size), -1)


def soup_faces(rows: Tensor, corners: int = 3) -> Tensor:
    """The faces (..., 3) for `rows` of cells whose `corners` lie end to end. An edge is a collapsed face."""
    return (corners * rows[..., None] + torch.arange(3, device=rows.device) % corners).where(
        rows[..., None] >= 0, -1
    )


def nearest(
    corners: int, from_points: bool, points: Tensor, points_first: Tensor, cells: Tensor, cells_first: Tensor
) -> tuple[Tensor, Tensor]:
    """For each of `points` (P, 3), or else of `cells` (T, corners, 3), the squared distance to the nearest of
    the other kind, and its row. Where the item has none, they are 0 and -1."""
    name = "tris" if corners == 3 else "segms"
    check_shape("points", points, "P", 3, batched=False)
    check_shape(name, cells, "T", corners, 3, batched=False)
    check_shape("points_first_idx", points_first, "N", batched=False)
    check_shape(f"{name}_first_idx", cells_first, len(points_first), batched=False)
    point_rows = padded_rows("points_first_idx", points_first, len(points), points.device)
    cell_rows = padded_rows(f"{name}_first_idx", cells_first, len(cells), cells.device)
    batch = take_rows(points, point_rows), cells.flatten(0, 1), soup_faces(cell_rows, corners)
    if from_points:
        hits, ours, theirs, first = find_faces(*batch), point_rows, cell_rows, cells_first
    else:
        hits = find_from_faces(*batch, (point_rows >= 0).sum(1)).from_faces()
        ours, theirs, first = cell_rows, point_rows, points_first
    squared = hits.distance(squared=True).where((theirs >= 0).any(1, keepdim=True), 0)
    return squared[ours >= 0], (hits.face + first[:, None]).where(hits.face >= 0, -1)[ours >= 0]
