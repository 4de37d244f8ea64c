"""The way back from a free start. The obstacle grows to its place, and the mesh yields as rigidly as it can.

Contacts are constraints on the gaps between features that are near or were about to cross (Otaduy et al.,
2009), which an augmented Lagrangian enforces. The scene's guard takes back whatever they miss.
"""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.autograd.functions.gaps import find_features, gap_gradient, gap_values
from geomtaichi.autograd.functions.rotations import vertex_rotations
from geomtaichi.contact.solids import is_solid
from geomtaichi.core.connectivity import first_equal, numbered
from geomtaichi.core.gathers import sum_corners
from geomtaichi.fitting import tuning
from geomtaichi.fitting.levels import levels_of
from geomtaichi.fitting.scene import Scene
from geomtaichi.fitting.smoothing import Smoother
from geomtaichi.fitting.starts import way_out
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.solve.residuals import Blocks, SparseJacobian

_FACE, _EDGES = [0, 1, 2], [[0, 1, 1], [1, 2, 2], [0, 2, 2]]
# Each edge of one face with each of another, and each corner with the other face, as collapsed faces.
_FEATURES = [(a, b) for a in _EDGES for b in _EDGES]
_FEATURES += [pair for k in _FACE for pair in (([k] * 3, _FACE), (_FACE, [k] * 3))]


def regrown(scene: Scene, margin: float) -> Tensor | None:
    """The best free vertices that it finds. It goes on while the obstacle grows or the energy falls."""
    stepper = _Stepper(scene, margin)
    if (path := way_out(scene, tuning.FIRST_REACH * stepper.stride)) is None:
        return None
    verts = path[-1]
    scene.safe, scene.seen = verts, scene.seen[-1:]
    best, least, lag, waited = None, inf, inf, 0
    while waited < (tuning.JAMMED if best is None else tuning.SETTLING):
        while len(path) > 1 and (verts - path[-1])[scene.own :].norm(dim=1).le(stepper.stride).all():
            path.pop()
            lag = inf
        verts = stepper.step(verts, path[-1])
        waited += 1
        if (now := float((verts - path[-1])[scene.own :].norm())) < lag * (1 - tuning.GAIN / 10):
            lag, waited = now, 0
        if scene.is_free(verts) and (energy := stepper.energy(verts[: scene.own])[0]) < least:
            waited *= energy > (1 - tuning.GAIN) * least
            best, least = verts, energy
    return best


class _Stepper:
    def __init__(self, scene: Scene, margin: float) -> None:
        self.scene = scene
        self.rest = scene.level.rest[: scene.own]
        (level,) = levels_of(self.rest, scene.parts[0], inf)
        self.edges = level.rings.edges
        self.smoother = Smoother(level, True, tuning.CONTACT_TOLERANCE)
        spacing = level.spacing()
        self.stride = min(float(spacing.mean()), tuning.LONGEST_STRIDE)
        self.pace = 1.0
        self.gap = tuning.CLEARANCE * self.stride
        self.margin = margin
        reach = tuning.SOLID_REACH if is_solid(self.rest, level.faces) else tuning.SHEET_REACH
        self.anchor = (spacing[:, None] / reach).square()
        self.pairs = level.faces[:0].view(0, 2, 3)
        self.forces = self.rest[:0, 0]

    def energy(self, verts: Tensor) -> tuple[float, Tensor]:
        """As rigid as possible (Sorkine and Alexa, 2007), and near its place. Also gives the gradient."""
        edges, offsets = self.edges, verts - self.rest
        rotations = vertex_rotations(verts, self.rest, edges)[edges]
        turned = (rotations * edge_vectors(self.rest, edges)[:, None, None]).sum(-1)
        errors = edge_vectors(verts, edges)[:, None] - turned
        pulls = errors.mean(1)
        gradient = sum_corners(torch.stack([-pulls, pulls], 1), edges, len(verts)) + self.anchor * offsets
        return float(errors.square().sum() / 4 + (self.anchor * offsets.square()).sum() / 2), gradient

    def _contacts(self, verts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add the new pairs. Gives each one's vertices (N, 5), its shortfall, and its gap's gradient."""
        scene = self.scene
        crossed = torch.cat(scene.seen).sort(2).values
        scene.seen.clear()
        features = crossed[:, None].take_along_dim(crossed.new_tensor(_FEATURES)[None], 3).flatten(0, 1)
        pairs = torch.cat([self.pairs, scene.near(verts, self.margin + 2 * self.stride), features])
        apart = (pairs[:, 0, :, None] != pairs[:, 1, None]).all((1, 2))
        kept = apart & numbered(first_equal(pairs.flatten(1)))[0]
        self.pairs = pairs[kept]
        self.forces = pad(self.forces, (0, len(pairs) - len(self.forces)))[kept]
        rows = torch.arange(len(self.pairs), device=verts.device)[:, None].expand(-1, 2)
        corners = find_features(rows, (verts, self.pairs[:, 0], verts, self.pairs[:, 1]))[0] % len(verts)
        distance = gap_values(verts[corners])[0]
        keeps_margin = (self.pairs >= scene.own).any((1, 2)) | scene.alone
        short = self.gap + self.margin * keeps_margin.double() - distance
        return corners, short, gap_gradient(verts[corners], torch.ones_like(distance), None)

    def step(self, verts: Tensor, goal: Tensor) -> Tensor:
        """The obstacle goes towards where it is in `goal`."""
        scene, own, weight = self.scene, self.scene.own, tuning.CONTACT_WEIGHT
        corners, short, slopes = self._contacts(verts)
        ours, mass = corners.where(corners < own, -1), self.anchor + tuning.CONTACT_DAMPING
        gradient = self.energy(verts[:own])[1]
        move = goal - verts
        move[:own] = 0
        move = _shortened(move, self.pace * self.stride)

        def pushes() -> Tensor:
            return self.forces + weight * (short - (slopes * move[corners]).sum((1, 2)))

        push = pushes()
        for _ in range(tuning.ACTIVE_SETS):
            active = push > 0
            jacobian = SparseJacobian.at_corners(
                ours[active][None], weight**0.5 * slopes[active][None, :, None]
            )
            right = sum_corners(push[active, None, None] * slopes[active], ours[active], own)
            right -= gradient + mass * move[:own] + self.smoother.laplacian(move[:own])
            terms = [Blocks(push[active][None, :, None], (jacobian,))] if active.any() else []
            move[:own] += self.smoother.solve(mass, right, *terms)
            if torch.equal(active, (push := pushes()) > 0):
                break
        close = push > -weight * self.gap
        self.pairs, self.forces = self.pairs[close], push[close].relu()
        wanted = verts + _shortened(move, 2 * self.pace * self.stride)
        wanted = wanted.where((wanted - scene.level.rest).abs() > tuning.ARRIVED, scene.level.rest)
        verts = scene.check(wanted, move, True)[0]
        self.pace = min(
            max(self.pace * (tuning.FASTER if verts is wanted else tuning.SLOWER), tuning.SLOWEST), 1
        )
        return verts


def _shortened(move: Tensor, most: float) -> Tensor:
    return move * (most / move.norm(dim=1).max()).clamp(max=1)
