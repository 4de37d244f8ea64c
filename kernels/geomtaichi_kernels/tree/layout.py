"""Where everything lies in a tree.

A tree is implicit: the children of node n are n * W + 1 + lane, and leaves follow the inner nodes.
Everything is stored in rows of W lanes, one row per coordinate, so that one vector operation tests
all children of a node or all primitives of a leaf. Each batch item has, in this order:

- for each inner node, its children's boxes (low x, y, z, high x, y, z) and their lowest ids;
- for each leaf, its primitives' fields, for triangles a disc round them (disc.py), and their ids;
- for triangles, room for what winding numbers need, filled on first use: the edges of the boundary
  (boundary.py) or, if they are many, each inner node's moments (moments.py).

Coordinates are scaled by a power of two. Unused lanes hold empty boxes or points at infinity.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import (
    V3,
    Bundle,
    at,
    dot,
    inline,
    lane,
    lane_numbers,
    let,
    magnitude,
    maximum,
    minimum,
    pairwise,
    power_of_two,
    power_to,
    real,
    real_as_id,
)
from geomtaichi_kernels.geometry import triangle

NODE_ROWS, MOMENT_ROWS = 7, 17
# A triangle's id is its face << ID_SHIFT | its rotation << 4, leaving room for a search's feature.
ID_SHIFT = 6
MAX_FACES = 1 << (31 - ID_SHIFT)

# No row number is above this. Masking tells LLVM so, and it then folds row offsets into addresses.
ROW_MASK = (1 << 29) - 1

# Columns of `Tree.info`. UNFIT says that a refit has to give way to a build. Once HAS_WINDING is set,
# BOUNDARY is the number of boundary edges, or USE_MOMENTS.
COUNT, POWER, STATE, UNFIT, PROGRESS, HAS_WINDING, BOUNDARY, INFO_COLUMNS = range(8)
USE_MOMENTS = -1
CONSISTENT, FLIPPED = 1, 2  # Values of HAS_WINDING: whether two neighbours are wound against each other.
# Values of STATE.
VALID, NOT_FINITE, OUT_OF_RANGE = range(3)


class Tree(NamedTuple):
    rows: Tensor  # (..., rows, W)
    info: Tensor  # (..., INFO_COLUMNS) int32
    layout: "Layout"
    records: Any = None  # Just after a build on the CPU: what it has put in order.

    def arguments(self) -> tuple[Any, ...]:
        """What a kernel makes a `View` from: rows, info, first_leaf, leaves_at and size."""
        return self.rows, self.info, *self.layout[1:]


class Kept(NamedTuple):
    """A tree that outlives a call, with copies of what it was built from."""

    rows: Tensor
    info: Tensor
    verts: Any = None
    cells: Any = None  # The faces or the lengths.


class Layout(NamedTuple):
    depth: int  # Levels of inner nodes.
    first_leaf: int  # The node number of leaf 0.
    leaves_at: int
    size: int


def leaf_rows(triangles: bool) -> int:
    return (triangle.FIELDS + 1 if triangles else 3) + 1


def inner_nodes(capacity: int, lanes: int) -> int:
    """As many as a tree has room for."""
    leaves = capacity // lanes + 1
    return leaves // (lanes - 1) + leaves // lanes + 3


def row_count(capacity: int, lanes: int, triangles: bool) -> int:
    """Enough rows for a tree. It has no branch on the capacity, which may be symbolic under torch.compile."""
    leaves, nodes = capacity // lanes + 1, inner_nodes(capacity, lanes)
    return nodes * (NODE_ROWS + triangles * MOMENT_ROWS) + leaves * leaf_rows(triangles)


@lru_cache(maxsize=64)
def layout(capacity: int, lanes: int, triangles: bool) -> Layout:
    leaves = max(1, -(-capacity // lanes))
    depth = 1
    while lanes**depth < leaves:
        depth += 1
    first_leaf = (lanes**depth - 1) // (lanes - 1)
    nodes = (first_leaf + leaves - 2) // lanes + 1
    return Layout(depth, first_leaf, nodes * NODE_ROWS, row_count(capacity, lanes, triangles))


def tree_in(rows: Tensor, info: Tensor, verts: Tensor, faces: Tensor | None) -> Tree:
    """The tree that these rows hold, or will hold, for `faces` or else for `verts`."""
    return Tree(
        rows, info, layout((verts if faces is None else faces).shape[-2], rows.shape[-1], faces is not None)
    )


@inline
def query_scale(power: Any, size: Any) -> Any:
    """The tree's scale, or less for a query so far away that its squares would overflow."""
    return power_of_two(minimum(power, power_to(real().far, size)))


@inline
def box_gap(low: V3, high: V3, other_low: V3, other_high: V3) -> V3:
    """The distance between two boxes along each axis."""
    return pairwise(maximum, pairwise(maximum, low - other_high, other_low - high), V3(0.0, 0.0, 0.0))


@inline
def leaf_corners(leaf: list[Any]) -> list[V3]:
    return [V3(*leaf[i : i + 3]) for i in (0, 3, 6)]


@inline
def plane_rounding(corners: list[V3], normal: V3) -> Any:
    """How far from a face's plane rounding can leave a point that is meant to be on the face."""
    reach = (maximum(maximum(magnitude(a), magnitude(b)), magnitude(c)) for a, b, c in zip(*corners))
    return let(dot(V3(*reach), V3(*map(magnitude, normal))) * (8 * real().eps))


@inline
class View(Bundle):
    """In a kernel: one batch item's tree."""

    def __init__(
        self, triangles: bool, rows: Any, info: Any, slot: Any, first_leaf: Any, leaves_at: Any, size: Any
    ) -> None:
        self.triangles, self.rows, self.info, self.slot = triangles, rows, info, let(slot)
        self.lanes = rows.element_shape()[0]
        self.shift = self.lanes.bit_length() - 1
        self.first_leaf, self.size = let(first_leaf), size
        self.start = let(self.slot * size)
        self.leaves_at = let(self.start + leaves_at)

    @inline
    def note(self, column: int) -> Any:
        return at(self.info, self.slot, column)

    @inline
    def parent(self, node: Any) -> Any:
        return (node - 1) >> self.shift

    @inline
    def child(self, node: Any, lane: Any) -> Any:
        return (node << self.shift) + 1 + lane

    @inline
    def place(self, node: Any) -> Any:
        """The lane that a node has in its parent."""
        return (node - 1) & (self.lanes - 1)

    @inline
    def block(self, first: Any, count: int) -> list[Any]:
        first = let(first & ROW_MASK)
        return [at(self.rows, first + i) for i in range(count)]

    @inline
    def node(self, node: Any) -> list[Any]:
        return self.block(self.start + node * NODE_ROWS, NODE_ROWS)

    @inline
    def boxes(self, node: Any) -> tuple[V3, V3]:
        rows = self.node(node)
        return V3(*rows[:3]), V3(*rows[3:6])

    @inline
    def own_box(self, node: Any) -> tuple[V3, V3, Any]:
        """A node's box and its lowest id, as scalars. The root has none."""
        place = let(self.place(node))
        *corners, lowest = (lane(row, place) for row in self.node(self.parent(node)))
        return V3(*corners[:3]), V3(*corners[3:]), real_as_id(lowest)

    @inline
    def lowest_ids(self, node: Any) -> Any:
        return self.node(node)[6]

    @inline
    def leaf(self, node: Any) -> list[Any]:
        count = leaf_rows(self.triangles)
        return self.block(self.leaves_at + (node - self.first_leaf) * count, count)

    @inline
    def ids_row(self, node: Any) -> Any:
        return self.leaves_at + (node - self.first_leaf + 1) * leaf_rows(self.triangles) - 1

    @inline
    def level(self, height: Any) -> tuple[Any, Any, Any]:
        """The first node `height` levels above the leaves, the nodes in use there, and one level down."""
        last, bits = let(self.note(COUNT) - 1), let(height * self.shift)
        below = let(last >> bits)
        return let(self.first_leaf >> bits), let((below >> self.shift) + 1), let(below + 1)

    @inline
    def used(self, node: Any) -> Any:
        """The lanes of a leaf that hold a primitive of their own."""
        return let(lane_numbers(self.lanes) < self.note(COUNT) - ((node - self.first_leaf) << self.shift))

    @inline
    def from_end(self, back: Any, count: int) -> list[Any]:
        """Rows of the room for winding numbers. Counting from the end saves passing one more offset."""
        return self.block(self.start + self.size - back, count)
