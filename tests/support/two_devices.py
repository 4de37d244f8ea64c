"""CUDA's rules on mixing devices, for CPU tensors: `cpu:0` stands for the GPU, and `cpu` for the host.

torch forgets a CPU device's index, so the storages of host tensors carry a mark. Any other is on the GPU.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from geomtaichi_kernels.runtime import cuda

GPU, HOST = torch.device("cpu", 0), torch.device("cpu")
# Their results lie with their first argument, wherever the others are.
ANY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "is_set_to", "result_type", "__set__"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
NO_SCALARS = {
    "cat",
    "stack",
    "lerp",
    "clamp",
    "searchsorted",
    "equal",
}  # Elsewhere a 0-d host tensor may join.


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with contextlib.suppress(RuntimeError):  # A sparse or a zero tensor has none.
        return tensor.untyped_storage()


def on_host(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(storage(tensor), "on_host")


def placed(result, host, inputs=()):
    """`result` with its tensors on the host or not. One that is an input from the other side is copied."""
    if isinstance(result, Tensor) and any(
        storage(result) is storage(x) and on_host(x) != host for x in inputs
    ):
        result = result.clone()
    for tensor in tensors_in(result) if host else ():
        if storage(tensor) is not None:
            storage(tensor).on_host = True
    return result


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


class TwoDevices(TorchFunctionMode):
    def __init__(self, default):
        super().__init__()
        self.default = default

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        result = function(*args, **kwargs)
        if name == "__get__":
            return (HOST if on_host(args[0]) else GPU) if isinstance(result, torch.device) else result
        tensors, wanted = tensors_in(args, kwargs), self.destination(name, args, kwargs)
        if name in ("numpy", "__array__"):
            assert on_host(args[0]) or kwargs.get("force"), "numpy() of a GPU tensor"
        if wanted is not None:
            host = wanted == HOST
        elif name in ANY_MIX or name.startswith("new_"):
            host = on_host(args[0])
        elif name in INDEXING:
            host = on_host(args[0])
            assert not host or all(map(on_host, tensors_in(args[1]))), f"{name}: a GPU index of a host tensor"
        else:
            host = all(map(on_host, tensors)) if tensors else self.default == HOST
            strict = name in NO_SCALARS or (name.endswith("_") and name[0] != "_" and on_host(tensors[0]))
            assert host or not any(on_host(x) and (x.ndim or strict) for x in tensors), (
                f"{name} mixes devices"
            )
        generator = kwargs.get("generator")
        assert generator is None or getattr(generator, "host", True) == host, (
            f"{name}: another device's generator"
        )
        return placed(result, host, tensors if wanted is not None else ())

    def destination(self, name, args, kwargs):
        if name in ("to", "type_as"):
            for value in args[1:]:
                if isinstance(value, Tensor | torch.device | str):
                    return (
                        (HOST if on_host(value) else GPU)
                        if isinstance(value, Tensor)
                        else torch.device(value)
                    )
        if kwargs.get("device") is not None:
            return torch.device(kwargs["device"])
        return HOST if name == "cpu" else self.default if name in ("tensor", "as_tensor") else None


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.host = torch.device(device) == HOST
        return generator

    def __init__(self, device="cpu"):
        pass


@contextlib.contextmanager
def two_devices(default=HOST):
    """Whatever CUDA would refuse raises `AssertionError`. `default` is torch's default device."""
    from_numpy, launch = torch.from_numpy, cuda.Kernel.__call__

    def checked_launch(kernel, values, threads):
        assert not any(on_host(x) and x.numel() for x in tensors_in(values)), "a launch on a host tensor"
        launch(kernel, values, threads)

    with (
        mock.patch.multiple(torch, Generator=Generator, from_numpy=lambda x: placed(from_numpy(x), True)),
        mock.patch.object(cuda.Kernel, "__call__", checked_launch),
        # A mode is off while it handles a call, which for these would be the whole backward pass.
        mock.patch.object(torch.autograd, "has_torch_function", lambda _: False),
        mock.patch.object(torch._tensor, "has_torch_function_unary", lambda _: False),
        TwoDevices(default),
    ):
        yield
