"""Annotations for the arguments of kernels and of Taichi functions."""

import inspect
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from geomtaichi_kernels.runtime.compiler import ti


class Array(ti.types.ndarray):
    """A contiguous tensor, or None for an empty array. Surplus leading axes fold into the first.

    `of` is its dtype, or None for the launch's precision. With `given`, it is the tensor's own, which the
    launch's statics must then tell apart. With `vector`, the last axis is one SIMD element. Those must be
    aligned, which only buffers that we allocate are.
    """

    def __init__(self, of: torch.dtype | None, axes: int, vector: bool = False, given: bool = False) -> None:
        super().__init__(needs_grad=False)
        self.of, self.axes, self.vector, self.given = of, axes, vector, given


if TYPE_CHECKING:
    Static: TypeAlias = Any
    Value: TypeAlias = Any
    Int: TypeAlias = Any
    Real: TypeAlias = Any
    Given1: TypeAlias = Any
    Given3: TypeAlias = Any
    Reals1: TypeAlias = Any
    Reals2: TypeAlias = Any
    Reals3: TypeAlias = Any
    Doubles2: TypeAlias = Any
    Doubles3: TypeAlias = Any
    Ints1: TypeAlias = Any
    Ints2: TypeAlias = Any
    Ints3: TypeAlias = Any
    Longs1: TypeAlias = Any
    Longs2: TypeAlias = Any
    Longs3: TypeAlias = Any
    RealRows: TypeAlias = Any
    IntRows: TypeAlias = Any
    DoubleRows: TypeAlias = Any
else:
    Static = ti.template()  # Known when compiling; in a ti.func, also anything passed by reference.
    Value = inspect.Parameter.empty  # A copy, scalar or vector: Taichi has no name for that.
    Int, Real = ti.i32, ti.f64
    Given1, Given3 = (Array(None, axes, given=True) for axes in (1, 3))
    Reals1, Reals2, Reals3 = (Array(None, axes) for axes in (1, 2, 3))
    Doubles2, Doubles3 = (Array(torch.float64, axes) for axes in (2, 3))
    Ints1, Ints2, Ints3 = (Array(torch.int32, axes) for axes in (1, 2, 3))
    Longs1, Longs2, Longs3 = (Array(torch.int64, axes) for axes in (1, 2, 3))
    RealRows, IntRows, DoubleRows = (Array(of, 1, vector=True) for of in (None, torch.int32, torch.float64))
