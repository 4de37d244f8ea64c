"""The module paths that pickles hold."""

import sys
from collections.abc import Iterable


def publish(module: str, names: Iterable[str]) -> None:
    """Make `module` the home of these classes of it, so that their pickles survive a move of the code."""
    for name in names:
        value = getattr(sys.modules[module], name)
        if isinstance(value, type):
            value.__module__ = module
