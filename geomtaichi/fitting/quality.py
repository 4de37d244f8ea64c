"""How good a fitted mesh is, and whether to trust it."""

import torch
from torch import Tensor

from geomtaichi.core.gathers import sum_corners
from geomtaichi.core.statistics import quantile
from geomtaichi.fitting.levels import Level
from geomtaichi.mesh.laplacian import edge_vectors
from geomtaichi.mesh.normals import face_normals
from geomtaichi.mesh.sampling import sample_evenly
from geomtaichi.mesh.topology import topology_of
from geomtaichi.solve.targets.shape import UnitShape
from geomtaichi.solve.targets.surface import Surface

_FOLD = 2 + 3**0.5  # |m + n|^2 for the unit normals of two faces that are 30 degrees from lying shut
# Shares of the diagonal: a gap that is large for any fit, and one that is large if most gaps are far smaller.
_FAR, _APART = 0.02, 0.01
# Bridges show on the mesh; blunt tips, on the target, are usual.
_MOST_APART = {"mesh": 0.015, "target": 0.04}
_STRAIN = 1.8  # Poses stretch or squeeze few edges by this factor, and wrong matches many.
_MOST_STRAINED = 0.01  # The share of the edges' length that counts as few.
_MOST_FAR, _MOST_CLUTTER = 0.05, 0.5  # The share of a surface that may be far, and of a cluttered target.
_OUTLYING = 8  # A gap of so many medians is no noise.


def gaps(
    verts: Tensor, faces: Tensor, target: UnitShape, direction: str, count: int = 10_000, overlap: float = 1
) -> dict[str, Tensor]:
    """Distances to the other surface from even samples of the "mesh" and of the "target".

    Those that land on a border are left out, if more than the share `overlap` then remains.
    """
    found = {}
    if direction != "target_to_mesh":
        match = target.match(sample_evenly(verts, faces, count).points)
        found["mesh"] = _within_borders(match.distance, match.beyond, overlap)
    if direction != "mesh_to_target":
        mesh = Surface(verts, faces)
        pairs = mesh.pair(target.sample(count)[0])
        found["target"] = pairs.closest.distance
        if overlap < 1:  # Finding the border takes the mesh's whole topology.
            found["target"] = _within_borders(found["target"], pairs.on(mesh.border), overlap)
    return found


def _within_borders(gap: Tensor, beyond: Tensor, overlap: float) -> Tensor:
    return gap[~beyond] if (~beyond).float().mean() > overlap else gap


def mean_gap(found: dict[str, Tensor]) -> float:
    return sum(float(gap.mean()) for gap in found.values()) / len(found)


def missed(found: dict[str, Tensor], diagonal: float, clutter: bool) -> str | None:
    """What is wrong with these `gaps`, if anything. With `clutter`, half of the target may be far."""
    for name, gap in found.items():
        limits = [
            (_FAR * diagonal, _MOST_FAR),
            (max(_APART * diagonal, _OUTLYING * float(quantile(gap, 0.5))), _MOST_APART[name]),
        ]
        for limit, most in [(_FAR * diagonal, _MOST_CLUTTER)] if clutter and name == "target" else limits:
            if (share := float((gap > limit).float().mean())) > most:
                return (
                    f"{share:.0%} of the {name} is still far from the other surface; "
                    "the two may differ in pose or topology, one may be partial, or the mesh too coarse"
                )
    return None


def distorted(verts: Tensor, level: Level) -> str | None:
    """A soft template fits any surface. Only its strain shows that its parts went to the wrong places."""
    now, rest = (edge_vectors(points, level.rings.edges).norm(dim=1) for points in (verts, level.rest))
    usual = rest * quantile((now / rest)[rest > 0], 0.5)
    share = float((rest * (now.maximum(usual) > _STRAIN * now.minimum(usual))).sum() / rest.sum())
    if share <= _MOST_STRAINED:
        return None
    return (
        f"{share:.0%} of the template is badly stretched or squeezed, so parts of it may have gone to the "
        "wrong places; try landmarks"
    )


def folded_edges(verts: Tensor, faces: Tensor) -> int:
    """The number of edges whose two faces meet at under 30 degrees, whichever way they are wound."""
    topology = topology_of(faces, len(verts))
    along = (faces.roll(1, -1) - faces.roll(-1, -1)).sign()[..., None] * face_normals(verts, faces)[:, None]
    counted = torch.cat([along, torch.ones_like(along[..., :1])], -1)
    sums = sum_corners(counted, topology.face_edges, len(topology.edges))
    return int(((sums[:, 3] == 2) & (sums[:, :3].square().sum(-1) > _FOLD)).sum())
