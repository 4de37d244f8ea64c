"""What a table's opening lines say of its columns."""

import re
from collections.abc import Sequence

from geomtaichi.io.columns import (
    CHOOSE,
    WIDEST,
    asked_columns,
    is_no_axis,
    listed,
    mentions_axes,
    named_columns,
    only_columns,
)
from geomtaichi.io.geometry import Request
from geomtaichi.io.table.layout import COMMENT, SAMPLE, Layout, is_comment, numeric_cells, split


def first_point(lines: Sequence[str], layout: Layout) -> int:
    """Skip titles and headers, but never a damaged point: that must be reported."""
    below_header = False
    for i, line in enumerate(lines):
        cells = [] if is_comment(line, layout) else split(line, layout.separator)[: layout.width + SAMPLE]
        found = numeric_cells(cells)
        aligned = len(found) >= 2 and (found[0] <= layout.numeric[0] or found[-1] == layout.numeric[-1])
        if aligned or (found and below_header):
            return i
        below_header = below_header or (
            not found and bool(named_columns(cells[: layout.width], layout.numeric))
        )
    raise ValueError("its lines differ in their columns")


def choose_columns(
    opening: Sequence[str], rows: Sequence[list[str]], layout: Layout, request: Request
) -> tuple[list[str], list[int]]:
    """The header's names, if there is one, and the columns of x, y and z."""
    headers, misfits = _headers(opening, layout)
    if request.columns is not None:
        asked = {column.strip().lower() for column in request.columns if isinstance(column, str)}
        names = next((h for h in headers if asked <= {name.lower() for name in h}), [*headers, []][0])
        if axes := asked_columns(request, names, layout.width):
            return names, axes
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


def _headers(opening: Sequence[str], layout: Layout) -> tuple[list[list[str]], list[list[str]]]:
    """The lines above the data that name each column, the likeliest first; and headers of another width."""
    headers, misfits = [], []
    for line in reversed(opening[-SAMPLE:]):
        comment = bool(COMMENT.match(line))
        line = line.lstrip(" #/%").rpartition(": ")[2] if comment else line
        names = split(line, layout.separator)
        spaced = layout.separator == " " or len(names) == 1
        if spaced and len(names) != layout.width:  # Units and separators are not columns.
            names = re.sub(r"(?<=\s)[(\[][^()\[\]]*[)\]]|[,;|]| # .*", " ", line).split()
        elif abs(len(names) - layout.width) == 1 and layout.numeric[-1] < len(names) - (not names[-1]):
            # Only the header, or only the rows, may end with a separator.
            names = [*names, ""] if len(names) < layout.width else names if names[-1] else names[:-1]
        if len(names) > layout.width + SAMPLE or len(numeric_cells(names)) >= 3:
            continue
        axes = named_columns(names, layout.numeric)
        if len(names) == layout.width:
            # A comment may be prose that happens to have as many words.
            prose = comment and (spaced or any(" " in name for name in names))
            if (
                axes
                or mentions_axes(names)
                or not prose
                or (layout.width > 3 and is_no_axis(names[layout.numeric[0]]))
            ):
                headers.append(names)
            continue
        # A longer line may be a title, which does no harm if it agrees with taking the first three numbers.
        agrees = axes == [0, 1, 2] or (len(layout.numeric) == 3 and axes == sorted(axes))
        if (axes or (mentions_axes(names) and not comment)) and not (
            agrees and (comment or len(names) > layout.width)
        ):
            misfits.append(names)
    return sorted(headers, key=lambda names: (not mentions_axes(names), -len(set(names)))), misfits


def _check_first_three(rows: Sequence[list[str]], layout: Layout) -> None:
    """Refuse to take the first three numeric columns if there is a sign that they are something else."""
    numeric = layout.numeric
    sample = [fields for fields in rows if len(fields) > numeric[-1]]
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
