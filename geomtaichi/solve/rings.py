"""Each vertex's neighbours."""

from torch import Tensor


class Rings:
    """The neighbours of `count` vertices that `edges` (E, 2) join.

    Each edge is two half-edges, from `tails` to `heads` (2 E,), which are sorted by their tail.
    """

    def __init__(self, edges: Tensor, count: int) -> None:
        self.edges, self.count = edges, count
        self.tails, order = edges.flatten().sort(stable=True)
        self.heads, self.edge_of = edges.flip(1).flatten()[order], order >> 1
        self.degrees = self.tails.bincount(minlength=count)

    def sum(self, values: Tensor) -> Tensor:
        """(B, V, ...) from `values` (B, 2 E, ...) on the half-edges that leave each vertex."""
        return values.new_zeros(len(values), self.count, *values.shape[2:]).index_add(1, self.tails, values)

    def vectors(self, verts: Tensor) -> Tensor:
        """(B, 2 E, 3), along each half-edge."""
        return verts.index_select(1, self.heads) - verts.index_select(1, self.tails)
