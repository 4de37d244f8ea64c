"""The same solve by sparse factorisation, for many small variables such as the poses of a long chain.

Conjugate gradients needs several iterations for each of those. SciPy, which theseus requires, does the work
on the host, in float64.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geomtaichi.solve.sparse import Sparse, slots
from geomtaichi_kernels.sparse.state import CONVERGED, NOT_FINITE, SINGULAR


def factorized(
    matrices: Sequence[Sparse], links: int, batch: tuple[int, ...], diagonal: Tensor, right: Tensor
) -> tuple[Tensor, Tensor]:
    """As the kernels' `solve`, for a `diagonal` (B, N, 6) that has nothing off its own diagonal."""
    from scipy import sparse

    entries = [[slots(x, batch, shared=False).numpy(force=True) for x in matrix[1:]] for matrix in matrices]
    diagonals, rights = (x.flatten(1).double().numpy(force=True) for x in (diagonal[..., :3], right))
    results = []
    for item in range(len(right)):
        general, isotropic = (
            _compressed(matrix.layout.shape, *(x[item] for x in arrays))
            for arrays, matrix in zip(entries, matrices)
        )
        rows, columns = general.shape[0] - 3 * links, rights.shape[1]
        general = general[:rows, :columns] + general[:rows, columns:] @ general[rows:, :columns]
        jacobian = sparse.vstack([general, sparse.kron(isotropic, np.eye(3), "csr")], "csr")
        results.append(_solved(jacobian, diagonals[item], rights[item]))
    solutions, statuses = zip(*results)
    counts = torch.tensor([(status, 1) for status in statuses], device=right.device)
    return right.new_tensor(np.stack(solutions)).view_as(right), counts


def _compressed(shape: tuple[int, int], rows: Any, columns: Any, values: Any) -> Any:
    from scipy import sparse

    real, width = columns >= 0, values.shape[1]
    places = rows[real].repeat(width), (width * columns[real, None] + np.arange(width)).ravel()
    return sparse.csr_matrix((values[real].ravel(), places), (shape[0], width * shape[1]), np.float64)


def _solved(jacobian: Any, diagonal: Any, right: Any) -> tuple[Any, int]:
    from scipy.sparse import diags, linalg

    hessian = (jacobian.T @ jacobian + diags(diagonal)).tocsc()
    if not (np.isfinite(hessian.data).all() and np.isfinite(right).all()):
        return right, NOT_FINITE
    try:
        factors = linalg.splu(hessian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:
        return right, SINGULAR
    x = factors.solve(right)
    # Refining with J itself wins back the digits that J^T J lost (Björck 1987), and measures how many that
    # was.
    correction = factors.solve(right - jacobian.T @ (jacobian @ x) - diagonal * x)
    return x + correction, CONVERGED if abs(correction).max() <= 0.01 * abs(x).max() else SINGULAR
