"""XYZ and CSV clouds, as scanners, scripts and spreadsheets write them."""

import csv
import re
from collections.abc import Sequence

import numpy as np

from geomtaichi.io.polygons import NO_FACES
from geomtaichi.io.text import Row, coordinates, decode, format_rows

# In order of preference, as commas may be decimal marks. A space stands for any white space.
_SEPARATORS = ";|\t ,"
_COMMENT = re.compile(r'[\s"]*(//|%|#(?!N/A|[A-Z/0]+[!?]))')  # #N/A and #DIV/0! are spreadsheet errors.
_SUMMARY = re.compile(r"(?i)\s*(total|sum|mean|average)\b")
_NUMBER = re.compile(r"(?i)[-+]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[-+]?\d+)?|nan|inf)")
_AXES = ({"x", "east", "easting"}, {"y", "north", "northing"}, {"z", "elevation", "height"})
_ADD_HEADER = "add a first line that names the columns, with x, y and z among them"


def read(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    # pandas writes a plain array under the header ",0,1,2".
    lines = re.sub(r"\A,0,1,2\b", ",x,y,z", decode(data)).split("\n")
    filled = [
        (number, line)
        for number, line in enumerate(lines, 1)
        if line.strip(_SEPARATORS + '"\xa0') and not _COMMENT.match(line)
    ]
    separator, width, numeric = _layout([line for _, line in filled])
    rows = [(number, _split(line, separator)) for number, line in filled]
    first = _first_data_row(rows, numeric)
    titles, rows, opening = rows[:first], rows[first:], lines[: rows[first][0] - 1]
    x, y, z = _named_columns(opening, separator, width) or _guess_columns(rows, numeric, separator)
    repeats = {fields for _, fields in titles}  # Files that were joined have their headers inside.
    rows = [row for row in rows if row[1] not in repeats]
    _check_rows(rows, width)
    count = "".join(titles[0][1]).strip() if titles else ""
    if count.isdecimal() and int(count) > len(rows):
        raise ValueError(f"the file is truncated: it declares {count} points, but has {len(rows)}")
    rows = [(number, (fields[x], fields[y], fields[z])) for number, fields in rows]
    return coordinates(_with_decimal_points(rows)), NO_FACES


def _split(line: str, separator: str) -> tuple[str, ...]:
    line = line if '"' in line else line.partition(" # ")[0]
    if separator == " ":
        line = " ".join(line.split())
    if '"' in line:
        return tuple(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    return tuple(line.split(separator))


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field.strip()))


def _layout(lines: Sequence[str]) -> tuple[str, int, list[int]]:
    """The separator, the number of columns and the numeric ones, from a line far from titles and footers."""
    middle = len(lines) // 2
    for line in [*lines[middle : middle + 100], *reversed(lines[:middle][-100:])]:
        for separator in _SEPARATORS:
            fields = _split(line, separator)
            numeric = [i for i, field in enumerate(fields) if _is_number(field)]
            if len(numeric) >= 3:
                return separator, len(fields), numeric
    example = f", such as {lines[middle][:60]!r}," if lines else ""
    raise ValueError(f"its lines{example} do not hold three plain numbers x, y and z")


def _first_data_row(rows: Sequence[Row], numeric: Sequence[int]) -> int:
    """Skip titles and headers, but never a damaged point: that must be reported."""
    below_header = False
    for i, (_, fields) in enumerate(rows):
        found = [column for column, field in enumerate(fields) if _is_number(field)]
        if (found and below_header) or (
            len(found) >= 2 and (found[0] <= numeric[0] or found[-1] == numeric[-1])
        ):
            return i
        below_header = below_header or (bool(_axes_in(fields)) and not found)
    raise ValueError(f"its lines differ in their columns; {_ADD_HEADER}")


def _check_rows(rows: Sequence[Row], width: int) -> None:
    for number, fields in rows:
        if len(fields) != width:
            raise ValueError(
                f"line {number} has {len(fields)} columns where other lines have {width}; "
                "the file is truncated, or that line should start with #"
            )
    for number, fields in rows[-3:]:
        if any(_SUMMARY.match(field) for field in fields):
            raise ValueError(f"line {number} seems to be a total or an average, not a point; remove it")


def _axes_in(names: Sequence[str]) -> list[int]:
    """The columns named x, y and z, or failing that those with such a word, as in "Points:X (mm)"."""
    words = [re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) for name in names]
    columns = []
    for axis in _AXES:
        matches = [(len(found), i) for i, found in enumerate(words) if axis.intersection(found)]
        if not matches:
            return []
        columns.append(min(matches)[1])
    return columns if len(set(columns)) == 3 else []


def _named_columns(opening: Sequence[str], separator: str, width: int) -> list[int]:
    for line in reversed(opening):
        is_comment = _COMMENT.match(line)
        line = line.lstrip(" #/%").rpartition(": ")[2] if is_comment else line
        if separator == " ":
            line = re.sub(r"\s+[(\[].*?[)\]]|,", " ", line)  # Units and commas are not columns.
        names = _split(line, separator)
        columns = _axes_in(names)
        if columns and len(names) == width:
            return columns
        if columns and not is_comment and len(names) < width:
            raise ValueError(f"its header names {len(names)} columns, but its lines have {width}")
    return []


def _guess_columns(rows: Sequence[Row], numeric: list[int], separator: str) -> list[int]:
    """The first three numeric columns, unless there is a sign that they are something else."""
    sample = [fields for _, fields in rows[:200] if len(fields) > numeric[-1]]
    cells = [field.strip() for fields in sample for field in fields]
    if (
        separator == ","
        and "." not in "".join(cells)
        and len(numeric) > 3
        and any(re.fullmatch(r"-0|0\d+", c) for c in cells)
    ):
        raise ValueError("commas seem to mark both decimals and columns; save it with decimal points")
    if rows[0][1] == ("0", "1", "2") and len(sample) > 1 and all("." in cell for cell in cells[3:]):
        raise ValueError(f"line {rows[0][0]} may be a header or a point; write it as x,y,z or as 0.0,1.0,2.0")
    if len(numeric) > 3 and len(sample) > 2:
        labels = [fields[numeric[0]].strip() for fields in sample]
        if all(map(str.isdigit, labels)) and (np.diff([int(label) for label in labels]) > 0).all():
            raise ValueError(f"its first column may be x or a row number; {_ADD_HEADER}")
    return numeric[:3]


def _with_decimal_points(rows: Sequence[Row]) -> Sequence[Row]:
    with_comma = next((number for number, fields in rows if "," in "".join(fields)), None)
    if with_comma is None:
        return rows
    if any("." in "".join(fields) for _, fields in rows):
        raise ValueError(
            f"line {with_comma}: a number has a comma, but the file also uses decimal points; "
            "write numbers with one decimal mark and no thousands separator"
        )
    return [(number, tuple(field.replace(",", ".") for field in fields)) for number, fields in rows]


def write(verts: np.ndarray, faces: np.ndarray, *, header: str, separator: str) -> bytes:
    # Every number gets the same length, so that reading can tell when the last one has been cut.
    return (header + format_rows(verts, separator=separator, number="%.16e")).encode()
