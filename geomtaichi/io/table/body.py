"""The points of a table: at NumPy's speed where the lines are plain, and one by one elsewhere."""

import re
from array import array
from contextlib import suppress
from io import BytesIO

import numpy as np

from geomtaichi.io.geometry import Request
from geomtaichi.io.table.layout import COMMENT, Layout, Line, filled_lines, numeric_cells, split
from geomtaichi.io.text import parse_number

_SUMMARY = re.compile(r"(?i)\s*(total|sum|mean|average)\b")
_BLOCK = 1 << 18  # Bytes. One odd line slows only its own block.


class Body:
    """Reads the `wanted` columns, of which the first three are x, y and z, below these `titles`."""

    def __init__(self, layout: Layout, wanted: list[int], titles: list[list[str]], request: Request) -> None:
        self.layout, self.wanted, self.titles, self.request = layout, wanted, titles, request
        count = "".join(titles[0]).strip() if titles else ""
        self.declared = int(count[:19]) if count.isdecimal() else None
        self.marks: dict[str, int] = {}  # For each decimal mark, a line at or before its use.

    def read(self, text: bytes, first: Line) -> list[np.ndarray]:
        number, start, parts = first.number, first.offset, []
        # A quoted cell may hold a line break, so a table with quotes is one block.
        size = _BLOCK if text.find(b'"', start) < 0 else len(text)
        while start < len(text):
            stop = text.find(b"\n", start + size) + 1 or len(text)
            block = text[start:stop]
            parts.append(self._read_plain(block, number) or self._read_lines(block, number))
            number, start = number + block.count(b"\n"), stop
        if len(self.marks) > 1:
            raise ValueError(
                f"from line {self.marks[',']} on, numbers have commas, but others have decimal points; "
                "write numbers with one decimal mark and no thousands separator"
            )
        columns = [np.concatenate(column) for column in zip(*parts)]
        if self.declared and self.declared > len(columns[0]):
            raise ValueError(
                f"the file is truncated: it declares {self.declared} points, but has {len(columns[0])}"
            )
        _check_last_lines(text, self.layout)
        return columns

    def _read_plain(self, block: bytes, number: int) -> list[np.ndarray] | None:
        separator, width, _ = self.layout
        # An unclosed quote would swallow the lines after it.
        if b"#" in block or b"%" in block or b"//" in block or block.count(b'"') % 2 or block.isspace():
            return None
        mark = "," if separator != "," and b"," in block and b"." not in block else "."
        stream = BytesIO(block.replace(mark.encode(), b"."))
        # Naming every column makes NumPy check each line's width.
        kinds = dict.fromkeys(range(width), "U1") | dict.fromkeys(self.wanted, "f8")
        record = np.dtype([(str(i), kind) for i, kind in kinds.items()])
        try:
            rows = np.loadtxt(
                stream, record, None, separator.strip(" ") or None, ndmin=1, encoding="latin-1", quotechar='"'
            )
        except ValueError:
            return None
        columns = [rows[str(i)] for i in self.wanted]
        if (
            mark not in self.marks
            and mark.encode() in block
            and any((axis % 1 > 0).any() for axis in columns[:3])
        ):
            self.marks[mark] = number
        return columns

    def _read_lines(self, block: bytes, start: int) -> list[np.ndarray]:
        layout, points, others = self.layout, array("d"), []
        for number, _, line in filled_lines(block, start):
            fields = split(line, layout.separator)
            if layout.is_comment(line):
                skip_comment(line, layout, self.request)
            elif self.declared is not None and len(fields) == 1 and fields[0].strip().isdecimal():
                self.declared += int(fields[0].strip()[:19])  # A PTS file has a count before each scan.
            elif fields not in self.titles:  # Files that were joined have their headers inside.
                if len(fields) != layout.width:
                    raise ValueError(
                        f"line {number} has {len(fields)} columns where other lines have {layout.width}; "
                        "the file is truncated, or that line should start with #"
                    )
                cells = [fields[i] for i in self.wanted[:3]]
                joined = "".join(cells)
                self.marks = {mark: number for mark in ",." if mark in joined} | self.marks
                # pandas writes NaN as an empty cell.
                points.extend(_number(cell, number) if joined.strip() else np.nan for cell in cells)
                others += [fields[i] for i in self.wanted[3:]]
        count = len(self.wanted) - 3
        return [*np.frombuffer(points).reshape(-1, 3).T, *(_column(others[i::count]) for i in range(count))]


def skip_comment(line: str, layout: Layout, request: Request) -> None:
    """Where points start with a label, `#7` may be one."""
    fields = split(line, layout.separator)
    labelled = layout.numeric[0] > 0 and len(fields) == layout.width and COMMENT.match(line)
    if labelled and numeric_cells(fields) == layout.numeric:
        request.warn("lines that look like points are left out, as they start like comments")


def _number(cell: str, line: int) -> float:
    if not cell.strip():
        raise ValueError(f"line {line}: expected a number, but a cell is empty; is the file truncated?")
    return parse_number(cell.replace(",", ".") if cell.count(",") == 1 and "." not in cell else cell, line)


def _column(cells: list[str]) -> np.ndarray:
    with suppress(ValueError):
        return np.array([_number(cell, 0) if cell.strip() else np.nan for cell in cells])
    return np.array([cell.strip() for cell in cells], object)


def _check_last_lines(text: bytes, layout: Layout) -> None:
    start = text.rfind(b"\n", 0, max(len(text) - 10_000, 0)) + 1
    for line in [*filled_lines(text[start:], text.count(b"\n", 0, start) + 1)][-3:]:
        fields = split(line.text, layout.separator)
        if (
            not COMMENT.match(line.text)
            and any(map(_SUMMARY.match, fields))
            and len(numeric_cells(fields)) >= 3
        ):
            raise ValueError(f"line {line.number} seems to be a total or an average, not a point; remove it")
