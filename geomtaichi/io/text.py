"""Lines and numbers, for all the text formats."""

import codecs
import re
from collections.abc import Sequence

import numpy as np

# The number of a line in its file, and its fields.
Row = tuple[int, Sequence[str]]

CUT_SHORT = "the file seems truncated within its last line; if it is whole, end it with a line break"


def decode(data: bytes) -> str:
    """The text, with \\n for every kind of line break."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Numbers read the same in every 8-bit encoding, so bad bytes can only spoil names and comments.
    text = data.decode("utf-16" if wide else "utf-8", errors="replace")
    if "\0" in text:
        raise ValueError("it holds zero bytes, so it is damaged, or not text in UTF-8 or marked UTF-16")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    text = text.replace("\N{MINUS SIGN}", "-")
    if ends_mid_line(text) and _last_line_is_short(text):
        raise ValueError(CUT_SHORT)
    return text


def ends_mid_line(text: str) -> bool:
    """Whether the last line has no line break. Many whole files are like that, so it proves nothing alone."""
    return text[-1:] != "\n"


def _last_line_is_short(text: str) -> bool:
    """Whether the last line lacks fields or decimals that all the many lines before it have."""

    def layout(line: str) -> tuple[str, int, int]:
        fields = re.split(r"[\s,;/]+", line.strip())
        return fields[0] * fields[0].isalpha(), len(fields), len(fields[-1].partition(".")[2])

    *before, last = map(layout, text[-20_000:].split("\n")[1:][-200:] or [""])
    if len(before) < 16 or any(line[:2] != (last[0], before[0][1]) for line in before):
        return False
    keyword, width, decimals = min(before)
    # Where the number of decimals varies, a whole line may have a few less than all the others.
    return last < (keyword, width, decimals if min(before) == max(before) else decimals - 3)


def split_rows(text: str) -> list[Row]:
    """The lines that are more than a # comment, split at white space."""
    # Unlike lists, tuples of strings drop out of the garbage collector's passes.
    rows = (tuple(line.partition("#")[0].split()) for line in text.split("\n"))
    return [(number, fields) for number, fields in enumerate(rows, 1) if fields]


def numbers(rows: Sequence[Row], kind: type = float) -> np.ndarray:
    """All the fields of the rows in one flat array, of float64 or (with `kind=int`) int64."""
    dtype = np.int64 if kind is int else np.float64
    try:
        return np.fromiter((kind(field) for _, fields in rows for field in fields), dtype)
    except (ValueError, OverflowError):
        for number, fields in rows:
            for field in fields:
                try:
                    dtype(kind(field))
                except (ValueError, OverflowError):
                    expected = "an index" if kind is int else "a number such as -1234.5"
                    raise ValueError(f"line {number}: expected {expected}, got {field[:40]!r}") from None
        raise


def coordinates(rows: Sequence[Row], first: int = 0) -> np.ndarray:
    """Three fields of each row, from field `first` on, as (N, 3)."""
    for number, fields in rows:
        if len(fields) < first + 3:
            raise ValueError(f"line {number} has fewer than 3 coordinates; is the file truncated?")
    return numbers([(number, fields[first : first + 3]) for number, fields in rows]).reshape(-1, 3)


def format_rows(array: np.ndarray, prefix: str = "", separator: str = " ", number: str = "%r") -> str:
    """One line for each row (N, 3); by default in the fewest digits that read back as the same float64."""
    return (prefix + separator.join([number] * 3) + "\n") * len(array) % tuple(array.ravel().tolist())
