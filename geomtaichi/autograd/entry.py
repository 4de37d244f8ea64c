"""How the ops reach the Functions: by name, and in a form that torch.compile can take whole."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from geomtaichi.autograd.batching import apply
from geomtaichi.autograd.functions import FACES, NeighborDistance, PointDistance, PointFaceDistance
from geomtaichi.autograd.searches import Search

_FUNCTIONS = {"paired": PointDistance, "neighbors": NeighborDistance, "faces": PointFaceDistance}


def call(name: str, options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
    """Evaluate a family, get "face_gradient", or run the search operator of this name."""
    if torch.compiler.is_compiling():
        import geomtaichi.autograd.dynamo  # noqa: F401  Importing Dynamo takes over a second.
    return opaque(name, options, *tensors)


def opaque(name: str, options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
    if name in _FUNCTIONS:
        return apply(_FUNCTIONS[name], options, *tensors)
    if name == "face_gradient":
        return (FACES.gradient(options, 0, tensors[:3], tensors[3:]),)
    # Under torch.compile, a tensor can carry a tangent while no dual level seems to be open.
    dual = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    constants = [t.detach() if t is not None and (dual or t.requires_grad) else t for t in tensors]
    return apply(Search, (name, *options), *constants)
