"""Clouds as tables of text, as scanners, scripts and spreadsheets write them."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from typing import NamedTuple

import numpy as np

from geomtaichi.io.attributes import (
    COLOR,
    name_unnamed,
    narrowed,
    take_colors,
    take_numbers,
    with_usual_names,
)
from geomtaichi.io.columns import (
    CHOOSE,
    WIDEST,
    find_columns,
    listed,
    mentions_axes,
    named_columns,
    only_columns,
)
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.text import as_text, format_rows, parse_number
from geomtaichi.io.truncation import warn_if_cut

# In order of preference, as commas may be decimal marks. A space stands for any white space.
SEPARATORS = ";|\t ,"
_COMMENT = re.compile(r'[\s"]*(//|%|#(?!N/A|[A-Z/0]+[!?]))')  # #N/A and #DIV/0! are spreadsheet errors.
_COLOR = re.compile(r'(?i)[\s"]*#([\da-f]{3,4}|[\da-f]{6}|[\da-f]{8})"?[\s,;|]')
_QUOTED = '[^"]*(?:""[^"]*)*'  # What stands between a cell's quotes.
# A row that goes on over further lines, as one of its cells holds a line break.
_OPEN_CELL = re.compile(rf'(?![ \t]*[#%/])(?:[^"\n]*(?<![^\s,;|])"{_QUOTED}"(?=[\s,;|]|\Z))+.*\n?'.encode())
_SUMMARY = re.compile(r"(?i)\s*(total|sum|mean|average)\b")
_NUMBER = re.compile(r"(?i)[-+]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[-+]?\d+)?|nan(\(ind\))?|inf)")
_SAMPLE = 1000  # Lines, from which the layout is taken.


class _Line(NamedTuple):
    number: int
    offset: int
    text: str


class _Layout(NamedTuple):
    separator: str
    width: int
    numeric: list[int]  # The columns that hold numbers.

    def is_comment(self, line: str) -> bool:
        """A line that starts with a colour is a point, unless it can be one that was commented out."""
        color = _COLOR.match(line)
        if color and not (color[1].isdigit() and self.numeric[0] == 0):
            return len(_numeric(split(line, self.separator))) < 3
        return bool(_COMMENT.match(line))


def read(data: bytes, request: Request) -> Geometry:
    text = as_text(data)
    if re.match(rb",0,1,2\b", text):  # pandas writes a plain array under this header.
        text = b",x,y,z" + re.sub(rb"\A.*", lambda rest: rest[0].replace(b",", b",column_"), text[6:])
    layout = _find_layout(text)
    sample = [*islice((line for line in _lines(text) if not layout.is_comment(line.text)), _SAMPLE)]
    rows = [split(line.text, layout.separator) for line in sample]
    first = _first_data_row(rows, layout)
    opening = [line.text for line in _lines(text[: sample[first].offset])]
    for line in opening:
        _skip_comment(line, layout, request)
    names, axes = _choose_columns(opening, rows[first:], layout, request)
    wanted = [*axes, *(i for i in range(layout.width) if request.everything and i not in axes)]
    count = "".join(rows[0]).strip() if first else ""
    declared = int(count[:19]) if count.isdecimal() else None

    columns = _read_plain(text, sample[first], layout, wanted)
    if columns is None:
        columns, more = _read_lines(text, sample[first], layout, wanted, rows[:first], declared, request)
        declared = declared and declared + more
    if declared and declared > len(columns[0]):
        raise ValueError(f"the file is truncated: it declares {declared} points, but has {len(columns[0])}")
    _check_last_lines(text, layout)
    warn_if_cut(text, request)

    attributes = {}
    for i, values in zip(wanted[3:], columns[3:]):
        name = names[i] if names and names[i] and names[i] not in attributes else f"column_{i}"
        if values.dtype != object:
            attributes[name] = narrowed(values)
        elif (values != "").any():
            attributes[name] = values
    if request.path.suffix.lower() == ".pts" and layout.width % 3 == 1:
        attributes = {"intensity" if name == "column_3" else name: v for name, v in attributes.items()}
    attributes = with_usual_names(attributes) if names else name_unnamed(attributes)
    return Geometry(np.stack(columns[:3], 1), attributes=attributes)


def _lines(text: bytes, number: int = 1, offset: int = 0) -> Iterator[_Line]:
    """The lines that hold anything, from the one with this number and offset on."""
    stream = BytesIO(text)
    stream.seek(offset)
    for raw in stream:
        if raw.count(b'"') % 2 and (spread := _OPEN_CELL.match(text, offset)):
            raw += stream.read(max(spread.end() - stream.tell(), 0))
        if raw.strip(b';|\t ,"\xa0\n\f\v'):
            yield _Line(number, offset, raw.rstrip(b"\n").decode(errors="replace"))
        number, offset = number + raw.count(b"\n"), offset + len(raw)


def split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        line = line.partition(" # ")[0]
        return line.split() if separator == " " else line.split(separator)
    # The csv module would refuse long cells, unless a limit were raised for the whole process.
    line = " ".join(line.split()) if separator == " " else line
    cells = re.findall(f' *(?:"({_QUOTED})" *?|([^{separator}]*))[{separator}]', line + separator)
    return [plain or quoted.replace('""', '"') for quoted, plain in cells]


def _numeric(fields: Sequence[str]) -> list[int]:
    return [i for i, field in enumerate(fields) if _NUMBER.fullmatch(field.strip())]


def _find_layout(text: bytes) -> _Layout:
    """From a line that is far from titles and footers."""
    filled = (line.text for line in _lines(text))
    lines = [*islice((line for line in filled if not _COMMENT.match(line)), _SAMPLE)]
    colored = [line.text for line in islice(_lines(text), _SAMPLE) if _COLOR.match(line.text)]
    middle = len(lines) // 2
    for line in [*lines[middle:], *reversed(lines[:middle]), *colored]:
        for separator in SEPARATORS:
            fields = split(line, separator)
            if len(numeric := _numeric(fields)) >= 3:
                return _Layout(separator, len(fields), numeric)
    example = f", such as {lines[middle][:60]!r}," if lines else ""
    raise ValueError(f"its lines{example} do not hold three plain numbers x, y and z")


def _first_data_row(rows: Sequence[list[str]], layout: _Layout) -> int:
    """Skip titles and headers, but never a damaged point: that must be reported."""
    below_header = False
    for i, fields in enumerate(rows):
        found = _numeric(fields)
        if (found and below_header) or (
            len(found) >= 2 and (found[0] <= layout.numeric[0] or found[-1] == layout.numeric[-1])
        ):
            return i
        below_header = below_header or (not found and bool(named_columns(fields, layout.numeric)))
    raise ValueError("its lines differ in their columns")


def _choose_columns(
    opening: Sequence[str], rows: Sequence[list[str]], layout: _Layout, request: Request
) -> tuple[list[str], list[int]]:
    """The header's names, if there is one, and the columns of x, y and z."""
    headers, misfits = _headers(opening, layout)
    if request.columns is not None:
        asked = {column.strip().lower() for column in request.columns if isinstance(column, str)}
        names = next((h for h in headers if asked <= {name.lower() for name in h}), [*headers, []][0])
        return names, find_columns(request.columns, names, layout.width)
    for names in headers:
        if axes := named_columns(names, layout.numeric):
            return names, axes
    if misfits:
        raise ValueError(
            f"its header names {len(misfits[0])} columns, but its lines have {layout.width}: "
            f"{listed(misfits[0])}; {CHOOSE}"
        )
    if not headers:
        _check_first_three(rows, layout)
        return [], layout.numeric[:3]
    if not all(only_columns(names, layout.numeric) for names in headers):
        raise ValueError(f"its header does not settle the columns: {listed(headers[0])}; {CHOOSE}")
    return headers[0], layout.numeric


def _headers(opening: Sequence[str], layout: _Layout) -> tuple[list[list[str]], list[list[str]]]:
    """The lines above the data that name each column, the likeliest first; and headers of another width."""
    headers, misfits = [], []
    for line in reversed(opening[-_SAMPLE:]):
        comment = bool(_COMMENT.match(line))
        line = line.lstrip(" #/%").rpartition(": ")[2] if comment else line
        names = [name.strip() for name in split(line, layout.separator)]
        spaced = layout.separator == " " or len(names) == 1
        if spaced and len(names) != layout.width:  # Units and separators are not columns.
            names = re.sub(r"(?<=\s)[(\[][^()\[\]]*[)\]]|[,;|]", " ", line).split()
        elif abs(len(names) - layout.width) == 1 and layout.numeric[-1] < len(names) - (not names[-1]):
            # Only the header, or only the rows, may end with a separator.
            names = [*names, ""] if len(names) < layout.width else names if names[-1] else names[:-1]
        if len(names) > layout.width + _SAMPLE or len(_numeric(names)) >= 3:
            continue
        axes = named_columns(names, layout.numeric)
        if len(names) == layout.width:
            # A comment may be prose that happens to have as many words.
            prose = comment and (spaced or any(" " in name for name in names))
            if axes or mentions_axes(names) or not prose:
                headers.append(names)
            continue
        # A longer line may be a title, which does no harm if it agrees with taking the first three numbers.
        agrees = axes == [0, 1, 2] or (len(layout.numeric) == 3 and axes == sorted(axes))
        if (axes or (mentions_axes(names) and not comment)) and not (
            agrees and (comment or len(names) > layout.width)
        ):
            misfits.append(names)
    return sorted(headers, key=lambda names: (not mentions_axes(names), -len(set(names)))), misfits


def _check_first_three(rows: Sequence[list[str]], layout: _Layout) -> None:
    """Refuse to take the first three numeric columns if there is a sign that they are something else."""
    numeric = layout.numeric
    sample = [[field.strip() for field in fields] for fields in rows[:200] if len(fields) > numeric[-1]]
    cells = [field for fields in sample for field in fields]
    if (
        layout.separator == ","
        and "." not in "".join(cells)
        and len(numeric) > 3
        and any(re.fullmatch(r"-0|0\d+", cell) for cell in cells)
    ):
        raise ValueError("commas seem to mark both decimals and columns; save it with decimal points")
    if len(numeric) > max(len(rows), WIDEST):
        raise ValueError(
            f"it has {len(numeric)} columns and few lines, so a line may not be a point; {CHOOSE}"
        )
    counts_up = rows[0] == [*map(str, range(layout.width))]
    if counts_up and len(sample) > 1 and all("." in cell for fields in sample[1:] for cell in fields[:3]):
        raise ValueError("its line 0,1,2 may be a header or a point; write it as x,y,z or as 0.0,1.0,2.0")
    if len(numeric) > 3 and len(sample) > 2:
        labels = [fields[numeric[0]] for fields in sample]
        if all(map(str.isdecimal, labels)) and (np.diff([float(label) for label in labels]) > 0).all():
            raise ValueError(f"the first of its {len(numeric)} columns may be x or a row number; {CHOOSE}")


def _read_plain(text: bytes, first: _Line, layout: _Layout, wanted: list[int]) -> list[np.ndarray] | None:
    """The wanted columns at NumPy's speed, if every line from `first` on is a point and they are numbers."""
    start = first.offset
    if any(text.find(mark, start) >= 0 for mark in (b"#", b"%", b"//")):
        return None
    if layout.separator != "," and text.find(b",", start) >= 0 and text.find(b".", start) < 0:
        text = text.replace(b",", b".")
    stream = BytesIO(text)
    stream.seek(start)
    # Naming every column makes NumPy check each line's width.
    record = np.dtype([(str(i), "f8" if i in wanted else "U1") for i in range(layout.width)])
    delimiter = None if layout.separator == " " else layout.separator
    try:
        rows = np.loadtxt(stream, record, None, delimiter, ndmin=1, encoding="latin-1", quotechar='"')
    except ValueError:
        return None
    # An unclosed quote would swallow the lines after it.
    return None if text.count(b'"', start) % 2 else [rows[str(i)] for i in wanted]


def _read_lines(
    text: bytes,
    first: _Line,
    layout: _Layout,
    wanted: list[int],
    titles: Sequence[list[str]],
    declared: int | None,
    request: Request,
) -> tuple[list[np.ndarray], int]:
    """The wanted columns, line by line; and how many points the counts among the lines declare."""
    points, others, more = array("d"), [], 0
    marks: dict[str, int] = {}  # The last line to use each decimal mark.
    for number, _, line in _lines(text, first.number, first.offset):
        fields = split(line, layout.separator)
        if layout.is_comment(line):
            _skip_comment(line, layout, request)
        elif declared is not None and len(fields) == 1 and fields[0].strip().isdecimal():
            more += int(fields[0].strip()[:19])  # A PTS file has a count before each scan.
        elif fields not in titles:  # Files that were joined have their headers inside.
            if len(fields) != layout.width:
                raise ValueError(
                    f"line {number} has {len(fields)} columns where other lines have {layout.width}; "
                    "the file is truncated, or that line should start with #"
                )
            cells = [fields[i] for i in wanted[:3]]
            joined = "".join(cells)
            marks.update((mark, number) for mark in ",." if mark in joined)
            # pandas writes NaN as an empty cell.
            points.extend(_number(cell, number) if joined.strip() else np.nan for cell in cells)
            others += [fields[i] for i in wanted[3:]]
    if len(marks) > 1:
        raise ValueError(
            f"line {marks[',']}: a number has a comma, but the file also uses decimal points; "
            "write numbers with one decimal mark and no thousands separator"
        )
    count = len(wanted) - 3
    return [*np.frombuffer(points).reshape(-1, 3).T, *(_column(others[i::count]) for i in range(count))], more


def _skip_comment(line: str, layout: _Layout, request: Request) -> None:
    """Where points start with a label, `#7` may be one."""
    fields = split(line, layout.separator)
    labelled = layout.numeric[0] > 0 and len(fields) == layout.width and _COMMENT.match(line)
    if labelled and _numeric(fields) == layout.numeric:
        request.warn("lines that look like points are left out, as they start like comments")


def _number(cell: str, line: int) -> float:
    if not cell.strip():
        raise ValueError(f"line {line}: expected a number, but a cell is empty; is the file truncated?")
    return parse_number(cell.replace(",", ".") if cell.count(",") == 1 and "." not in cell else cell, line)


def _column(cells: list[str]) -> np.ndarray:
    with suppress(ValueError):
        if any(map(str.strip, cells)):
            return np.array([_number(cell, 0) if cell.strip() else np.nan for cell in cells])
    return np.array([cell.strip() for cell in cells], object)


def _check_last_lines(text: bytes, layout: _Layout) -> None:
    start = text.rfind(b"\n", 0, max(len(text) - 10_000, 0)) + 1
    for line in [*_lines(text, text.count(b"\n", 0, start) + 1, start)][-3:]:
        fields = split(line.text, layout.separator)
        if not _COMMENT.match(line.text) and any(map(_SUMMARY.match, fields)) and len(_numeric(fields)) >= 3:
            raise ValueError(f"line {line.number} seems to be a total or an average, not a point; remove it")


def _rows(geometry: Geometry, others: Sequence[np.ndarray], separator: str) -> str:
    # Every coordinate gets the same length, so that reading can tell when the last one has been cut.
    forms = ["%.16e"] * 3 + ["%.9g" if values.dtype == np.float32 else "%s" for values in others]
    return format_rows([*geometry.verts.T, *others], separator.join(forms))


def write_xyz(geometry: Geometry) -> bytes:
    others = take_numbers(geometry)
    header = " ".join(["# x y z", *others]) + "\n" if others else ""
    return (header + _rows(geometry, [*others.values()], " ")).encode()


def write_csv(geometry: Geometry) -> bytes:
    def quoted(cell: str) -> str:
        return '"{}"'.format(cell.replace('"', '""')) if re.search('[,"#]', cell) else cell

    others, geometry.attributes = geometry.attributes, {}
    names = [quoted(name + "_" * (name.lower() in ("x", "y", "z"))) for name in others]
    columns = [np.array([*map(quoted, v)], object) if v.dtype == object else v for v in others.values()]
    return (",".join(["x,y,z", *names]) + "\n" + _rows(geometry, columns, ",")).encode()


def write_pts(geometry: Geometry) -> bytes:
    """Leica's PTS: a count, and then x y z, intensity, and red green blue."""
    others = [geometry.attributes.pop("intensity")] if geometry.has(("intensity",)) else []
    others += [*take_colors(geometry, 255).T] if geometry.has(COLOR) else []
    return f"{len(geometry.verts)}\n{_rows(geometry, others, ' ')}".encode()
