"""Bitonic networks that sort and merge blocks of (distance, id) entries without a branch (Batcher,
"Sorting networks and their applications", 1968).

A block is a list of registers of four entries, and entry i lies in lane i // n of register i % n: most
steps then pair whole registers, with no shuffle. A register is a list of float64 vectors that order
lexicographically: distances and ids, or in float32 both packed into one, which needs only min and max.
"""

from typing import Any

from geomtaichi_kernels.dsl.lanes import (
    SINGLE,
    each,
    id_as_real,
    inline,
    let,
    maximum,
    minimum,
    order_key,
    put,
    real,
    real_as_id,
    split,
    vector,
    where,
)
from geomtaichi_kernels.runtime.compiler import ti

WIDTH = 4
_NORMAL = 1 << 20  # Added to a distance's bits, so that no packed entry is a denormal.

Register = list[Any]
Block = list[Register]


@inline
def pack(distances: Any, ids: Any) -> Register:
    """Entries, as scalars or as lanes."""
    if real() is not SINGLE:
        return [let(distances), id_as_real(ids)]
    bits = ti.cast(order_key(distances) + _NORMAL, ti.i64) << ti.cast(32, ti.i64) | ti.cast(
        ti.cast(ids, ti.u32), ti.i64
    )
    return [each(lambda x: ti.bit_cast(x, ti.f64), bits)]


@inline
def unpack(entry: list[Any]) -> tuple[Any, Any]:
    if real() is not SINGLE:
        return let(entry[0]), real_as_id(entry[1])
    bits = each(lambda x: ti.bit_cast(x, ti.i64), entry[0])
    key = ti.cast(bits >> ti.cast(32, ti.i64), ti.i32) - _NORMAL
    return each(lambda x: ti.bit_cast(x, ti.f32), key), let(ti.cast(bits, ti.i32))


@inline
def parts() -> int:
    """The vectors in a register."""
    return 1 if real() is SINGLE else 2


@inline
def copy(source: Block, target: Block) -> None:
    for rows, values in zip(target, source):
        for row, value in zip(rows, values):
            put(row, value)


@inline
def before(a: list[Any], b: list[Any]) -> Any:
    return let(a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1])))


def _ordered(a: Register, b: Register) -> tuple[Register, Register]:
    if len(a) == 1:
        return [minimum(a[0], b[0])], [maximum(a[0], b[0])]
    keep = before(a, b)
    return [where(keep, x, y) for x, y in zip(a, b)], [where(keep, y, x) for x, y in zip(a, b)]


def _partners(block: Block, mask: int) -> Block:
    """Entry i ^ mask in place of entry i."""
    lanes, registers = divmod(mask, len(block))
    moved = [block[r ^ registers] for r in range(len(block))]
    if not lanes:
        return moved
    return [
        [vector([part[i ^ lanes] for i in range(WIDTH)]) for part in map(split, register)]
        for register in moved
    ]


def _step(block: Block, mask: int) -> Block:
    """Order each entry i with entry i ^ mask."""
    count, top, result = len(block), 1 << (mask.bit_length() - 1), list(block)
    for r, partner in enumerate(_partners(block, mask)):
        if top >= count:
            sides = zip(*(map(split, side) for side in _ordered(block[r], partner)))
            result[r] = [vector([pair[i * count & top > 0][i] for i in range(WIDTH)]) for pair in sides]
        elif not r & top:
            result[r], result[r ^ mask] = _ordered(block[r], partner)
    return result


@inline
def settle(block: Block, run: int | None = None) -> Block:
    """Sort bitonic runs; by default the whole block is one."""
    mask = (run or WIDTH * len(block)) // 2
    while mask:
        block, mask = _step(block, mask), mask // 2
    return block


@inline
def sort(entries: Register) -> Block:
    """A sorted block from the lanes of a leaf."""
    parts = [split(part) for part in entries]
    block = [[vector(part[i : i + WIDTH]) for part in parts] for i in range(0, len(parts[0]), WIDTH)]
    run = 1
    while run < WIDTH * len(block):
        block, run = settle(_step(block, 2 * run - 1), run), 2 * run
    return block


@inline
def halves(a: Block, b: Block) -> tuple[Block, Block]:
    """The lower and the upper half of two sorted blocks. Each still has to `settle`."""
    return split_rows(a, _partners(b, WIDTH * len(b) - 1)[::-1])


# The rest sorts down the lanes: entry i of each lane is in register i, so no step needs a shuffle.


@inline
def sort_rows(block: Block) -> Block:
    """Batcher's odd-even merge sort, which has fewer steps than the bitonic one."""
    block, count, run = list(block), len(block), 1
    while run < count:
        gap = run
        while gap:
            for i in range(gap % run, count - gap):
                if (i - gap % run) // gap % 2 == 0 and i // (2 * run) == (i + gap) // (2 * run):
                    block[i], block[i + gap] = _ordered(block[i], block[i + gap])
            gap //= 2
        run *= 2
    return block


@inline
def split_rows(a: Block, b: Block) -> tuple[Block, Block]:
    """As `halves`."""
    pairs = list(map(_ordered, a, b[::-1]))
    return [low for low, _ in pairs], [high for _, high in pairs]


@inline
def settle_rows(block: Block) -> Block:
    """As `settle`."""
    if len(block) == 1:
        return block
    low, high = split_rows(block[: len(block) // 2], block[: len(block) // 2 - 1 : -1])
    return settle_rows(low) + settle_rows(high)
