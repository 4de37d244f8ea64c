"""Short reprs for results."""

from typing import Any

from torch import Tensor


def brief(result: Any) -> str:
    """The repr of a named tuple, with only the shapes of large tensors and the lengths of tuples."""

    def text(value: Any) -> str:
        if isinstance(value, Tensor) and value.numel() > 16:
            return f"<{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} on {value.device}>"
        if isinstance(value, tuple):
            return f"<{len(value)} items>"
        return f"{value:.4g}" if isinstance(value, float) else repr(value)

    return f"{type(result).__name__}({', '.join(f'{k}={text(v)}' for k, v in zip(result._fields, result))})"
