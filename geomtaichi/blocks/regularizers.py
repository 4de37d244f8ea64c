"""Terms that tie vertices to their neighbours, or to given places."""

from functools import cached_property

import torch
from torch import Tensor

from geomtaichi.blocks.hierarchy import spans
from geomtaichi.blocks.memo import Memo
from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.blocks.sparse import Sparse
from geomtaichi.mesh.rotations import best_rotation
from geomtaichi.mesh.vectors import divide


class Rings:
    """The neighbours of `count` vertices that `edges` (E, 2) join.

    Each edge is two half-edges, from `tails` to `heads` (2 E,), sorted by their tail. `edge` (2 E,) is
    the row of `edges` that each lies on.
    """

    def __init__(self, edges: Tensor, count: int) -> None:
        self.edges, self.count = edges, count
        self.tails, order = edges.flatten().sort(stable=True)
        self.heads, self.edge = edges.flip(1).flatten()[order], order // 2
        self.degrees = self.tails.bincount(minlength=count)
        self._patterns = Memo()

    def sum(self, values: Tensor) -> Tensor:
        """(B, V, ...) from `values` (B, 2 E, ...) on the half-edges that leave each vertex."""
        return values.new_zeros(len(values), self.count, *values.shape[2:]).index_add(1, self.tails, values)

    def spans(self, verts: Tensor) -> Tensor:
        """The vector (B, 2 E, 3) along each half-edge."""
        return verts.index_select(1, self.heads) - verts.index_select(1, self.tails)

    @cached_property
    def _stars(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            own = torch.arange(self.count, device=self.edges.device)
            return torch.cat([own, self.tails]), torch.cat([own, self.heads])[None]

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            own = torch.arange(len(self.tails), device=self.edges.device)
            return own.repeat(2), torch.cat([self.tails, self.heads])[None]

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Every two half-edges with one tail; and the entries for each second head and each tail."""
        with torch.inference_mode(False):
            starts = self.degrees.cumsum(0) - self.degrees
            first, second = spans(starts[self.tails], self.degrees[self.tails])
            own = torch.arange(len(self.tails), device=self.edges.device)
            return first, second, torch.cat([first, own]), torch.cat([self.heads[second], self.tails])[None]

    def laplacian(self, weights: Tensor) -> Slopes:
        """Of each vertex less its neighbours' mean under `weights` (B, 2 E). Without neighbours, zero."""
        total = self.sum(weights)
        values = torch.cat([total.sign(), -divide(weights, total.index_select(1, self.tails))], 1)
        return Slopes(*self._stars, values[..., None, None])

    def matrix(self, laplacian: Slopes) -> Sparse:
        rows, columns, values = laplacian
        rows = self._patterns.get("rows", (rows,), lambda: rows[None])
        return Sparse.of(rows, columns, values[..., 0], (self.count, self.count), self._patterns)

    def arap(self, verts: Tensor, rest: Tensor, *, linearize: bool = True, turning: bool = True) -> Blocks:
        """As rigid as possible (Sorkine and Alexa 2007): each half-edge, less the same at `rest` turned by
        the rotation that best fits its tail's edges.

        Without `turning`, the slopes hold those rotations fixed, as that paper's local-global iteration does.
        The gradient is the same, since the rotations are optimal.
        """
        now, before = self.spans(verts), self.spans(rest)
        covariance = self.sum(now[..., None] * before[..., None, :])
        rotations = best_rotation(covariance)
        turned = (rotations.index_select(1, self.tails) * before[..., None, :]).sum(-1)
        if not linearize:
            return Blocks(now - turned)
        if turning:
            return Blocks(now - turned, (self._turning_slopes(covariance @ rotations.mT, turned),))
        ones = now.new_ones(1, len(self.tails), 1, 1)
        return Blocks(now - turned, (Slopes(*self._ends, torch.cat([-ones, ones], 1)),))

    def _turning_slopes(self, stretch: Tensor, turned: Tensor) -> Slopes:
        """When a vertex's edges e_b change, its rotation turns by w with (tr(C) I - C) w = sum of u_b x de_b,
        for its `stretch` C and `turned` rest edges u. So row a has the slope [u_a]x A^-1 [u_b]x in e_b."""
        first, second, rows, columns = self._pairs
        identity = torch.eye(3, dtype=turned.dtype, device=turned.device)
        trace = stretch.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        size = trace.detach().where(trace > 0, 1)
        stiffness = (trace * identity - stretch) / size
        # Where the best rotation is not unique it has no derivative; keep the result finite.
        singular = torch.linalg.det(stiffness.detach()) < 16 * torch.finfo(turned.dtype).eps
        compliance = torch.linalg.inv_ex(stiffness + singular[..., None, None] * identity).inverse / size
        skew = torch.linalg.cross(identity[None, None], turned[..., None, :])
        left = skew @ compliance.index_select(1, self.tails)
        of_heads = left.index_select(1, first) @ skew.index_select(1, second)
        of_heads = of_heads + (first == second)[:, None, None] * identity
        of_tails = -left @ self.sum(skew).index_select(1, self.tails) - identity
        return Slopes(rows, columns, torch.cat([of_heads, of_tails], 1))


def own_slopes(indices: Tensor, like: Tensor) -> Slopes:
    """Of the positions of the vertices `indices` (B, R)."""
    rows = torch.arange(indices.shape[1], device=indices.device)
    return Slopes(rows, indices, like.new_ones(1, len(rows), 1, 1))
