"""The surface on which a field on a grid has a given value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomtaichi.autograd.functions.mesh_terms import CROSSING
from geomtaichi.autograd.searches import constant, open_ended
from geomtaichi.core.checks import as_floats, check_shape
from geomtaichi.core.tracing import graph_leaf
from geomtaichi.core.value_checks import require
from geomtaichi.mesh.container import Mesh
from geomtaichi.ops.alignment import align
from geomtaichi_kernels.surfaces import cubes


def _allocate(batch: tuple[int, ...], tensors: Sequence[Tensor], *_: int) -> list[Tensor]:
    return [
        open_ended(tensors[0], batch, cubes.HIT, torch.int32),
        open_ended(tensors[0], batch, 3, torch.int64),
    ]


def _fill(backend: Any, batch: Any, inputs: list[Tensor], results: list[Tensor], *options: Any) -> None:
    cubes.extract(backend, batch, inputs, results, *options)
    (values, frame), faces = inputs, results[1]
    if options[-1] and values.numel() and (not faces.numel() or (batch and (faces[..., 0, 0] < 0).any())):
        low, high = values.nan_to_num(torch.inf).amin(-2), values.nan_to_num(-torch.inf).amax(-2)
        if ((low == frame[..., 0]) & (high > low)).any():
            raise ValueError(
                "level is the field's lowest value, so no node lies under it. For a mask or a density, give "
                "a level between its inside and its outside, such as isosurface(-mask, level=-0.5)"
            )


_extract = constant("marching_cubes", _allocate, _fill)


@graph_leaf
def _march(values: Tensor, frame: Tensor, y: int, z: int, decide: bool) -> tuple[Tensor, ...]:
    return _extract((y, z, decide), values, frame)


def _like(value: Any, field: Tensor) -> Tensor:
    return (
        value.to(field)
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=field.dtype, device=field.device)
    )


def isosurface(
    field: Tensor, *, level: float | Tensor = 0, bounds: Any = None, offsets: Tensor | None = None
) -> Mesh:
    """The mesh on which `field` (..., X, Y, Z) equals `level`, by marching cubes.

    Faces share their vertices, and are wound so that normals point to higher values: outwards, for a signed
    distance. The mesh is closed and manifold, except where it leaves the grid or meets a node with no value,
    which NaN or inf marks. A node exactly at the level counts as higher, so a level that is the field's
    lowest value raises `ValueError`. Where a cell's face is ambiguous, its values decide. In a batch,
    zeros pad the vertices and rows of -1 the faces. The vertices are differentiable in every argument that is
    a tensor.

    Args:
        level: a number, or a tensor (...).
        bounds: the places of the first and the last node: two numbers, two points, or a tensor (..., 2, 3).
            By default node (i, j, k) is at (i, j, k).
        offsets: (..., X, Y, Z, 3), added to the nodes' places.
    """
    return contour(field, level, bounds, offsets, decide=True)


def contour(field: Tensor, level: Any, bounds: Any, offsets: Tensor | None, decide: bool) -> Mesh:
    """An ambiguous face of a cell joins its high corners, unless its values are to `decide`."""
    check_shape("field", field, "X", "Y", "Z")
    sizes = field.shape[-3:]
    if min(sizes) < 2:
        raise ValueError(
            f"field must have at least 2 nodes along each of its last three axes, got {tuple(sizes)}"
        )
    if offsets is None:
        (field,) = as_floats(field=field)
    else:
        check_shape("offsets", offsets, *sizes, 3)
        field, offsets = as_floats(field=field, offsets=offsets.flatten(-4, -2))
    given = level, *(bounds if isinstance(bounds, (tuple, list)) else [bounds])
    if any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in given):
        field, offsets = field.double(), None if offsets is None else offsets.double()
    last = _like([size - 1 for size in sizes], field)
    if bounds is None:
        bounds = torch.stack([0 * last, last])
    elif isinstance(bounds, (tuple, list)):
        bounds = torch.stack(torch.broadcast_tensors(*(_like(corner, field) for corner in bounds)))
    bounds, level = _like(bounds, field), _like(level, field)[..., None, None]
    bounds = bounds[:, None].expand(-1, 3) if bounds.ndim == 1 else bounds
    check_shape("bounds", bounds, 2, 3)
    spacing = bounds.diff(dim=-2) / last
    spacing = require(
        spacing, (spacing > 0) & spacing.isfinite(), "bounds must be finite, and rise on every axis"
    )
    level = require(level, level.isfinite(), "level must be finite")
    values, level, origin, spacing, offsets = align(
        field=field.flatten(-3)[..., None],
        level=level,
        bounds=bounds[..., :1, :],
        spacing=spacing,
        offsets=offsets,
    )
    frame = torch.cat(
        [part[..., :n] for part, n in zip(torch.broadcast_tensors(level, origin, spacing), (1, 3, 3))], -1
    )
    hits, faces = _march(values, frame, sizes[1], sizes[2], decide)
    return Mesh(CROSSING.rows(hits, values, offsets, frame), faces)
