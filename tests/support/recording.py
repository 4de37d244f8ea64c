"""Record the torch ops that a call runs, to tell what it would cost on a GPU, or whether it would run."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from geomtaichi.core import torch_internals

# These need a value on the host, if only for the size of their result.
SYNCING = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim",
    "unique_consecutive", "bincount", "repeat_interleave", "_linalg_check_errors", "_linalg_eigh",
    "_linalg_svd", "in_range", "holds", "tolist", "numpy",
}  # fmt: skip
# From the documentation of torch.use_deterministic_algorithms, for torch 2.6 and later.
NOT_DETERMINISTIC = {"histc", "kthvalue", "put", "put_", "median.dim", "nanmedian.dim"}
ALLOCATING = {"empty", "new_empty", "empty_like"}


def refused(op, arguments, options):
    """Whether CUDA's deterministic mode raises for this call, or cuSOLVER may."""
    name = op.overloadpacket.__name__
    if name in ("cumsum", "cumsum_"):
        return (options.get("dtype") or arguments[0].dtype).is_floating_point
    if name == "bincount":
        return len(arguments) > 1 and arguments[1] is not None
    if name in ("scatter_reduce", "scatter_reduce_", "index_reduce", "index_reduce_"):
        return arguments[4] == "prod"
    if name == "_linalg_eigh":  # A few for each batch item are safe, but not one for each point.
        return arguments[0].numel() > 64 * arguments[0].shape[-1] ** 2
    return bool({name, op.__name__} & NOT_DETERMINISTIC)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.views, self.refused = Counter(), 0, set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        name = op.overloadpacket.__name__
        if name.startswith("index") and isinstance(arguments[1], list | tuple):
            name = "nonzero" if any(i is not None and i.dtype == torch.bool for i in arguments[1]) else name
        if op.is_view:
            self.views += 1
        else:
            self.ops[name] += 1
        if refused(op, arguments, options or {}):
            self.refused.add(op.__name__)
        return op(*arguments, **(options or {}))

    @property
    def syncs(self):
        return sum(self.ops[name] for name in SYNCING)

    @property
    def working(self):
        """Ops that run on the device, unlike views and allocations."""
        return sum(count for name, count in self.ops.items() if name not in ALLOCATING)


@contextlib.contextmanager
def recorded():
    """Yields a Recording, which also sees the ops inside our own operators."""
    recording = Recording()

    def counting(name):
        method = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda x: recording.ops.update([name]) or method(x))

    with (
        mock.patch.multiple(torch_internals, dispatch_modes=int, maybe_watched=int),
        counting("tolist"),
        counting("numpy"),
        recording,
    ):
        yield recording
