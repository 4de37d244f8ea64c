"""Lines, fields and numbers, for all the text formats. Text stays in bytes, and NumPy parses it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from json import detect_encoding

import numpy as np

COMMENT = re.compile(rb"#(?<!1\.#)[^\n]*")  # 1.#INF is a number.

_BLOCK = 1 << 18  # Bytes. The arrays that describe a block stay in the cache.
_WINDOWS_NAN = re.compile(r"[-+]?(nan\(ind\)|1\.#(QNAN|SNAN|IND|INF)0*)")  # From Microsoft's C library.
_MARK = re.compile(rb"(?m)^-?\d\.\d+e[-+]0\d{3}[ ,]")


def is_wide(data: bytes) -> bool:
    """Whether this would be text in UTF-16 or UTF-32."""
    return not detect_encoding(data).startswith("utf-8")


def decoded(data: bytes) -> str:
    """The text, with \\n for every kind of line break. Bytes that are not UTF-8 survive `encoded`."""
    text = TextIOWrapper(BytesIO(data), detect_encoding(data), "surrogateescape").read()
    if "\0" in text:
        raise ValueError("it holds zero bytes, so it is damaged, or not text")
    return text


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def as_text(data: bytes) -> bytes:
    """The text in an 8-bit encoding, for NumPy."""
    return encoded(decoded(data))


def marked(rows: str) -> str:
    """Rows whose first number has an exponent of four digits, to show that the file is ours.

    Every reader takes that for the same number, where many would fail on a comment.
    """
    return re.sub(
        r"\A[^ ,]+", lambda x: np.format_float_scientific(float(x[0]), trim="0", exp_digits=4), rows, count=1
    )


def check_last_line(text: bytes, *, ours: bool = False) -> None:
    """Our files end with a line break, so a `marked` one that lacks it was cut. Others may lack it."""
    if text[text.rfind(b"\n") + 1 :].strip(b" \t\x1a") and (ours or _MARK.search(text, 0, _BLOCK)):
        raise ValueError(
            "the file is truncated: geomtaichi wrote it with a line break at its end, and that is gone; "
            "if its last line is whole, add one"
        )


def blank(pattern: re.Pattern[bytes], text: bytes) -> bytes:
    """The text with spaces over each match, so that everything else keeps its offset."""
    return pattern.sub(lambda match: b" " * len(match[0]), text)


def parse_number(field: str) -> float:
    with suppress(ValueError):
        if "_" not in field:
            return float(field.replace("\N{MINUS SIGN}", "-"))
    if _WINDOWS_NAN.fullmatch(field):
        return np.nan
    raise ValueError(f"expected a number such as -1234.5, got {field[:40]!r}")


class Block:
    """Whole lines of a text, without their # comments, split into fields at white space.

    Fields are known by their number within the block. For each line that has any, `first` is its first field
    and `widths` says how many it has. If the text was edited, `original` has its lines at the same offsets.
    """

    def __init__(self, text: bytes, start: int, stop: int, original: bytes, separator: bytes) -> None:
        self.original, self.offset = original, start - 1
        chunk = b"\n" + text[start:stop] + b"\n       "  # There is room to read eight bytes from any field.
        chunk = blank(COMMENT, chunk) if b"#" in chunk else chunk
        self.raw = np.frombuffer(chunk, np.uint8)
        self.chars = np.frombuffer(chunk.replace(separator, b" "), np.uint8) if separator else self.raw
        space = self.chars <= ord(" ")
        edges = np.flatnonzero(space[1:] != space[:-1]) + 1
        self.starts, self.ends = edges[::2].copy(), edges[1::2]
        breaks = np.searchsorted(self.starts, np.flatnonzero(self.chars == ord("\n")))
        widths = np.diff(breaks)
        self.first, self.widths = breaks[:-1][widths > 0], widths[widths > 0]

    def line(self, field: int) -> int:
        return self.original.count(b"\n", 0, self.offset + self.starts[field]) + 1

    def word(self, field: int) -> str:
        return self.chars[self.starts[field] : self.ends[field]].tobytes().decode(errors="replace")

    def starting_with(self, *keywords: str) -> list[np.ndarray]:
        """For each keyword of up to seven letters, the mask of the lines that start with it, in any case."""
        starts = self.starts[self.first]
        eight = np.ndarray(len(self.chars) - 7, "<u8", self.chars, strides=1)[starts]
        eight |= np.uint64(0x2020202020202020)
        lengths = self.ends[self.first] - starts
        return [
            (lengths == len(word))
            & (eight & np.uint64(256 ** len(word) - 1) == np.uint64(int.from_bytes(word.encode(), "little")))
            for word in keywords
        ]

    def numbers(self, fields: np.ndarray | None = None, *, whole: bool = False) -> np.ndarray:
        """These fields, in rising order, or else all: as float64, or as int64 if they must be `whole`."""
        chars = self.chars
        if fields is None:
            fields = np.arange(len(self.starts))
        elif len(fields):
            chosen = np.zeros(len(self.starts) + 1, bool)
            chosen[fields + 1] = True
            chars = chars[chosen.repeat(np.diff(self.starts, prepend=0, append=len(chars)))]
        values = self._parse(chars.tobytes(), fields) if len(fields) else np.zeros(0)
        if whole:
            broken = (values != values.round()) | (abs(values) > 2**53)
            if broken.any():
                field = fields[broken.argmax()]
                raise ValueError(f"line {self.line(field)}: expected an index, got {self.word(field)[:40]!r}")
        return values.astype(np.int64 if whole else np.float64, copy=False)

    def _parse(self, data: bytes, fields: np.ndarray) -> np.ndarray:
        with suppress(ValueError, DeprecationWarning):
            # Older NumPy stops at a bad field. The extra zero shows that it got past the last one.
            values = np.fromstring(data + b" 0", np.float64, sep=" ")
            if len(values) == len(fields) + 1:
                return values[:-1]
        numbers = []  # One by one, to name the line of a bad field.
        for field in fields:
            try:
                numbers.append(parse_number(self.word(field)))
            except ValueError as error:
                raise ValueError(f"line {self.line(field)}: {error}") from None
        return np.array(numbers)

    def after_keyword(self, lines: np.ndarray, count: int, skip: int = 0) -> np.ndarray:
        """`count` numbers from each of these lines, as (N, count), after the keyword and `skip` more."""
        first = self.first[lines]
        if (short := self.widths[lines] <= skip + count).any():
            line = self.line(first[short.argmax()])
            raise ValueError(f"line {line} has fewer than {count} coordinates; is the file truncated?")
        return self.numbers((first[:, None] + np.arange(1, count + 1) + skip).ravel()).reshape(-1, count)


def blocks(
    text: bytes, start: int = 0, *, original: bytes | None = None, separator: bytes = b""
) -> Iterator[Block]:
    """At least one block. `separator` is a character that splits fields as white space does."""
    while True:
        stop = text.find(b"\n", start + _BLOCK) + 1 or len(text)
        yield Block(text, start, stop, original or text, separator)
        if (start := stop) >= len(text):
            return


def all_numbers(text: bytes, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Every field from `start` on as float64, and how many are on each line that has any."""
    values, widths = zip(*((block.numbers(), block.widths) for block in blocks(text, start)))
    return np.concatenate(values), np.concatenate(widths)


def format_rows(columns: Sequence[np.ndarray], pattern: str) -> str:
    """One line for each row of the columns. `%r` gives the fewest digits that read back as the same float."""
    cells: list[object] = [None] * (len(columns) * len(columns[0]))
    for i, column in enumerate(columns):
        cells[i :: len(columns)] = column.tolist()
    return (pattern + "\n") * len(columns[0]) % tuple(cells)
