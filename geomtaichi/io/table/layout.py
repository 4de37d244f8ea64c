"""How a table's text divides into lines, cells, titles and points."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import islice
from typing import NamedTuple

from geomtaichi.io.columns import named_columns

# In order of preference, as commas may be decimal marks. A space stands for any white space.
SEPARATORS = ";|\t ,"
COMMENT = re.compile(r'[\s"]*(//|%|#(?!N/A|[A-Z/0]+[!?]))')  # #N/A and #DIV/0! are spreadsheet errors.
_COLOR = re.compile(r'(?i)[\s"]*#([\da-f]{3,4}|[\da-f]{6}|[\da-f]{8})"?[\s,;|]')
_QUOTED = '[^"]*(?:""[^"]*)*'  # What stands between a cell's quotes.
# A row that goes on over further lines, as one of its cells holds a line break.
_OPEN_CELL = re.compile(rf'(?![ \t]*[#%/])(?:[^"\n]*(?<![^\s,;|])"{_QUOTED}"(?=[\s,;|]|\Z))+.*\n?'.encode())
_NUMBER = re.compile(r"(?i)[-+]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[-+]?\d+)?|nan(\(ind\))?|inf)")
SAMPLE = 1000  # Lines, from which the layout is taken.


class Line(NamedTuple):
    number: int
    offset: int
    text: str


class Layout(NamedTuple):
    separator: str
    width: int
    numeric: list[int]  # The columns that hold numbers.

    def is_comment(self, line: str) -> bool:
        """A line that starts with a colour is a point, unless it can be one that was commented out."""
        color = _COLOR.match(line)
        if color and not (color[1].isdigit() and self.numeric[0] == 0):
            return len(numeric_cells(split(line, self.separator))) < 3
        return bool(COMMENT.match(line))


def filled_lines(text: bytes, number: int = 1) -> Iterator[Line]:
    """The lines that hold anything, where the first of all has this number."""
    stream, offset = BytesIO(text), 0
    for raw in stream:
        if raw.count(b'"') % 2 and (spread := _OPEN_CELL.match(text, offset)):
            raw += stream.read(max(spread.end() - stream.tell(), 0))
        if raw.strip(b';|\t ,"\xa0\n\f\v'):
            yield Line(number, offset, raw.rstrip(b"\n").decode(errors="replace"))
        number, offset = number + raw.count(b"\n"), offset + len(raw)


def split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        line = line.partition(" # ")[0]
        return line.split() if separator == " " else line.split(separator)
    # The csv module would refuse long cells, unless a limit were raised for the whole process.
    line = " ".join(line.split()) if separator == " " else line
    cells = re.findall(f' *(?:"({_QUOTED})" *?|([^{separator}]*))[{separator}]', line + separator)
    return [plain or quoted.replace('""', '"') for quoted, plain in cells]


def numeric_cells(fields: Sequence[str]) -> list[int]:
    return [i for i, field in enumerate(fields) if _NUMBER.fullmatch(field.strip())]


def find_layout(text: bytes) -> Layout:
    """From a line that is far from titles and footers."""
    filled = (line.text for line in filled_lines(text))
    lines = [*islice((line for line in filled if not COMMENT.match(line)), SAMPLE)]
    colored = [line.text for line in islice(filled_lines(text), SAMPLE) if _COLOR.match(line.text)]
    middle = len(lines) // 2
    for line in [*lines[middle:], *reversed(lines[:middle]), *colored]:
        for separator in SEPARATORS:
            fields = split(line, separator)
            if len(numeric_cells(fields)) >= 3:
                rows = [split(line, separator) for line in lines or colored]
                return Layout(separator, len(fields), _mostly_numeric([fields, *rows]))
    example = f", such as {lines[middle][:60]!r}," if lines else ""
    raise ValueError(f"its lines{example} do not hold three plain numbers x, y and z")


def _mostly_numeric(rows: Sequence[list[str]]) -> list[int]:
    """Of the rows that are like the first, so that a gap in one does not pass for a column of text."""
    votes: Counter[int] = Counter()
    for fields in rows:
        if len(fields) == len(rows[0]) and len(found := numeric_cells(fields)) >= 3:
            votes.update(2 * found)
            votes.subtract(i for i, field in enumerate(fields) if field.strip())
    likely = sorted(i for i, vote in votes.items() if vote > 0)
    return likely if len(likely) >= 3 else numeric_cells(rows[0])


def first_data_row(rows: Sequence[list[str]], layout: Layout) -> int:
    """Skip titles and headers, but never a damaged point: that must be reported."""
    below_header = False
    for i, fields in enumerate(rows):
        found = numeric_cells(fields[: layout.width + SAMPLE])
        if (found and below_header) or (
            len(found) >= 2 and (found[0] <= layout.numeric[0] or found[-1] == layout.numeric[-1])
        ):
            return i
        below_header = below_header or (
            not found and bool(named_columns(fields[: layout.width], layout.numeric))
        )
    raise ValueError("its lines differ in their columns")
