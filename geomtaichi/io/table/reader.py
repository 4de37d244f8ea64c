"""A table as a cloud, with its further columns as attributes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from operator import length_hint

import numpy as np

from geomtaichi.io.attributes import name_unnamed, narrowed, with_usual_names
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.table.header import choose_columns, first_point
from geomtaichi.io.table.layout import SAMPLE, Layout, find_layout, is_comment, numeric_cells, parse, split
from geomtaichi.io.text import decoded, parse_number

# A quoted cell, which may hold line breaks; a comment, which may hold any quotes; or a quote that opens none.
_QUOTES = re.compile(
    r'(?m)(?<![^\s,;|])"(?:[^"]*(?:""[^"]*)*"(?![^\s,;|]))?|^[ \t]*(?:#(?!\w{3,8}[\s,;|])|%|//).*'
)
_BREAK = "\0"  # Stands for a line break within a cell. No text holds it.
_MISREAD = {'"': '""""', '""': '" "'}  # The parser would run on from the first, and may drop the second.
_BLANK = ';|\t ,"\f\v'  # What an empty row is made of.
_SUMMARY = re.compile(r"(?i)(total|sum|mean|average)\b(.*)")


def read(data: bytes, request: Request) -> Geometry:
    lines = _lines(decoded(data, "replace"))
    layout = find_layout(lines)
    start = first_point(lines, layout)
    opening, declared = lines[:start], _drop_all_but_points(lines, start, layout, request)
    sample = [split(line, layout.separator) for line in lines[start : start + SAMPLE] if line]
    names, axes = choose_columns([line for line in opening if line.strip(_BLANK)], sample, layout, request)
    others = [i for i in range(layout.width) if request.everything and i not in axes]
    rows = _rows(lines, layout, axes, others)
    verts = np.stack([rows[str(i)] for i in axes], 1)
    if declared > len(verts):
        raise ValueError(f"the file is truncated: it declares {declared} points, but has {len(verts)}")
    _refuse_totals(lines, layout, verts)

    attributes = {}
    for i in others:
        name = names[i] if names and names[i] and names[i] not in attributes else f"column_{i}"
        values = _column(rows[str(i)])
        if values.dtype == object or not np.isnan(values).all():
            attributes[name] = values if values.dtype == object else narrowed(values)
    if request.path.suffix.lower() == ".pts" and layout.width % 3 == 1:
        attributes = {"intensity" if name == "column_3" else name: v for name, v in attributes.items()}
    return Geometry(verts, attributes=with_usual_names(attributes) if names else name_unnamed(attributes))


def _lines(text: str) -> list[str]:
    """One for each row, without a comment at its end."""
    if re.match(r",0,1,2\b", text):  # pandas writes a plain array under this header.
        text = ",x,y,z" + re.sub(r"\A.*", lambda rest: rest[0].replace(",", ",column_"), text[6:])
    if '"' in text:  # The parser sees a quote only at the very start of a cell.
        text = re.sub(r'(?<=[,;|\t]) +"', '"', text)
        text = _QUOTES.sub(lambda cell: _MISREAD.get(cell[0]) or cell[0].replace("\n", _BREAK), text)
    if "#" in text and " # " in text:  # One character is far quicker to find than three.
        text = re.sub(r'(?m)^([^"\n]*?) # [^"\n]*$', r"\1", text)
    return text.split("\n")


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
    empty: list[bool] = []  # For the coordinates of this row so far.

    def number(cell: str) -> float:
        marks.update(mark for mark in ",." if mark in cell)
        if len(marks) > 1:
            raise ValueError("write numbers with one decimal mark and no thousands separator")
        empty.append(not cell.strip())
        if len(empty) == 3:
            if any(empty) and not all(empty):  # Only all three make a missing point.
                raise ValueError("expected a number, but a cell is empty; is the file truncated?")
            empty.clear()
        return _number(cell)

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
    return rows


def _number(cell: str) -> float:
    """pandas writes NaN as an empty cell."""
    if not cell.strip():
        return np.nan
    return parse_number(cell.replace(",", ".") if cell.count(",") == 1 and "." not in cell else cell)


def _column(cells: np.ndarray) -> np.ndarray:
    with suppress(ValueError):
        return np.array([*map(_number, cells)])
    return np.array([cell.replace(_BREAK, "\n").strip() for cell in cells], object)


def _refuse_totals(lines: list[str], layout: Layout, verts: np.ndarray) -> None:
    """A last row is a total if its label is just that word, or starts with it and the numbers bear it out."""
    numbers = [i for i in range(max(len(lines) - SAMPLE, 0), len(lines)) if lines[i]][-3:]
    for row, i in enumerate(numbers, len(verts) - len(numbers)):
        for label in filter(None, map(_SUMMARY.match, split(lines[i], layout.separator))):
            total = verts[:row].sum(0)
            adds_up = any(np.allclose(verts[row], total / n, 1e-2) for n in (1, max(row, 1)))
            if adds_up or not label[2].strip(" :="):
                raise ValueError(f"line {i + 1} seems to be a total or an average, not a point; remove it")
