"""Vector arithmetic along the last axis that needs no epsilon. At zero, derivatives are zero."""

import torch
from torch import Tensor


def divide(top: Tensor, bottom: Tensor) -> Tensor:
    """top / bottom, and 0 where bottom is 0."""
    zero = bottom == 0
    return torch.where(zero, 0, top / torch.where(zero, 1, bottom))


def cross(a: Tensor, b: Tensor) -> Tensor:
    """Unlike torch's, this has no fused multiply-add, so that a x a is exactly zero."""
    (ax, ay, az), (bx, by, bz) = a.unbind(-1), b.unbind(-1)
    return torch.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], -1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b by way of float64, which neither autocast nor TF32 rounds to three digits."""
    return (a.double() @ b.double()).to(torch.result_type(a, b))


def power_of_two(size: Tensor) -> Tensor:
    """A constant power of two near `size`, never 0 or inf. Dividing by it changes no digit of a result."""
    tiny = torch.finfo(size.dtype).tiny
    return size.detach().clamp(tiny, 1 / tiny).log2().floor().exp2()


def _rescaled(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Squares of tiny vectors underflow. Any constant scale cancels, so detaching it is exact.
    scale = vectors.detach().abs().sum(-1, keepdim=True)
    zero = scale == 0
    vectors = torch.where(zero, 0, vectors) / torch.where(zero, 1, scale)
    return vectors, (vectors.square().sum(-1, keepdim=True) + zero).sqrt(), scale


def length(vectors: Tensor) -> Tensor:
    _, norm, scale = _rescaled(vectors)
    return (norm * scale).squeeze(-1)


def unit(vectors: Tensor) -> Tensor:
    vectors, norm, _ = _rescaled(vectors)
    return vectors / norm


def area_vectors(corners: Tensor) -> Tensor:
    """Normals (..., F, 3) of triangles (..., F, 3, 3), each as long as its triangle's area."""
    a, b, c = corners.unbind(-2)
    return 0.5 * cross(b - a, c - a)
