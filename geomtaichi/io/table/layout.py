"""How a table's lines divide into cells, and which columns hold numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from geomtaichi.io.text import parse_number

SEPARATORS = ";|\t, "  # In order of preference. A space stands for any white space.
COMMENT = re.compile(r'[\s"]*(//|%|#(?!N/A|[A-Z/0]+[!?]))')  # #N/A and #DIV/0! are spreadsheet errors.
_COLOR = re.compile(r'(?i)[\s"]*#([\da-f]{3,4}|[\da-f]{6}|[\da-f]{8})"?[\s,;|]')
_NUMBER = re.compile(
    r"(?i)[-+\N{MINUS SIGN}]?(1\.#[a-z]+0*|(\d+([.,]\d+)*\.?|[.,]\d+)(e[-+]?\d+)?|nan(\(ind\))?|inf)"
)
SAMPLE = 100  # Lines that are enough to judge by.


class Layout(NamedTuple):
    separator: str
    width: int
    numeric: list[int]  # The columns that hold numbers.


def parse(lines: Iterable[str], separator: str, dtype: Any = object, **options: Any) -> np.ndarray:
    """The one parser of tables. Without an encoding, NumPy 1 would hand bytes to converters."""
    delimiter = separator.strip(" ") or None
    return np.loadtxt(lines, dtype, None, delimiter, ndmin=1, encoding="utf-8", quotechar='"', **options)


def split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in parse([line], separator)] if line.strip() else []


def numeric_cells(cells: Sequence[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]


def cell_number(cell: str) -> float:
    """With either decimal mark. pandas writes NaN as an empty cell."""
    cell = cell.strip() or "nan"
    return parse_number(cell.replace(",", ".") if cell.count(",") == 1 and "." not in cell else cell)


def separator_of(line: str) -> str | None:
    """One that gives three numbers. A note may hold three too, so the three that begin the line win."""
    found = {s: numeric_cells(split(line, s)) for s in SEPARATORS if s in line or s == " "}
    ranks = {s: cells[2] if cells[0] == 0 else len(line) for s, cells in found.items() if len(cells) >= 3}
    return min(ranks, key=ranks.__getitem__, default=None)


def before_remark(line: str) -> str:
    """The line up to a # that stands between spaces and outside quotes."""
    before = line.partition(" # ")[0]
    return line if before.count('"') % 2 else before


def without_remark(line: str) -> str:
    """For a line whose layout is not known yet. After a word in a cell, # is more likely part of a label."""
    before = before_remark(line)
    if before == line or not (separator := separator_of(before)):
        return line
    return before if separator == " " or numeric_cells(split(before, separator)[-1:]) else line


def find_layout(lines: Sequence[str]) -> Layout:
    """The separator and the width that most lines of numbers have."""
    filled = (line for line in lines if line.strip() and (_COLOR.match(line) or not COMMENT.match(line)))
    sample = [*islice(filled, 10 * SAMPLE)]
    sample = sample[:: len(sample) // 32 + 1][::-1]  # Titles come first, and so lose a tie.
    rows = [(s, split(line, s)) for line in map(without_remark, sample) if (s := separator_of(line))]
    if not rows:
        example = f", such as {sample[len(sample) // 2][:60]!r}," if sample else ""
        raise ValueError(f"its lines{example} do not hold three plain numbers x, y and z")
    (separator, width), _ = Counter((s, len(cells)) for s, cells in rows).most_common(1)[0]
    votes: Counter[int] = Counter()  # An empty cell has none, so that gaps do not pass for a column of text.
    for cells in (cells for s, cells in rows if (s, len(cells)) == (separator, width)):
        votes.update(2 * numeric_cells(cells))
        votes.subtract(i for i, cell in enumerate(cells) if cell)
    numeric = [i for i in range(width) if votes[i] > 0]
    return Layout(separator, width, numeric if len(numeric) >= 3 else numeric_cells(cells))


def is_comment(line: str, layout: Layout) -> bool:
    """In a table that begins with a column of text, a line that starts with a colour is a point."""
    if layout.numeric[0] > 0 and _COLOR.match(line):
        return len(numeric_cells(split(line, layout.separator))) < 3
    return bool(COMMENT.match(line))
