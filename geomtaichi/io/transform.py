"""A 4x4 transform in a file of text."""

import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from geomtaichi.io.table.layout import cell_number, numeric_cells, separator_of, split, without_remark
from geomtaichi.io.text import decoded


def load_transform(path: str | os.PathLike[str]) -> np.ndarray:
    """16 numbers, row by row, written as tables are, or in brackets; or the JSON report of `register`."""
    data = Path(path).expanduser().read_bytes()
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        text = decoded(data)
        if text.lstrip().startswith("{"):
            return np.array(json.loads(text)["transform"], np.float64).reshape(4, 4)
        lines = [
            without_remark(line).strip(" \t,;")
            for line in text.replace("[", "\n").replace("]", "\n").split("\n")
        ]
        cells = [split(line, separator_of(line) or " ") for line in lines if line]
        rows = [[*map(cell_number, row)] for row in cells if len(numeric_cells(row)) == len(row)]
        if len(rows) == 5 and (rows[0] == [0, 1, 2, 3] or len(rows[0]) == 1):  # pandas' header, or a title.
            rows = [row[-4:] if len(rows[0]) == 4 else row for row in rows[1:]]
        return np.concatenate(rows).reshape(4, 4)
    raise ValueError(f"{path}: expected 16 numbers, row by row, or the JSON report of register")
