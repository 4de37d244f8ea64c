"""The command that looks for flaws in a mesh. Its docstring is its help."""

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from geomtaichi import plot
from geomtaichi.cli.inputs import check_options
from geomtaichi.core.connectivity import first_equal
from geomtaichi.io.load import load_geometry
from geomtaichi.ops import self_intersections
from geomtaichi.plot.pictures import camera_axes, pyplot

_VIEW = 25.0, -70.0


def flawed_edges(verts: Tensor, faces: Tensor) -> dict[str, Tensor]:
    """Edges (E, 2) of each kind. Equal positions are one vertex, and a face with only two has no edges."""
    corners = first_equal(verts)[faces]
    corners = corners[(corners != corners.roll(1, 1)).all(1)]
    starts, ends = corners.flatten(), corners.roll(-1, 1).flatten()
    keys = starts.minimum(ends) * len(verts) + starts.maximum(ends)
    keys, edge, uses = keys.unique(return_inverse=True, return_counts=True)
    forward = torch.bincount(edge[starts < ends], minlength=len(keys))
    edges = torch.stack([keys // len(verts), keys % len(verts)], 1)
    return {
        "open_edges": edges[uses == 1],
        "branching_edges": edges[uses > 2],
        "flipped_edges": edges[(uses == 2) & (forward != 1)],
    }


def _draw(options: Namespace, verts: Tensor, faces: Tensor, flaws: dict[str, Tensor]) -> None:
    """A panel for each kind. The flaws are marked on top, as many are hidden from any one side."""
    figure = pyplot().Figure((10, 9), layout="constrained")
    for ax, (name, cells) in zip(figure.subplots(2, 2, sharex=True, sharey=True).flat, flaws.items()):
        plot.show(
            verts, faces, ax=ax, title=f"{name.replace('_', ' ')}: {len(cells):,}", view=_VIEW, up=options.up
        )
        marks = verts[cells].mean(1).cpu().numpy() @ camera_axes(_VIEW, options.up).T
        ax.scatter(marks[:, 0], marks[:, 1], s=4, color="crimson", linewidths=0, zorder=10)
    plot.save(options.plot, figure)


def check(options: Namespace) -> dict[str, Any]:
    """Count a mesh's self-intersections, open edges and inconsistent winding."""
    verts, faces, _ = load_geometry(options.source, device=check_options(options))
    if faces is None or not len(faces):
        raise ValueError(f"{options.source}: it has no faces, and only a mesh can be checked")
    if not verts[faces].isfinite().all():
        raise ValueError(f"{options.source}: a face has a vertex that is not finite")
    pairs, edges = self_intersections(verts, faces), flawed_edges(verts.nan_to_num(), faces)
    if options.plot is not None:
        corners = faces[pairs]
        sizes = (verts[corners] - verts[corners.roll(1, -1)]).abs().sum((-2, -1))
        smaller = corners[torch.arange(len(pairs), device=pairs.device), sizes.argmin(1)]
        _draw(options, verts, faces, {"crossing_pairs": smaller, **edges})
    counts = {"crossing_pairs": len(pairs), **{name: len(found) for name, found in edges.items()}}
    return {"vertices": len(verts), "faces": len(faces), **counts, "clean": not any(counts.values())}
