"""Wind a mesh's faces consistently and outwards."""

from math import pi

import torch
from torch import Tensor

from geomtaichi.autograd.functions.trees import keep_tree
from geomtaichi.autograd.searches import item_by_item
from geomtaichi.core.checks import as_floats
from geomtaichi.core.connectivity import components, first_equal, numbered
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.core.vectors import cross, length, unit
from geomtaichi.ops.alignment import align
from geomtaichi.ops.faces import long_faces, winding_at
from geomtaichi.ops.rays import cast_rays
from geomtaichi_kernels.runtime.batch import empty

STEP = 1e-10  # Off a surface, in float64, with the mesh scaled to 1.
LEAST_RAYS, SHARED_RAYS = 16, 4096  # For each open patch, and shared among them by area.
QUORUM = 0.2  # By this share of a patch's rays, a vote has to be won.
MOST_LAYERS = 64


def orient_faces(verts: Tensor, faces: Tensor) -> Tensor:
    """`faces` (..., F, 3) as int64, with rows reversed so that all normals point away from the solid.

    Neighbours are wound alike, with equal positions as one vertex. A closed shell wholly inside another
    bounds a cavity, and faces inwards. An open patch faces the side from which it can be seen, or stays
    as most of it is. Later copies of a face, however wound, become padding; rows keep their places.
    A batch is taken one mesh at a time, and a vertex that is not finite raises `ValueError`.
    """
    faces = checked_cells("faces", long_faces(verts, faces), 3, verts)
    return _oriented((), *align(verts=as_floats(verts=verts)[0], faces=faces))[0]


def _orient(verts: Tensor, faces: Tensor) -> Tensor:
    rows = (faces[:, 0] >= 0).nonzero()[:, 0]
    if not verts[faces[rows]].isfinite().all():
        raise ValueError("verts must be finite wherever a face uses them")
    welded = first_equal(verts)[faces[rows]]
    ordered = welded.sort().values
    first = numbered(first_equal(ordered))[0]
    result = faces.index_fill(0, rows[~first], -1)
    proper = first & (ordered[:, 0] != ordered[:, 1]) & (ordered[:, 1] != ordered[:, 2])
    rows, welded = rows[proper], welded[proper]
    if len(rows) == 0:
        return result

    corners = verts[faces[rows]] / verts[faces[rows]].abs().max()
    corners = corners - (corners.amin((0, 1)) + corners.amax((0, 1))) / 2
    corners = corners / corners.abs().max()
    patch, flip = _patches(welded)
    closed = _closed(_flipped(welded, flip), patch)
    for turns in _outwards, _seen_side, _cavities:
        flip = flip ^ turns(_flipped(corners, flip), patch, closed, flip)[patch]
    result[rows] = _flipped(faces[rows], flip)
    return result


_oriented = item_by_item(
    "orient_faces",
    lambda _, verts, faces: [_orient(verts.double(), faces)],
    lambda batch, mesh: [empty(mesh[1], *batch, *mesh[1].shape[-2:])],
)


def _flipped(faces: Tensor, flip: Tensor) -> Tensor:
    return faces.flip(1).where(flip.view(-1, *[1] * (faces.ndim - 1)), faces)


def _totals(values: Tensor, group: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_add_(0, group, values)


def _edges(faces: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the 3 F sides, a number for its edge, and whether it runs upwards."""
    start, end = faces.flatten(), faces.roll(-1, 1).flatten()
    keys = start.minimum(end) * (faces.max() + 1) + start.maximum(end)
    return keys.unique(return_inverse=True)[1], start < end


def _patches(faces: Tensor) -> tuple[Tensor, Tensor]:
    """Join faces over the edges that have just two. Gives each face's patch, and whether to flip it."""
    edge, upwards = _edges(faces)
    order = edge.argsort(stable=True)
    sides = order[(_totals(torch.ones_like(edge), edge, len(edge)) == 2)[edge[order]]].view(-1, 2)
    lowest, flip = components(sides // 3, len(faces), upwards[sides[:, 0]] == upwards[sides[:, 1]])
    return numbered(lowest)[1], flip


def _closed(faces: Tensor, patch: Tensor) -> Tensor:
    """For each patch, whether all its edges cancel."""
    edge, upwards = _edges(faces)
    owner = patch.repeat_interleave(3)
    own_edge = (owner * len(edge) + edge).unique(return_inverse=True)[1]
    left = _totals(2 * upwards.long() - 1, own_edge, len(edge))[own_edge]
    return _totals(left.abs(), owner, int(patch.max()) + 1) == 0


def _areas(corners: Tensor) -> Tensor:
    return cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])


def _soup(corners: Tensor) -> tuple[Tensor, Tensor]:
    return corners.flatten(0, 1), torch.arange(3 * len(corners), device=corners.device).view(-1, 3)


def _outwards(corners: Tensor, patch: Tensor, closed: Tensor, flip: Tensor) -> Tensor:
    """Turn closed patches to a positive volume, and open ones as most of their faces were."""
    anchor = corners[
        numbered(first_equal(patch[:, None]))[0], 0
    ]  # Patches are numbered in the order of their first faces.
    volumes = ((corners[:, 0] - anchor[patch]) * _areas(corners)).sum(1)
    return _totals(volumes.where(closed[patch], 1.0 - 2.0 * flip), patch, len(closed)) < 0


def _rays(corners: Tensor, patch: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rays from the fronts of the wanted patches, spread by area: their patches, origins and directions."""
    order = patch.argsort(stable=True)
    areas = length(_areas(corners)) * wanted[patch]
    totals = _totals(areas, patch, len(wanted))
    counts = (LEAST_RAYS + SHARED_RAYS * totals / totals.sum()).where(totals > 0, 0).long()
    owner = torch.arange(len(wanted), device=patch.device).repeat_interleave(counts)
    # Multiples of irrational numbers are spread evenly, and the same every time.
    steps = torch.arange(1, len(owner) + 1, dtype=corners.dtype, device=patch.device)
    pick, u, v, height, turn = (steps * prime**0.5 % 1 for prime in (2, 3, 5, 7, 11))
    shares = ((areas / totals[patch]).nan_to_num() * 2**32).long()
    sizes = _totals(shares, patch, len(wanted))
    spots = (sizes.cumsum(0) - sizes)[owner] + (pick * sizes[owner]).long()
    faces = corners[order[torch.searchsorted(shares[order].cumsum(0), spots, right=True)]]
    weights = torch.stack([1 - u.sqrt(), u.sqrt() * v, u.sqrt() * (1 - v)], 1)
    ring, angle = 2 * (height * (1 - height)).sqrt(), 2 * pi * turn
    sphere = torch.stack([ring * angle.cos(), ring * angle.sin(), 2 * height - 1], 1)
    return owner, (faces * weights[..., None]).sum(1), unit(_areas(faces)) + 0.9 * sphere


def _seen_side(corners: Tensor, patch: Tensor, closed: Tensor, flip: Tensor) -> Tensor:
    """Turn open patches to the side from which more rays escape, or else cross an even number of faces.

    After Takayama, Jacobson, Kavan and Sorkine-Hornung, "A simple method for correcting facet
    orientations in polygon meshes based on ray casting", 2014.
    """
    if closed.all():
        return ~closed
    owner, origins, directions = _rays(corners, patch, ~closed)
    origins, directions = origins.repeat(2, 1), torch.cat([directions, -directions])
    verts, faces = _soup(corners)
    kept, layers = keep_tree(verts, faces=faces), owner.new_zeros(len(origins))
    going = torch.arange(len(origins), device=owner.device)
    for _ in range(MOST_LAYERS):
        hit = cast_rays(origins, directions[going], verts, faces, STEP, None, kept)
        origins, going = hit.point[hit.face >= 0], going[hit.face >= 0]
        layers[going] += 1
        if len(going) == 0:
            break
    needed = QUORUM * _totals(torch.ones_like(owner), owner, len(closed))
    seen, even = (
        _totals(front - back, owner, len(closed))
        for front, back in ((layers == 0).long().view(2, -1), (1 - layers % 2).view(2, -1))
    )
    return seen.where(seen.abs() > needed, even) < -needed


def _cavities(corners: Tensor, patch: Tensor, closed: Tensor, flip: Tensor) -> Tensor:
    """Turn the closed patches that lie wholly inside an odd number of others."""
    if len(closed) == 1 or not closed.any():
        return torch.zeros_like(closed)
    normals = unit(_areas(corners))
    tried = closed[patch] & normals.any(1)
    near_corners = corners[tried].lerp(corners[tried].mean(1, keepdim=True), 0.01)
    points = (near_corners + STEP * normals[tried, None]).flatten(0, 1)
    depths = winding_at(points, *_soup(corners), 0.1).round().long()
    owner = patch[tried].repeat_interleave(3)
    least = depths.new_zeros(len(closed)).scatter_reduce(0, owner, depths, "amin", include_self=False)
    return least.clamp(min=0) % 2 == 1
