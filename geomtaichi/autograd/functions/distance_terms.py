"""The distances that a search found, as terms of a total."""

from typing import Any

from torch import Tensor

from geomtaichi.autograd.functions.faces import project
from geomtaichi.autograd.functions.mesh_terms import norm
from geomtaichi.autograd.functions.terms import plain_and_squared
from geomtaichi_kernels.terms import distances as kernels


def _to_point(squared: bool, query: Tensor, nearest: Tensor, **_: Any) -> Any:
    return norm(query - nearest[..., 0, :], squared), 1


def _to_face(squared: bool, point: Tensor, corners: Tensor, cells: Tensor, **_: Any) -> Any:
    return project(cells[..., 3:4], point, corners, squared, False)[0], 1


def _from_face(squared: bool, nearest: Tensor, corners: Tensor, cells: Tensor, **_: Any) -> Any:
    return _to_face(squared, nearest[..., 0, :], corners, cells)


TO_POINT = plain_and_squared(kernels.TO_POINT, _to_point)
TO_FACE = plain_and_squared(kernels.TO_FACE, _to_face)
FROM_FACE = plain_and_squared(kernels.FROM_FACE, _from_face)
