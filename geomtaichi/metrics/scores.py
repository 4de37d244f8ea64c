"""The scores that reconstruction papers report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi.core.checks import MeshLike, as_floats, check_count, check_shape
from geomtaichi.core.gathers import take_corners, take_rows
from geomtaichi.core.vectors import divide
from geomtaichi.index import PointIndex, parts_of
from geomtaichi.mesh.normals import face_normals
from geomtaichi.mesh.sampling import SurfaceSamples, sample_surface
from geomtaichi.ops import knn
from geomtaichi.ops.faces import find_faces

MeshOrCloud = tuple[Tensor, Tensor | None]  # A mesh, or a cloud with no faces.


class Comparison(NamedTuple):
    """From `compare`. Each score has the batch's shape (...), and the last three have one more axis (T,).

    Attributes:
        chamfer_l1: the mean distance from `a` to `b` and that from `b` to `a`, averaged.
        chamfer_l2: the same for squared distances.
        hausdorff: the largest distance, either way.
        normal_consistency: the mean absolute cosine between paired faces' normals; NaN with a cloud.
        precision: for each threshold, the share of `a` that is nearer than that to `b`.
        recall: the same share of `b`, to `a`.
        fscore: their harmonic mean.
    """

    chamfer_l1: Tensor
    chamfer_l2: Tensor
    hausdorff: Tensor
    normal_consistency: Tensor
    precision: Tensor
    recall: Tensor
    fscore: Tensor


class OneWay(NamedTuple):
    distance: Tensor  # (..., P), from one shape's points or samples to the other shape
    farthest: Tensor  # (...), with a mesh's vertices too
    cosine: Tensor  # (...), the mean


def one_way(shape: MeshOrCloud, samples: SurfaceSamples | None, other: MeshOrCloud) -> OneWay:
    (verts, faces), (points, cells) = shape, other
    if cells is not None:  # A face with no area is no part of the surface, and has no normal to compare.
        theirs = face_normals(points, cells)
        cells = cells.long().where((theirs != 0).any(-1, keepdim=True), -1)

    def measure(queries: Tensor) -> tuple[Tensor, Tensor]:
        if cells is None:
            distance, index = knn(queries, points)
            return distance[..., 0], index[..., 0]
        hits = find_faces(queries, points, cells)
        return hits.distance(), hits.face

    distance, nearest = measure(verts if samples is None else samples.points)
    farthest, cosine = distance.amax(-1), torch.full_like(distance[..., 0], torch.nan)
    if samples is not None and faces is not None:
        corners = take_corners(measure(verts)[0][..., None], faces.long())  # Only vertices that a face uses.
        farthest = farthest.maximum(corners.amax((-3, -2, -1)))
        if cells is not None:
            ours = take_rows(face_normals(verts, faces), samples.face)
            cosine = (ours * take_rows(theirs, nearest)).sum(-1).abs().where(nearest >= 0, torch.nan).mean(-1)
    return OneWay(distance, farthest, cosine)


def scores(there: OneWay, back: OneWay, thresholds: Sequence[float] | Tensor | float) -> Comparison:
    gaps = there.distance, back.distance
    limits = torch.as_tensor(thresholds, dtype=gaps[0].dtype, device=gaps[0].device).reshape(-1, 1)
    precision, recall = (
        (x[..., None, :] < limits).to(x.dtype).masked_fill(x.isnan()[..., None, :], torch.nan).mean(-1)
        for x in gaps
    )
    return Comparison(
        (gaps[0].mean(-1) + gaps[1].mean(-1)) / 2,
        (gaps[0].square().mean(-1) + gaps[1].square().mean(-1)) / 2,
        there.farthest.maximum(back.farthest),
        (there.cosine + back.cosine) / 2,
        precision,
        recall,
        divide(2 * precision * recall, precision + recall),
    )


def _shape(name: str, shape: Any) -> MeshOrCloud:
    verts, faces, lengths = parts_of(shape)
    check_shape(name, verts, "N", 3)
    if lengths is not None:
        if lengths.numel() != 1:
            raise ValueError(f"{name} is a batch of padded clouds; compare them one by one")
        verts = verts[..., : int(lengths), :]
    if not verts.shape[-2]:
        raise ValueError(f"{name} is empty: there is nothing to compare")
    return as_floats(**{name: verts})[0], faces


def compare(
    a: Tensor | MeshLike | PointIndex,
    b: Tensor | MeshLike | PointIndex,
    *,
    thresholds: Sequence[float] | Tensor | float = (),
    samples: int = 100_000,
    generator: torch.Generator | None = None,
) -> Comparison:
    """Score a reconstruction `a` against the truth `b`.

    Each is a cloud (..., N, 3), a `Mesh`, an index, or a result that has `verts` and `faces`.
    A cloud is measured from all its points, and a mesh from `samples` random points, uniform by area.
    Distances to a mesh are exact. They are Euclidean and in the shapes' own units, as the `thresholds` are.
    """
    shapes, count = (_shape("a", a), _shape("b", b)), check_count("samples", samples, 1)
    drawn = [None if f is None else sample_surface(v, f, count, generator=generator) for v, f in shapes]
    there, back = map(one_way, shapes, drawn, shapes[::-1])
    return scores(there, back, thresholds)
