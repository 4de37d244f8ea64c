"""The linear algebra of a non-rigid step, on fields (V, 3) over a mesh.

Sparse products go through `embedding_bag`, which is a CSR product on every device. Unlike torch's sparse
tensors it prints no beta warning.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from geomtaichi.mesh.rows import sum_corners

Product = Callable[[Tensor], Tensor]


class Graph:
    """The `edges` (E, 2) among `count` vertices, sorted for sparse products."""

    def __init__(self, edges: Tensor, count: int) -> None:
        self.edges, self.count = edges, count
        own = torch.arange(count, device=edges.device)
        rows, self._order = torch.cat([edges[:, 0], edges[:, 1], own]).sort(stable=True)
        self._columns = torch.cat([edges[:, 1], edges[:, 0], own])[self._order]
        self._starts = torch.searchsorted(rows, own)

    def laplacian(self, weights: Tensor) -> tuple[Product, Tensor]:
        """x -> the sum over neighbours of w (x_i - x_j), for `weights` (E,); and its diagonal (V, 1)."""
        total = sum_corners(weights[:, None, None], self.edges, self.count)
        values = torch.cat([-weights, -weights, total[:, 0]])[self._order]
        return lambda x: embedding_bag(
            self._columns, x, self._starts, mode="sum", per_sample_weights=values
        ), total


def block_diagonal(blocks: Tensor) -> Product:
    """The product with symmetric `blocks` (V, 3, 3)."""
    rows = blocks.reshape(-1, 3).contiguous()
    columns = torch.arange(len(rows), device=blocks.device)
    starts = columns[::3].contiguous()
    return lambda x: embedding_bag(columns, rows, starts, mode="sum", per_sample_weights=x.flatten())


def conjugate_gradients(
    product: Product, precondition: Product, right: Tensor, tolerance: float, most: int
) -> Tensor:
    """Solve `product(x) = right`, until the residual is `tolerance` of its first size or for `most` steps."""
    solution, residual = torch.zeros_like(right), right.clone()
    direction = precondition(residual)
    size = _dot(residual, direction)
    enough = tolerance**2 * size
    for _ in range(most):
        image = product(direction)
        curvature = _dot(direction, image)
        if not curvature > 0:  # Solved exactly, or to rounding.
            break
        solution.add_(direction, alpha=size / curvature)
        residual.sub_(image, alpha=size / curvature)
        guess = precondition(residual)
        size, previous = _dot(residual, guess), size
        if size <= enough:
            break
        direction = guess.add_(direction, alpha=size / previous)
    return solution


def _dot(a: Tensor, b: Tensor) -> float:
    return float(torch.dot(a.flatten(), b.flatten()))
