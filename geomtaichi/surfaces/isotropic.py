"""The rounds of isotropic remeshing (Botsch and Kobbelt, 2004), on a mesh of about unit size."""

from collections.abc import Callable
from copy import copy

import torch
from torch import Tensor

from geomtaichi.index import MeshIndex
from geomtaichi.surfaces.editing import Edited, Original
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.surfaces import corners as table
from geomtaichi_kernels.surfaces import edits, rings
from geomtaichi_kernels.surfaces.corners import FREE, HELD, ON_CURVE, SHARP, VERTEX

MOST_FACES = 1 << 21  # Remeshing needs about 1.5 KB for each.
FACE_AREA = 0.433  # Of an equilateral triangle with unit sides.
_ROUNDS = 12  # Of collapses or flips. The few that are left wait for the next step.
_FEW_LEFT = 0.05  # Of the vertices.
_NONE = 2.0**-16  # An edge under this share of the wanted length has none.


def check_faces(count: float, cause: str = "edge_length is too short for this mesh") -> None:
    if not count <= MOST_FACES:
        raise ValueError(f"{cause}: it would have about {count:,.0f} faces, and the limit is {MOST_FACES:,}")


def mean_sizes(sizes: Tensor) -> Tensor:
    """For the wanted lengths (F, 3) at faces' corners, the even one (F,) that gives as many new faces.

    The mean of 1 / length^2 is a divided difference of the logarithm, whose points are moved a little apart.
    """
    low, high = sizes.double().aminmax(dim=1)
    middle = (sizes.double().sum(1) - low - high).clamp(low, high) * (1 + 1e-4)
    high = high * (1 + 2e-4)
    slopes = [(b / a).log() / (b - a) for a, b in ((low, middle), (middle, high))]
    return (2 * (slopes[0] - slopes[1]) / (high - low)).rsqrt().to(sizes.dtype)


class Remeshing(Edited):
    """The length that `points` (V, 4) hold is the one that is wanted there."""

    def __init__(self, backend: Backend, old: Original, sizes: Tensor, crease_angle: float | None) -> None:
        super().__init__(backend, torch.cat([old.points, sizes], 1), old.faces)
        self.surface = old.surface, sizes[:, 0][old.faces]
        if crease_angle is not None and (self.stretches() < _NONE**2).any():
            self.find_features(None)  # Faces with no area would cut the creases into pieces.
            self.collapse(_NONE)
        curves = self.find_features(crease_angle)[:, [0, 1, 1]]
        self.curves = MeshIndex(self.mesh[0], curves, frozen=True), self.points[:, 3][curves]

    def holding(self, held: Tensor) -> "Remeshing":
        """A copy in which the vertices that are `held` (V,) stay, and so do the edges between them."""
        other = copy(self)
        other.points, other.faces = self.points.clone(), self.faces.clone()
        other.ranks = self.ranks % HELD + HELD * held
        return other

    def stretches(self) -> Tensor:
        return table.stretches(self.backend, self.points, self.faces)

    def plan(self, steps: int) -> list["Step"]:
        """A fine mesh first goes half the way, so that a step which has to be taken again is short."""
        if self.stretches().max() > edits.LONG**2:
            return [Remeshing.begin, *[Remeshing.improve] * (steps - 1)]
        return [lambda mesh: mesh.collapse(0.5), *[Remeshing.improve] * steps]

    def begin(self) -> None:
        """Split until no edge is far too long. Collapses come between, or slivers would multiply."""
        self.collapse()
        while self.split(exact=True) > 2:
            self.collapse()
        self._settle()

    def improve(self) -> None:
        self.split(exact=False)
        self._settle()

    def split(self, exact: bool) -> float:
        """Halve the long edges, the longest of each face first. Gives the longest, over its wanted length.

        A held edge is split only if it is `exact`ly on the old surface, so that its middle can be held too.
        """
        count, total = len(self.points), len(self.faces)
        stretch = self.stretches()
        if not exact and (held := self.ranks >= HELD).any():
            held = held[self.faces[..., VERTEX]]
            stretch = stretch.masked_fill(held.roll(1, 1) & held.roll(-1, 1), 0)
        touched = (stretch.amax(1) > edits.LONG**2).nonzero()[:, 0]
        if not len(touched):
            return 0
        faces, stretch = self.faces.index_select(0, touched), stretch.index_select(0, touched)
        long = stretch > edits.LONG**2
        check_faces(total + int(long.sum()))
        a, b = (faces[..., VERTEX].roll(shift, 1)[long].long() for shift in (1, -1))
        keys, middles = (a.minimum(b) * count + a.maximum(b)).unique(return_inverse=True)
        self.points = torch.cat([self.points, (self.points[keys // count] + self.points[keys % count]) / 2])
        ranks = self.ranks.new_zeros(len(keys)).scatter_reduce_(0, middles, faces[..., SHARP][long], "amax")
        held = self.ranks[keys // count] & self.ranks[keys % count] & HELD
        self.ranks = torch.cat([self.ranks, ranks + held])
        faces[..., 2] = torch.zeros_like(faces[..., 2]).masked_scatter_(long, count + middles.int())
        # Positive floats sort as their bits do.
        done, faces = [], torch.cat([faces, (stretch * long).float().view(torch.int32)[..., None]], 2)
        while len(faces):
            turn = (faces[..., 3].argmax(1, keepdim=True) + torch.arange(3, device=faces.device)) % 3
            faces = _bisected(faces.gather(1, turn[..., None].expand_as(faces)))
            more = faces[..., 3].any(1)
            done.append(faces[~more, :, :3])
            faces = faces[more]
        halves = torch.cat(done)
        self.faces = torch.cat(
            [self.faces.index_copy_(0, touched, halves[: len(touched)]), halves[len(touched) :]]
        )
        return float(stretch.max()) ** 0.5

    def collapse(self, share: float = 1) -> None:
        """Towards a `share` of the wanted length."""
        self.points[:, 3] *= share
        left = 1.0
        while left > _FEW_LEFT:
            arrays = self.linked()
            left = edits.edit(self.backend, edits.Collapse, arrays, _ROUNDS)
            self.compact(arrays)
        self.points[:, 3] /= share

    def _settle(self) -> None:
        """Collapse, flip, smooth, and go back onto the old surface, which says what length is wanted."""
        self.collapse()
        arrays = self.surveyed()
        edits.edit(self.backend, edits.Flip, arrays, _ROUNDS)
        for _ in range(2):
            self.points = torch.empty_like(self.points)
            table.for_vertices(self.backend, rings.relax_vertices, (), arrays, self.points)
            arrays = arrays._replace(points=self.points)
        for rank, (index, sizes) in (FREE, self.surface), (ON_CURVE, self.curves):
            rows = (self.ranks == rank).nonzero()[:, 0]
            if len(rows):
                found = index.closest_point(self.points.index_select(0, rows)[:, :3])
                wanted = (sizes.index_select(0, found.face) * found.barycentric).sum(1, keepdim=True)
                self.points.index_copy_(0, rows, torch.cat([found.point, wanted], 1))


Step = Callable[[Remeshing], None]


def _bisected(faces: Tensor) -> Tensor:
    """Both halves of faces (N, 3, 4), cut from their first corner. A corner holds its vertex, and of its
    side: whether it is sharp, its middle vertex, and how urgently it is to be split."""
    halves = faces.repeat(2, 1, 1).view(2, -1, 3, 4)
    halves[:, :, 0, 2:] = 0
    for half, moved in enumerate((2, 1)):
        halves[half, :, moved, VERTEX] = faces[:, 0, 2]
        halves[half, :, 3 - moved, 1:] = 0
    return halves.flatten(0, 1)
