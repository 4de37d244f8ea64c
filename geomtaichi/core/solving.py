"""How a solver runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from geomtaichi.core.torch_internals import transforms_active


@contextmanager
def solving(name: str, device: torch.device) -> Iterator[None]:
    """Run without a graph and in full precision."""
    if transforms_active():  # They would take the missing graph for a zero.
        raise RuntimeError(
            f"{name} cannot run under a torch.func transform; "
            "to differentiate through a solver, use the costs in geomtaichi.theseus"
        )
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
