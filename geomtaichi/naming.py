"""How objects name themselves: the module paths that pickles hold, and short reprs."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor


def publish(module: str, names: Iterable[str]) -> None:
    """Make `module` the home of these classes of it, so that their pickles survive a move of the code."""
    for name in names:
        value = getattr(sys.modules[module], name)
        if isinstance(value, type):
            value.__module__ = module


def brief(result: Any) -> str:
    """The repr of a named tuple, with only the shapes of large tensors and the lengths of tuples."""

    def text(value: Any) -> str:
        if isinstance(value, Tensor) and value.numel() > 16:
            return f"<{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} on {value.device}>"
        if isinstance(value, tuple):
            return f"<{len(value)} items>"
        return f"{value:.4g}" if isinstance(value, float) else repr(value)

    return f"{type(result).__name__}({', '.join(f'{k}={text(v)}' for k, v in zip(result._fields, result))})"
