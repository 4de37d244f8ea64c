"""Turn the normals of a cloud to its outer side."""

from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.searches import item_by_item
from geomtaichi.core.checks import as_floats, check_count, check_shape
from geomtaichi.core.connectivity import components, first_equal, numbered
from geomtaichi.core.statistics import PICKS
from geomtaichi.core.vectors import divide, power_of_two, unit
from geomtaichi.ops import Neighbors, knn
from geomtaichi.ops.alignment import align
from geomtaichi.ops.neighbors import nearest_apart
from geomtaichi.surfaces.strays import on_surface
from geomtaichi_kernels.runtime.batch import empty

_STEEP = 0.35  # Of `_slope`, which is 0.5 for noise alone.
_FEWEST = 32  # No cloud is thinned to under half so many neighbourhoods.
_CLOSED = 0.5  # How far the moments of a closed piece may be from those that the divergence theorem gives.


def _agreement(own: Tensor, theirs: Tensor, reach: Tensor) -> Tensor:
    """For points with their normals (6, ...): 1 if both are on the same side, and -1 if not.

    Theirs is compared with the mirror image of ours in the plane between the two points (Xie et al., 2003),
    which tells the two sides of a thin part apart.
    """
    a, b = (divide(((theirs[:3] - own[:3]) * side[3:]).sum(0), reach) for side in (own, theirs))
    return ((own[3:] * theirs[3:]).sum(0) - 2 * a * b) ** 3


def _votes(points: Tensor, normals: Tensor, index: Tensor, distance: Tensor) -> Tensor:
    """(N, K): positive where a neighbour's normal is on the same side, and larger where that is surer."""
    own, radius = torch.cat([points, normals], 1).T.contiguous()[..., None], distance[:, -1:]
    reach = distance.maximum(radius / 2)  # The direction to a very near point is mostly noise.
    return _agreement(own, own[:, :, 0][:, index], reach) * (1.05 - divide(distance, radius).square())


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


def _slope(points: Tensor, normals: Tensor, index: Tensor) -> float:
    """The mean sine of the angle by which some points' neighbours lie off their tangent planes."""
    some = slice(None, None, len(points) // PICKS + 1)
    return float(
        (unit(points[index[some, 1:]] - points[some, None]) * normals[some, None]).sum(2).abs().mean()
    )


def _signs(_: Any, points: Tensor, normals: Tensor, k: int) -> list[Tensor]:
    """Repeats and strays have no say, and a cloud is thinned until its neighbourhoods are wider than its
    noise. The other points take the side of the nearest one that is left."""
    signs = torch.ones_like(points[:, :1])
    real = (((points - points).sum(1) + (normals - normals).sum(1) == 0) & normals.any(1)).nonzero()[:, 0]
    if len(real) < 2:
        return [signs]
    points, normals = points[real] / power_of_two(points[real].abs().max()), unit(normals[real])
    rows = numbered(first_equal(points))[0].nonzero()[:, 0]
    found = knn(chosen := points[rows], chosen, min(k, len(rows)))
    kept = on_surface(chosen, found).nonzero()[:, 0]
    generator = torch.Generator(points.device).manual_seed(0)
    while True:
        if len(kept) < len(rows):
            rows = rows[kept]
            found = knn(chosen := points[rows], chosen, min(k, len(rows)))
        if len(rows) < _FEWEST * k or _slope(chosen, normals[rows], found.index) < _STEEP:
            break
        kept = (
            torch.randperm(len(rows), generator=generator, device=rows.device)[: len(rows) // 2].sort().values
        )
    sign = _sides(chosen, normals[rows], found) if len(rows) > 1 else signs[:1]
    if len(rows) < len(real):
        nearest = knn(points, chosen).index[:, 0]
        sign = sign[nearest].where(
            (normals * normals[rows[nearest]]).sum(1, keepdim=True) >= 0, -sign[nearest]
        )
    return [signs.index_copy_(0, real, sign)]


def _sides(points: Tensor, normals: Tensor, found: Neighbors) -> Tensor:
    distance, index = (part[:, 1:] for part in found)
    own = torch.arange(len(points), device=index.device)[:, None].expand_as(index)
    votes = _votes(points, normals, index, distance)
    piece, turned = _propagate(torch.stack([own, index], -1).view(-1, 2), votes.flatten(), len(points))
    sign = 1 - 2 * turned.to(points.dtype)[:, None]
    for _ in range(2):  # A point joined its patch by one link, which all of its links may overrule.
        sign = sign.where((votes * sign[index, 0]).sum(1, keepdim=True) * sign >= 0, -sign)
    # Piece 0 is all that is settled: what is closed, and what has joined that.
    piece, areas = piece + 1, distance[:, -1:].square()
    while True:
        inwards, closed = _enclosed(points, normals * sign, areas, piece, sign)
        sign = sign.where(~(inwards[piece] & (piece > 0))[:, None], -sign)
        piece = piece.where(~closed[piece], 0)
        if (piece == piece[0]).all():
            return sign
        lowest, turn = _across_gaps(points, normals * sign, piece, len(closed))
        piece, sign = lowest[piece], sign.where(~turn[piece, None], -sign)


def _enclosed(
    points: Tensor, normals: Tensor, areas: Tensor, piece: Tensor, sign: Tensor
) -> tuple[Tensor, Tensor]:
    """For each piece: whether its volume is negative, or if it is flat, most of it has been turned; and
    whether it is closed. The integral of x n' over a closed surface is its volume times the identity."""

    def total(values: Tensor) -> Tensor:
        return (
            values.new_zeros(int(piece.max()) + 1, values.shape[1])
            .double()
            .index_add_(0, piece, values.double())
        )

    offsets = points - divide(total(areas * points), total(areas))[piece]
    moments = total(((areas * offsets)[:, :, None] * normals[:, None]).flatten(1))
    volume = moments[:, ::4].mean(1, keepdim=True)
    moments[:, ::4] -= volume
    solid = volume.abs() > 8 * torch.finfo(points.dtype).eps * total(
        areas * points.abs().sum(1, keepdim=True)
    )
    closed = solid & (moments.norm(dim=1, keepdim=True) < _CLOSED * volume.abs())
    return (volume.where(solid, total(sign)) < 0)[:, 0], closed[:, 0]


def _across_gaps(points: Tensor, normals: Tensor, piece: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Join each open piece to the nearest other. Gives each piece's new number, and whether to turn it."""
    distance, other = nearest_apart(points, piece)
    least = distance.new_zeros(count).scatter_reduce_(0, piece, distance, "amin", include_self=False)[piece]
    partner = torch.arange(count, device=piece.device)
    nearest = ((distance == least) & (piece > 0)).nonzero()[:, 0]
    partner.scatter_reduce_(0, piece[nearest], piece[other[nearest]], "amin", include_self=False)
    own = torch.cat([points, normals], 1).T
    votes = _agreement(own, own[:, other], distance) * divide(least, distance) ** 4
    votes = votes.new_zeros(count).index_add_(0, piece, votes * (piece[other] == partner[piece]))
    return components(torch.stack([torch.arange(count, device=piece.device), partner], 1), count, votes < 0)


_find_signs = item_by_item(
    "orient_normals", _signs, lambda batch, cloud, _: [empty(cloud[0], *batch, cloud[0].shape[-2], 1)]
)


def orient_normals(points: Tensor, normals: Tensor, k: int = 16) -> Tensor:
    """`normals` (..., N, 3) of `points` (..., N, 3), each kept or reversed so that all point outwards.

    The side is passed on among each point's `k` nearest, and a closed piece is turned to enclose a
    positive volume. An open piece takes the side of the nearest other, across the gap. Repeats and strays
    do not count, and follow the nearest point that does. A point with NaN, inf or a zero normal is left out
    and keeps its normal, so those pad a batch.
    """
    check_shape("points", points, "N", 3)
    check_shape("normals", normals, points.shape[-2], 3)
    points, normals = as_floats(points=points, normals=normals)
    return normals * _find_signs((check_count("k", k, 2),), *align(points=points, normals=normals))[0]
