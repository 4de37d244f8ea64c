"""A 4x4 transform in a file of text."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from geomtaichi.io.text import decoded

# Comments, and what Python prints around a matrix. A lone (0.8) stays, as it is a spreadsheet's -0.8.
_NO_NUMBERS = re.compile(r"(#|//|%).*|\b(array|tensor)\(|dtype=[\w.]+|[\[\])]|\((?![\d.]+(,\d+)?\))")
_DECIMAL_COMMA = re.compile(r"(?<![\d,.])([-+]?\d+),(\d+)(?![\d,.])")
_ROW = re.compile(r'(?m)^[-+.\deE \t,;|"]*\d[-+.\deE \t,;|"]*$')


def load_transform(path: str | os.PathLike[str]) -> np.ndarray:
    """16 numbers, row by row, written as tables are, or in brackets; or the JSON report of `register`."""
    data = Path(path).expanduser().read_bytes()
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        text = decoded(data, "replace")
        if text.lstrip().startswith("{"):
            return np.array(json.loads(text)["transform"], np.float64).reshape(4, 4)
        lines = _ROW.findall(_DECIMAL_COMMA.sub(r"\1.\2", _NO_NUMBERS.sub(" ", text)))
        rows = [[*map(float, re.findall(r'[^\s,;|"]+', line))] for line in lines]
        if len(rows) == 5 and (rows[0] == [0, 1, 2, 3] or len(rows[0]) == 1):  # pandas' header, or a title.
            rows = [row[-4:] if len(rows[0]) == 4 else row for row in rows[1:]]
        return np.concatenate(rows).reshape(4, 4)
    raise ValueError(f"{path}: expected 16 numbers, row by row, or the JSON report of register")
