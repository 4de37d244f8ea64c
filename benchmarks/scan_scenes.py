"""Seeded scenes with a known pose, for `register`. Different seeds share no shape."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

import geomtaichi as gt


class Scene(NamedTuple):
    """`scan` is in place on `target`; a job moves it away first. The shapes are about 2 across."""

    kind: str
    scan: Tensor
    target: tuple[Tensor, ...]  # A cloud, or vertices and faces.
    checked: Tensor  # The points by which a pose is judged.
    limit: float = 0.015  # They may be this far from their places, on average.
    symmetric: bool = False  # Whether other poses fit as well.


def uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def direction() -> Tensor:
    return normalize(torch.randn(3), dim=0)


def pose(degrees: float, shift: float, axis: Tensor | None = None) -> Tensor:
    skew = torch.linalg.cross(torch.eye(3), (direction() if axis is None else axis).expand(3, 3))
    matrix = torch.eye(4)
    matrix[:3, :3], matrix[:3, 3] = (math.radians(degrees) * skew).matrix_exp(), shift * direction()
    return matrix


def apply(transform: Tensor, points: Tensor) -> Tensor:
    return points @ transform[:3, :3].T + transform[:3, 3]


def joined(*meshes: gt.Mesh) -> gt.Mesh:
    firsts = torch.tensor([0, *(len(mesh.verts) for mesh in meshes)]).cumsum(0)
    faces = [mesh.faces + first for mesh, first in zip(meshes, firsts)]
    return gt.Mesh(torch.cat([mesh.verts for mesh in meshes]), torch.cat(faces))


def box(size: Tensor, place: Tensor | None = None) -> gt.Mesh:
    corners = torch.cartesian_prod(*[torch.tensor([-0.5, 0.5])] * 3) * size
    sides = torch.tensor([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    faces = torch.cat([sides[:, :3], sides[:, [0, 2, 3]]])
    return gt.Mesh(corners if place is None else apply(place, corners), faces)


def normalized(mesh: gt.Mesh) -> gt.Mesh:
    used = mesh.verts[mesh.faces.unique()]
    low, high = used.amin(0), used.amax(0)
    return gt.Mesh((mesh.verts - (low + high) / 2) * 2 / (high - low).max(), mesh.faces)


def rock() -> gt.Mesh:
    verts, faces = gt.ico_sphere(4)
    waves = sum(
        0.25 / k * (k * verts @ direction() + uniform(0, 7)).sin() for k in (2, 3, 4, 5, 6, 7, 8, 10, 12, 14)
    )
    return gt.Mesh(verts * (1 + waves[:, None]) * (0.6 + 0.4 * torch.rand(3)), faces)


def blocks() -> gt.Mesh:
    """Flat faces and sharp edges, like a machined part."""
    return joined(
        *(box(0.25 + 0.7 * torch.rand(3), pose(uniform(0, 60), uniform(0.1, 0.6))) for _ in range(7))
    )


def creature() -> gt.Mesh:
    """A smooth body with limbs."""
    verts, faces = gt.ico_sphere(4)
    limbs = sum(uniform(0.5, 1.4) * (uniform(8, 40) * (verts @ direction() - 1)).exp() for _ in range(9))
    return gt.Mesh(verts * (0.6 + limbs[:, None]) * (0.6 + 0.4 * torch.rand(3)), faces)


@cache
def shapes(seed: int, files: tuple[str, ...] = ()) -> list[gt.Mesh]:
    torch.manual_seed(seed)
    made = [rock(), blocks(), creature(), gt.samples.dolphin() if seed == 1 else creature()]
    return [normalized(mesh) for mesh in (*map(gt.load_mesh, files), *made)]


def cast(mesh: gt.Mesh, eye: Tensor, rays: Tensor, noise: float) -> Tensor:
    """What the unit `rays` hit, with noise along them."""
    reach = gt.raycast(eye.expand_as(rays), rays, *mesh).distance
    return (eye + rays * (reach + noise * torch.randn_like(reach))[:, None])[reach.isfinite()]


def depth_scan(mesh: gt.Mesh, eye: Tensor, noise: float, pixels: int = 170, view: float = 0.36) -> Tensor:
    ahead = normalize(-eye, dim=0)
    right = normalize(torch.linalg.cross(ahead, direction()), dim=0)
    u, v = torch.cartesian_prod(*[torch.linspace(-view, view, pixels)] * 2).T[..., None]
    return cast(mesh, eye, normalize(ahead + u * right + v * torch.linalg.cross(ahead, right)), noise)


def two_views(mesh: gt.Mesh, overlap: float, noise: float) -> tuple[Tensor, Tensor]:
    """Depth scans from two sides, cut until the first shares about `overlap` of its points."""
    eye = 3.2 * direction()
    across = normalize(torch.linalg.cross(eye, direction()), dim=0)
    first = depth_scan(mesh, eye, noise)
    for degrees in range(int(100 - 70 * overlap), 0, -10):
        second = depth_scan(mesh, apply(pose(degrees, 0, across), eye), noise)
        shared = gt.knn(first, second).distance[:, 0] < 0.02
        if shared.float().mean() >= overlap:
            break
    away = normalize(second.mean(0) - first.mean(0), dim=0)
    surplus = max(1 - overlap / float(shared.float().mean()), 0)
    return first, second[second @ away >= (first[shared] @ away).quantile(surplus)]


def clutter(points: Tensor, share: float) -> Tensor:
    """Points in the air, and a second object beside the first."""
    count = int(share * len(points) / 2)
    other = gt.sample_surface(*box(0.2 + 0.3 * torch.rand(3), pose(45, 1.1)), count).points
    return torch.cat([points, other, 2.4 * torch.rand(count, 3) - 1.2])


def room() -> gt.Mesh:
    size, things = torch.tensor([uniform(7, 14), uniform(5, 9), 3]), []
    for _ in range(5):
        place, extent = pose(uniform(0, 90), 0, torch.eye(3)[2]), 0.5 + torch.rand(3)
        place[:2, 3] = size[:2] * normalize(torch.randn(2), dim=0) * uniform(0.3, 0.45)
        place[2, 3] = extent[2] / 2 - 1.5
        things.append(box(extent, place))
    return joined(box(size), *things)


def sweep(mesh: gt.Mesh, place: Tensor, beams: int, noise: float) -> Tensor:
    up, around = torch.cartesian_prod(torch.linspace(-0.4, 0.3, beams), torch.arange(900) * math.pi / 450).T
    rays = torch.stack([up.cos() * around.cos(), up.cos() * around.sin(), up.sin()], -1)
    return cast(mesh, place[:3, 3], rays @ place[:3, :3].T, noise)


def curve(flat: bool) -> Tensor:
    """Coefficients of a closed wire."""
    return (
        torch.randn(2, 4, 3) * torch.tensor([0.5, 0.25, 0.15, 0.1])[:, None] * torch.tensor([1, 1, not flat])
    )


def on_curve(waves: Tensor, count: int, noise: float) -> Tensor:
    angles = 2 * math.pi * torch.rand(count, 1) * torch.arange(1, 5)
    return (
        angles.cos() @ waves[0] + angles.sin() @ waves[1] + noise * torch.randn(count, 3) * waves[0, 0].sign()
    )


def one_of_each(mesh: gt.Mesh, number: int) -> Iterator[Scene]:
    noise = (0.001, 0.002, 0.004)[number % 3]
    for overlap in 0.2, 0.3, 0.5, 0.8:
        scan, target = two_views(mesh, overlap, noise)
        yield Scene(f"overlap {overlap:.0%}", scan, (target,), scan)
    scan, target = two_views(mesh, 0.6, 0.01)
    yield Scene("heavy noise", scan, (target,), scan, 0.03)
    scan, target = two_views(mesh, 0.6, noise)
    yield Scene("clutter", clutter(scan, 0.5), (clutter(target, 0.3),), scan)
    yield Scene("scan to mesh, clutter", clutter(scan, 0.5), tuple(mesh), scan)
    scan, target = two_views(mesh, 0.6, noise)
    repeats = torch.cat([scan, scan[:500].repeat(4, 1), (3 * direction()).expand(len(scan), 3)])
    yield Scene("repeated points", repeats, (target.repeat(2, 1),), scan)
    far = [torch.cat([x, torch.randn(30, 3) * torch.logspace(1, 5, 30)[:, None]]) for x in (scan, target)]
    yield Scene("far strays", far[0], (far[1],), scan)

    small = gt.Mesh(0.35 * mesh.verts + torch.tensor([0.3, 0.2, 0]), mesh.faces)
    floor = joined(
        small, box(torch.tensor([9, 9, 0.1]), torch.eye(4) - 0.3 * torch.eye(4).roll(1, 1) * torch.eye(4)[3])
    )
    eyes = [torch.tensor([1.0, 0.3, 3]) + 0.5 * direction() for _ in range(2)]
    scan, target = (depth_scan(floor, eye, noise / 2, 130, 0.5) for eye in eyes)
    yield Scene("dominant floor", scan, (target,), scan)

    walls, beams = room(), (16, 32)[number % 2]
    moved = pose(uniform(0, 20), 0, torch.eye(3)[2])
    moved[:3, 3] = torch.tensor([0.4, 0.4, 0.05]) * direction()
    scan, target = (sweep(walls, place, beams, 5 * noise) / 4 for place in (moved, torch.eye(4)))
    yield Scene("lidar rings", scan, (target,), scan, 0.0075)

    markers = 0.5 * torch.randn((5, 8, 12, 25)[number % 4], 3) * torch.tensor([1, 1, number % 3 > 0])
    yield Scene("markers", markers[1:] + noise * torch.randn_like(markers[1:]), (markers,), markers)
    for kind, waves in ("wire", curve(False)), ("flat outline", curve(True)):
        scan = on_curve(waves, 1500, noise / 2)
        yield Scene(kind, scan, (on_curve(waves, 3000, noise / 2),), scan)

    def plain() -> Tensor:
        u, v = 2 * torch.rand(2, 4000) - 1
        kinds = [
            (u, v, 0 * u),
            (u, 0.4 * (3 * v).cos(), 0.4 * (3 * v).sin()),
            (u, v.clamp(min=0), v.clamp(max=0)),
        ]
        return torch.stack([*kinds, (u, 0 * u, 0 * u)][number % 4], -1) + noise * torch.randn(4000, 3)

    scan = plain()
    yield Scene("plane, pipe, corner, line", scan, (plain(),), scan, symmetric=True)
    scan = depth_scan(normalized((rock, blocks, creature)[number % 3]()), 3.2 * direction(), noise)
    yield Scene("another shape", scan, (depth_scan(mesh, 3.2 * direction(), noise),), scan, 0.0)


def bracket() -> gt.Mesh:
    """Upright boxes on a plate, as one surface. Many of its faces fit others."""
    axis = torch.linspace(-1.3, 1.3, 53)
    nodes, field = torch.cartesian_prod(axis, axis, axis), []
    for low, high in (
        ((0.7, 0.4, 0.1), (1, 0.7, 0.25)),
        ((0.15, 0.3, 0.4), (0.35, 0.6, 0.6)),
        ((0.1,) * 3, (0.3,) * 3),
    ):
        half = torch.tensor(low).lerp(torch.tensor(high), torch.rand(3))
        centre = torch.tensor([uniform(-0.55, 0.55), uniform(-0.2, 0.2), float(half[2])]) * bool(field)
        field.append(((nodes - centre).abs() - half).amax(1))
    return normalized(gt.isosurface(torch.stack(field).amin(0).view(53, 53, 53), bounds=(-1.3, 1.3)))


def nearly_symmetric(folds: int) -> tuple[gt.Mesh, Tensor]:
    """A shape that turns into itself about z but for one low bump, and the direction of that."""
    verts, faces = gt.ico_sphere(5)
    bump, angle = direction(), verts[:, 1].atan2(verts[:, 0])
    lobes = 0.2 * (folds * angle).cos() * (1 - verts[:, 2] ** 2) + 0.15 * (4 * verts[:, 2] + 1).sin()
    radii = 1 + lobes + uniform(0.02, 0.08) * (uniform(15, 40) * (verts @ bump - 1)).exp()
    return normalized(gt.Mesh(verts * radii[:, None] * torch.tensor([1, 1, 0.6]), faces)), bump


def blob() -> gt.Mesh:
    verts, faces = gt.ico_sphere(4)
    waves = sum(0.06 * (k * verts @ direction() + uniform(0, 7)).sin() for k in (2, 3, 3, 4))
    return normalized(gt.Mesh(verts * (1 + waves[:, None]) * (0.5 + 0.5 * torch.rand(3)), faces))


def lookalikes(seed: int, rounds: int) -> Iterator[Scene]:
    """One view of a shape that also fits it fairly well in other poses."""
    for number in range(rounds):
        torch.manual_seed(number + 1000 * seed)
        noise = (0.0005, 0.001, 0.002)[number % 3]
        made = {"bracket": (bracket(), direction()), "blob": (blob(), direction())}
        made["near symmetry"] = nearly_symmetric((2, 2, 3, 4)[number % 4])
        found = []
        for kind, (mesh, side) in made.items():
            scan = depth_scan(mesh, 4 * normalize(side + 0.3 * direction(), dim=0), noise, 110)
            target = tuple(mesh) if number % 2 else (gt.sample_surface(*mesh, 30_000).points,)
            found.append(Scene(kind, scan, target, scan))
        yield from found


def scenes(seed: int, rounds: int, files: tuple[str, ...] = ()) -> Iterator[Scene]:
    """`rounds` scenes of each kind. `files` adds meshes."""
    meshes = shapes(seed, files)
    for number in range(rounds):
        torch.manual_seed(number + 1000 * seed)
        yield from list(one_of_each(meshes[number % len(meshes)], number))
