"""Seeded scenes with a known answer, for `fit_mesh`. Different seeds share no shape."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

import geomtaichi as gt
from scan_scenes import apply, box, creature, direction, joined, normalized, pose, rock, uniform


class Scene(NamedTuple):
    kind: str
    name: str
    mesh: tuple[Tensor, Tensor]
    target: tuple[Tensor, ...]  # A cloud, or vertices and faces.
    truth: tuple[Tensor, Tensor]  # The surface that the mesh should become.
    options: dict[str, Any]
    places: bool = False  # Whether `truth` holds the place of each vertex.


def vertex_error(verts: Tensor, truth: Tensor) -> float:
    return float((verts - truth).norm(dim=1).mean() / (truth.amax(0) - truth.amin(0)).norm())


def surface_error(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> float:
    pairs = (ours, theirs), (theirs, ours)
    gaps = [gt.point_face_distance(gt.sample_surface(*a, 20_000).points, *b).mean() for a, b in pairs]
    return float(sum(gaps) / 2 / (theirs[0].amax(0) - theirs[0].amin(0)).norm())


def thin_share(verts: Tensor, faces: Tensor) -> float:
    """Of the faces, with an angle under 10 degrees."""
    sides = normalize(verts[faces] - verts[faces.roll(1, 1)], dim=-1)
    return float(((sides * sides.roll(1, 1)).sum(-1).amin(1) < -math.cos(math.radians(10))).float().mean())


def both_sides(trunk: list[Any], limbs: list[list[Any]]) -> list[Any]:
    """Bones (parent, joint, far end, radius) of a trunk, and chains of (point, radius) on its first."""
    bones = list(trunk)
    for chain in limbs:
        for side in torch.tensor([[1.0, 1, 1], [-1, 1, 1]]):
            points = [(side * torch.tensor(point)).tolist() for point, _ in chain]
            for place, (_, radius) in enumerate(chain[1:]):
                bones.append((len(bones) - 1 if place else 0, points[place], points[place + 1], radius))
    return bones


def person(build: float, arms: float) -> list[Any]:
    """`build` scales the limbs' girth, and the hands hang `arms` below the shoulders."""
    trunk = [(-1, (0, 0.01, -0.02), (0, 0, 0.4), 0.15), (0, (0, 0, 0.55), (0, -0.01, 0.7), 0.055)]
    trunk += [(1, (0, -0.01, 0.7), (0, -0.04, 0.77), 0.1)]
    arm = [
        (0.13, 0, 0.45),
        (0.42, 0.02, 0.45 - arms / 2),
        (0.66, -0.06, 0.45 - arms),
        (0.73, -0.15, 0.43 - arms),
    ]
    leg = [(0.09, 0, -0.08), (0.17, -0.03, -0.46), (0.21, 0.02, -0.84), (0.25, -0.14, -0.87)]
    radii = (0, 0.06, 0.05, 0.04), (0, 0.085, 0.06, 0.045)
    return both_sides(trunk, [[(p, build * r) for p, r in zip(*chain)] for chain in zip((arm, leg), radii)])


def beast(legs: float) -> list[Any]:
    """Four legs of this length, a head and ears."""
    trunk = [(-1, (0, 0.4, 0), (0, -0.3, 0.03), 0.3), (0, (0, -0.4, 0.15), (0, -0.6, 0.45), 0.17)]
    trunk += [(1, (0, -0.6, 0.48), (0, -0.85, 0.4), 0.16)]
    limbs = [
        [((0.17, y, -0.1), 0), ((0.2, y + 0.04, -0.2 - legs / 2), 0.11), ((0.2, y, -0.2 - legs), 0.09)]
        for y in (-0.3, 0.42)
    ]
    return both_sides(trunk, limbs)


def hand(spread: float) -> list[Any]:
    """A palm with five fingers, whose tips are `spread` times as far apart as their roots."""
    bones = [(-1, (0, 0, -0.9), (0, 0, -0.55), 0.17)]
    for x, length in (-0.27, 0.55), (-0.09, 0.72), (0.09, 0.78), (0.27, 0.7):
        bones += [(0, (0.3 * x, 0, -0.5), (x, 0, 0.05), 0.1)]
        bones += [(len(bones) - 1, (x, 0, 0.05), (spread * x, -0.1, 0.05 + length), 0.062)]
    return [*bones, (0, (0.15, 0, -0.45), (0.7, -0.12, 0), 0.075)]


class Figure:
    """One closed surface round some bones, by surface nets (Gibson 1998), with linear blend skinning."""

    def __init__(self, bones: list[Any], cell: float) -> None:
        self.parents, self.joints, ends, self.radii = (torch.tensor(column) for column in zip(*bones))
        self.spans = ends - self.joints
        grid = torch.stack(torch.meshgrid(*[torch.arange(-1.1, 1.1, cell)] * 3, indexing="ij"), -1)
        inside, quads = self.field(grid) < 0, []
        for axis in range(3):
            _, u, v = torch.eye(3, dtype=torch.long).roll(-axis, 0)
            cut = inside != inside.roll(-1, axis)
            around = cut.nonzero()[:, None] - torch.stack([u + v, v, 0 * u, u])
            quads.append(around.where(inside[cut][:, None, None], around.flip(1)))
        cells, quads = torch.cat(quads).unique(dim=0).flatten(0, 1).unique(dim=0, return_inverse=True)
        verts, quads = grid[tuple(cells.T)] + cell / 2, quads.view(-1, 4)
        self.faces = torch.cat([quads[:, :3], quads[:, [0, 2, 3]]])
        tails, heads = self.faces.flatten(), self.faces.roll(1, 1).flatten()
        for _ in range(6):
            verts = verts.index_add(0, tails, verts[heads]) / (1 + tails.bincount()[:, None])
            derivative = torch.func.grad(lambda points: self.field(points).sum())(verts)
            verts = verts - self.field(verts)[:, None] * normalize(derivative, dim=1)
        self.verts = verts

    def gaps(self, points: Tensor) -> Tensor:
        offsets = points[..., None, :] - self.joints
        along = ((offsets * self.spans).sum(-1) / self.spans.square().sum(-1)).clamp(0, 1)
        return (offsets - along[..., None] * self.spans).norm(dim=-1) - self.radii

    def field(self, points: Tensor) -> Tensor:
        return -0.015 * (self.gaps(points) / -0.015).logsumexp(-1)

    def bent(self, degrees: float, count: int) -> Tensor:
        """The vertices, with `count` joints each turned across its bone. Poses that cross are redrawn."""
        weights = (self.gaps(self.verts) / -0.02).softmax(1)
        for _ in range(10):
            chosen, moves = 1 + torch.randperm(len(self.joints) - 1)[:count], [torch.eye(4)]
            for bone in range(1, len(self.joints)):
                axis = normalize(torch.linalg.cross(self.spans[bone], direction()), dim=0)
                move = pose(degrees * (bone in chosen), 0, axis)
                move[:3, 3] = self.joints[bone] - apply(move, self.joints[bone])
                moves.append(moves[self.parents[bone]] @ move)
            verts = sum(weight[:, None] * apply(move, self.verts) for weight, move in zip(weights.T, moves))
            if not len(gt.self_intersections(verts, self.faces)):
                break
        return verts


def twisted(verts: Tensor, degrees: float) -> Tensor:
    """Turned about the longest axis, by `degrees` each way at its ends."""
    axis = torch.eye(3)[(verts.amax(0) - verts.amin(0)).argmax()]
    angles = math.radians(degrees) * (verts @ axis) / (verts @ axis).abs().max()
    turns = (angles[:, None, None] * torch.linalg.cross(torch.eye(3), axis.expand(3, 3))).matrix_exp()
    return (turns @ verts[..., None])[..., 0]


def with_debris(mesh: gt.Mesh) -> gt.Mesh:
    """Small boxes that float beside the mesh, and one far away."""
    places = [pose(uniform(0, 90), uniform(0.5, 1.6)) for _ in range(12)] + [pose(0, 30)]
    apart = [place for place in places if gt.signed_distance(place[None, :3, 3], *mesh) > 0.15]
    return joined(mesh, *(box(0.03 + 0.07 * torch.rand(3), place) for place in apart[-6:]))


def cloud(mesh: gt.Mesh, count: int, noise: float = 0.0) -> Tensor:
    return gt.sample_surface(*mesh, count).points + noise * torch.randn(count, 3)


def uneven(mesh: gt.Mesh, ratio: int) -> Tensor:
    dense, sparse, side = cloud(mesh, 2000 * ratio), cloud(mesh, 2000), direction()
    return torch.cat([dense[dense @ side > 0], sparse[sparse @ side < 0]])


def torus() -> gt.Mesh:
    u, v = torch.cartesian_prod(torch.arange(40), torch.arange(20)).T
    a, b = u * math.tau / 40, v * math.tau / 20
    verts = torch.stack([(0.7 + 0.3 * b.cos()) * a.cos(), (0.7 + 0.3 * b.cos()) * a.sin(), 0.3 * b.sin()], 1)
    quads = torch.stack([(u + i) % 40 * 20 + (v + j) % 20 for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))], 1)
    return gt.Mesh(verts, torch.cat([quads[:, :3], quads[:, [0, 2, 3]]]))


def scenes(seed: int, files: tuple[str, ...] = ()) -> Iterator[Scene]:
    """Collect them before fitting, as they draw on torch's global generator."""
    torch.manual_seed(seed)
    human = Figure(person(uniform(1, 1.2), uniform(0.2, 0.45)), uniform(0.024, 0.027))
    animal = Figure(beast(uniform(0.4, 0.6)), uniform(0.04, 0.045))
    figures = {"person": human, "beast": animal}
    shapes = {name: gt.Mesh(figure.verts, figure.faces) for name, figure in figures.items()}
    shapes |= {"rock": normalized(rock()), "creature": normalized(creature())}
    shapes |= {"dolphin": gt.samples.dolphin()} if seed == 1 else {}
    shapes |= {path.rpartition("/")[2]: normalized(gt.load_mesh(path)) for path in files}
    arap = {"regularizer": "arap"}

    for name, shape in shapes.items():
        yield Scene("sphere", name, gt.ico_sphere(5), shape, shape, {})
    for name in "beast", "creature":
        shape, sphere = shapes[name], gt.ico_sphere(4)
        yield Scene("sphere to a cloud", name, sphere, (cloud(shape, 10_000, 0.002),), shape, {})
        yield Scene("uneven cloud", name, sphere, (uneven(shape, 30),), shape, {})
        yield Scene("stray pieces", name, sphere, with_debris(shape), shape, {})
        yield Scene("stray pieces", f"{name}, cloud", sphere, (cloud(with_debris(shape), 10_000),), shape, {})

    def template(kind: str, name: str, verts: Tensor, target: Any = None, **options: Any) -> Scene:
        mesh = shapes[name.partition(",")[0]]
        truth = gt.Mesh(verts, mesh.faces)
        return Scene(kind, name, mesh, target(truth) if target else truth, truth, arap | options, True)

    def front(mesh: gt.Mesh) -> tuple[Tensor]:
        points = cloud(mesh, 12_000, 0.001)
        return (points[points @ normalize(torch.tensor([1.0, -2, 0]), dim=0) > 0],)

    for name, shape in shapes.items():
        if len(shape.verts) < 10_000 and name not in ("rock", "creature"):
            for degrees in 23, 120:
                yield template("turned", f"{name}, {degrees}", apply(pose(degrees, 0.3), shape.verts))
            yield template("twisted", name, twisted(shape.verts, 30))
    for name, figure in figures.items():
        for count in 2, 4, 8:
            yield template("bent", f"{name}, {count} joints", figure.bent(35, count))
        yield template("bent", f"{name}, and turned", apply(pose(23, 0.3), figure.bent(35, 4)))
        yield template("bent", f"{name}, stray pieces", figure.bent(35, 4), with_debris)
        yield template("bent, to a cloud", name, figure.bent(35, 4), lambda mesh: (uneven(mesh, 10),))
        yield template("partial", name, figure.bent(10, 4), front, direction="target_to_mesh")

        back = pose(180, 0, torch.eye(3)[2])
        for degrees in 15, 30:
            turned = apply(back, figure.bent(degrees, 6))
            yield template(
                "back to front", f"{name}, {degrees}", turned, lambda mesh: (cloud(mesh, 8000, 0.001),)
            )

    # These are at or beyond the method's limits, and test the verdict.
    yield Scene("mismatched", "sphere, torus", gt.ico_sphere(4), torus(), torus(), {})
    yield Scene("mismatched", "person, beast", shapes["person"], shapes["beast"], shapes["beast"], arap)
    for name, figure in figures.items():
        yield template("mismatched", f"{name}, half as a whole", figure.verts, front)
        yield template("mismatched", f"{name}, bent by 100", figure.bent(100, 4))
        turned = apply(pose(100, 0.3), figure.verts)
        yield template("mismatched", f"{name}, partial and turned", turned, front, direction="target_to_mesh")
        options = {"direction": "target_to_mesh", "robust": "welsch", "scale": 0.003}
        yield template("mismatched", f"{name}, small scale", turned, front, **options)
