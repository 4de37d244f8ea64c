"""Argument checks shared by the public functions. Each error names the argument at fault."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor

from geomtaichi_kernels.runtime.launch import LIMIT, check_size

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class MeshLike(Protocol):
    """A `Mesh`, a `MeshIndex`, or a result such as `Remeshed` or `MeshFit`."""

    @property
    def verts(self) -> Tensor: ...

    @property
    def faces(self) -> Tensor: ...


def has_mesh(value: Any) -> TypeGuard[MeshLike]:
    return hasattr(value, "verts") and hasattr(value, "faces")


def _advice(value: Any) -> str:
    if has_mesh(value):
        both = ", or *mesh for both" if isinstance(value, tuple) and len(value) == 2 else ""
        return f". Pass the mesh's parts: mesh.verts and mesh.faces{both}"
    if hasattr(value, "vertices") or hasattr(value, "verts_padded") or hasattr(value, "vertex"):
        return ". Write verts, faces = geomtaichi.as_mesh(mesh), and pass those"
    if hasattr(value, "__array__") or isinstance(value, list | tuple):
        return ". Convert it with torch.as_tensor, or a whole mesh with geomtaichi.as_mesh"
    return ""


def check_shape(name: str, value: Any, *axes: int | str, batched: bool = True) -> None:
    """Require a tensor of shape (..., *axes). A string names an axis of any size.

    Every tensor argument comes through here first, so this also refuses one that is too large to index.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}{_advice(value)}")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; pad it with geomtaichi.collate({name}.unbind())")
    shape = value.shape
    extra = len(shape) - len(axes)
    fits = extra == 0 or (extra > 0 and batched)
    for i, axis in enumerate(axes):
        fits = fits and (isinstance(axis, str) or shape[extra + i] == axis)
    if not fits:
        expected = ", ".join(["..."] * batched + [str(axis) for axis in axes])
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(shape)}")
    # A compiler would turn this into a bound on its free sizes. The operators check again when they run.
    if not torch.compiler.is_compiling() and value.numel() > LIMIT:
        stored = [size if stride else 1 for size, stride in zip(shape[:-2], value.stride())]
        check_size((*stored, *shape[-2:]))  # An expanded batch axis is read, not copied.


def check_result(shape: tuple[int, ...]) -> None:
    """Refuse a result that would be too large to index, before anything is allocated for it."""
    if not torch.compiler.is_compiling():
        check_size(shape)


def check_count(name: str, value: Any, least: int = 0) -> int:
    """Require a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise TypeError(f"{name} must be one number, got a tensor of shape {tuple(value.shape)}")
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def as_floats(**tensors: Tensor) -> list[Tensor]:
    """The tensors in their common working precision: float64 if any is, else float32."""
    dtype = torch.float32
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, expected {first.device} as for {first_name}")
        if tensor.dtype == torch.float64:
            dtype = torch.float64
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors.values()]


def as_long(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """An integer tensor as int64. Its values are not looked at."""
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected {device} as for the coordinates")
    if tensor.dtype == torch.int64:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must have an integer dtype, got {tensor.dtype}")
    # The top half of uint64 would wrap, and could pass for the padding value -1.
    wide = tensor.to(torch.int64)
    return wide.masked_fill(wide < 0, 2**63 - 1) if tensor.dtype == torch.uint64 else wide


def batch_shape(**shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcast the arguments' leading dimensions."""
    result: tuple[int, ...] = ()
    for shape in shapes.values():
        if len(shape) == 0:
            continue
        a, b = (1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + tuple(shape)
        if any(m != n and m != 1 and n != 1 for m, n in zip(a, b)):
            listed = ", ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items())
            raise ValueError(f"leading dimensions must broadcast, but {listed}")
        result = tuple(n if m == 1 else m for m, n in zip(a, b))
    return result
