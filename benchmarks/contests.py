"""Races against the peers, through the public functions and with the build included."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import geomtaichi as gt
import inputs
import peers
from timing import ms, race, table


class Result(NamedTuple):
    case: str
    ours: float
    peers: dict[str, float]  # Each library in its fastest settings.
    disagreeing: list[str]

    @property
    def ratio(self) -> float:
        return min(self.peers.values(), default=float("nan")) / self.ours


def contest(
    case: str,
    ours: Callable[[], Tensor],
    others: Iterable[peers.Contender],
    targets: Tensor,
    cap: float = np.inf,
) -> Result:
    """Distances are compared up to `cap`, to 1e-5 of the targets' diagonal."""
    expected, others = ours().abs().clamp(max=cap).flatten().cpu(), list(others)
    disagreeing = set()
    for peer in others:
        distances = peer.distances(peer.run())
        if distances is not None:
            error = (torch.as_tensor(distances).clamp(max=cap).flatten().cpu() - expected).abs().max()
            error /= (targets.amax(0) - targets.amin(0)).norm().cpu()
            if not error <= 1e-5:
                disagreeing.add(f"{peer.name.split(':')[0]} by {error:.0e}")
    times = race({"ours": ours} | {peer.name: peer.run for peer in others}, warm=True)
    fastest: dict[str, float] = {}
    for peer in others:
        library = peer.name.split(":")[0]
        fastest[library] = min(times[peer.name], fastest.get(library, np.inf))
    result = Result(case, times["ours"], fastest, sorted(disagreeing))
    print(f"  {case}: {ms(result.ours)} ms, {result.ratio:.1f} times the fastest peer", flush=True)
    return result


def faces(case: str, points: Tensor, mesh: gt.Mesh, device: str) -> Result:
    args = [x.to(device) for x in (points, *mesh)]
    return contest(case, lambda: gt.closest_point(*args).distance, peers.for_faces(*args), mesh.verts)


def neighbors(
    case: str, queries: Tensor, points: Tensor, k: int, device: str, radius: float | None = None
) -> Result:
    args = queries.to(device), points.to(device), k
    others = peers.for_neighbors(*args, radius)
    return contest(case, lambda: gt.knn(*args, radius=radius).distance, others, points, radius or np.inf)


def headline(
    large: gt.Mesh, small: gt.Mesh, device: str, counts: tuple[int, int] = (100_000, 5_000)
) -> Iterator[Result]:
    for mesh, count in zip((large, small), counts):
        near, cloud = inputs.near(mesh, count), inputs.surface(mesh, count)
        yield faces(f"{count:,}: faces, near", near, mesh, device)
        yield faces(f"{count:,}: faces, box", inputs.box(mesh, count), mesh, device)
        for k in 1, 16:
            yield neighbors(f"{count:,}: knn, k={k}", near, cloud, k, device)


def cliffs(mesh: gt.Mesh, device: str) -> Iterator[Result]:
    count = 100_000
    near, cloud = inputs.near(mesh, count), inputs.surface(mesh, count)
    low, high = inputs.bounds(mesh)
    for k in 64, 256:
        yield neighbors(f"k={k}, 20,000 queries", near[:20_000], cloud, k, device)
    yield neighbors(
        "radius 1% of the diagonal, k=32", near, cloud, 32, device, 0.01 * float((high - low).norm())
    )
    yield neighbors("2-D uniform, k=8", *torch.rand(2, count, 2), 8, device)
    yield neighbors("3-D uniform, k=8", *torch.rand(2, count, 3), 8, device)
    yield neighbors("tight clusters, k=8", inputs.clusters(count), inputs.clusters(count), 8, device)
    yield neighbors("64-D, 5,000 by 5,000, k=8", *torch.randn(2, 5000, 64), 8, device)
    pipes, sphere, centre = inputs.pipes(), gt.ico_sphere(5), 1e-3 * torch.randn(2000, 3)
    yield faces("long thin triangles, 20,000 near", inputs.near(pipes, 20_000), pipes, device)
    yield faces("2,000 at a sphere's centre, faces", centre, sphere, device)
    yield neighbors("2,000 at a sphere's centre, k=1", centre, sphere.verts, 1, device)
    if device == "cpu":
        for name, points in ("near", near), ("box", inputs.box(mesh, count)):
            ours = lambda points=points: gt.signed_distance(points, *mesh)  # noqa: E731
            yield contest(f"signed distance, {name}", ours, peers.for_signs(points, *mesh), mesh.verts)


def as_table(results: list[Result]) -> str:
    def row(result: Result) -> list[object]:
        others = ", ".join(
            f"{name} {ms(time)}" for name, time in sorted(result.peers.items(), key=lambda x: x[1])
        )
        notes = f" (answers differ: {', '.join(result.disagreeing)})" if result.disagreeing else ""
        return [result.case, ms(result.ours), f"**{result.ratio:.1f}**", others + notes]

    return table(["Case", "Ours, ms", "Speed-up", "Peers, ms"], [row(result) for result in results])
