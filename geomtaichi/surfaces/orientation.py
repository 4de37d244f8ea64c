"""Turn the normals of a cloud to its outer side."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.searches import item_by_item
from geomtaichi.core.checks import as_floats, check_count, check_shape
from geomtaichi.core.connectivity import components, numbered
from geomtaichi.core.vectors import divide, power_of_two, unit
from geomtaichi.ops import knn
from geomtaichi.ops.alignment import align
from geomtaichi_kernels.runtime.batch import empty


def _votes(points: Tensor, normals: Tensor, index: Tensor, distance: Tensor) -> Tensor:
    """(N, K): positive where a neighbour's normal is on the same side, and larger where that is surer.

    Each is compared with the mirror image of ours in the plane between the two points (Xie et al., 2003),
    which tells the two sides of a thin part apart.
    """
    own, radius = torch.cat([points, normals], 1).T.contiguous()[..., None], distance[:, -1:]
    theirs = own[:, :, 0][:, index]
    reach = distance.maximum(radius / 2)  # The direction to a very near point is mostly noise.
    a, b = (divide(((theirs[:3] - own[:3]) * side[3:]).sum(0), reach) for side in (own, theirs))
    return ((own[3:] * theirs[3:]).sum(0) - 2 * a * b) ** 3 * (1.05 - divide(distance, radius).square())


def _propagate(links: Tensor, votes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each point's piece, and whether to turn it.

    This is the spanning tree of Hoppe et al. (1992), built in Boruvka's rounds: every patch joins its surest
    neighbour. All links between two patches vote, as in Jakob et al. (2019), so one bad link turns nothing.
    """
    piece = torch.arange(count, device=links.device)
    turned = piece < 0
    while len(links):
        strength, ends = votes.abs().repeat(2), links.T.flatten()
        best = votes.new_zeros(count).scatter_reduce_(0, ends, strength, "amax")
        chosen = (strength == best[ends]).view(2, -1).any(0)
        lowest, turn = components(links[chosen], count, votes[chosen] < 0)
        kept, merged = numbered(lowest)
        piece, turned, count = merged[piece], turned ^ turn[piece], int(kept.sum())
        votes = votes.where(turn[links[:, 0]] == turn[links[:, 1]], -votes)
        a, b = merged[links].unbind(1)
        apart = (a != b).nonzero()[:, 0]
        keys, group = (a.minimum(b) * count + a.maximum(b))[apart].unique(return_inverse=True)
        links = torch.stack([keys // count, keys % count], 1)
        votes = votes.new_zeros(len(keys)).index_add_(0, group, votes[apart])
    return piece, turned


def _signs(_: Any, points: Tensor, normals: Tensor, k: int) -> list[Tensor]:
    signs = torch.ones_like(points[:, :1])
    rows = (((points - points).sum(1) + (normals - normals).sum(1) == 0) & normals.any(1)).nonzero()[:, 0]
    if len(rows) < 2:
        return [signs]
    points, normals = points[rows], unit(normals[rows])
    points = points / power_of_two(points.abs().max())
    distance, index = (found[:, 1:] for found in knn(points, points, min(k, len(rows))))
    own = torch.arange(len(rows), device=rows.device)[:, None].expand_as(index)
    links = torch.stack([own, index], -1).view(-1, 2)
    votes = _votes(points, normals, index, distance)
    piece, turned = _propagate(links, votes.flatten(), len(rows))
    sign = 1 - 2 * turned.to(points.dtype)[:, None]
    for _ in range(2):  # A point joined its patch by one link, which all of its links may overrule.
        sign = sign.where((votes * sign[index, 0]).sum(1, keepdim=True) * sign >= 0, -sign)
    sign = sign * _outwards(points, normals * sign, distance[:, -1:].square(), piece, sign)
    return [signs.index_copy_(0, rows, sign)]


def _outwards(points: Tensor, normals: Tensor, areas: Tensor, piece: Tensor, sign: Tensor) -> Tensor:
    """Each point's sign that gives its piece a positive volume. A flat piece follows most of its points."""

    def total(values: Tensor) -> Tensor:
        return torch.zeros_like(values, dtype=torch.float64).index_add_(0, piece, values.double())[piece]

    offsets = points - divide(total(areas * points), total(areas))
    volume = total(areas * (offsets * normals).sum(1, keepdim=True))
    rounding = 16 * torch.finfo(points.dtype).eps * total(areas * points.abs().sum(1, keepdim=True))
    return torch.where(volume.where(volume.abs() > rounding, total(sign)) < 0, -1, 1)


_find_signs = item_by_item(
    "orient_normals", _signs, lambda batch, cloud, _: [empty(cloud[0], *batch, cloud[0].shape[-2], 1)]
)


def orient_normals(points: Tensor, normals: Tensor, k: int = 16) -> Tensor:
    """`normals` (..., N, 3) of `points` (..., N, 3), each kept or reversed so that all point outwards.

    The side is passed on among each point's `k` nearest, and each connected piece is then turned to enclose a
    positive volume. A point with NaN, inf or a zero normal is left out and keeps its normal, so those pad a
    batch.
    """
    check_shape("points", points, "N", 3)
    check_shape("normals", normals, points.shape[-2], 3)
    points, normals = as_floats(points=points, normals=normals)
    return normals * _find_signs((check_count("k", k, 2),), *align(points=points, normals=normals))[0]
