"""The bids of an auction (Bertsekas 1988). Each point of one cloud wants the point of the other whose
distance plus price is least, and raises that price until it would as soon have its second choice, and by
epsilon more.

The points on sale are numbered in the order of their tree. Each node knows a price that none under it is
below, so a bid skips most of them. Prices only rise, so an old such bound still holds.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    INF,
    NO_ID,
    V3,
    Bundle,
    across,
    at,
    dot,
    inline,
    lane,
    lane_numbers,
    let,
    maximum,
    minimum,
    order_key,
    put,
    read3,
    real,
    root,
    split,
    spread,
    vector,
    where,
    write3,
)
from geomtaichi_kernels.dsl.tasks import count_tasks, span, worker
from geomtaichi_kernels.runtime.annotations import (
    Int,
    IntRows,
    Ints2,
    Longs2,
    RealRows,
    Reals1,
    Reals2,
    Reals3,
    Static,
    Value,
)
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.search.walk import Stack, walk
from geomtaichi_kernels.tree.layout import COUNT, View, box_gap


@inline
class Market(Bundle):
    """One batch item's `prices`: a row for each node and leaf, with a lane for each child or point."""

    def __init__(self, tree: View, prices: Any, nodes: Any, squared: bool) -> None:
        self.tree, self.prices, self.first, self.squared = tree, prices, let(tree.slot * nodes), squared

    @inline
    def row(self, node: Any) -> Any:
        return at(self.prices, self.first + node)

    @inline
    def cost(self, offset: V3) -> Any:
        return dot(offset, offset) if self.squared else root(dot(offset, offset))

    @inline
    def place(self, target: Any) -> tuple[Any, Any]:
        """A point's leaf and lane."""
        return let(self.tree.first_leaf + (target >> self.tree.shift)), let(target & (self.tree.lanes - 1))


@inline
def _least_two(firsts: Any, seconds: Any) -> tuple[Any, Any]:
    """Of all lanes, from each lane's own two, by halves."""

    def halves(value: Any) -> list[Any]:
        parts = split(value)
        return (
            parts if len(parts) == 2 else [vector(parts[: len(parts) // 2]), vector(parts[len(parts) // 2 :])]
        )

    for _ in range(firsts.n.bit_length() - 1):
        (a, b), (c, d) = halves(firsts), halves(seconds)
        firsts, seconds = minimum(a, b), minimum(maximum(a, b), minimum(c, d))
    return firsts, seconds


@inline
class Bid(Bundle):
    """Finds a point's two best choices. Each lane keeps its own two."""

    def __init__(self, market: Market, point: V3) -> None:
        lanes = market.tree.lanes
        self.market, self.point = market, V3(*point)
        self.firsts, self.seconds, self.leaves = spread(INF, lanes), spread(INF, lanes), spread(0, lanes)
        self.best, self.second, self.cutoff = let(INF), let(INF), let(NO_ID - 1)

    @inline
    def visit_node(self, tree: View, node: Any, key: Any) -> Any:
        away = box_gap(*tree.boxes(node), self.point, self.point)
        bound = let(self.market.cost(away) + self.market.row(node))
        return where(bound < self.second, order_key(bound) & -tree.lanes | lane_numbers(tree.lanes), NO_ID)

    @inline
    def visit_leaf(self, tree: View, node: Any) -> None:
        values = let(self.market.cost(V3(*tree.leaf(node)[:3]) - self.point) + self.market.row(node))
        put(self.leaves, where(values < self.firsts, node, self.leaves))
        put(self.seconds, minimum(self.seconds, maximum(values, self.firsts)))
        put(self.firsts, minimum(values, self.firsts))
        best, second = _least_two(self.firsts, self.seconds)
        put(self.best, best)
        put(self.second, second)
        put(self.cutoff, order_key(second) | (tree.lanes - 1))

    @inline
    def offer(self, epsilon: Any) -> tuple[Any, Any]:
        """The best point and its new price, which is higher even if epsilon is lost to rounding."""
        tree = self.market.tree
        place = across(minimum, where(self.firsts == self.best, lane_numbers(tree.lanes), NO_ID))
        node = let(lane(self.leaves, place))
        step = maximum(epsilon, 4 * real().eps * self.second)
        price = let(lane(self.market.row(node), place) + (self.second - self.best + step))
        return let(((node - tree.first_leaf) << tree.shift) + place), price


@ti.func
def _set_price(market: Static, target: Int, price: Value):
    """And carry the leaf's lowest price up the tree, as far as it changes anything."""
    node, place = market.place(target)
    while lane(market.row(node), place) != price:
        row = where(lane_numbers(market.tree.lanes) == place, price, market.row(node))
        market.prices[market.first + node] = row
        if node == 0:
            break
        price, place, node = across(minimum, row), market.tree.place(node), market.tree.parent(node)


@ti.kernel
def auction_in_turn(
    squared: Static,
    points: Reals3,
    prices: RealRows,
    nodes: Int,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    stack_rows: IntRows,
    match: Ints2,
    owner: Ints2,
    epsilon: Reals1,
    turns: Ints2,
    most: Int,
):
    """On the CPU: up to `most` bids for each item. Whoever is outbid bids next. `turns` holds who is to bid,
    and the first point that has not had its turn."""
    for item in range(match.shape[0]):
        tree = View(False, rows, info, item, first_leaf, leaves_at, size)
        market, stack = (
            Market(tree, prices, nodes, squared),
            Stack(True, stack_rows, worker(True, item), tree.lanes),
        )
        bidder, fresh, bids = turns[item, 0], turns[item, 1], 0
        while bids < most and (bidder >= 0 or fresh < tree.note(COUNT)):
            if bidder < 0:
                bidder, fresh = where(match[item, fresh] < 0, fresh, -1), fresh + 1
            else:
                bid = Bid(market, read3(points, item, bidder))
                walk(tree, bid, stack)
                target, price = bid.offer(epsilon[item])
                _set_price(market, target, price)
                outbid = owner[item, target]
                match[item, bidder], owner[item, target] = target, bidder
                if outbid >= 0:
                    match[item, outbid] = -1
                bidder, bids = outbid, bids + 1
        turns[item, 0], turns[item, 1] = bidder, fresh


@ti.kernel
def auction_round(
    squared: Static,
    points: Reals3,
    prices: RealRows,
    nodes: Int,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    match: Ints2,
    owner: Ints2,
    epsilon: Reals1,
    offers: Reals2,
    highest: Longs2,
    height: Int,
):
    """On a GPU: all points without a match bid at once, and the highest bids win. Then the bounds are brought
    up to date for the nodes `height` levels above the leaves."""
    for task in range(count_tasks(match, 1)):
        item, bidder, _end = span(task, match.shape[1], 1)
        tree = View(False, rows, info, item, first_leaf, leaves_at, size)
        if bidder < tree.note(COUNT) and match[item, bidder] < 0:
            bid = Bid(Market(tree, prices, nodes, squared), read3(points, item, bidder))
            walk(tree, bid, Stack(False, None, 0, tree.lanes))
            target, price = bid.offer(epsilon[item])
            offers[item, bidder] = price
            ti.atomic_max(highest[item, target], ti.i64(order_key(price)) << 32 | bidder)
    for task in range(match.shape[0] * (nodes - first_leaf)):
        item, leaf = task // (nodes - first_leaf), task % (nodes - first_leaf)
        row = prices[item * nodes + first_leaf + leaf]
        for place in ti.static(range(row.n)):
            target = leaf * row.n + place
            if target < match.shape[1] and highest[item, target] >= 0:
                bidder, outbid = ti.i32(highest[item, target] & NO_ID), owner[item, target]
                match[item, bidder], owner[item, target], highest[item, target] = target, bidder, -1
                row = where(lane_numbers(row.n) == place, offers[item, bidder], row)
                if outbid >= 0:
                    match[item, outbid] = -1
        prices[item * nodes + first_leaf + leaf] = row
    for task in range(match.shape[0] * (nodes - first_leaf)):
        item, number = task // (nodes - first_leaf), task % (nodes - first_leaf)
        tree = View(False, rows, info, item, first_leaf, leaves_at, size)
        first, count, _below = tree.level(height)
        if number < count:
            market, lows = Market(tree, prices, nodes, squared), spread(INF, tree.lanes)
            for place in ti.static(range(tree.lanes)):
                child = minimum(tree.child(first + number, place), nodes - 1)
                lows = where(lane_numbers(tree.lanes) == place, across(minimum, market.row(child)), lows)
            prices[item * nodes + first + number] = lows


@ti.kernel
def auction_audit(
    squared: Static,
    wide: Static,
    points: Reals3,
    prices: RealRows,
    nodes: Int,
    rows: RealRows,
    info: Ints2,
    first_leaf: Int,
    leaves_at: Int,
    size: Int,
    stack_rows: IntRows,
    match: Ints2,
    report: Reals3,
    block: Int,
    first_task: Int,
    tasks: Int,
):
    """For each point: its match's cost and price, and the least such sum of any choice."""
    for task in range(tasks):
        item, begin, end = span(first_task + task, match.shape[1], block)
        tree = View(False, rows, info, item, first_leaf, leaves_at, size)
        market, stack = (
            Market(tree, prices, nodes, squared),
            Stack(wide, stack_rows, worker(wide, task), tree.lanes),
        )
        for bidder in range(begin, minimum(end, tree.note(COUNT))):
            bid = Bid(market, read3(points, item, bidder))
            walk(tree, bid, stack)
            node, place = market.place(match[item, bidder])
            cost = lane(market.cost(V3(*tree.leaf(node)[:3]) - bid.point), place)
            write3(report, item, bidder, V3(cost, lane(market.row(node), place), bid.best))
