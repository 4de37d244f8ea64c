"""The `geomtaichi` command. docs/cli.md is its manual."""

import json
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from geomtaichi.cli.parser import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Wrong usage exits with status 2."""
    options = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            report = options.run(options)
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130
    except (OSError, ValueError, ImportError, RuntimeError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        _say("error", named or str(error) or type(error).__name__)
        return 1
    if options.json:  # JSON has no NaN.
        print(json.dumps({key: None if _is_nan(value) else value for key, value in report.items()}))
    else:
        print("\n".join(f"{key:<15} {_text(value)}" for key, value in report.items()))
    if not report.get("converged", True):
        return 3
    return 0 if report.get("clean", True) else 4


def _say(kind: str, message: object) -> None:
    tqdm.write(f"geomtaichi: {kind}: {' '.join(str(message).split())}", sys.stderr)  # Above any bar.


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _text(value: Any) -> str:
    if isinstance(value, list):  # A matrix. Far from the origin, every digit of a rotation counts.
        return "".join("\n" + " ".join(f"{number:23.16g}" for number in row) for row in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
