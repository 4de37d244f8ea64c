"""Records of numbers and lists of numbers, laid end to end, as in PLY and OFF."""

import struct
from array import array
from typing import NamedTuple

import numpy as np

from geomtaichi.io.polygons import spans

Body = bytes | memoryview


class Property(NamedTuple):
    dtype: np.dtype
    size_dtype: np.dtype | None = None  # Set for a list.


class Values(NamedTuple):
    """One property of every record. For a list, `sizes` splits the flattened `items`."""

    items: np.ndarray
    sizes: np.ndarray | None = None


class Short(ValueError):
    """The records do not fit in the body."""


def read_records(body: Body, start: int, count: int, layout: list[Property]) -> tuple[list[Values], int]:
    """The values of each property in `count` records from `start` on, and the offset after them."""
    least = sum((dtype if size_dtype is None else size_dtype).itemsize for dtype, size_dtype in layout)
    if count * least > len(body) - start:
        raise Short
    if count == 0 or not layout:
        return gather(body, np.zeros(0, np.int64), layout)[0], start
    if alike := _read_alike(body, start, count, layout):
        return alike
    values, ends = gather(body, _walk(body, start, count, layout, least), layout)
    return values, int(ends[-1])


def _read_alike(body: Body, at: int, count: int, layout: list[Property]) -> tuple[list[Values], int] | None:
    """Views of the body, if every record's lists are as long as the first one's, as is usual."""
    first, ends = gather(body, np.array([at]), layout)
    stride = int(ends[0]) - at
    end, values = at + count * stride, []
    if end > len(body):
        return None
    for (dtype, size_dtype), (items, _) in zip(layout, first):
        if size_dtype is None:
            values.append(Values(np.ndarray(count, dtype, body, at, stride)))
        else:
            sizes = np.ndarray(count, size_dtype, body, at, stride).copy()
            if (sizes != len(items)).any():
                return None
            at += size_dtype.itemsize
            lists = np.ndarray((count, len(items)), dtype, body, at, (stride, dtype.itemsize))
            values.append(Values(lists, sizes))
        at += items.nbytes
    return values, end


def _walk(body: Body, at: int, count: int, layout: list[Property], least: int) -> np.ndarray:
    """The offset of each record. Each depends on the one before, so this is a loop."""
    lists, gap = [], 0
    for dtype, size_dtype in layout:
        if size_dtype is None:
            gap += dtype.itemsize
        else:
            code = "q" if size_dtype.kind != "f" and size_dtype.itemsize == 8 else size_dtype.char
            unpack = struct.Struct(size_dtype.str[0].replace("|", "=") + code).unpack_from
            lists.append((gap, unpack, size_dtype, dtype.itemsize))
            gap = size_dtype.itemsize
    starts = array("q")
    try:
        if len(lists) == 1 and lists[0][2] == np.uint8:  # Three times as fast, for the usual faces.
            before, steps = lists[0][0], [least + size * lists[0][3] for size in range(256)]
            at += before
            return np.array([at, *[at := at + steps[body[at]] for _ in range(count - 1)]]) - before
        for _ in range(count):
            starts.append(at)
            for before, unpack, _, item in lists:
                at += before
                at += item * max(int(unpack(body, at)[0]), 0)
            at += gap
    except (IndexError, OverflowError, ValueError, struct.error):
        raise Short from None
    return np.frombuffer(starts, np.int64)


def gather(body: Body, at: np.ndarray, layout: list[Property]) -> tuple[list[Values], np.ndarray]:
    """The values of each property in the records at these rising offsets, and where each record ends."""

    def read(dtype: np.dtype, offsets: np.ndarray) -> np.ndarray:
        room = max(len(body) - dtype.itemsize + 1, 0)
        if offsets.max(initial=-1) >= room:
            raise Short
        return np.ndarray(room, dtype, body, strides=1)[offsets]

    values = []
    for dtype, size_dtype in layout:
        if size_dtype is None:
            values.append(Values(read(dtype, at)))
            at = at + dtype.itemsize
            continue
        stated = read(size_dtype, at)
        sizes, at = stated.astype(np.int64), at + size_dtype.itemsize
        if (
            (sizes != stated).any()
            or (sizes < 0).any()
            or sizes.sum(dtype=float) * dtype.itemsize > len(body)
        ):
            raise Short
        values.append(Values(read(dtype, spans(at, sizes, dtype.itemsize)), sizes))
        at = at + sizes * dtype.itemsize
    return values, at
