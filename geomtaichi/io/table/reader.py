"""A table as a cloud, with its further columns as attributes."""

import re
from itertools import islice

import numpy as np

from geomtaichi.io.attributes import name_unnamed, narrowed, with_usual_names
from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.table.body import Body, skip_comment
from geomtaichi.io.table.header import choose_columns
from geomtaichi.io.table.layout import SAMPLE, filled_lines, find_layout, first_data_row, split
from geomtaichi.io.text import as_text
from geomtaichi.io.truncation import warn_if_cut


def read(data: bytes, request: Request) -> Geometry:
    text = as_text(data)
    if re.match(rb",0,1,2\b", text):  # pandas writes a plain array under this header.
        text = b",x,y,z" + re.sub(rb"\A.*", lambda rest: rest[0].replace(b",", b",column_"), text[6:])
    layout = find_layout(text)
    sample = [*islice((line for line in filled_lines(text) if not layout.is_comment(line.text)), SAMPLE)]
    rows = [split(line.text, layout.separator) for line in sample]
    first = first_data_row(rows, layout)
    opening = [line.text for line in filled_lines(text[: sample[first].offset])]
    for line in opening:
        skip_comment(line, layout, request)
    names, axes = choose_columns(opening, rows[first:], layout, request)
    wanted = [*axes, *(i for i in range(layout.width) if request.everything and i not in axes)]
    body = Body(layout, wanted, rows[:first], request)
    columns = body.read(text, sample[first])
    warn_if_cut(text, request)

    attributes = {}
    for i, values in zip(wanted[3:], columns[3:]):
        name = names[i] if names and names[i] and names[i] not in attributes else f"column_{i}"
        if values.dtype == object:
            attributes[name] = values
        elif not np.isnan(values).all():
            attributes[name] = narrowed(values)
    if request.path.suffix.lower() == ".pts" and layout.width % 3 == 1:
        attributes = {"intensity" if name == "column_3" else name: v for name, v in attributes.items()}
    attributes = with_usual_names(attributes) if names else name_unnamed(attributes)
    return Geometry(np.stack(columns[:3], 1), attributes=attributes)
