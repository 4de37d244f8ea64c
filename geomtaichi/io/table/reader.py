"""A table as a cloud, with its further columns as attributes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import length_hint

import numpy as np

from geomtaichi.io.attributes import NORMAL, name_unnamed, narrowed, with_usual_names
from geomtaichi.io.columns import CHOOSE
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.table.header import choose_columns, first_point
from geomtaichi.io.table.labels import may_be_labels
from geomtaichi.io.table.layout import (
    SAMPLE,
    Layout,
    before_remark,
    cell_number,
    find_layout,
    is_comment,
    numeric_cells,
    parse,
    split,
    without_remark,
)
from geomtaichi.io.text import check_last_line, decoded, encoded

# A quoted cell, which may hold line breaks; a comment, which may hold any quotes; a quote that opens none; or
# the spaces before a quote, as the parser sees one only at the very start of a cell.
_QUOTES = re.compile(
    r'(?m)(?<![^\s,;|])"(?:[^"]*(?:""[^"]*)*"(?![^\s,;|]))?|^[ \t]*(?:#(?!\w{3,8}[\s,;|])|%|//).*'
    r'|(?<=[,;|\t])( +)(?=")'
)
_BREAK = "\0"  # Stands for a line break within a cell. No text holds it.
_MISREAD = {'"': '""""', '""': '" "'}  # The parser would run on from the first, and may drop the second.
_BLANK = ';|\t ,"\f\v\x1a'  # What an empty row is made of.
_GROUPED = re.compile(r"\s*\W?[1-9]\d{0,2},\d{3}\s*")  # Its comma may separate thousands.
_SUMMARY = re.compile(r"(?i)(total|sum|mean|average)\b(.*)")


def read(data: bytes, request: Request) -> Geometry:
    text = decoded(data)
    check_last_line(encoded(text))
    lines = _lines(text)
    layout = find_layout(lines)
    start = first_point(lines, layout)
    opening, declared = lines[:start], _drop_all_but_points(lines, start, layout, request)
    sample = [split(without_remark(line), layout.separator) for line in lines[start : start + SAMPLE] if line]
    lacked = len(request.lacking or ())
    names, axes = choose_columns([line for line in opening if line.strip(_BLANK)], sample, layout, request)
    chosen = request.columns is not None and len(request.lacking or ()) == lacked
    if "#" in text:
        _drop_remarks(lines, layout, axes, request)
    if sum(bool(line.strip(_BLANK)) for line in opening) > bool(names) + bool(declared):
        request.simplified.add("comments")
    others = [i for i in range(layout.width) if request.everything and i not in axes]
    rows = _rows(lines, layout, axes, others)
    verts = np.stack([rows[str(i)] for i in axes], 1)
    if declared > len(verts):
        raise ValueError(f"the file is truncated: it declares {declared} points, but has {len(verts)}")
    _refuse_totals(lines, layout, verts)
    if not names and len(layout.numeric) > 3 and not chosen:
        _refuse_labels(lines, layout, verts)

    attributes, typed = {}, []
    for i in others:
        name = names[i] if names and names[i] and names[i] not in attributes else f"column_{i}"
        cells = np.array([cell.replace(_BREAK, "\n") for cell in rows[str(i)]], object)
        if (names and names[i]) or any(map(str.strip, cells)):
            attributes[name] = _column(cells, layout)
            typed.append(cells)
    if request.path.suffix.lower() == ".pts" and layout.width % 3 == 1:
        attributes = {"intensity" if name == "column_3" else name: v for name, v in attributes.items()}
    attributes = with_usual_names(attributes) if names else name_unnamed(attributes)
    geometry = Geometry(verts, attributes=attributes)
    turning = NORMAL if geometry.has(NORMAL) else ()
    geometry.typed = {name: cells for name, cells in zip(attributes, typed) if name not in turning}
    return geometry


def _lines(text: str) -> list[str]:
    """One for each row."""
    if re.match(r",0,1,2\b", text):  # pandas writes a plain array under this header.
        text = ",x,y,z" + re.sub(r"\A.*", lambda rest: rest[0].replace(",", ",column_"), text[6:])
    if '"' in text:
        text = _QUOTES.sub(
            lambda cell: "" if cell[1] else _MISREAD.get(cell[0]) or cell[0].replace("\n", _BREAK), text
        )
    return text.split("\n")


def _drop_remarks(lines: list[str], layout: Layout, axes: list[int], request: Request) -> None:
    """Cut comments from the ends of lines. A # that can be part of a further cell stays in it."""
    for i, line in enumerate(lines):
        if " # " not in line or (before := before_remark(line)) == line:
            continue
        whole = len(split(before, layout.separator)) == layout.width
        if whole and (layout.width - 1 in axes or len(split(line, layout.separator)) > layout.width):
            lines[i] = before
            request.simplified.add("comments")


def _drop_all_but_points(lines: list[str], start: int, layout: Layout, request: Request) -> int:
    """Make other lines empty, so that all keep their numbers. Gives the points that a PTS file declares."""
    titles = [line for line in lines[:start] if line.strip(_BLANK) and not is_comment(line, layout)]
    counted, declared = bool(titles) and titles[0].strip(_BLANK).isdecimal(), 0
    # Comments, empty rows, the count before each scan of a PTS file, and the titles of joined files.
    count = rf"\d+[{_BLANK}]*$|" * counted
    odd = "|".join(
        [rf"[{_BLANK}]*(?:[#%/]|{count}$)", *(re.escape(title) + "$" for title in titles[:SAMPLE])]
    )
    for i in [*range(start), *_lines_that_match(odd, lines, start)]:
        if is_comment(line := lines[i], layout):
            if i >= start:
                request.simplified.add("comments")
            cells = split(line, layout.separator) if layout.numeric[0] > 0 else []
            if len(cells) == layout.width and numeric_cells(cells) == layout.numeric:
                request.warn("lines that look like points are left out, as they start like comments")
        elif counted and line.strip(_BLANK).isdecimal() and (i >= start or line is titles[0]):
            declared += int(line.strip(_BLANK)[:19])
        elif i >= start and line.strip(_BLANK) and line not in titles:
            continue
        lines[i] = ""
    return declared


def _lines_that_match(pattern: str, lines: list[str], start: int) -> Iterator[int]:
    """Their numbers from `start` on. One search of the text is far faster than one of each line."""
    text, at = "\n".join(["", *lines[start:]]), 0
    for match in re.finditer(rf"(?m)\n(?={pattern})", text):
        start, at = start + text.count("\n", at, match.start()), match.start()
        yield start


def _rows(lines: list[str], layout: Layout, axes: list[int], others: list[int]) -> np.ndarray:
    """Records with a field for each column, which makes the parser check each line's width."""
    kinds = dict.fromkeys(range(layout.width), "U1") | dict.fromkeys(others, "O") | dict.fromkeys(axes, "f8")
    record, left = np.dtype([(str(i), kind) for i, kind in kinds.items()]), iter(lines)
    marks: set[str] = set()
    commas: list[str] = []
    empty: list[bool] = []  # For the coordinates of this row so far.

    def number(cell: str) -> float:
        marks.update(mark for mark in ",." if mark in cell)
        if len(marks) > 1:
            raise ValueError("write numbers with one decimal mark and no thousands separator")
        if "," in cell and layout.separator == ",":
            commas.append(cell)
        empty.append(not cell.strip())
        if len(empty) == 3:
            if any(empty) and not all(empty):  # Only all three make a missing point.
                raise ValueError("expected a number, but a cell is empty; is the file truncated?")
            empty.clear()
        return cell_number(cell)

    try:
        rows = parse(lines, layout.separator, record)
    except ValueError:  # Decimal commas, empty cells and faults are found one cell at a time.
        try:
            rows = parse(left, layout.separator, record, converters=dict.fromkeys(axes, number))
        except ValueError as error:
            line = len(lines) - length_hint(left)
            if error.__cause__:
                raise ValueError(f"line {line}: {error.__cause__}") from None
            raise ValueError(
                f"line {line} has {len(split(lines[line - 1], layout.separator))} columns where other lines "
                f"have {layout.width}; the file is truncated, or that line should start with #"
            ) from None
    if len(rows) != len(lines) - lines.count(""):
        raise ValueError("a quote is never closed, so its cell would swallow the lines after it")
    if _may_be_thousands(commas):
        raise ValueError(
            f"the comma in {commas[0]!r} may mark decimals or thousands; "
            "save its columns with decimal points and no thousands separator"
        )
    return rows


def _may_be_thousands(cells: Iterable[str]) -> bool:
    """Whether some have a comma, and none shows it to be a decimal mark, as 0,125 or 1,5 would."""
    return {bool(_GROUPED.fullmatch(cell)) for cell in cells if "," in cell} == {True}


def _column(cells: np.ndarray, layout: Layout) -> np.ndarray:
    """Numbers, for the formats that hold no text, or the cells if numbers would not be true to them."""
    if layout.separator == "," and _may_be_thousands(cells):
        return cells
    with suppress(ValueError, OverflowError):
        values = np.array([*map(cell_number, cells)])
        rounded = any(cell.strip(" +-").isdecimal() for cell in cells[abs(values) >= 2**53])
        return cells.astype(np.int64) if rounded else narrowed(values)
    return cells


def _refuse_labels(lines: list[str], layout: Layout, verts: np.ndarray) -> None:
    filled = [*filter(None, lines)]
    rows = parse(filled[:: len(filled) // SAMPLE + 1], layout.separator, usecols=layout.numeric[3:])
    further = np.zeros(rows.size)
    for i, cell in enumerate(rows.flat):
        with suppress(ValueError):
            further[i] = cell_number(cell)
    if may_be_labels(verts, np.nan_to_num(further).reshape(-1, len(layout.numeric) - 3)):
        raise ValueError(f"its first column of numbers may be x, a row number or a time; {CHOOSE}")


def _refuse_totals(lines: list[str], layout: Layout, verts: np.ndarray) -> None:
    """A last row is a total if its label is just that word, or starts with it and the numbers bear it out."""
    numbers = [i for i in range(max(len(lines) - SAMPLE, 0), len(lines)) if lines[i]][-3:]
    for row, i in enumerate(numbers, len(verts) - len(numbers)):
        for label in filter(None, map(_SUMMARY.match, split(lines[i], layout.separator))):
            total = verts[:row].sum(0)
            adds_up = any(np.allclose(verts[row], total / n, 1e-2) for n in (1, max(row, 1)))
            if adds_up or not label[2].strip(" :="):
                raise ValueError(f"line {i + 1} seems to be a total or an average, not a point; remove it")
