"""A 4x4 transform in a file of text."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from geomtaichi.io.table.layout import SEPARATORS, split
from geomtaichi.io.text import as_text

# Comments, and what Python prints around a matrix. A lone (0.8) stays, as it is a spreadsheet's -0.8.
_NO_NUMBERS = re.compile(r"(#|//|%).*|\b(array|tensor)\(|dtype=[\w.]+|[\[\])]|\((?![\d.]+(,\d+)?\))")


def load_transform(path: str | os.PathLike[str]) -> np.ndarray:
    """16 numbers, row by row, written as tables are, or in brackets; or the JSON report of `register`."""
    data = Path(path).expanduser().read_bytes()
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        text = as_text(data).decode(errors="replace")
        if text.lstrip().startswith("{"):
            return np.array(json.loads(text)["transform"], np.float64).reshape(4, 4)
        lines = _NO_NUMBERS.sub(" ", text).split("\n")
        for separator in [*SEPARATORS, None]:
            rows = [row for line in lines if (row := _numbers(line, separator))]
            if rows[:1] == [[0, 1, 2, 3]] and len(rows) == 5:  # The header that pandas writes.
                rows = [row[-4:] for row in rows[1:]]
            if [*map(len, rows[-5:])] == [1, 4, 4, 4, 4]:  # A title that is a number.
                rows = rows[1:]
            if sum(map(len, rows)) == 16:
                return np.concatenate(rows).reshape(4, 4)
    raise ValueError(f"{path}: expected 16 numbers, row by row, or the JSON report of register")


def _numbers(line: str, separator: str | None) -> list[float]:
    """The line's numbers, or none if it holds anything else. With no separator, any mix of them splits it."""
    cells = split(line, separator) if separator else re.split(r"[\s,;]", line)
    try:
        return [float(cell.replace(",", ".")) for cell in cells if cell.strip()]
    except ValueError:
        return []
