"""Where a mesh's visible contours cross the lines between the centres of neighbouring pixels.

Contour edges are searched, and not the edges of a pixel's own face, which miss the contour once faces are as
small as pixels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.functions.edges import find_edges
from geomtaichi.autograd.searches import item_by_item, open_ended
from geomtaichi.core.gathers import spans
from geomtaichi.core.vectors import divide
from geomtaichi.ops.alignment import align


def _contour_edges(points: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """The edges (E, 2) that have more faces on one side in the picture, and the sign of that side."""
    edges, sides = find_edges(faces)
    a, b, c = points.index_select(0, faces.flatten()).view(-1, 3, 3).unbind(1)
    facing = torch.linalg.vecdot(a, torch.linalg.cross(b, c)).sign()
    votes = (faces.roll(1, 1) - faces.roll(-1, 1)).sign() * facing[:, None]
    sums = points.new_zeros(len(edges)).index_add_(0, sides.flatten().clamp(min=0), votes.flatten())
    rows = (sums.abs() > 0).nonzero()[:, 0]
    return edges[rows], sums[rows].sign()


def _find(_: Any, points: Tensor, faces: Tensor, depth: Tensor) -> list[Tensor]:
    (height, width), points = depth.shape, points.double()
    ends, side = _contour_edges(points, faces[faces[:, 0] >= 0])
    # Columns are rows with x and y swapped, which mirrors the sides.
    axis = torch.arange(2, device=ends.device).repeat_interleave(len(ends))
    corners = points[ends]
    corners, ends, side = (
        torch.cat([corners, corners.flip(2).roll(-1, 2)]),
        ends.repeat(2, 1),
        torch.cat([side, -side]),
    )
    lines, length = (axis.new_tensor(sizes)[axis] for sizes in ((height, width), (width, height)))
    ahead = (corners[..., 2] > 0).all(1, keepdim=True)
    extents = (corners[..., 1] / corners[..., 2]).where(ahead, corners.new_tensor([0, height + width]))
    first, last = ((x - 0.5).clamp(min=0).minimum(lines).ceil().long() for x in extents.aminmax(dim=1))
    edge, line = spans(first, (last - first) * (corners[..., 2] > 0).any(1))

    a, b = corners[edge].unbind(1)
    normal, axis = torch.linalg.cross(a, b), axis[edge]
    start, end = (x[:, 1] - (line.double() + 0.5) * x[:, 2] for x in (a, b))
    share = divide(start, start - end)
    point = a.lerp(b, share[:, None])
    place = point[:, 0] / point[:, 2]
    sound = (point[:, 2] > 0) & (start != end) & ((share - 0.5).abs() < 0.5 + 1e-9)
    sound &= (place >= 0.5) & (place < length[edge] - 0.5)
    left = (place - 0.5).where(sound, 0).long()
    after = (normal[:, 0] * side[edge] > 0).long()  # Whether the surface lies after the crossing.
    inner, outer = (
        torch.where(axis == 0, line * width + at, at * width + line) * sound
        for at in (left + after, left + 1 - after)
    )
    depth = depth.flatten()
    sound &= depth[inner].isfinite() & (point[:, 2] < depth[outer])
    reach = (place - 0.5 - left - after).abs().where(sound, -1)
    order = (reach * 2**20).long() * 2**40 + torch.arange(len(edge), device=edge.device)
    gap = (2 * inner.minimum(outer) + axis).unique(return_inverse=True)[1]
    best = torch.full_like(order, -1).scatter_reduce_(0, gap, order, "amax")
    rows = (order == best[gap]).nonzero()[:, 0]
    across, along = normal[:, :2].abs().unbind(1)
    steep = torch.where(axis == 0, across > along, across >= along)
    return [torch.stack([*ends[edge].unbind(1), line, axis, inner, outer, steep], 1)[rows]]


_found = item_by_item("contours", _find, lambda batch, mesh: [open_ended(mesh[1], batch, 7, torch.int64)])


def crossings(points: Tensor, faces: Tensor, depth: Tensor) -> Tensor:
    """Rows (..., N, 7) for a mesh on the screen, and its `depth` (..., H, W) in the same unit. -1 is padding.

    Each pair of pixels gets the outermost crossing between them. A row has the edge's two vertices; the
    number of the row or column, and 0 or 1 for which; the pixel on the edge's surface, and the next, which
    sees past it; and whether the edge is steep, that is, runs more across that line than along it.
    """
    (found,) = _found((), *align(verts=points, faces=faces, fragments=depth))
    return pad(found, (0, 0, 0, 2), value=-1)  # So that a compiler knows of some rows.
