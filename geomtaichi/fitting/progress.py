"""A one-line progress bar."""

import sys

_WIDTH = 24


class Bar:
    """Draws on standard error if `shown`, and ends its line on leaving a `with` block."""

    def __init__(self, label: str, shown: bool) -> None:
        self.label, self.shown, self.drawn = label, shown, False

    def update(self, done: float, note: str = "") -> None:
        if self.shown:
            filled = "#" * int(done * _WIDTH)
            print(
                f"\r{self.label} [{filled:.<{_WIDTH}}] {done:4.0%} {note:<16}",
                end="",
                file=sys.stderr,
                flush=True,
            )
            self.drawn = True

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *error: object) -> None:
        if self.drawn:
            print(file=sys.stderr)
