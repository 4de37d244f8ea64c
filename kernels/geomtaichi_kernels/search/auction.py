"""The one-to-one matching of two clouds, by an auction with epsilon scaling that stops on its dual bound.

At any prices, the mean of what each point would save by its best choice bounds how far a matching is from the
best. Each phase makes all those savings smaller than its epsilon.
"""

from itertools import count as counting

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import empty, grain, tasks
from geomtaichi_kernels.runtime.launch import SECOND, in_slices, launch
from geomtaichi_kernels.search.bids import auction_audit, auction_in_turn, auction_round
from geomtaichi_kernels.search.schedule import stack_rows
from geomtaichi_kernels.tree.build import build
from geomtaichi_kernels.tree.layout import NODE_ROWS, POWER, Tree

_SHRINK = 6  # Epsilon falls by this much in a phase.
_ROUNDS = 32  # A GPU runs so many before the host checks whether all points have a match.


def _leaves(tree: Tree, count: int) -> Tensor:
    """(B, leaves, 4, W): the points' coordinates and ids."""
    leaves = -(-count // tree.rows.shape[-1])
    return tree.rows[:, tree.layout.leaves_at :][:, : 4 * leaves].unflatten(1, (leaves, 4))


def _order(tree: Tree, real: Tensor) -> Tensor:
    """(B, N): the points in the tree's order, and then zeros."""
    ids = _leaves(tree, real.shape[1])[:, :, 3].flatten(1)[:, : real.shape[1]]
    return (ids.view(torch.int32) if ids.dtype == torch.float32 else ids).long() * real


class _Auction:
    """The bidders (B, N, 3) are in the order of their own tree. At first the i-th has the i-th on sale."""

    def __init__(self, backend: Backend, points: Tensor, tree: Tree, real: Tensor, squared: bool) -> None:
        self.backend, self.points, self.real, self.squared = backend, points, real, squared
        (items, count, _), lanes, self.depth = points.shape, tree.rows.shape[-1], tree.layout.depth
        # A tree has a scale of its own, in which the other cloud could be out of range.
        scale = (-tree.info[:, POWER, None, None, None]).to(points.dtype).exp2()
        tree.rows[:, : tree.layout.leaves_at].unflatten(1, (-1, NODE_ROWS))[:, :, :6] *= scale
        _leaves(tree, count)[:, :, :3] *= scale
        nodes = tree.layout.first_leaf + -(-count // lanes)
        self.market = points, empty(points, items * nodes, lanes).zero_(), nodes, *tree.arguments()
        self.stacks = stack_rows(backend, lanes) if backend.variant.wide else None
        self.match = torch.arange(count, dtype=torch.int32, device=points.device).repeat(items, 1)
        self.owner, self.report = self.match.clone(), torch.zeros_like(points)

    def audit(self) -> Tensor:
        """The sums (3, B) of `auction_audit`'s report."""
        backend, (items, count) = self.backend, self.match.shape
        block = min(grain(backend, items, count, 256), max(SECOND // count // 8, 1))
        statics = self.squared, backend.variant.wide
        values = *self.market, self.stacks, self.match, self.report, block
        in_slices(
            backend,
            tasks(items, count, block),
            block * count,
            lambda *part: launch(backend, auction_audit, self.points.dtype, statics, *values, *part),
        )
        return self.report.sum(1, dtype=torch.float64).T

    def phase(self, epsilon: Tensor) -> None:
        """Find new matches for the points that would save more than `epsilon` (B,)."""
        backend, dtype, (items, count) = self.backend, self.points.dtype, self.match.shape
        epsilon = epsilon.to(dtype)
        cost, price, least = self.report.unbind(-1)
        # A far point overbids by its own rounding. If that freed it, all others would have to catch up.
        freed = cost + price - least > epsilon[:, None].maximum(8 * torch.finfo(dtype).eps * least)
        self.owner.masked_fill_(freed.gather(1, self.owner.long()), -1)
        values = self.match.masked_fill_(freed, -1), self.owner, epsilon
        if backend.variant.wide:
            turns = pad(torch.zeros_like(self.match[:, :1]), (1, 0), value=-1)
            # A bid takes 1 ns a point at worst.
            most = max(SECOND // (count * -(-items // backend.threads)), 1)
            values = self.stacks, *values, turns, most  # type: ignore[assignment]
            while self.match.min() < 0:
                launch(
                    backend, auction_in_turn, dtype, (self.squared,), *self.market, *values, serial=items == 1
                )
            return
        bids = torch.empty_like(self.points[..., 0]), torch.full_like(self.match, -1, dtype=torch.int64)
        for done in counting():
            if done % _ROUNDS == 0 and self.match.min() >= 0:
                return
            launch(
                backend,
                auction_round,
                dtype,
                (self.squared,),
                *self.market,
                *values,
                *bids,
                done % self.depth + 1,
            )

    def run(self, tolerance: float) -> tuple[Tensor, Tensor]:
        """The sum (B,) of the matching's costs, and one that no matching is below."""
        sizes, unit = self.real.sum(1).clamp(min=1), torch.finfo(self.points.dtype).eps
        total, prices, least = self.audit()
        bound, epsilon = torch.zeros_like(total), 2 * (total - least) / sizes
        while True:
            rounding, savings = 4 * unit * least, total + prices - least
            bound = bound.maximum(least - prices - rounding)
            done = (
                (total <= (1 + tolerance) * bound) | (savings <= rounding) | (epsilon * sizes <= rounding / 8)
            )
            if done.all():
                return total, bound
            # The last phase need not go further than the tolerance asks.
            epsilon = (
                (epsilon / _SHRINK)
                .maximum((tolerance * bound / sizes).minimum(epsilon / 2))
                .where(~done, epsilon)
            )
            self.phase(epsilon.masked_fill(done, torch.inf))
            total, prices, least = self.audit()


def search(
    backend: Backend, x: Tensor, y: Tensor, lengths: Tensor, squared: bool, tolerance: float
) -> tuple[Tensor, Tensor]:
    """For clouds (B, N, 1 to 3) with `lengths` (B,): the index (B, N) in `y` of each point of `x`, and a
    share (B,) of that matching's cost that no other is below. An item that is not finite gets -1."""
    given, dtype, real = (x, y), x.dtype, torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    both = pad(torch.stack([x, y], 1).double(), (0, 3 - x.shape[2])).where(real[:, None, :, None], 0)
    largest = both.abs().amax((1, 2, 3))
    lengths, real = lengths * largest.isfinite(), real & largest.isfinite()[:, None]
    both = (both * (-largest.frexp()[1].clamp(min=-1000)).double().exp2()[:, None, None, None]).where(
        real[:, None, :, None], 0
    )
    shift = torch.zeros_like(largest)
    if squared:  # Moving a cloud adds the same to the cost of every matching.
        means = both.sum(2, keepdim=True) / lengths.clamp(min=1)[:, None, None, None]
        both, shift = both - means, lengths * means.diff(dim=1).square().sum((1, 2, 3))
    x, y = (cloud.to(dtype).contiguous() for cloud in both.unbind(1))
    tree, ours = build(backend, y, None, lengths), _order(build(backend, x, None, lengths), real)
    auction = _Auction(backend, x.gather(1, ours[..., None].expand_as(x)), tree, real, squared)
    total, bound = auction.run(tolerance)
    theirs = _order(tree, real).gather(1, auction.match.long())
    places = ours.where(real, torch.arange(x.shape[1], device=x.device))
    index = torch.empty_like(ours).scatter_(1, places, theirs.where(real, -1))
    share = ((bound + shift) / (total + shift)).nan_to_num(1)
    # Where prices are far above the costs, float32 cannot tell the last bids apart.
    again = share * (1 + tolerance + 64 * torch.finfo(dtype).eps) < 1
    if dtype == torch.float32 and again.any():
        closer = search(backend, given[0].double(), given[1].double(), lengths * again, squared, tolerance)
        return closer[0].where(again[:, None], index), closer[1].where(again, share)
    return index, share
