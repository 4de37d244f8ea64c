"""How our Functions get through torch.compile, torch.export and make_fx.

Dynamo refuses a Function with a `jvp`, so calls to one are leaves of its graph. The other tracers go
through a Function and record only the operators in its `forward`. Each of ours therefore leads back to
its Function when a recorded graph is differentiated or mapped.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from geomtaichi.core import torch_internals

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("geomtaichi", "FRAGMENT")
# Taichi launches on the null stream, which a CUDA graph cannot capture. Inductor captures round this tag.
TAGS = tuple(getattr(torch.Tag, name) for name in ["cudagraph_unsafe"] if hasattr(torch.Tag, name))
_leaves: list[Callable[..., Any]] = []


@torch_internals.run_while_tracing
def _allow_leaves() -> None:
    """Put off until the first compile, because importing Dynamo takes over a second."""
    while _leaves:
        torch.compiler.allow_in_graph(_leaves.pop())


def graph_leaf(function: F) -> F:
    """Keep Dynamo out of a function of tensors and numbers. AOTAutograd still traces it."""
    _leaves.append(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _allow_leaves()
        # Torch 2.6 would look at `function` in the closure on entry, before it is allowed.
        return call.__wrapped__(*args, **kwargs)

    return cast(F, call)


def plain_eager(tensor: Any) -> bool:
    """Whether this is an ordinary tensor and nothing records or wraps the ops, so results may be kept."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or tensor.is_meta:
        return False
    watched = torch_internals.maybe_transformed() or torch_internals.maybe_watched() or torch.jit.is_tracing()
    return not (watched or torch.is_inference_mode_enabled())


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], entry: Callable[..., Any]) -> Any:
    """Define an operator, and return a function that calls it without recording a derivative.

    `run` computes it and `fake` only allocates its results. `entry` applies its Function. This is not
    `torch.library.custom_op`, which imports Dynamo and has no forward mode.
    """
    name = _LIBRARY.define(schema, tags=TAGS)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    for key in "Autograd", "FuncTorchDynamicLayerFrontMode":
        _LIBRARY.impl(name, entry, key)
    torch.library.register_fake(f"geomtaichi::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.geomtaichi, name).default

    def call(*args: Any) -> Any:
        if torch.jit.is_tracing():
            raise RuntimeError("geomtaichi does not work under torch.jit.trace; use torch.export instead")
        with torch_internals.below_autograd():
            return operator(*args)

    return call


def _map_sizes() -> None:
    """An exported graph reads a size that depends on the data with this op, for which vmap has no rule."""
    if not torch_internals.has_kernel("aten::sym_size.int", "FuncTorchBatched"):
        _ATEN.impl("sym_size.int", lambda tensor, axis: tensor.shape[axis], "FuncTorchBatched")


_ATEN = torch.library.Library("aten", "IMPL")
_map_sizes()


def recording_graph() -> bool:
    """Whether `make_fx` or `torch.export` is recording. Other dispatch modes only watch."""
    if not torch_internals.dispatch_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None
