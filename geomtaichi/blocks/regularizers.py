"""Terms that tie vertices to their neighbours, or to given places."""

import torch
from torch import Tensor

from geomtaichi.blocks.residuals import Blocks, Slopes
from geomtaichi.blocks.rings import Rings, spans
from geomtaichi.families.rotations import vertex_rotations
from geomtaichi.mesh.laplacian import ring_sums
from geomtaichi.vectors import divide


class Laplacian:
    """Each vertex less the mean of its neighbours, as in `laplacian_loss`. One without any gets zero."""

    def __init__(self, rings: Rings, dtype: torch.dtype) -> None:
        self.rings, own = rings, torch.arange(rings.count, device=rings.tails.device)
        self._places = torch.cat([own, rings.tails]), torch.cat([own, rings.heads])[None]
        self.reweigh(torch.ones_like(rings.edges[:, 0], dtype=dtype))

    def reweigh(self, weights: Tensor) -> None:
        """From now on take the mean under `weights` (E,)."""
        self._weights, halves = weights[:, None], weights[self.rings.edge_of][None]
        total = self.rings.sum(halves)
        shares = divide(halves, total.index_select(1, self.rings.tails))
        self._slopes = Slopes(*self._places, torch.cat([total.sign(), -shares], 1)[..., None, None])

    def __call__(self, verts: Tensor, linearize: bool = True) -> Blocks:
        sums = ring_sums(verts, self.rings.edges, self._weights)
        return Blocks(-divide(sums[..., :3], sums[..., 3:]), (self._slopes,) * linearize)


def difference_slopes(tails: Tensor, heads: Tensor, dtype: torch.dtype) -> Slopes:
    """Of the vectors from the vertices `tails` to `heads` (R,)."""
    rows, ones = torch.arange(len(tails), device=tails.device), torch.ones_like(tails, dtype=dtype)
    return Slopes(rows.repeat(2), torch.cat([tails, heads])[None], torch.cat([-ones, ones]).view(1, -1, 1, 1))


def own_slopes(indices: Tensor, dtype: torch.dtype) -> Slopes:
    """Of the positions of the vertices `indices` (B, R)."""
    rows = torch.arange(indices.shape[1], device=indices.device)
    return Slopes(rows, indices, torch.ones_like(rows, dtype=dtype).view(1, -1, 1, 1))


class Arap:
    """As rigid as possible (Sorkine and Alexa 2007): each half-edge, less the same at rest turned by the
    rotation that best fits its tail's edges.

    Unless `exact`, the slopes hold those rotations fixed, as that paper's local-global iteration does. The
    gradient is the same, since the rotations are optimal.
    """

    def __init__(self, rings: Rings, dtype: torch.dtype, exact: bool) -> None:
        self.rings = rings
        self._fixed = None if exact else difference_slopes(rings.tails, rings.heads, dtype)
        if exact:  # A row has an entry for the head of every half-edge with its tail, and one for the tail.
            starts, own = (
                rings.degrees.cumsum(0) - rings.degrees,
                torch.arange(len(rings.tails), device=rings.tails.device),
            )
            first, second = self._pairs = spans(starts[rings.tails], rings.degrees[rings.tails])
            self._places = torch.cat([first, own]), torch.cat([rings.heads[second], rings.tails])[None]

    def __call__(self, verts: Tensor, rest: Tensor, linearize: bool = True) -> Blocks:
        rings = self.rings
        now, before = rings.vectors(verts), rings.vectors(rest)
        rotations = vertex_rotations(verts, rest, rings.edges)
        turned = (rotations.index_select(1, rings.tails) * before[..., None, :]).sum(-1)
        if not linearize:
            return Blocks(now - turned)
        slopes = self._fixed or self._exact(rings.sum(now[..., None] * turned[..., None, :]), turned)
        return Blocks(now - turned, (slopes,))

    def _exact(self, stretch: Tensor, turned: Tensor) -> Slopes:
        """When a vertex's edges e_b change, its rotation turns by w with (tr(C) I - C) w = sum of u_b x de_b,
        for its `stretch` C and `turned` rest edges u. So row a has the slope [u_a]x A^-1 [u_b]x in e_b."""
        (first, second), tails = self._pairs, self.rings.tails
        identity = torch.eye(3, dtype=turned.dtype, device=turned.device)
        trace = stretch.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        size = trace.detach().where(trace > 0, 1)
        stiffness = (trace * identity - stretch) / size
        # Where the best rotation is not unique it has no derivative; keep the result finite.
        singular = torch.linalg.det(stiffness.detach()) < 16 * torch.finfo(turned.dtype).eps
        compliance = torch.linalg.inv_ex(stiffness + singular[..., None, None] * identity).inverse / size
        skew = torch.linalg.cross(identity[None, None], turned[..., None, :])
        left = skew @ compliance.index_select(1, tails)
        of_heads = left.index_select(1, first) @ skew.index_select(1, second)
        of_heads = of_heads + (first == second)[:, None, None] * identity
        of_tails = -left @ self.rings.sum(skew).index_select(1, tails) - identity
        return Slopes(*self._places, torch.cat([of_heads, of_tails], 1))
