"""Terms that tie vertices to their neighbours, or to given places."""

import torch
from torch import Tensor

from geomtaichi.autograd.functions.rotations import vertex_rotations
from geomtaichi.core.vectors import divide, matmul
from geomtaichi.mesh.laplacian import ring_sums
from geomtaichi.solve.residuals import Blocks, Factored, SparseJacobian
from geomtaichi.solve.rings import Rings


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
        self._derivatives = SparseJacobian(
            *self._places, torch.cat([total.sign(), -shares], 1)[..., None, None]
        )

    def __call__(self, verts: Tensor, linearize: bool = True) -> Blocks:
        sums = ring_sums(verts, self.rings.edges, self._weights)
        return Blocks(-divide(sums[..., :3], sums[..., 3:]), (self._derivatives,) * linearize)


def difference_jacobian(tails: Tensor, heads: Tensor, dtype: torch.dtype) -> SparseJacobian:
    """Of the vectors from the vertices `tails` to `heads` (R,)."""
    rows, ones = torch.arange(len(tails), device=tails.device), torch.ones_like(tails, dtype=dtype)
    return SparseJacobian(
        rows.repeat(2), torch.cat([tails, heads])[None], torch.cat([-ones, ones]).view(1, -1, 1, 1)
    )


def identity_jacobian(indices: Tensor, dtype: torch.dtype) -> SparseJacobian:
    """Of the positions of the vertices `indices` (B, R)."""
    rows = torch.arange(indices.shape[1], device=indices.device)
    return SparseJacobian(rows, indices, torch.ones_like(rows, dtype=dtype).view(1, -1, 1, 1))


class Arap:
    """As rigid as possible (Sorkine and Alexa 2007): each half-edge, less the same at rest turned by the
    rotation that best fits its tail's edges.

    Unless `exact`, the derivatives hold those rotations fixed, as that paper's local-global iteration does.
    The gradient is the same, since the rotations are optimal.
    """

    def __init__(self, rings: Rings, dtype: torch.dtype, exact: bool) -> None:
        self.rings, self._exact = rings, exact
        self._fixed = difference_jacobian(rings.tails, rings.heads, dtype)
        # A rotation has an entry for the head of each of its half-edges, and one for their tail.
        own, halves = (torch.arange(n, device=rings.tails.device) for n in (rings.count, len(rings.tails)))
        self._places = torch.cat([rings.tails, own]), torch.cat([rings.heads, own])[None]
        self._twins = torch.cat([len(halves) + rings.tails, halves])

    def __call__(self, verts: Tensor, rest: Tensor, linearize: bool = True) -> Blocks:
        rings = self.rings
        now, before = rings.vectors(verts), rings.vectors(rest)
        rotations = vertex_rotations(verts, rest, rings.edges)
        turned = (rotations.index_select(1, rings.tails) * before[..., None, :]).sum(-1)
        if not linearize:
            return Blocks(now - turned)
        if not self._exact:
            return Blocks(now - turned, (self._fixed,))
        return Blocks(
            now - turned, (self._turning(rings.sum(now[..., None] * turned[..., None, :]), turned),)
        )

    def _turning(self, stretch: Tensor, turned: Tensor) -> Factored:
        """When a vertex's edges e_b change, its rotation turns by w with (tr(C) I - C) w = sum of u_b x de_b,
        for its `stretch` C and `turned` rest edges u. That changes row a by u_a x w."""
        rings = self.rings
        identity = torch.eye(3, dtype=turned.dtype, device=turned.device)
        trace = stretch.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        size = trace.detach().where(trace > 0, 1)
        stiffness = (trace * identity - stretch) / size
        # Where the best rotation is not unique it has no derivative; keep the result finite.
        singular = torch.linalg.det(stiffness.detach()) < 16 * torch.finfo(turned.dtype).eps
        compliance = torch.linalg.inv_ex(stiffness + singular[..., None, None] * identity).inverse / size
        skew = torch.linalg.cross(identity[None, None], turned[..., None, :])
        of_heads = matmul(compliance.index_select(1, rings.tails), skew)
        inner = SparseJacobian(*self._places, torch.cat([of_heads, -rings.sum(of_heads)], 1))
        return Factored(self._fixed, rings.tails, skew, inner, rings.count, self._twins)
