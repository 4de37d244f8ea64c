"""The CPU's launcher. It loads a kernel's machine code, and calls that without the interpreter lock."""

import ctypes
import io
import itertools
import os
import pickle
import struct
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from geomtaichi_kernels.runtime import cache as objects
from geomtaichi_kernels.runtime import helper, machine, process
from geomtaichi_kernels.runtime.annotations import Int
from geomtaichi_kernels.runtime.signature import Signature, folded

compiled: dict[Any, "Kernel"] = {}
check_bounds = False  # For tests: whether an index out of range ends the process.

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)
_numbers = itertools.count()
_linking = process.lock()
if hasattr(os, "register_at_fork"):  # A child could not use a linker that was in the middle of its work.
    os.register_at_fork(before=_linking.acquire, after_in_parent=_linking.release)


class Kernel:
    def __init__(self, signature: Signature) -> None:
        self.kinds = signature.kinds()
        self.dtypes = [element and element[0] for element in signature.elements]
        # An array is its int32 shape and then a pointer.
        self.fields = [
            f"0P{kind.axes}iP" if dtype else "i" if kind is Int else "d"
            for kind, dtype in zip(self.kinds, self.dtypes)
        ]
        self.layout = struct.Struct("".join(self.fields) + "0P")
        source = Path(
            sys.modules[signature.module].__file__ or ""
        ).read_bytes()  # It may lie outside our package.
        request = _pickled((signature, self.fields, check_bounds, source))
        image = objects.read(request) or objects.write(request, helper.compile(request))
        with _linking:
            builder = machine.llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
            for name, address in machine.POOL.items():
                builder.import_symbol(name, address)
            self.library = builder.export_symbol("entry").link(_linker(), f"kernel{next(_numbers)}")
        self.entry = _ENTRY(self.library["entry"])

    def _packed(self, values: tuple[Any, ...]) -> bytes:
        flat: list[Any] = []
        for kind, dtype, value in zip(self.kinds, self.dtypes, values):
            if dtype is None:
                flat.append(value)
            elif value is None:
                flat += (0,) * (kind.axes + 1)
            else:
                assert value.dtype is dtype and value.is_contiguous()
                flat += folded(value.shape, kind)
                flat.append(value.data_ptr())
        return self.layout.pack(*flat)

    def __call__(self, values: tuple[Any, ...], threads: int) -> None:
        self.entry(self._packed(values), threads)

    def bound(
        self, values: tuple[Any, ...], threads: int, places: dict[int, int]
    ) -> Callable[[list[int]], None]:
        """This launch as a function of addresses: argument i lies at the one numbered `places[i]`."""
        words = (ctypes.c_uint64 * (self.layout.size // 8)).from_buffer_copy(self._packed(values))
        moving = [(struct.calcsize("".join(self.fields[: i + 1])) // 8 - 1, at) for i, at in places.items()]

        def run(addresses: list[int]) -> None:
            for word, place in moving:
                words[word] = addresses[place]
            self.entry(words, threads)

        return run


def _pickled(request: Any) -> bytes:
    """The helper compiles from these bytes alone, so they are a complete key for the cache."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # Equal requests are then equal bytes, whichever of their parts are one object.
    pickler.dump(request)
    return file.getvalue()


@cache
def _linker() -> Any:
    return machine.llvm.create_lljit_compiler(machine.target())
